"""Planning decides which example goes where, from their sizes. Every plan comes from the same five stages.

1. **Cut** (`pieces`). Examples that are too large are dropped, truncated or split. What remains are *pieces*.
2. **Partition** (`partition`, `lanes`). The pieces are divided into parts that may not share a shard: given steps,
   the values of `group_by`, or a *lane* for each shard of a step. Without those there is one part.
3. **Fill** (`policy`, and a file or package for each policy). The policy puts each part into shards. It works on the
   histogram of sizes if any piece may go anywhere, and otherwise piece by piece. A policy that reads tokens does this
   and the next stage for one step at a time, when the step is reached.
4. **Balance** (`balance`, `swaps`). Pieces and shards change places until the shards of a step cost the same.
5. **Order** (`order`). The steps of a mixture are ordered so that every stretch of them has the sources' shares.

`plan.Planner` runs the stages, and a `layout.Layout` is what they hand to each other.
"""
