"""The time and memory of large plans."""

import statistics
import tracemalloc
from functools import partial

import lightbinpack
import numpy as np
from common import compare_rates, in_turns, repeat, sizes_of, spread, tiled

import infeed

POLICIES = [infeed.Fixed(32), infeed.Dynamic(16_384), infeed.Buckets(16_384), infeed.Pack(512, rows=32)]


def bytes_per_example(sizes, policy):
    """What planning allocates beside `sizes`: at its peak, and for as long as the plan is kept."""
    tracemalloc.start()
    plan = infeed.plan(sizes, policy)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del plan
    return peak / len(sizes), kept / len(sizes)


def main():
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
