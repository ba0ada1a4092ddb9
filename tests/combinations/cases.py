"""Random combinations of all features, each made from a seed. A new option gets a line in `Data` or `Run`.

Every token is `document * SPAN + position + 1` in the field `OWN`, which alone says what a batch holds. In `input_ids`,
neighbouring documents start alike.
"""

import json
import random
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from corpora import OnDemand, megatron

import infeed

SPAN = 128  # more than the longest document
PER_SOURCE = 10_000  # between the documents of two sources
LONGEST = 100
OWN = "token_type_ids"  # Any field would do that has an entry for each token.
HOLDERS = ["list", "table", "file", "prepared", "remote", "tokens", "indexed tokens", "on demand", "declared", "stream"]
VIEWS = ["none", "none", "select", "slice", "filter", "concat", "assign", "without"]


def attention_cost(length):
    return length + length * length / 64


def is_marked(token):
    """Whether the data's labels or mask make it a target."""
    return token % 3 != 0


def tokens_of(document, size):
    return list(range(document * SPAN + 1, document * SPAN + size + 1))


def as_input(tokens):
    """The `input_ids` of an array of tokens: four documents in a row share a prefix, and padding stays."""
    documents, positions = np.divmod(np.asarray(tokens) - 1, SPAN)
    is_shared = (documents >= 0) & (positions < documents // 4 % 5 * 8)
    return tokens - is_shared * (documents % 4) * SPAN


def task_of(document):
    return document % 3


def keys_of(document):
    return {"key": document // 2 % 37, "other_key": document % 41}


@dataclass(frozen=True)
class Part:
    """One source."""

    number: int
    holder: str
    view: str
    sizes: tuple[int, ...]
    weight: int

    @property
    def name(self):
        return "abc"[self.number]

    @property
    def documents(self):
        """Those that the view has, by id, each with its size."""
        chosen = range(len(self.sizes))
        if self.view == "select":
            chosen = [i * 7 % len(chosen) for i in chosen if i % 5] if len(chosen) % 7 else chosen[::-1]
        elif self.view == "slice":
            chosen = chosen[3::2]
        elif self.view in ("filter", "without"):
            chosen = [i for i in chosen if i % 4]
        return {self.number * PER_SOURCE + i: self.sizes[i] for i in chosen}


@dataclass(frozen=True)
class Data:
    """What a Loader is given."""

    parts: tuple[Part, ...]
    is_mixture: bool
    by: str
    total: int | None
    marks: str | None  # the field that says what is learnt
    group_by: bool
    unique_by: tuple[str, ...]
    window: int

    @classmethod
    def drawn(cls, rng):
        is_mixture, parts = rng.random() < 0.4, []
        for number in range(rng.randint(2, 3) if is_mixture else 1):
            holder, scale = rng.choice(HOLDERS), rng.choice([6, 15, 30])
            sizes = tuple(min(LONGEST, 1 + int(rng.expovariate(1 / scale))) for _ in range(rng.randint(90, 260)))
            parts.append(
                Part(number, holder, "none" if holder == "stream" else rng.choice(VIEWS), sizes, rng.randint(1, 4))
            )
        by, has_stream = rng.choice(["tokens", "examples"]), any(part.holder == "stream" for part in parts)
        total = rng.randint(300, 700) * (12 if by == "tokens" else 1) if has_stream or rng.random() < 0.6 else None
        group_by, unique_by = (not has_stream and rng.random() < 0.2 for _ in range(2))
        rules = group_by, ("key", "other_key")[: rng.randint(1, 2) * unique_by]
        marks = rng.choice([None, None, "labels", "loss_mask"])
        return cls(tuple(parts), is_mixture, by, total, marks, *rules, rng.choice([40, 100, 1000]))

    @property
    def has_stream(self):
        return any(part.holder == "stream" for part in self.parts)

    def _record(self, document, size):
        tokens = tokens_of(document, size)
        ids = as_input(tokens).tolist()
        record = {
            "input_ids": ids,
            OWN: tokens,
            "document": document,
            "task": task_of(document),
            **keys_of(document),
        }
        if self.marks == "labels":
            record["labels"] = np.where(is_marked(np.array(tokens)), ids, -100).tolist()
        elif self.marks:
            record["loss_mask"] = [int(is_marked(token)) for token in tokens]
        return record

    def _held(self, records, holder, path):
        if holder == "table":
            return infeed.load(pa.Table.from_pylist(records))
        if holder == "file":
            path.with_suffix(".jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
            return infeed.load(path.with_suffix(".jsonl"))
        if holder in ("prepared", "remote"):
            folder = infeed.prepare(infeed.load(records), path)
            return infeed.load(folder if holder == "prepared" else f"local://{folder}")
        if holder.endswith("tokens"):
            ids = [record["input_ids"] for record in records]
            np.concatenate(ids).astype("<i4").tofile(tokens := path.with_suffix(".bin"))
            path.with_suffix(".idx").write_bytes(megatron(ids, "<i4", 4))
            data = tokens if holder == "tokens" else infeed.prepare(f"local://{tokens}", path, copy=False)
            others = [name for name in records[0] if name != "input_ids"]
            return infeed.load(data).assign(**{name: [record[name] for record in records] for name in others})
        if holder == "declared":
            return infeed.load(OnDemand(records), sizes=[len(record["input_ids"]) for record in records])
        return infeed.load(OnDemand(records) if holder == "on demand" else records)

    def _source(self, part, folder):
        first = part.number * PER_SOURCE
        records = [self._record(first + i, size) for i, size in enumerate(part.sizes)]
        if part.holder == "stream":
            return infeed.stream(records, window=self.window)
        if part.view == "concat":
            source = infeed.concat([self._held(records[:50], part.holder, folder / part.name), records[50:]])
        else:
            source = self._held(records, part.holder, folder / part.name)
        if part.view == "select":
            source = source.select([document - first for document in part.documents])
        elif part.view == "slice":
            source = source[3::2]
        elif part.view == "filter":
            source = source.filter(lambda example: (example["document"] - first) % 4)
        elif part.view == "without":
            source = source.without(range(0, len(source), 4))
        elif part.view == "assign":
            source = source.assign(task=np.array([record["task"] for record in records]))
        source = source.group_by("task") if self.group_by else source
        return source.unique_by(self.unique_by) if self.unique_by else source

    def opened(self, folder):
        sources = {part.name: self._source(part, folder) for part in self.parts}
        if not self.is_mixture:
            return sources["a"]
        return infeed.mix(sources, {part.name: part.weight for part in self.parts}, total=self.total, by=self.by)


def copied(example, rng):
    return dict(example)


def as_lists(examples):
    return [[int(token) for token in example[OWN]] for example in examples]


@dataclass(frozen=True)
class Run:
    """The arguments of the Loaders of all ranks."""

    policy: str
    oversize: str
    keep: str
    limit: int  # of an example's length
    rows: int  # of that length, in a shard
    cost: bool
    collate: str
    per_step: int | None
    shuffle: bool | str
    remainder: str
    seed: int
    ranks: int
    accumulation: int
    workers: int
    processes: bool
    prefetch: int
    transform: bool
    multiple_of: int
    count: bool
    by_totals: bool  # whether it goes by totals where it can, as one with much data does
    keep_fields: tuple[str, ...] = (OWN,)

    @classmethod
    def drawn(cls, rng):
        oversize, workers = rng.choice(["error", "drop", "truncate", "split"]), rng.choice([0, 0, 0, 2])
        policy = rng.choice(["Fixed", "Dynamic", "Buckets", "Pack", "Pack", "Tree", "Tree"])
        if by_totals := rng.random() < 0.2:
            policy, oversize = "Pack", "split"
        return cls(
            policy=policy,
            oversize=oversize,
            keep=rng.choice(["start", "end"]) if oversize == "truncate" else "start",
            limit=104 if oversize == "error" else rng.choice([24, 40]),
            rows=rng.randint(1, 4),
            cost=rng.random() < 0.3 and policy != "Tree",
            collate=rng.choice(["Arrays", "Arrays", "CausalLM", "CausalLM", "flat", "function"]),
            per_step=rng.choice([None, *[17, 40] * 8] if policy == "Tree" else [None, None, None, 17, 40]),
            shuffle=rng.choice([True, False, "blocks"]),
            remainder=rng.choice(["pad", "pad", "drop"]),
            seed=rng.randrange(1000),
            ranks=rng.randint(1, 3),
            accumulation=rng.randint(1, 2),
            workers=workers,
            processes=bool(workers) and rng.random() < 0.04,
            prefetch=rng.choice([0, 2]),
            transform=rng.random() < 0.15,
            multiple_of=rng.choice([1, 1, 2, 8]),
            count=rng.random() < 0.7,
            by_totals=by_totals,
        )

    def changed(self, rng):
        """Other settings for a resumed run, which wants the same tokens."""
        kept = {name: getattr(self, name) for name in ("oversize", "keep", "limit", "collate")}
        return replace(Run.drawn(rng), processes=False, **kept)

    @property
    def shards(self):
        return self.ranks * self.accumulation

    def cost_of(self, length):
        return attention_cost(length) if self.cost else length

    @property
    def budget(self):
        return int(self.rows * self.cost_of(self.limit)) + 1

    def _policy(self):
        cutting, cost = {"oversize": self.oversize, "keep": self.keep}, attention_cost if self.cost else None
        if self.policy == "Pack":
            return infeed.Pack(self.limit, self.rows, cost=cost, multiple_of=self.multiple_of, **cutting)
        if self.policy == "Fixed":
            return infeed.Fixed(self.rows, max_length=self.limit, **cutting)
        if self.policy == "Tree":
            return infeed.Tree(self.budget, max_length=self.limit, **cutting)
        if self.policy == "Dynamic":
            return infeed.Dynamic(self.budget, cost=cost, max_length=self.limit, **cutting)
        return infeed.Buckets(self.budget, shapes=3, cost=cost, max_length=self.limit, **cutting)

    def loader(self, data, rank):
        collates = {
            "Arrays": infeed.Arrays(),
            "CausalLM": infeed.CausalLM(segment_ids=True, keep=self.keep_fields, count=self.count),
            "flat": infeed.CausalLM(flat=True, keep=self.keep_fields, count=self.count),
            "function": as_lists,
        }
        passed_on = ("per_step", "shuffle", "remainder", "seed", "workers", "processes", "prefetch")
        return infeed.Loader(
            data,
            self._policy(),
            collate=collates[self.collate],
            transform=copied if self.transform else None,
            shards=infeed.Shards(self.shards, rank=rank, world_size=self.ranks),
            **{name: getattr(self, name) for name in passed_on},
        )


def drawn(seed):
    """The data, a run, a run that resumes it under other settings, and how far into its epoch that is."""
    rng = random.Random(seed)
    data, run = Data.drawn(rng), Run.drawn(rng)
    return data, run, run.changed(rng), rng.random()
