"""What the benchmarks share: the corpora's sizes, and timing in turns."""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa


def data_folder():
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(f"Usage: python {sys.argv[0]} DATA_FOLDER. docs/performance.md lists the files that it must hold.")
    return Path(sys.argv[1])


def sizes_of(name):
    """One-dimensional sizes for a name such as "kyoto:1" or "medquad:sum", and all columns for a plain name."""
    name, _, column = name.partition(":")
    if name == "wikipedia_bert512":
        return np.repeat(*np.loadtxt(data_folder() / f"{name}.hist.csv", np.int32, delimiter=",", skiprows=1).T)
    sizes = np.load(data_folder() / f"{name}.sizes.npy")
    return sizes if not column else sizes.sum(axis=1, dtype=np.int32) if column == "sum" else sizes[:, int(column)]


def tiled(sizes, count):
    return np.resize(sizes, (count, *sizes.shape[1:]))


def lists_of(sizes, values):
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(sizes)), values)


def token_table(sizes):
    """Real lengths with random int32 ids, whose values do not matter to speed."""
    return pa.table({"input_ids": lists_of(sizes, np.random.default_rng(0).integers(1, 50_000, sizes.sum(), np.int32))})


def drain(iterable):
    """Returns when the last item came. tf.data then idles for up to as long again, before it reports the end."""
    last = None
    for _ in iterable:
        last = time.perf_counter()
    return last


def in_turns(jobs, rounds=5):
    """Seconds for each job: after a warm-up, they take turns, so that a noisy machine slows all alike.

    A job that returns a float, as `drain` does, is timed up to that moment.
    """
    seconds = {name: [] for name in jobs}
    for _ in range(1 + rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            result = job()
            seconds[name].append((result if isinstance(result, float) else time.perf_counter()) - start)
            del result  # Freeing it is no part of the next job.
    return {name: times[1:] for name, times in seconds.items()}


def repeat(job, calls):
    for _ in range(calls):
        job()


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def spread(values):
    """The median, with the least and the most."""
    digits = 0 if statistics.median(values) >= 100 else 1 if statistics.median(values) >= 10 else 2
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def compare_rates(title, jobs, rounds=5):
    """`jobs` maps names to `(amount of work, function)`. The first is the one that the others are compared with."""
    seconds = in_turns({name: job for name, (_, job) in jobs.items()}, rounds)
    rates = {name: [jobs[name][0] / time for time in times] for name, times in seconds.items()}
    ours = statistics.median(next(iter(rates.values())))
    print(f"\n{title}")
    for name, values in rates.items():
        print(f"  {name:<52}{spread(values):>30}   first / this: {ours / statistics.median(values):.2f}", flush=True)


def memory_figure(path, name):
    """The bytes on one line of a file of /proc. Linux only."""
    return 1024 * int(next(line for line in Path(path).read_text().splitlines() if line.startswith(name)).split()[1])


def private_megabytes():
    return memory_figure("/proc/self/status", "RssAnon") / 2**20
