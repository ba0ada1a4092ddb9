"""Prepared data at scale: a billion examples, 2,000 sources, and the state of a large plan. Linux only."""

import json
import os
import resource
import shutil
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
from common import in_new_process, private_megabytes, sizes_of, tiled, token_table

import infeed

FOLDERS, EXAMPLES, SOURCES, WHOLE = 100, 10_000_000, 2000, 40_000_000
RANK = infeed.Shards(rank=3, world_size=64)


def linked(folder, count):
    """Folders that share their files, and so take no room."""
    return [shutil.copytree(folder, f"{folder}-{i}", copy_function=os.link) for i in range(count)]


def timed(job):
    start, cpu = time.perf_counter(), time.process_time()
    return job(), f"{time.perf_counter() - start:.3f} s ({time.process_time() - cpu:.3f} s of CPU)"


def report(title, open_data, policy, steps=200, **options):
    def begun(state=None):
        loader = infeed.Loader(open_data(), policy, collate=infeed.CausalLM(), **options)
        if state:
            loader.load_state_dict(state)
        next(batches := iter(loader))
        return loader, batches

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    small = infeed.mix({"a": token_table(np.arange(1, 4000) % 50)})
    for data in (small, token_table(np.arange(1, 4000) % 50)):  # Compile.
        next(iter(infeed.Loader(data, policy, collate=infeed.CausalLM(), **options)))
    print(f"\n{title}")
    (loader, batches), took = timed(begun)
    print(f"  loading and the first batch: {took}")
    _, took = timed(lambda: sum(1 for _ in islice(batches, steps)))
    print(f"  {steps} more batches: {took}, with {private_megabytes():,.0f} MiB of private memory in all")
    state, took = timed(loader.state_dict)
    print(f"  state_dict: {took}, {len(json.dumps(state)) / 1000:,.0f} kB of JSON")
    loader.close()
    print(f"  loading again, restoring and a batch: {timed(lambda: begun(state))[1]}", flush=True)


def billion(folders):
    title = f"{FOLDERS * EXAMPLES:,} examples in {FOLDERS} folders, as one rank of 64"
    report(title, lambda: infeed.concat(folders), infeed.Pack(512), shards=RANK)


def mixture(folders):
    title = f"A mixture of {SOURCES:,} folders, with at most 1,024 open files"
    report(title, lambda: infeed.mix({Path(folder).name: folder for folder in folders}), infeed.Pack(2048))


def whole(folders):
    report(f"{WHOLE:,} examples, planned whole", lambda: infeed.concat(folders[: WHOLE // EXAMPLES]), infeed.Pack(512))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        short = 1 + tiled(sizes_of("kyoto:1"), EXAMPLES) // 8
        large = linked(infeed.prepare(token_table(short), Path(scratch, "large")), FOLDERS)
        few = np.minimum(sizes_of("medquad:sum")[:500], 2048)
        small = linked(infeed.prepare(token_table(few), Path(scratch, "small")), SOURCES)
        for job, folders in ((billion, large), (mixture, small), (whole, large)):
            in_new_process(job, folders)


if __name__ == "__main__":
    main()
