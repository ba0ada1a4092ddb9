"""Arranging given steps with `per_step`, beside verl's method, and under constraints, beside sentence-transformers.

`Tree` is beside sorting the rollouts and cutting them wherever the next does not fit.
"""

import heapq
import statistics
from functools import partial

import datasets
import numpy as np
import torch
from common import compare_rates, in_turns, sizes_of, spread, tiled
from sentence_transformers.base.sampler import NoDuplicatesBatchSampler

import infeed
from infeed.arrays.prefixes import sort_by_prefix
from infeed.planning.pieces import Codes, Constraints
from infeed.planning.plan import Plan, Planner, Settings

CASES = [
    ("kyoto_articles", 8192, 256, 8),
    ("kyoto_articles", 8192, 1024, 8),
    ("kyoto_articles", 8192, 8192, 64),
    ("medquad:sum", 4096, 256, 8),
    ("medquad:sum", 4096, 1024, 8),
]
STEPS = 8


def cost(size):
    return size + size * size / 24576


def karmarkar_karp(costs, parts, equal_size):
    """Merge the two partial partitions of widest spread, heaviest set with lightest, until one is left."""
    ranked, stride, heap = sorted(zip(costs, range(len(costs)), strict=True)), parts if equal_size else 1, []
    for first in range(0, len(ranked), stride):
        sets = [(load, [index]) for load, index in ranked[first : first + stride]][::-1]
        sets += [(0, [])] * (parts - len(sets))
        heap.append((sets[-1][0] - sets[0][0], first, sets))
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, serial, one), (_, _, other) = heapq.heappop(heap), heapq.heappop(heap)
        sets = sorted(((a + b, x + y) for (a, x), (b, y) in zip(one, other[::-1], strict=True)), reverse=True)
        heapq.heappush(heap, (sets[-1][0] - sets[0][0], serial, sets))
    return [members for _, members in heap[0][2]]


