"""Reading and checking plans."""

import numpy as np

from infeed import Dynamic


def pieces_of(plan):
    shards = [shard for step in plan for shard in step]
    return [(s.ids[i], *s.offsets[i], *s.sizes[i]) for s in shards for i in zip(*np.nonzero(s.ids >= 0), strict=True)]


def assert_within_limits(plan, policy, shards):
    for step in plan:
        assert len(step) % shards == 0 if plan.settings.per_step else len(step) == shards
        assert any((shard.ids >= 0).any() for shard in step)
        for first in () if isinstance(policy, Dynamic) else range(0, len(step), shards):
            assert len({shard.shape for shard in step[first : first + shards]}) == 1
        for shard in step:
            assert shard.shape in plan.shapes
            assert shard.ids.shape == shard.sizes.shape[:2] == (shard.shape[0], shard.ids.shape[1])
            assert (shard.sizes.sum(axis=1) <= shard.shape[1:]).all()
            assert not shard.sizes[shard.ids < 0].any()
            cost = getattr(policy, "cost", None) or (lambda *lengths: sum(lengths))
            assert shard.shape[0] * cost(*shard.shape[1:]) <= getattr(policy, "budget", np.inf)


def examples_by_step(plan):
    return [sorted({i for shard in step for i in shard.ids[shard.ids >= 0].tolist()}) for step in plan]
