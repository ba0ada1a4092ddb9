"""A mixture for a command: reading one from arguments or a file."""

import json
import math
import tomllib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.cli.inputs import Subject, as_data, load_code, opened, paths, title_of
from infeed.sources.concat import order_of_dims
from infeed.sources.mixture import Mixture, mix
from infeed.sources.source import Source
from infeed.store.credentials import hide_credentials

_LARGEST_FILE = 1 << 20
_SAMPLE = 1 << 16  # sizes that the policies' defaults are chosen from
_NUMBER, _TEXTS = (int, float), (str, list)
# The keys of a file, with their types. The arguments of `load` may be given for all sources, or for one.
_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(["tokenizer", "chat_template", "format", "split", "on_error"], str),
    **dict.fromkeys(["eos", "each_turn"], bool),
    **dict.fromkeys(["chat_template_kwargs", "dims", "storage_options"], dict),
    **dict.fromkeys(["tokenize", "fixed", "optional"], _TEXTS),
    **dict.fromkeys(["columns", "unplanned"], (*_TEXTS, dict)),
    "separator": int,
    "classes": (list, dict),
    "margin": (int, str, dict),
    "sizes": (str, dict),
}
_OF_SOURCE = {"data": (*_TEXTS, dict), "weight": _NUMBER, **_OPTIONS}
_OF_FILE = {"sources": dict, "total": _NUMBER, "by": str, **_OPTIONS}
_KINDS = {str: "a text", bool: "true or false", dict: "a table", list: "a list", int: "a number"}


@dataclass
class _Description:
    sources: dict[str, tuple[Any, dict[str, Any]]]  # the data of each, and its own options
    weights: dict[str, float] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # of all sources, with `total` and `by`


def open_mixture(arguments: list[str], weights: list[str], options: dict[str, Any]) -> Subject:
    """`options`, which go over those that a file has for all sources, may have `total` and `by`."""
    data = paths(arguments)
    if isinstance(data, list):
        raise ValueError("A mixture is NAME=DATA for each source, as in web=web.jsonl code=code/, or one file.")
    given = _from_file(data) if isinstance(data, str) else _Description({n: (d, {}) for n, d in data.items()})
    for name, _, weight in (entry.rpartition("=") for entry in weights):
        given.weights[name] = number(f"--weight {name}={weight}", weight if name else "", "--weight web=0.7")
    options = given.options | options
    mixing = {key: options.pop(key) for key in ("total", "by") if key in options}
    sources, lines = {}, []
    for name, (entry, own) in given.sources.items():
        used = options | own
        try:
            sources[name] = opened(entry, used)
        except (ValueError, TypeError, OSError) as error:
            raise ValueError(f"In the source {name!r}: {error}") from None
        lines.append(f"    {name!r}: {load_code(entry, used)},")
    mixture = mix(sources, given.weights or None, **mixing)
    more = f", {given.weights!r}" * bool(given.weights) + "".join(f", {k}={v!r}" for k, v in mixing.items())
    sizes, dims = _sample(mixture, list(sources.values()))
    return Subject(title_of(arguments), sizes, dims, ("infeed.mix({", *lines, f"}}{more})"), mixture=mixture)


def number(what: str, text: str, example: str) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return int(value) if value.is_integer() else value
    raise ValueError(f"{hide_credentials(what):.80} needs a number, as in {example}.")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {twice[0]!r} occurs twice")
    return dict(pairs)


def _from_file(name: str) -> _Description:
    if (suffix := Path(name).suffix.lower()) not in (".toml", ".json") or "://" in name:
        raise ValueError("A mixture is NAME=DATA for each source, or a local file whose name ends in .toml or .json.")
    with Path(name).expanduser().open("rb") as file:
        if len(content := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
            raise ValueError(f"{name} is larger than the {_LARGEST_FILE:,} bytes of a mixture's file. Is it data?")
    try:
        found = (
            tomllib.loads(content.decode("utf-8-sig"))
            if suffix == ".toml"
            else json.loads(content, object_pairs_hook=_unique)
        )
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8, at byte {error.start}. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid {suffix[1:].upper()}: {error}. Mend it.") from None
    described = _Description({}, options=_checked(found, _OF_FILE, "sources", name))
    for source, entry in described.options.pop("sources").items():
        own = _checked(entry, _OF_SOURCE, "data", f"{name}, source {source!r},")
        if "weight" in own:
            described.weights[source] = own.pop("weight")
        described.sources[source] = as_data(own.pop("data")), own
    return described


def _checked(table: Any, types: dict[str, Any], needed: str, where: str) -> dict[str, Any]:
    """No message has a value, which may be a credential. A null is as good as no key."""
    table = {key: value for key, value in table.items() if value is not None} if isinstance(table, dict) else {}
    for key, value in table.items():
        if key not in types:
            (wanted,) = get_close_matches(key.lower(), types, 1) or ["one of " + ", ".join(types)]
            raise ValueError(f"{where} has the unknown key {hide_credentials(key)!r:.60}. Write {wanted}.")
        if type(value) not in (allowed := types[key] if isinstance(types[key], tuple) else (types[key],)):
            wanted = " or ".join(_KINDS[kind] for kind in allowed if kind in _KINDS)
            raise ValueError(f"{where} has {_KINDS.get(type(value), 'something else')} for {key!r}. Make it {wanted}.")
    if not table.get(needed):
        raise ValueError(f'{where} needs {needed!r}, as in: sources.web = {{data = "web.jsonl", weight = 0.7}}')
    return dict(table)


def _sample(mixture: Mixture, sources: list[Source]) -> tuple[Ints, tuple[str, ...]]:
    """Sizes in about the proportions of the mixture, with the largest of each source, and their dimensions."""
    counts = np.array([len(source) for source in sources], np.float64)
    if mixture.weights is not None:
        means = [max(1, source.summary.totals.sum()) / len(source) for source in sources]
        counts = mixture.shares_at(0) / (means if mixture.by == "tokens" else 1)
    parts = []
    for name, source, count in zip(mixture.names, sources, counts / counts.sum() * _SAMPLE, strict=True):
        head = np.arange(math.ceil(count)) % len(source)  # Neighbours are quick to read, wherever they lie.
        order = order_of_dims(source, sources[0], name, mixture.names[0])
        parts.append(np.vstack([source.sizes_of(head), source.summary.largest])[:, order])
    return np.concatenate(parts), sources[0].dims