def verl(sizes, budget, ranks):
    """Equal counts for the ranks, then as many passes for all as the fullest needs. A pass may exceed the budget."""
    shares = [sizes[members] for members in karmarkar_karp(cost(sizes).tolist(), ranks, True)]
    passes = max(-(-int(share.sum()) // budget) for share in shares)
    return [[share[part] for part in karmarkar_karp(cost(share).tolist(), passes, False)] for share in shares]


def ours(sizes, budget, ranks):
    return infeed.plan(sizes, infeed.Pack(budget, cost=cost), shards=ranks, per_step=len(sizes))


def figures(ranks, budget):
    loads = [sum(cost(part).sum() for part in rank) for rank in ranks]
    return len(ranks[0]), max(loads) / np.mean(loads), np.mean([part.sum() > budget for rank in ranks for part in rank])


def one_step():
    print(f"\nOne step, the mean of {STEPS}. Both split it among ranks and then into passes")
    for name, budget, count, ranks in CASES:
        sizes, rng = np.minimum(sizes_of(name), budget).astype(np.int64), np.random.default_rng(0)
        steps = [rng.choice(sizes, count, replace=False) for _ in range(STEPS)]
        planned = [ours(step, budget, ranks)[0] for step in steps]
        results = {
            "infeed": [[[shard.sizes for shard in step[rank::ranks]] for rank in range(ranks)] for step in planned],
            "verl": [verl(step, budget, ranks) for step in steps],
        }
        jobs = {
            "infeed": partial(ours, budget=budget, ranks=ranks),
            "verl": partial(verl, budget=budget, ranks=ranks),
            "ranks only": lambda step, ranks=ranks: karmarkar_karp(cost(step).tolist(), ranks, True),
        }
        seconds = in_turns({who: lambda job=job, steps=steps: list(map(job, steps)) for who, job in jobs.items()})
        bound = np.mean([-(-step.sum() // (budget * ranks)) for step in steps])
        ours_took, whole, part = map(statistics.median, seconds.values())
        ratio = f"{whole / ours_took:.2f}, or {part / ours_took:.2f} for its split among ranks alone"
        print(f"  {name}, {count:,} x {ranks} at {budget}: at least {bound:.2f} passes; verl's time / ours {ratio}")
        for who, result in results.items():
            passes, slowest, over = np.mean([figures(step, budget) for step in result], axis=0)
            took = spread([1000 * time / STEPS for time in seconds[who]])
            print(f"    {who:<7}{passes:6.2f} passes, slowest / mean {slowest:.5f}, {over:.1%} over budget, {took} ms")


def whole_epoch():
    print("\nAn epoch of a million medquad lengths on 8 shards")
    sizes = tiled(np.minimum(sizes_of("medquad:sum"), 4096), 1_000_000)
    for policy in (infeed.Pack(4096, cost=cost), infeed.Dynamic(4096), infeed.Buckets(4096), infeed.Fixed(4)):
        for per_step in (32, 256, 8192):
            job = partial(infeed.plan, sizes, policy, shards=8, per_step=per_step)
            seconds, report = in_turns({"": job}, rounds=1)[""][0], job().report()
            quality = f"fill {report.fill:.3f}, slowest / mean {report.imbalance:.4f}"
            print(f"  {type(policy).__name__}, {per_step:,} a step: {seconds:.2f} s, {quality}", flush=True)


def constrained(sizes, policy, groups, keys):
    groups, keys = (None if one is None else Codes("field", one, range(one.max() + 1)) for one in (groups, keys))
    return Plan(Planner.create(sizes, Settings(policy, 1, 0, True, "pad"), Constraints(groups, (keys,))), 0)


def constraints():
    print("\nDynamic(16384) with 7 groups and 500 keys")
    rng = np.random.default_rng(0)
    for name in ("medquad:sum", "kyoto_articles", "librispeech_train100", "kyoto:1"):
        sizes, policy = np.minimum(sizes_of(name), 8192), infeed.Dynamic(16_384)
        report = constrained(sizes, policy, *rng.integers(0, [7, 500], (len(sizes), 2)).T).report()
        print(
            f"  {name}: fill {report.fill:.3f} in {report.steps:,} steps; {len(infeed.plan(sizes, policy)):,} without"
        )
    sizes, keys = tiled(np.minimum(sizes_of("medquad:sum"), 4096), 1_000_000), rng.integers(0, 200_000, 1_000_000)
    for name, values in {"20 keys": keys % 20, "one key in a tenth": np.where(keys % 10, keys, 0)}.items():
        steps = len(constrained(sizes, infeed.Pack(8192), None, values))
        print(f"Pack(8192), a million, {name}: {steps:,} shards; the commonest key needs {np.bincount(values).max():,}")
    few = datasets.Dataset.from_dict({"query": (keys[:50_000] % 10_000).astype(str)})
    peer = NoDuplicatesBatchSampler(few, 64, drop_last=False, generator=torch.Generator())
    jobs = {
        f"infeed, {policy}, a million": (1000, partial(constrained, sizes, policy, None, keys))
        for policy in (infeed.Fixed(64), infeed.Dynamic(16_384), infeed.Buckets(16_384), infeed.Pack(8192))
    }
    jobs["sentence-transformers, batches of 64, 50,000"] = (50, lambda: sum(1 for _ in peer))
    compare_rates("No key twice in a batch, five examples a key: thousand examples a second", jobs, rounds=2)


def rollouts(rng, count, prompt, reply, group, system=0):
    """`prompt`, `reply` and `group` are the least and the most tokens, or rollouts of one prompt."""

    def tokens(least, most):
        return rng.integers(0, 50_000, rng.integers(least, most + 1), np.int32)

    opening, made = tokens(system, system), []
    while len(made) < count:
        start = np.concatenate([opening, tokens(*prompt)])
        made += [np.concatenate([start, tokens(*reply)]) for _ in range(rng.integers(group[0], group[1] + 1))]
    return made[:count]


def trajectories(rng, count):
    """Each turn of a task goes on from one of the later turns before it."""
    made = []
    for task in rollouts(rng, -(-count // 32), (100, 600), (0, 0), (1, 1), system=500):
        turns = [task]
        for addition in rollouts(rng, 31, (50, 500), (0, 0), (1, 1)):
            turns.append(np.concatenate([turns[rng.integers(len(turns) // 2, len(turns))], addition])[:4096])
        made += turns
    return made[:count]


TREES = {
    "groups of 8": partial(rollouts, prompt=(200, 2000), reply=(20, 500), group=(8, 8)),
    "groups of 1 to 32": partial(rollouts, prompt=(100, 3000), reply=(20, 400), group=(1, 32)),
    "groups over the budget": partial(rollouts, prompt=(500, 1000), reply=(50, 1000), group=(32, 64)),
    "a system prompt": partial(rollouts, prompt=(50, 500), reply=(20, 400), group=(8, 8), system=1000),
    "agents' trees": trajectories,
    "duplicates": partial(rollouts, prompt=(500, 4000), reply=(0, 0), group=(1, 8)),
    "nothing shared": partial(rollouts, prompt=(1, 4096), reply=(0, 0), group=(1, 1)),
    "4,096 tokens, 3,584 shared": partial(rollouts, prompt=(3584, 3584), reply=(512, 512), group=(8, 8)),
    "4,096 tokens, none shared": partial(rollouts, prompt=(4096, 4096), reply=(0, 0), group=(1, 1)),
}


def prefixes_of(sequences):
    return sort_by_prefix(np.concatenate([np.zeros(0, np.int32), *sequences]), np.cumsum([0, *map(len, sequences)]))


def sorted_runs(prefixes, budget):
    passes, tokens = 1, 0
    for shared, length in zip(prefixes.shared.tolist(), prefixes.lengths.tolist(), strict=True):
        passes, tokens = (
            (passes + 1, length) if tokens + length - shared > budget else (passes, tokens + length - shared)
        )
    return passes


def trees():
    print("\nTree(8192), one step. Targets: tokens / distinct 1.2, slowest / mean 1.05, and 500 ms for 8,192 rollouts")
    for name, make in TREES.items():
        for count, ranks in ((512, 8), (8192, 64)):
            sequences = make(np.random.default_rng(0), count)
            source, whole = infeed.load(sequences), prefixes_of(sequences)
            job = partial(infeed.Loader, source, infeed.Tree(8192), per_step=count, shards=ranks)
            seconds, step = in_turns({"": job})[""], job().plan[0]
            tokens = [prefixes_of([sequences[at] for at in shard.ids[shard.ids >= 0]]).distinct for shard in step]
            loads, beside = np.reshape(tokens, (-1, ranks)).sum(axis=0), -(-sorted_runs(whole, 8192) // ranks)
            print(
                f"  {name}, {count:,} x {ranks}: {len(step) // ranks} passes ({beside} by sorting), tokens / distinct "
                f"{loads.sum() / whole.distinct:.3f}, slowest / mean {loads.max() / loads.mean():.3f}, "
                f"{spread([1000 * time for time in seconds])} ms",
                flush=True,
            )


def main():
    for part in (one_step, whole_epoch, constraints, trees):
        part()


if __name__ == "__main__":
    main()
