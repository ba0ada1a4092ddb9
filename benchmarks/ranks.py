"""One rank of 64 and of 4,096 on five remote sources, and the length of a run of a trillion tokens. Linux only.

A source is one prepared folder whose manifest lists the same files many times, under other names.
"""

import os
import tempfile
import time
import warnings
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import fsspec
import numpy as np
from common import in_new_process, memory_figure, private_megabytes, sizes_of, tiled, token_table
from fsspec.implementations.local import LocalFileSystem

import infeed
from infeed.sources.prepare import block_size
from infeed.store.manifest import read_manifest, sealed

STORED, TOTAL, STEPS = 128_000_000, 160_000_000_000, 4000
WEIGHTS = {"a": 0.4, "b": 0.25, "c": 0.2, "d": 0.1, "e": 0.05}
POLICY = infeed.Pack(8192, oversize="split")


class Counted(LocalFileSystem):
    """`counted://folder@SOURCE/COPY@NAME` is `folder/NAME`, and the manifest there is `folder/SOURCE.json`."""

    protocol, fetched = "counted", []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("counted://"))

    def cat_file(self, path, start=None, end=None):
        folder, name = os.path.split(path)
        folder, _, source = folder.partition("@")
        content = super().cat_file(f"{folder}/{name.rpartition('@')[2].replace('infeed', source)}", start, end)
        self.fetched.append((Path(name).suffix, len(content)))
        return content


def write_sources(sizes, folder, total):
    """With the blocks and shards that a folder of their apparent size would get, from files of 256 MB."""
    block = block_size(2 * total // len(WEIGHTS))
    with patch("infeed.sources.prepare.block_size", lambda _: block), patch("infeed.readers.input._SPANS", 1):
        infeed.prepare(token_table(tiled(sizes, int(STORED / sizes.mean()))), folder)
    for name, weight in WEIGHTS.items():
        manifest, copies = read_manifest(folder / "infeed.json"), round(weight * total / STORED)
        for key in ("parts", "indexes"):
            manifest[key] = [one | {"file": f"{n}@{one['file']}"} for n in range(copies) for one in manifest[key]]
        manifest["examples"] *= copies
        manifest["binding"]["totals"] = [copies * total for total in manifest["binding"]["totals"]]
        (folder / f"{name}.json").write_bytes(sealed(manifest))


def loader_of(folder, ranks, total):
    """With an empty cache."""
    os.environ["INFEED_CACHE"] = tempfile.mkdtemp(dir=folder.parent)
    fsspec.register_implementation("counted", Counted, clobber=True)
    Counted.fetched.clear()
    mixture = infeed.mix({name: f"counted://{folder}@{name}" for name in WEIGHTS}, WEIGHTS, total=total)
    shards = infeed.Shards(rank=ranks // 3, world_size=ranks)
    return infeed.Loader(mixture, POLICY, collate=infeed.CausalLM(count=False), shards=shards)


def compile_kernels():
    small = infeed.mix({"a": token_table(np.arange(1, 4000) % 50)}, total=10**8)
    with warnings.catch_warnings(action="ignore"):
        next(iter(infeed.Loader(small, POLICY, collate=infeed.CausalLM(count=False), shuffle="blocks")))


def one_rank(folder, ranks, total, is_whole=False):
    compile_kernels()
    start = time.perf_counter()
    next(batches := iter(loader := loader_of(folder, ranks, total)))
    first, used, memory, steps = time.perf_counter() - start, time.process_time(), 0, 0
    for steps, _ in enumerate(islice(batches, None if is_whole else STEPS), 1):
        memory = max(memory, private_megabytes()) if steps % 50 == 0 else memory
    used, stats = (time.process_time() - used) / steps, loader.stats()
    print(
        f"  one rank of {ranks:,}: first batch {first:.1f} s; {steps:,} steps at {1e3 * used:.2f} ms of CPU; "
        f"{memory:.0f} MiB private, {memory_figure('/proc/self/status', 'VmHWM') / 2**20:.0f} at most in all; "
        f"fill {stats['fill']:.4f}"
    )
    if is_whole:
        kinds = {kind: sum(n for one, n in Counted.fetched if one == kind) for kind in (".arrow", ".index", ".json")}
        share = sum(path.stat().st_size for path in folder.glob("*.arrow")) * TOTAL / STORED / ranks
        each = ", ".join(f"{kind} {size / share:.3f}" for kind, size in kinds.items())
        print(f"  it fetches {sum(kinds.values()) / share:.3f} times its share of the part files: {each}")
    return used


def any_step(folder, lengths):
    warnings.filterwarnings("ignore", "An epoch will repeat")
    compile_kernels()
    start, loader = time.perf_counter(), loader_of(folder, 4096, 10**12)
    loader.seek(loader.step_count * 3 // 4)
    next(iter(loader))
    print(f"  {10**12:,} tokens: loading, the length, a jump and a batch take {time.perf_counter() - start:.1f} s")
    loader, cut, fitting = loader_of(folder, 64, TOTAL), set(), set()
    for shard in (shard for step in range(1000, 1040) for shard in loader.plan[step]):
        ids, sizes = shard.ids[shard.ids >= 0], shard.sizes[shard.ids >= 0][:, 0]
        whole = lengths[loader.source.origin(ids)[1] % len(lengths)]
        fitting.update(ids[whole <= POLICY.length].tolist())
        cut.update(ids[(whole <= POLICY.length) & (sizes < whole)].tolist())
    print(f"  {len(cut) / len(fitting):.2%} of {len(fitting):,} documents that fit a row are cut", flush=True)


def main():
    for name in ("kyoto_articles", "kyoto:1"):
        with tempfile.TemporaryDirectory() as scratch:
            write_sources(sizes := np.maximum(sizes_of(name), 1), folder := Path(scratch, "corpus"), TOTAL)
            print(f"\n{TOTAL:,} tokens in five sources, with the lengths of {name} (mean {sizes.mean():.0f})")
            few, many = (in_new_process(one_rank, folder, ranks, TOTAL, ranks > 64) for ranks in (64, 4096))
            print(f"  CPU a step at 4,096 ranks over that at 64: {many / few:.2f}", flush=True)
            in_new_process(any_step, folder, tiled(sizes, int(STORED / sizes.mean())))
    with tempfile.TemporaryDirectory() as scratch:
        write_sources(np.maximum(sizes_of("kyoto_articles"), 1), folder := Path(scratch, "corpus"), 10**13)
        listed = sum((folder / f"{name}.json").stat().st_size for name in WEIGHTS)
        print(f"\n{10**13:,} tokens with the lengths of kyoto_articles, in manifests of {listed / 1e6:.0f} MB")
        in_new_process(one_rank, folder, 4096, 10**13)


if __name__ == "__main__":
    main()
