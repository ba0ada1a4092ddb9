"""From 40 million Megatron documents to the first batch, beside megatron-core. Linux only.

The documents have kyoto's lengths. Each run is a new process, whose time includes the imports, except torch.
"""

import struct
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
from common import in_new_process, private_megabytes, sizes_of, spread, tiled
from mixtures import LENGTH, ROWS, Megatron

DOCUMENTS = 40_000_000


def write(prefix):
    sizes = tiled(1 + sizes_of("kyoto:1"), DOCUMENTS).astype("<i4")
    with Path(f"{prefix}.idx").open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, DOCUMENTS, DOCUMENTS + 1))
        for array in (sizes, 2 * (np.cumsum(sizes, dtype="<i8") - sizes), np.arange(DOCUMENTS + 1, dtype="<i8")):
            array.tofile(file)
    np.resize(np.arange(10, 50_000, dtype="<u2"), sizes.sum()).tofile(f"{prefix}.bin")
    return int(sizes.sum())


def with_infeed(prefix, _):
    import infeed

    policy = infeed.Pack(LENGTH, ROWS, oversize="split")
    return iter(infeed.Loader(infeed.load(prefix), policy, collate=infeed.CausalLM(), to="torch"))


def with_megatron(prefix, tokens):
    return Megatron().read([prefix], None, tokens)


def measure(opened, *arguments):
    warnings.simplefilter("ignore")
    samples, done = [private_megabytes()], threading.Event()

    def sample():
        while not done.wait(0.02):
            samples.append(private_megabytes())

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    next(batches := opened(*arguments))  # noqa: F841
    seconds = time.perf_counter() - start
    done.set()
    return seconds, max(*samples, private_megabytes()) - samples[0]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        tokens = in_new_process(write, prefix := f"{scratch}/corpus")
        in_new_process(measure, with_infeed, prefix, tokens)  # Compile.
        kinds = {"infeed": with_infeed, "megatron-core": with_megatron}
        runs = [[in_new_process(measure, opened, prefix, tokens) for opened in kinds.values()] for _ in range(3)]
        print(f"{DOCUMENTS:,} documents, {tokens:,} tokens")
        for name, own in zip(kinds, zip(*runs, strict=True), strict=True):
            seconds, memory = zip(*own, strict=True)
            print(f"  {name:<14}first batch after {spread(seconds)} s, with {spread(memory)} MiB more private memory")


if __name__ == "__main__":
    main()
