"""`prepare` beside `datasets.map` for pairs and for chats, at ten times the data, and reopened.

    python benchmarks/prepare.py DATA_FOLDER [--repeats 3] [--only pairs|chats|workers]

Each run is a new process, timed after its imports and with its tokenizer loaded. Private memory is sampled from
/proc, so this needs Linux.
"""

import argparse
import gzip
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

from common import in_new_process, private_megabytes, spread

import infeed

TOKENIZER = "openai-community/gpt2"
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def timed(work):
    """The seconds that `work` takes, on the clock and on all cores, and the peak private memory meanwhile."""
    samples, done = [private_megabytes()], threading.Event()

    def sample():
        while not done.wait(0.02):
            samples.append(private_megabytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    start, used = time.perf_counter(), time.process_time()
    try:
        work()
        return {"seconds": time.perf_counter() - start, "cpu": time.process_time() - used, "memory": max(samples)}
    finally:
        done.set()
        sampler.join()


def open_tokenizer(name):
    if name == "bytes":
        return name
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, model_max_length=10**9)


def with_infeed(path, name):
    tokenizer, prepare, load = open_tokenizer(name), infeed.prepare, infeed.load
    _ = load([[1]]).fingerprint  # loads the kernels
    with tempfile.TemporaryDirectory() as folder:
        result = timed(lambda: prepare(path, folder, tokenizer=tokenizer))
        reopening = timed(lambda: load(folder).fingerprint)["seconds"]
        tokens = int(load(folder).sizes.sum(dtype="int64"))
    return {**result, "reopening": reopening, "tokens": tokens}


def with_datasets(path, name):
    """The same ids and response starts, as int32. Reading the file into Arrow is not counted against it."""
    import datasets

    datasets.disable_progress_bars()
    tokenizer = open_tokenizer(name)
    features = datasets.Features(input_ids=datasets.List(datasets.Value("int32")), start=datasets.Value("int32"))

    def encode(batch):
        prompts, responses = (
            tokenizer(batch[field], add_special_tokens=False, return_attention_mask=False)["input_ids"]
            for field in ("prompt", "response")
        )
        return {"input_ids": [p + r for p, r in zip(prompts, responses, strict=True)], "start": list(map(len, prompts))}

    with tempfile.TemporaryDirectory() as folder:
        dataset, made = datasets.Dataset.from_json(str(path), cache_dir=folder), []
        options = {"batched": True, "remove_columns": dataset.column_names, "features": features}
        result = timed(lambda: made.append(dataset.map(encode, **options)))
        tokens = sum(len(chunk.flatten()) for chunk in made[0].data["input_ids"].chunks)
    return {**result, "tokens": tokens}


def chats_with_datasets(path, name, batched):
    """The same ids on every core, without targets: the template has no markers for them."""
    import datasets

    datasets.disable_progress_bars()
    tokenizer = open_tokenizer(name)
    features = datasets.Features(input_ids=datasets.List(datasets.Value("int32")))

    def encode(rows):
        return {"input_ids": tokenizer.apply_chat_template(rows["messages"], return_dict=False)}

    with tempfile.TemporaryDirectory() as folder:
        dataset, made = datasets.Dataset.from_json(str(path), cache_dir=folder), []
        options = {"batched": batched, "remove_columns": dataset.column_names, "features": features}
        result = timed(lambda: made.append(dataset.map(encode, num_proc=len(os.sched_getaffinity(0)), **options)))
        tokens = sum(len(chunk.flatten()) for chunk in made[0].data["input_ids"].chunks)
    return {**result, "tokens": tokens}


def alternate(runs, repeats):
    """Make each run in turn, `repeats` times over, so that all meet the same noise."""
    results = [[] for _ in runs]
    for _ in range(repeats):
        for found, run in zip(results, runs, strict=True):
            found.append(in_new_process(*run))
    return [{key: [result[key] for result in found] for key in found[0]} for found in results]


def show(label, result):
    figures = f"{spread(result['seconds'])} s, CPU {spread(result['cpu'])} s, {spread(result['memory'])} MiB"
    print(f"  {label:<14}{result['tokens'][0]:>13,} tokens, {figures}", flush=True)


