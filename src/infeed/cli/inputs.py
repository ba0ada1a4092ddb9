"""From a command's arguments to its data: anything that `load` takes, bare sizes, or a histogram."""

import glob
import os
import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.planning.sizes import MAX_SIZE, as_sizes
from infeed.readers.delimited import SHEETS, text_cells
from infeed.readers.formats import format_of
from infeed.readers.records import KNOWN_NAMES
from infeed.readers.reporting import no_examples
from infeed.sources.load import load
from infeed.sources.mixture import Mixture
from infeed.sources.prepared import find_prepared
from infeed.sources.source import Source
from infeed.store.credentials import hide_credentials
from infeed.store.dimensions import KIN, TOKENS
from infeed.store.urls import is_url
from infeed.text.hugging_face import open_tokenizer
from infeed.text.tokenizer import Tokenizer

_MOST_IN_HISTOGRAM = 500_000_000  # A plan takes memory for each example.
_NUMBER = re.compile(r"\s*[0-9]+(\.00?|(\.[0-9]+)?[eE]\+?[0-9]+)?\s*")  # not "1.000", which may be a thousand
_LENGTHS, _COUNTS = ("length", "len", "size"), ("count", "frequency")


@dataclass(frozen=True)
class Subject:
    """What is planned."""

    name: str
    sizes: Ints  # [n, k]; of a mixture, a sample
    dims: tuple[str, ...]
    code: tuple[str, ...] = ()  # the lines of Python that load it, unless it is sizes only
    source: Source | None = None
    mixture: Mixture | None = None


@dataclass(frozen=True)
class _Verbatim:
    """A path or glob that cannot be taken for a text, and keeps the slashes that `Path` would drop."""

    text: str

    def __fspath__(self) -> str:
        return self.text

    __str__ = __fspath__


def paths(arguments: list[str]) -> Any:
    """What to pass to `load`: a path, a list of them, or a dict of aligned files."""
    fields: dict[str, list[str]] = {}
    for argument in arguments:
        name, equals, path = argument.partition("=")
        is_aligned = equals and name.isidentifier() and not glob.glob(argument) and not os.path.exists(argument)
        fields.setdefault(name if is_aligned else "", []).append(path if is_aligned else argument)
    if "" in fields and len(fields) > 1:
        raise ValueError(
            f"Give every aligned file a field, as in FIELD={_safe(fields[''][0])}, or give none of them one."
        )
    found = {name: as_data(given[0] if len(given) == 1 else given) for name, given in fields.items()}
    return found.get("", found)


def as_data(given: Any) -> Any:
    """Paths, globs and URLs as `load` takes them."""
    if isinstance(given, dict):
        return {name: as_data(entry) for name, entry in given.items()}
    return [one if is_url(one) else _Verbatim(str(one)) for one in given] if isinstance(given, list) else given


def title_of(arguments: list[str]) -> str:
    return str(_safe(arguments[0])) + (f" and {len(arguments) - 1} more" if arguments[1:] else "")


def open_subject(arguments: list[str], options: dict[str, Any]) -> Subject:
    data, name = paths(arguments), title_of(arguments)
    if isinstance(data, str) and not is_url(data) and (sizes := _bare_sizes(Path(data), options)) is not None:
        if not len(sizes):
            raise no_examples(name)
        dims = ("size",) if sizes.shape[1] == 1 else tuple(f"size_{d}" for d in range(sizes.shape[1]))
        return Subject(name, sizes, dims)
    source = opened(data, options)
    return Subject(name, as_sizes(source.sizes), source.dims, (load_code(data, options),), source)


