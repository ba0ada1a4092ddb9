"""Reading prepared data from a store that adds 50 ms to every request: bytes, requests and waiting."""

import os
import tempfile
import time
from pathlib import Path

import fsspec
import numpy as np
from common import drain, in_new_process, sizes_of, tiled, token_table
from fsspec.implementations.local import LocalFileSystem

import infeed

DELAY, RATE, SECONDS, TOKENS = 0.05, 2e6, 15, 200_000_000
POLICY = infeed.Pack(8192, rows=4, oversize="split")


class Slow(LocalFileSystem):
    protocol, fetched = "slow", []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("slow://"))

    def cat_file(self, path, start=None, end=None):
        time.sleep(DELAY)
        self.fetched.append(len(content := super().cat_file(path, start, end)))
        return content


def loader(folder, ranks, prefix="slow://", count=True):
    """With an empty cache."""
    os.environ["INFEED_CACHE"] = tempfile.mkdtemp(dir=folder.parent)
    fsspec.register_implementation("slow", Slow, clobber=True)
    Slow.fetched.clear()
    shards = infeed.Shards(rank=ranks // 3, world_size=ranks)
    return infeed.Loader(
        infeed.load(f"{prefix}{folder}"), POLICY, collate=infeed.CausalLM(count=count), shards=shards, shuffle="blocks"
    )


def share(folder, count):
    drain(loader(folder, 64, count=count))
    own = sum(path.stat().st_size for path in folder.glob("*.arrow")) / 64
    print(
        f"  one rank of 64, {count=}, an epoch: {sum(Slow.fetched) / own:.3f} times its share, in "
        f"{len(Slow.fetched):,} requests"
    )


def waiting(folder, ranks, prefix):
    start = time.perf_counter()
    next(batches := iter(loader(folder, ranks, prefix)))
    first, waited = time.perf_counter(), 0.0
    while time.perf_counter() < first + SECONDS:
        time.sleep(POLICY.rows * 8192 / RATE)
        asked = time.perf_counter()
        if next(batches, None) is None:
            break
        waited += time.perf_counter() - asked
    took = time.perf_counter() - first
    print(
        f"  one rank of {ranks} at 2M tokens a second, {'remote' if prefix else 'local'}: the first batch after "
        f"{first - start:.1f} s, then waits {waited / took:.2%} of {took:.0f} s, with {len(Slow.fetched):,} requests"
    )


def measure(folder):
    for count in (True, False):  # This compiles, too.
        share(folder, count)
    for ranks, prefix in ((1, ""), (1, "slow://"), (8, "slow://")):
        waiting(folder, ranks, prefix)


def main():
    for name in ("medquad:sum", "kyoto:1"):
        sizes = sizes_of(name)
        with tempfile.TemporaryDirectory() as scratch:
            folder = infeed.prepare(token_table(tiled(sizes, int(TOKENS / np.mean(sizes)))), Path(scratch, "corpus"))
            print(f"\n{TOKENS:,} tokens with the lengths of {name} (mean {np.mean(sizes):.0f})", flush=True)
            in_new_process(measure, folder)


if __name__ == "__main__":
    main()