def ratio(values, others):
    return statistics.median(values) / statistics.median(others)


def chats(options):
    """CPU time and memory leave out other processes, so only the clock is compared."""
    content = gzip.decompress((options.data / "oasst1.jsonl.gz").read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        for copies in options.copies:
            (path := Path(folder, f"{copies}.jsonl")).write_bytes(content * copies)
            print(f"oasst1 x {copies} with {CHAT_TOKENIZER}: median (least to most) of {options.repeats} runs")
            peers = [(chats_with_datasets, path, CHAT_TOKENIZER, batched) for batched in (False, True)]
            results = alternate([(with_infeed, path, CHAT_TOKENIZER), *peers], options.repeats)
            for label, result in zip(["prepare", "datasets.map", "batched map"], results, strict=True):
                times = ratio(result["seconds"], results[0]["seconds"])
                print(
                    f"  {label:<14}{result['tokens'][0]:>13,} tokens, {spread(result['seconds'])} s, {times:.2f} times"
                )


def pairs(options):
    content = gzip.decompress((options.data / "medquad.jsonl.gz").read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        once, tenfold = Path(folder, "once.jsonl"), Path(folder, "tenfold.jsonl")
        once.write_bytes(content)
        tenfold.write_bytes(content * 10)

        print(f"medquad with {TOKENIZER}: median (least to most) of {options.repeats} runs")
        ours, theirs = alternate([(with_infeed, once, TOKENIZER), (with_datasets, once, TOKENIZER)], options.repeats)
        show("prepare", ours)
        show("datasets.map", theirs)
        speed, thrift = (ratio(theirs[key], ours[key]) for key in ("seconds", "cpu"))
        print(f"  prepare is {speed:.2f} times as fast, and {thrift:.2f} times by CPU time")
        share = ratio(ours["reopening"], ours["seconds"])
        print(f"  reopening takes {spread([1e3 * s for s in ours['reopening']])} ms, {share:.2%} of preparing")

        print(f"Ten times the data, with {options.scale_tokenizer}")
        runs = [(with_infeed, path, options.scale_tokenizer) for path in (once, tenfold)]
        small, large = alternate(runs, options.repeats)
        show("once", small)
        show("tenfold", large)
        time_ratio, memory_ratio = (ratio(large[key], small[key]) for key in ("seconds", "memory"))
        print(f"  time grows {time_ratio:.1f} times, peak private memory {memory_ratio:.2f} times")
        print(f"  reopening the larger takes {ratio(large['reopening'], large['seconds']):.2%} of preparing it")


def shared_out(files, name):
    """Also the CPU time of the workers, and the bytes of the folder."""
    tokenizer, prepare = open_tokenizer(name), infeed.prepare
    with tempfile.TemporaryDirectory() as folder:
        result = timed(lambda: prepare(files, folder, tokenizer=tokenizer))
        stored = sum(path.stat().st_size for path in Path(folder).iterdir())
        return result | {
            "workers": sum(os.times()[2:4]),
            "stored": stored / infeed.load(folder).sizes.sum(dtype="int64"),
        }


def workers(options):
    content = gzip.decompress((options.data / "medquad.jsonl.gz").read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        for number in range(10):
            Path(folder, f"{number}.jsonl").write_bytes(content)
        print(f"Ten files of medquad, {10 * len(content) / 1e6:.0f} MB, in local processes, once")
        for name in (TOKENIZER, "bytes"):
            run = in_new_process(shared_out, folder, name)
            print(
                f"  {name}: {run['seconds']:.1f} s, of whose CPU time the caller has "
                f"{run['cpu'] / (run['cpu'] + run['workers']):.1%}; {run['stored']:.2f} bytes a token"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds medquad.jsonl.gz and oasst1.jsonl.gz")
    parser.add_argument("--only", choices=["pairs", "chats", "workers"])
    parser.add_argument("--copies", type=int, nargs="+", default=[1], help="of oasst1, a comparison for each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale-tokenizer", default="bytes", help=f"for the tenfold run; {TOKENIZER} takes minutes")
    options = parser.parse_args()
    for part in (pairs, chats, workers):
        if options.only in (None, part.__name__):
            part(options)


if __name__ == "__main__":
    main()
