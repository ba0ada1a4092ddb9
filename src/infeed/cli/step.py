"""`infeed step`: the documents of one step of a run, from a state that it saved."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import infeed
from infeed.cli.inputs import tokenizer_of
from infeed.cli.passages import Passage, Row
from infeed.cli.show import Shown, collate_for
from infeed.cli.terminal import print_line
from infeed.feed.loader import Loader
from infeed.feed.state import STATE_FILE, VERSION, SavedState, checked_version, read_state
from infeed.sources.mixture import STRIDE, Mixture, example_name, mix
from infeed.sources.source import Source
from infeed.store.dimensions import TOKENS
from infeed.text.hugging_face import open_tokenizer

_IN_PYTHON = "In Python, make the run's own Loader, load the state, and read loader.plan[step]."
_POLICIES = "Buckets", "Dynamic", "Fixed", "Pack", "Tree"


class Document(NamedTuple):
    """The part of one that a step has. The lists have a number for each dimension."""

    shard: int
    row: int
    id: int  # as `with_ids` gives it
    offset: list[int]
    size: list[int]


def saved_state(path: Path) -> dict[str, Any]:
    """From a file of JSON, or a trainer's checkpoint that has one."""
    path = path / STATE_FILE if path.is_dir() else path
    try:
        state: dict[str, Any] = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise ValueError(f"{path} is not JSON. Write the state with json.dump(loader.state_dict(), file).") from None
    if checked_version(state) != VERSION or not read_state(state).settings:
        raise ValueError(f"{path} is of an earlier release, and does not say how its run was planned. {_IN_PYTHON}")
    return state


def _loader_of(data: Source | Mixture, saved: SavedState) -> Loader:
    settings = dict(saved.settings or {})
    (name, arguments), mixing, filler = settings.pop("policy"), settings.pop("mix", None), settings.pop("filler")
    if name not in _POLICIES:
        raise ValueError(f"The run has a policy of its own, {name!r:.80}. {_IN_PYTHON}")
    if isinstance(data, Mixture) and mixing and saved.shares:
        if odd := sorted(data.sources.keys() ^ saved.shares.keys()):
            raise ValueError(f"The run's sources are {list(saved.shares)}, and these differ in {odd}. Give those.")
        weights = dict(zip(saved.shares, mixing["weights"], strict=True)) if mixing["weights"] else data.weights
        data = mix({name: data.sources[name] for name in saved.shares}, weights, total=mixing["total"], by=mixing["by"])
    first = next(iter(data.sources.values())) if isinstance(data, Mixture) else data
    assert isinstance(first, Source)
    if all(one.order and one.order.group for one in map(saved.sources.__getitem__, saved.shares or [""])):
        settings["shuffle"] = "blocks"
    collate = collate_for(first) if filler else list
    return Loader(data, getattr(infeed, name)(**arguments), collate=collate, prefetch=0, **settings)


def resumed(data: Source | Mixture, state: dict[str, Any]) -> Loader:
    """Raises unless the state goes on as its run did, since other settings would name other documents."""
    loader = _loader_of(data, saved := read_state(state))
    loader.load_state_dict(state)
    again = read_state(loader.state_dict())
    if (saved.window and saved.window.fingerprint) != (again.window and again.window.fingerprint) or (
        saved.window is None and saved.shares != again.shares
    ):
        raise ValueError(
            "With this data the state gives other steps than its run had. Give the data as the run loaded it. If the "
            f"run had cost=, a function for its weights, or a collate that changes the plan: {_IN_PYTHON}"
        )
    return loader


def _documents(loader: Loader, step: int, shard: int | None) -> list[Document]:
    try:
        shards = loader.plan[step]
    except IndexError as error:
        raise ValueError(f"The state is in epoch {loader.epoch}, which has no step {step:,}. {error}") from None
    if shard is not None and not 0 <= shard < len(shards):
        raise ValueError(f"--shard is {shard}, but those of the step are numbered from 0 to {len(shards) - 1:,}.")
    return [
        Document(number, row, int(one.ids[row, slot]), one.offsets[row, slot].tolist(), one.sizes[row, slot].tolist())
        for number in (range(len(shards)) if shard is None else [shard])
        for one in [shards[number]]
        for row, slot in np.argwhere(one.ids >= 0).tolist()
    ]


def print_step(loader: Loader, step: int | None, shard: int | None, options: dict[str, Any], as_json: bool) -> None:
    data, documents = loader.source, _documents(loader, loader.steps_done if step is None else step, shard)
    names = data.names if isinstance(data, Mixture) else ()
    sources: list[Any] = list(data.sources.values()) if isinstance(data, Mixture) else [data]
    if as_json:
        named = [{"source": names[one.id // STRIDE], "id": one.id % STRIDE} if names else {} for one in documents]
        print(json.dumps([one._asdict() | own for one, own in zip(documents, named, strict=True)]))
        return
    tokenizer = tokenizer_of(options) or next(filter(None, (one.schema.text.tokenizer for one in sources)), None)
    if tokenizer is None or any(len(one.dims) > 1 or TOKENS not in one.schema.fields for one in sources):
        for one in documents:
            parts = ", ".join(f"{at:,} to {at + size:,}" for at, size in zip(one.offset, one.size, strict=True))
            print_line(f"Shard {one.shard}, row {one.row}: {example_name(one.id, names)}, {parts}")
        return
    ids, tokens = np.unique([one.id for one in documents]), dict[int, Any]()
    for number, source in enumerate(sources):
        if len(own := ids[ids // STRIDE == number]):
            examples = source.fetch(own % STRIDE).read(list(range(len(own))))
            tokens |= {id: np.asarray(example[TOKENS]) for id, example in zip(own.tolist(), examples, strict=True)}
    rows = []
    for (shard, row), held in groupby(documents, lambda one: one[:2]):
        passages = []
        for segment, (*_, id, (start,), (size,)) in enumerate(held, 1):
            part, after = tokens[id][start : start + size], len(tokens[id]) - start - size
            passages.append(Passage(part, None, segment, example_name(id, names), start, after))
        rows.append(Row(row, TOKENS, passages, shard))
    Shown(rows, open_tokenizer(tokenizer)).print()
