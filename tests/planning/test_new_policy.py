"""A new policy is one file: this one. It has only the required methods, and works with every other feature."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pytest
from corpora import heavy_tailed
from plan_checks import examples_by_step, pieces_of

import infeed
from infeed.planning.layout import longest, padded_layout
from infeed.planning.policy import Arranger, Policy

pytestmark = pytest.mark.filterwarnings("ignore:(unique_by|group_by|An epoch will repeat)")


@dataclass(frozen=True, repr=False)
class RealTokens(Policy):
    """Padded shards with at most `budget` real tokens."""

    budget: int

    same_shape: ClassVar[bool] = False

    def clip(self, sizes):
        return np.minimum(sizes, self.budget)

    def limits(self):
        return f"budget={self.budget}"

    def _piece_load(self, sizes):
        return sizes[:, 0] / self.budget

    def fill_pieces(self, pieces, shards, per_step):
        return Greedy(self.budget)


@dataclass(frozen=True)
class Greedy(Arranger):
    budget: int

    def arrange(self, pieces, table, shards, quick=False):
        sizes, filled, steps = pieces.sizes(table.pieces)[:, 0], [], [0]
        for part in np.unique(table.parts):
            for line in np.flatnonzero(table.parts == part):
                takers = (shard for shard in filled[steps[-1] :] if self.takes(shard, line, table, sizes))
                if (shard := next(takers, None)) is None:
                    filled.append(shard := [])
                shard.append(line)
            filled += [[]] * (-len(filled) % shards)
            steps.append(len(filled))
        lines, counts = [line for shard in filled for line in shard], np.array(list(map(len, filled)))
        starts = np.append(0, np.cumsum(counts))
        lengths = np.maximum(longest(pieces.histogram, table.size_classes[lines], starts), 1)
        layout = padded_layout(pieces, table.pieces[lines].astype(np.int32), starts, np.maximum(counts, 1), lengths)
        return replace(layout, steps=np.array(steps))

    def takes(self, shard, line, table, sizes):
        is_new_key = not len(table.keys) or not np.isin(table.keys[line], table.keys[shard]).any()
        return (
            table.groups[shard[0]] == table.groups[line] and is_new_key and sizes[[*shard, line]].sum() <= self.budget
        )


SIZES = 1 + heavy_tailed(300)
ROWS = [{"input_ids": [i + 1] * size, "task": i % 3, "query": i % 50} for i, size in enumerate(SIZES)]


def ids_by_batch(loader):
    batches = [(ids[ids >= 0], batch["input_ids"]) for ids, batch in loader.with_ids()]
    assert all(np.count_nonzero(tokens) == SIZES[ids].sum() <= 256 for ids, tokens in batches)
    return [ids for ids, _ in batches]


@pytest.mark.parametrize("per_step", [None, 40])
def test_it_is_planned_whole_and_in_given_steps(per_step):
    plan = infeed.plan(SIZES, RealTokens(64, oversize="split"), shards=2, per_step=per_step)
    assert len(set(pieces_of(plan))) == len(pieces_of(plan))
    assert plan.report().real_cells == SIZES.sum()
    assert all(len(step) % 2 == 0 and shard.sizes.sum() <= 64 for step in plan for shard in step)
    if per_step:
        assert examples_by_step(plan) == examples_by_step(infeed.plan(SIZES, infeed.Fixed(40), per_step=40))


@pytest.mark.parametrize("per_step", [None, 40])
def test_it_obeys_constraints(per_step):
    source = infeed.load(ROWS).group_by("task").unique_by("query")
    batches = ids_by_batch(infeed.Loader(source, RealTokens(256), shards=2, per_step=per_step))
    assert sorted(np.concatenate(batches)) == list(range(300))
    assert all(len(set(ids % 3)) <= 1 and len(set(ids % 50)) == len(ids) for ids in batches)


def test_it_feeds_ranks_by_blocks_and_resumes():
    def rank(number):
        return infeed.Loader(ROWS, RealTokens(256), shuffle="blocks", shards=infeed.Shards(rank=number, world_size=2))

    first, second = ids_by_batch(rank(0)), ids_by_batch(rank(1))
    assert len(first) == len(second)
    assert sorted(np.concatenate(first + second)) == list(range(300))
    with rank(0) as stopped:
        next(iter(stopped))
        (resumed := rank(0)).load_state_dict(stopped.state_dict())
    assert list(map(list, ids_by_batch(resumed))) == list(map(list, first[1:]))


def test_it_feeds_a_mixture():
    mixture = infeed.mix({"a": ROWS[:100], "b": ROWS[100:]}, {"a": 1, "b": 1}, total=8000)
    tokens = np.concatenate([batch["input_ids"].ravel() for batch in infeed.Loader(mixture, RealTokens(256), shards=2)])
    assert ((tokens > 0) & (tokens <= 100)).sum() == pytest.approx(4000, abs=200)
    assert (tokens > 100).sum() == pytest.approx(4000, abs=200)
