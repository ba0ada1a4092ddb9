"""The Loader in a training loop: waiting, memory, many ranks, and restoring."""

import itertools
import time

import numpy as np
import pyarrow as pa
from common import compare_rates, drain, in_turns, private_megabytes, sizes_of, spread, tiled, token_table

import infeed

POLICY = infeed.Buckets(16_384)


def waiting(source):
    def spin(seconds):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            pass

    print("\nPercent of the time that a consumer of 10 ms a step waits, over 400 steps from a cold iterator")
    for name, work in (("that sleeps", time.sleep), ("that holds the GIL", spin)):
        shares = []
        for seed in range(5):
            loader, busy, waited = infeed.Loader(source, POLICY, to="torch", seed=seed), 0, 0
            start, items = time.perf_counter(), iter(loader)
            for _ in range(400):
                asked = time.perf_counter()
                item = next(items)
                got = time.perf_counter()
                work(0.01)
                waited, busy = waited + got - asked, busy + time.perf_counter() - got
                del item
            loader.close()
            total = time.perf_counter() - start
            shares.append(100 * np.array([waited, total - busy]) / total)
        waits, all_in = np.transpose(shares)
        print(f"  {name}: {spread(waits)}; with freeing its tensors and closing the loader, {spread(all_in)}")


def memory(source):
    loader, megabytes = infeed.Loader(source, POLICY), []
    for _ in range(10):
        drain(loader)
        megabytes.append(round(private_megabytes()))
    print(f"\nPrivate megabytes after each of ten epochs: {megabytes}")


def many_ranks():
    table = token_table(tiled(sizes_of("kyoto:1"), 100_000))
    source = infeed.load(pa.concat_tables([table] * 400))  # 40M examples, sharing their memory

    def first_items(world_size):
        loader = infeed.Loader(source, POLICY, shards=infeed.Shards(rank=3, world_size=world_size))
        return 80, lambda: (loader.seek(0), drain(itertools.islice(loader, 80)))

    compare_rates("One rank's items a second", {f"{size} shards": first_items(size) for size in (8, 1024)}, rounds=15)


def restoring(source):
    loader, states = infeed.Loader(source, POLICY), {}
    for step in (1, len(loader) // 2, len(loader) - 1):
        loader.seek(step)
        states[step] = loader.state_dict()
    print("\nMilliseconds to restore and get an item")
    jobs = {
        step: lambda state=state: (loader.load_state_dict(state), next(iter(loader))) for step, state in states.items()
    }
    for step, seconds in in_turns(jobs).items():
        print(f"  at step {step:,}: {spread(np.array(seconds) * 1e3)}")


def main():
    sizes = np.minimum(tiled(sizes_of("medquad:sum"), 200_000), 4096)
    source = infeed.load(token_table(sizes))
    drain(infeed.Loader(source, POLICY, to="torch"))  # Compile.
    waiting(source)
    memory(source)
    restoring(source)
    many_ranks()


if __name__ == "__main__":
    main()