def _for_load(data: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Prepared data is tokenised already. Its tokenizer serves only to tell what its ids mean."""
    if "tokenizer" in options and find_prepared(data, options.get("storage_options")):
        return {name: value for name, value in options.items() if name != "tokenizer"}
    return options


def opened(data: Any, options: dict[str, Any]) -> Source:
    source = load(data, **(used := _for_load(data, options)))
    source.schema.check_fixed()
    text = source.schema.text
    if used is not options and text.vocabulary not in (None, open_tokenizer(options["tokenizer"]).vocabulary):
        raise ValueError(
            f"{_safe(data)} was prepared with another tokenizer, {text.tokenizer}. Give that one, or none."
        )
    return source


def tokenizer_of(options: dict[str, Any]) -> Tokenizer | None:
    return open_tokenizer(options["tokenizer"]) if "tokenizer" in options else None


def suits_causal_lm(source: Source) -> bool:
    """Whether `CausalLM` can take it. A label for each example is a classifier's."""
    fields = source.schema.fields
    is_language = len(source.dims) == 1 and TOKENS in fields and not source.schema.objection
    return is_language and all(
        fields[name].axes == source.dims for name in fields.keys() & {TOKENS, *KIN} - {"offset_mapping"}
    )


def load_code(data: Any, options: dict[str, Any]) -> str:
    """The call of `load`, with a variable in place of what may hold credentials."""
    used = _for_load(data, options).items()
    given = (f"{name}={name if name == 'storage_options' else repr(value)}" for name, value in used)
    return f"infeed.load({', '.join([repr(_safe(data)), *given])})"


def _safe(data: Any) -> Any:
    """As texts, without the credentials of URLs."""
    if isinstance(data, dict):
        return {name: _safe(entry) for name, entry in data.items()}
    if isinstance(data, list):
        return list(map(_safe, data))
    return hide_credentials(str(data))


def _bare_sizes(path: Path, options: dict[str, Any]) -> Ints | None:
    if path.suffix.lower() == ".npy" and "separator" not in options:
        if options:
            remedy = "Leave that out, or if they are token ids, add --separator."
            raise ValueError(f"{path} holds sizes only, so {', '.join(options)} cannot apply. {remedy}")
        return _saved_sizes(path)
    format = options.get("format") or format_of(path)
    if format in SHEETS and path.is_file() and options.keys() <= {"format"}:
        return _histogram(path, format)
    return None


def _saved_sizes(path: Path) -> Ints:
    try:
        saved = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, SyntaxError, OverflowError, TokenError) as error:
        raise ValueError(f"{path} is not an array of numbers ({error!s:.100}). Write it with numpy.save.") from None
    try:
        return as_sizes(saved)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _histogram(file: Path, format: str) -> Ints | None:
    """The sizes in a sheet with a column of lengths, and perhaps one of counts. None for any other sheet."""
    parts = text_cells(file, format, KNOWN_NAMES | {*_LENGTHS, *_COUNTS})
    if (first := next(parts, None)) is None:
        return None
    found = list(first.columns)
    length, count = (next((name for name in names if name in found), "") for names in (_LENGTHS, _COUNTS))
    if not length or not KNOWN_NAMES.isdisjoint(found):
        return None
    if not count and len(found) > 1:
        raise ValueError(f"{file} has the columns {found}. A histogram has length and count: rename them.")
    columns: dict[str, list[int]] = {name: [] for name in (length, count) if name}
    for records in chain([first], parts):
        for name, numbers in columns.items():
            for index, cell in enumerate(records.values(name)):
                if not _NUMBER.fullmatch(cell) or float(cell) > MAX_SIZE or float(cell) % 1:
                    raise ValueError(
                        f"{records.place(index)}: {name} is {cell!r:.40}. Write a whole number from 0 to "
                        f"{MAX_SIZE}, without separators."
                    )
                numbers.append(int(float(cell)))
    if (total := sum(columns.get(count, []))) > _MOST_IN_HISTOGRAM:
        raise ValueError(
            f"{file} counts {total:,} examples, more than the limit of {_MOST_IN_HISTOGRAM:,} for a histogram. "
            "Divide the counts by a common factor, which hardly changes the fill."
        )
    return np.repeat(np.array(columns[length], np.int32), columns.get(count, 1))[:, None]
