"""A source without a length, read in order."""

import copy
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from infeed.arrays.types import whole
from infeed.sources.measuring import Measuring
from infeed.sources.options import Options
from infeed.sources.sizes import are_computed, each_of
from infeed.store.credentials import hide_credentials

_ATOMS = frozenset({bool, bytes, complex, float, int, str, type(None)})


class Cursor:
    """One pass over a stream."""

    def __init__(self, iterator: Iterator[Any], stateful: Any, position: int) -> None:
        self._iterator, self._stateful, self.position = iterator, stateful, position

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        example = next(self._iterator)
        self.position += 1
        return example

    def state(self) -> Any:
        """What the iterable's own `state_dict` gives here. None unless it has one that is JSON."""
        if self._stateful is None or not self.position:
            return None
        state = self._stateful.state_dict()
        try:
            return json.loads(json.dumps(state))
        except (TypeError, ValueError):
            return None


def snapshot(value: Any) -> Any:
    """A copy of an example, since a generator may go on to fill the same dict or buffer with the next."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is dict:
        return {key: snapshot(entry) for key, entry in value.items()}
    if kind is list or kind is tuple:
        return kind(value if _ATOMS.issuperset(map(type, value)) else map(snapshot, value))
    if kind is memoryview or (kind is np.ndarray and not value.dtype.hasobject):
        return np.array(value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return value.clone()  # A deep copy would take all the storage that it is a slice of.
    with suppress(Exception):  # What cannot be copied, such as an open file, is no buffer either.
        return copy.deepcopy(value)
    return {key: snapshot(entry) for key, entry in value.items()} if isinstance(value, Mapping) else value


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class Stream:
    """Examples that are planned a window at a time. Made by `infeed.stream`.

    `dropped` and `truncated` count the examples lost to `oversize` and `remainder`, as far as loaders have read.
    """

    def __init__(self, factory: Any, window: int, options: Options) -> None:
        self._factory, self.window, self.options = factory, window, options
        self.dropped = self.truncated = 0
        self._last: tuple[Any, Any] = (None, None)  # the iterable last opened, and its state before that

    def __len__(self) -> int:
        raise TypeError("A stream has no known length. Count steps yourself, or use infeed.load for finite data.")

    def __bool__(self) -> bool:
        return True

    @property
    def is_one_shot(self) -> bool:
        """Whether it can be opened only once, as a generator can."""
        return isinstance(self._factory, Iterator) and not _is_stateful(self._factory)

    def put_back(self, examples: list[Any]) -> None:
        """Let a stream that `is_one_shot` be opened again, given all the examples that were read from it."""
        self._factory = chain(examples, self._factory)

    def open(self, epoch: int, position: int, state: Any) -> Cursor:
        """A cursor at `position`, given the iterable's own `state` there, and else at the start.

        Earlier cursors may move with it.
        """
        iterable = self._factory() if callable(self._factory) else self._factory
        last, first_state = self._last
        if iterable is not last:
            datasets = sys.modules.get("datasets")
            if datasets and isinstance(iterable, datasets.IterableDataset):
                first_state = {}  # Its state is that of its latest iteration, not of its next; this one is the start.
            else:
                first_state = copy.deepcopy(iterable.state_dict()) if _is_stateful(iterable) else None
            self._last = iterable, first_state
        elif first_state is not None:
            iterable.load_state_dict(copy.deepcopy(first_state))
        elif isinstance(iterable, Iterator):
            raise RuntimeError(
                "This stream's iterator has been used, and cannot start again. Give stream() a function that makes "
                "a new one each time."
            )
        if hasattr(iterable, "set_epoch"):
            iterable.set_epoch(epoch)
        iterator = None if _is_stateful(iterable) else iter(iterable)
        stateful: Any = iterable if iterator is None else iterator if _is_stateful(iterator) else None
        if stateful is None or state is None:
            position = 0
        else:
            stateful.load_state_dict(copy.deepcopy(state))
        return Cursor(iter(iterable) if iterator is None else iterator, stateful, position)


def stream(
    factory: Callable[[], Iterable[Any]] | Iterable[Any],
    *,
    window: int = 65536,
    dims: Mapping[str, str | Iterable[str]] | None = None,
    sizes: Any = None,
    margin: int | str | Mapping[str, int | str] | None = None,
    tokenizer: Any = None,
    eos: bool | None = None,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    fetch_urls: bool = False,
    classes: Sequence[str] | Mapping[str, int] | None = None,
    tokenize: str | Sequence[str] = (),
    columns: str | Sequence[str] | Mapping[str, str] | None = None,
    fixed: Iterable[str] = (),
    unplanned: str | Iterable[str] | Mapping[str, int | None] = (),
    optional: str | Iterable[str] = (),
) -> Stream:
    """A source for a `Loader` over an iterable, finite or endless. An example's id is its position in it.

    Args:
        factory: A function that returns the iterable, or one that can be iterated again and again. It must give
            the same examples in the same order on every rank. Its `set_epoch` and `state_dict` are used if present.
        window: How many examples are held, shuffled and planned together.
        sizes: As for `load`, but neither an array nor kept in a file.
        margin, dims, tokenizer, eos, chat_template, chat_template_kwargs, fetch_urls, classes, tokenize, columns,
            fixed, unplanned, optional: As for `load`.
    """
    if isinstance(factory, str | bytes | Mapping) or not (callable(factory) or hasattr(factory, "__iter__")):
        raise TypeError(
            "stream takes an iterable of examples or a function that makes one, not "
            f"{hide_credentials(repr(factory), factory):.80}. To read a path or a URL, use infeed.load."
        )
    if sizes is not None and not all(map(are_computed, each_of(sizes))):
        raise TypeError('The sizes of a stream come from its fields, as in sizes={"audio": "samples"}.')
    if any(isinstance(one, Measuring) and one.keep for one in each_of(sizes)):
        raise ValueError("A stream is measured as it is read, so its sizes cannot be kept. Leave out keep=.")
    return Stream(factory, whole("window", window), Options.parse(locals()))
