"""The time and memory of large plans."""

import statistics
import tracemalloc
from functools import partial

import lightbinpack
import numpy as np
from common import compare_rates, in_turns, repeat, sizes_of, spread, tiled

import infeed

POLICIES = [infeed.Fixed(32), infeed.Dynamic(16_384), infeed.Buckets(16_384), infeed.Pack(512, rows=32)]


def bytes_per_example(sizes, policy, shards=1):
    """What planning allocates beside `sizes`: at its peak, and for as long as the plan is kept."""
    tracemalloc.start()
    plan = infeed.plan(sizes, policy, shards=shards)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del plan
    return peak / len(sizes), kept / len(sizes)


def attention(size):
    return size + size * size / 4096


def long_and_wide():
    print("\nLong rows and wide steps: seconds, and megabytes allocated at the peak")
    articles, answers = sizes_of("kyoto_articles"), sizes_of("medquad:sum")
    cases = [("200,000 of 16", np.full(200_000, 16), infeed.Pack(2**20), 1)]
    for name, sizes in (("kyoto_articles", articles), ("medquad", answers)):
        cases += [(f"1M of {name}", tiled(sizes, 1_000_000), infeed.Pack(2**power), 1) for power in (16, 20)]
        balanced = (infeed.Pack(8192, rows, cost=attention, oversize="truncate") for rows in (1, 4))
        cases += [(f"100,000 of {name}", tiled(sizes, 100_000), policy, 1024) for policy in balanced]
    for name, sizes, policy, shards in cases:
        job = partial(infeed.plan, sizes, policy, shards=shards)
        seconds, report = in_turns({"": job}, rounds=3)[""], job().report()
        peak = bytes_per_example(sizes, policy, shards)[0] * len(sizes) / 2**20
        figures = f"{spread(seconds)}, {peak:.0f} MB, slowest / mean {report.imbalance:.3f}"
        print(f"  {name}, {shards} shard(s) of {policy.rows} x {policy.length}: {figures}", flush=True)


def main():
    long_and_wide()
    rng = np.random.default_rng(0)
    sizes = rng.permutation(sizes_of("wikipedia_bert512"))
    listed, millions = sizes.tolist(), len(sizes) / 1e6
    jobs = {
        "infeed, Pack(512), shuffled": (millions, lambda: infeed.plan(sizes, infeed.Pack(512))),
        "Generator.permutation": (millions, lambda: rng.permutation(len(sizes))),
        "lightbinpack, obfd": (millions, lambda: lightbinpack.pack(listed, 512, strategy="obfd")),
    }
    compare_rates("Packing the 16.3M Wikipedia sizes: million examples a second", jobs, rounds=3)
    print("\nPlans of 10M and 100M Wikipedia sizes: seconds, and bytes an example")
    small, large = tiled(sizes, 10_000_000), tiled(sizes, 100_000_000)
    for policy in POLICIES:
        # Ten small plans a turn, so that both sizes meet as much of the machine's noise. Nine of them get memory that
        # was just in use, as does the second large plan. The first may get pages that a virtual machine has given up.
        tens, first, again = in_turns(
            {
                "small": partial(repeat, partial(infeed.plan, small, policy), 10),
                "large": partial(repeat, partial(infeed.plan, large, policy), 1),
                "large again": partial(repeat, partial(infeed.plan, large, policy), 1),
            }
        ).values()
        few, (peak, kept) = [seconds / 10 for seconds in tens], bytes_per_example(large, policy)
        print(f"  {policy}: peak {peak:.1f}, kept {kept:.1f}\n    10M: {spread(few)}")
        for name, many in (("100M", again), ("100M, in memory that lay idle", first)):
            ratio = statistics.median(many) / statistics.median(few)
            print(f"    {name}: {spread(many)}, {ratio:.1f} times", flush=True)


if __name__ == "__main__":
    main()
