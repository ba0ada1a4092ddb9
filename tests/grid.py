"""Digests of the batches that a grid of sources, policies, collates and shards gives.

`fixtures/batch_digests.json` holds what the released code gave. A case is added by running this file on that code.
"""

import itertools
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

import infeed
from infeed import Arrays, Buckets, CausalLM, Dynamic, Fixed, Graphs, Pack, Seq2Seq, Shards

SIZES = [1 + (i * i * 7 + i) % 41 for i in range(150)]
IDS = [{"input_ids": list(range(i, i + n)), "label": i, "name": f"é{i}"} for i, n in enumerate(SIZES)]
LABELLED = [{"input_ids": e["input_ids"], "labels": [t if t % 3 else -100 for t in e["input_ids"]]} for e in IDS]
PAIRS = [{"prompt": "q" * (n // 3), "response": "a" * (n - n // 3), "label": i} for i, n in enumerate(SIZES)]
CHATS = [
    {"messages": [{"role": role, "content": "x" * (n // 8)} for role in ["user", "assistant"] * (1 + n % 2)]}
    for n in SIZES
]
TRANSLATIONS = [{"source": e["input_ids"], "target": e["input_ids"][::2]} for e in IDS]
RINGS = [{"x": [[0.5, i] for i in range(n)], "edges": [[i, (i + 1) % n] for i in range(n)], "y": n} for n in SIZES]


class OnDemand:
    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        return self.examples[index]


HOLDERS = {
    "list": lambda rows, folder, **options: infeed.load(rows, **options),
    "table": lambda rows, folder, **options: infeed.load(pa.Table.from_pylist(rows), **options),
    "prepared": lambda rows, folder, **options: infeed.load(
        infeed.prepare(pa.Table.from_pylist(rows), folder, **options)
    ),
    "on demand": lambda rows, folder, **options: infeed.load(OnDemand(rows), **options),
    "stream": lambda rows, folder, **options: infeed.stream(rows, window=64, **options),
}
BYTES = {"tokenizer": "bytes"}
JOBS = {  # the examples, load's options, the collates, and what becomes of examples over 32
    "ids": (IDS, {}, [Arrays(), Arrays(pad=-1, side="left"), CausalLM(segment_ids=True, keep="label")], "split"),
    "labels": (LABELLED, {}, [CausalLM(), CausalLM("last")], "truncate"),
    "pairs": (PAIRS, BYTES, [Arrays(), CausalLM(), CausalLM("all")], "split"),
    "chats": (CHATS, BYTES, [CausalLM(), CausalLM("last")], "truncate"),
    "translations": (TRANSLATIONS, {}, [Seq2Seq(decoder_start=2)], "truncate"),
    "graphs": (RINGS, {}, [Graphs(), Graphs("pyg")], "drop"),
}
SHARDS = [None, Shards(4, rank=1, world_size=2), Shards(devices=2, stack=True)]


def renumbered(example, rng):
    """Returns a new dict, with only the fields that it knows."""
    known = ("input_ids", "labels", "label", "source", "target", "x", "edges", "y")
    return {name: example[name] for name in known if name in example} | {"noise": rng.random()}


def digest_of(source, policy, collate, shards, transform):
    """Covers an epoch, its fingerprint, the start of the next, and that epoch's rest under another seed."""
    hasher = xxhash.xxh3_64()
    loader, resumed = (
        infeed.Loader(source, policy, collate=collate, shards=shards, transform=transform, seed=seed) for seed in (0, 1)
    )
    items = [*loader.with_ids(), *itertools.islice(loader.with_ids(), 4)]
    hasher.update(loader.state_dict()["source"].encode())
    resumed.load_state_dict(loader.state_dict())
    for ids, item in [*items, *resumed.with_ids()]:
        for key, value in [("ids", ids), *item.items()]:
            array = np.asarray(value)
            hasher.update(f"{key} {array.dtype} {array.shape} {array.tolist()}".encode())
    return hasher.hexdigest()


def digests(holder, job, folder):
    rows, options, collates, oversize = JOBS[job]
    limits = {"max_length": 32, "oversize": oversize}
    pack = Pack((32, 32) if job in ("translations", "graphs") else 32, 3, oversize=oversize)
    policies = [Fixed(5, **limits), Dynamic(160, **limits), Buckets(160, 3, **limits), pack]
    source, found = HOLDERS[holder](rows, folder, **options), {}
    for turn, (policy, collate, shards) in enumerate(itertools.product(policies, collates, SHARDS)):
        joined = shards is SHARDS[2]
        if (isinstance(policy, Pack) and isinstance(collate, Seq2Seq)) or (
            joined and (isinstance(policy, Dynamic) or collate == Graphs("pyg"))
        ):
            continue
        with warnings.catch_warnings(action="ignore"):
            digest = digest_of(source, policy, collate, shards, renumbered if turn % 2 else None)
        found.setdefault(type(policy).__name__, []).append(digest)
    return {name: xxhash.xxh3_64_hexdigest("".join(parts).encode()) for name, parts in found.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        cases = itertools.product(HOLDERS, JOBS)
        print(json.dumps({f"{h}/{j}": digests(h, j, Path(root, h, j)) for h, j in cases}, indent=1))
