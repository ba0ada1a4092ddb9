"""What each bucket does with the examples that do not fill a step: pad them, or pass them to a larger bucket.

Buckets come in an order in which one that covers another is later.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

_BEAM = 32  # partial plans kept
_TARGETS = 3  # larger buckets that leftovers may go to


def slots_for(count: Any, rows: Any, shards: int) -> Any:
    """The rows emitted, filler included, for `count` examples in fitted shards of at most `rows`. Vectorised.

    A fitted bucket takes the fewest steps that it can, and then the fewest rows that fill them.
    """
    shard_count = -(-count // (rows * shards)) * shards
    return -(-count // (shard_count + (shard_count == 0))) * shard_count


class Bucket(NamedTuple):
    lengths: tuple[int, ...]
    cost: float  # of one row
    rows: int  # the most that a shard may have
    exact: bool  # whether it must have just that many

    def holding(self, count: int, shards: int) -> tuple[int, int]:
        """The steps and rows that take all of `count` examples."""
        steps = -(-count // (self.rows * shards))
        return steps, self.rows if self.exact or not steps else slots_for(count, self.rows, shards) // (steps * shards)

    def filled_by(self, count: int, shards: int) -> tuple[int, int]:
        """The steps and rows that take as many of `count` examples as can be had without filler."""
        steps, _ = self.holding(count, shards)
        fewer = self.rows if self.exact or not steps else max(1, count // (steps * shards))
        rows = min((self.rows, fewer), key=lambda rows: count % (rows * shards))
        return count // (rows * shards), rows

    def spent_on(self, count: int, shards: int) -> float:
        steps, rows = self.holding(count, shards)
        return steps * shards * rows * self.cost

    def covers(self, other: "Bucket") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self.lengths, other.lengths, strict=True))


class Share(NamedTuple):
    """One bucket's part in a plan."""

    steps: int
    rows: int
    kept: int  # examples; the others that reach it go on to `target`
    target: int | None


def _larger(buckets: Sequence[Bucket], index: int, most: int) -> list[int]:
    return list(islice((t for t in range(index + 1, len(buckets)) if buckets[t].covers(buckets[index])), most))


def padded_tails(buckets: Sequence[Bucket], counts: Sequence[int], shards: int) -> list[Share]:
    """Keep every example at the least cost that a beam search finds; never more than if each pads its own."""
    # The change in cost, what later buckets have received, and the shares so far.
    beam: list[tuple[float, dict[int, int], tuple[Share, ...]]] = [(0.0, {}, ())]
    for index, bucket in enumerate(buckets):
        options, targets = [], _larger(buckets, index, _TARGETS)
        for change, received, shares in beam:
            count = counts[index] + received.get(index, 0)
            received = {target: passed for target, passed in received.items() if target != index}
            options.append((change, received, (*shares, Share(*bucket.holding(count, shards), count, None))))
            full = count - count % (bucket.rows * shards)
            for steps, rows in dict.fromkeys(bucket.filled_by(part, shards) for part in (count, full, 0)):
                kept = steps * rows * shards
                for target in targets if kept < count else ():
                    had = counts[target] + received.get(target, 0)
                    extra = buckets[target].spent_on(had + count - kept, shards) - buckets[target].spent_on(had, shards)
                    options.append(
                        (
                            change + extra + kept * bucket.cost - bucket.spent_on(count, shards),
                            received | {target: had + count - kept - counts[target]},
                            (*shares, Share(steps, rows, kept, target)),
                        )
                    )
        beam = sorted(options, key=lambda option: option[0])[:_BEAM]
    return list(beam[0][2])


def dropped_tails(buckets: Sequence[Bucket], counts: Sequence[int], shards: int) -> list[Share] | None:
    """Fill every step, and lose less than one step of the last bucket. None unless that covers all the others.

    The examples to lose are drawn from all buckets alike. So that no step is left short wherever they come from,
    each bucket that has steps passes on at least as many as are lost.
    """
    if not all(buckets[-1].covers(bucket) for bucket in buckets):
        return None
    margin = 0
    while True:
        reached, shares = list(counts), []
        for index, bucket in enumerate(buckets):
            target = next(iter(_larger(buckets, index, 1)), None)
            steps, rows = bucket.filled_by(max(0, reached[index] - (0 if target is None else margin)), shards)
            shares.append(Share(steps, rows, steps * rows * shards, target))
            if target is not None:
                reached[target] += reached[index] - shares[-1].kept
        lost = reached[-1] - shares[-1].kept
        if all(count - share.kept >= lost for count, share in zip(reached, shares, strict=True) if share.kept):
            return shares
        margin = lost


def carried_tails(buckets: Sequence[Bucket], counts: Sequence[int], shards: int) -> list[Share]:
    """Fill every step, and leave each bucket's leftovers out."""
    filled = [bucket.filled_by(count, shards) for bucket, count in zip(buckets, counts, strict=True)]
    return [Share(steps, rows, steps * rows * shards, None) for steps, rows in filled]
