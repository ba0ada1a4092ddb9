"""A prepared corpus of several times the memory that is left for it. Linux only, and with no swap.

This takes all but 2 GiB of the machine's free memory for some minutes, so it runs only when asked for by name.
"""

import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from common import drain, in_new_process, memory_figure, private_megabytes, sizes_of, spread, tiled, token_table

import infeed

POLICY, CAP, COPIES = infeed.Buckets(16_384), 2 << 30, 64


def evict(files):
    os.sync()
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def gigabytes_read():
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512 / 1e9


def two_epochs(folder, capped, shuffle):
    drain(infeed.Loader(token_table(np.arange(100)), POLICY, shuffle=shuffle))  # Compile.
    evict(folder.glob("*.arrow"))
    ballast = np.ones(max(0, memory_figure("/proc/meminfo", "MemAvailable") - CAP) if capped else 0, np.uint8)
    print(f"With {ballast.nbytes / 2**30:.1f} GiB taken, leaving {CAP >> 30}" if capped else "With all the memory")
    print(f"  {shuffle=}")
    before, start, read = private_megabytes(), time.perf_counter(), gigabytes_read()
    source = infeed.load(folder)
    loader = infeed.Loader(source, POLICY, shuffle=shuffle)
    print(f"  opening and planning: {time.perf_counter() - start:.1f} s, {gigabytes_read() - read:.1f} GB read")
    for epoch in ("first", "second"):
        start, read = time.perf_counter(), gigabytes_read()
        added = [private_megabytes() - before for step, _ in enumerate(loader) if step % 2000 == 1000]
        rate = source.summary.totals.sum() / (time.perf_counter() - start) / 1e6
        quarters = [round(float(np.median(part))) for part in np.array_split(added, 4)]
        print(f"  {epoch} epoch: {rate:.1f}M tokens a second, {gigabytes_read() - read:.1f} GB read")
        print(f"    private MiB added: {spread(added)}; by quarter {quarters}", flush=True)


def main():
    table = token_table(np.minimum(tiled(sizes_of("medquad:sum"), 200_000), 4096))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "corpus")
        infeed.prepare(pa.concat_tables([table] * COPIES), folder)
        size = sum(path.stat().st_size for path in folder.iterdir())
        print(f"\nA prepared corpus of {size / 1e9:.1f} GB, from a cold page cache", flush=True)
        for capped, shuffle in ((False, True), (True, True), (True, "blocks")):
            in_new_process(two_epochs, folder, capped, shuffle)


if __name__ == "__main__":
    main()
