"""What `load` returns: examples, the size of each, and views of them."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, overload

import numpy as np

from infeed.arrays.padding import pad_and_stack
from infeed.arrays.types import Array, Ints
from infeed.errors import example_number
from infeed.readers.findings import Skipped
from infeed.sources.choosing import as_ids, held_out_ids
from infeed.sources.schema import End, Schema, Summary
from infeed.store.from_python import measure_records
from infeed.store.table import Record, Table
from infeed.store.unfolding import unfold_and_bind

_AT_ONCE = 256  # examples that iteration asks for
# The most in a block, where storage does not set them. Saved positions of a shuffle by blocks rest on these.
_BLOCK_CELLS, _BLOCK_EXAMPLES = 1 << 18, 1 << 12


class Source(ABC):
    """A sequence of examples, each a dict, with their sizes. Made by `infeed.load`.

    Its views copy no data, and their ids count from 0.
    """

    def __init__(self, schema: Schema, count: int) -> None:
        self.schema, self._count = schema, count

    # What each kind of source answers. `ids` are valid indices, and None stands for all.

    @abstractmethod
    def sizes_of(self, ids: Ints | None) -> Ints:
        """int32 `[m, k]`: the sizes to plan with. The caller must not change them."""

    @abstractmethod
    def columns_of(self, ids: Ints | None) -> Table:
        """The fields of `schema.fields`, left where they lie."""

    @abstractmethod
    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        """Whole examples, one at a time: as dicts, or if `raw` as the user's dataset returns them."""

    @abstractmethod
    def _digest(self) -> str: ...

    def specials_of(self, ids: Ints, where: End) -> Ints:
        """How many special tokens each example has there."""
        return np.full(len(ids), getattr(self.schema.text, where))

    def values_of(self, name: str, ids: Ints | None) -> Array:
        """A field without dimensions."""
        if name not in self.schema.fields and not self.schema.complete:
            examples = self._each(range(len(self)) if ids is None else ids.tolist())
            values = [_field_of(example, name) for example in examples]
            return np.array(values, object if any(isinstance(value, str | bytes) for value in values) else None)
        table = self.columns_of(ids)
        if _field_of(table.fields, name).ragged:
            raise ValueError(f"{name!r} varies in size, so it is no one array. Take it from the examples, or a Loader.")
        if not self.schema.dimensions.is_optional(name):
            return _as_array(table, name)
        found = _as_array(table.select(present := np.flatnonzero(table.present(name))), name)
        masked: Array = np.ma.MaskedArray(np.zeros((len(table), *found.shape[1:]), found.dtype), mask=True)
        masked[present] = found
        return masked

    # For data that is fed a window at a time. A source that is too large to open whole answers these without doing so.

    @cached_property
    def summary(self) -> Summary:
        sizes = self.sizes_of(None)
        return Summary(sizes.sum(axis=0, dtype=np.int64), sizes.max(axis=0, initial=0).astype(np.int64))

    @cached_property
    def block_starts(self) -> Ints:
        """Where each run of neighbouring examples starts, that is cheap to read together; last, where they end."""
        mean = 1 + int(self.summary.totals.sum()) // max(1, len(self))
        length = min(_BLOCK_EXAMPLES, max(1, _BLOCK_CELLS >> mean.bit_length()))
        return np.append(np.arange(0, len(self), length), len(self))

    def excerpt(self, ids: Ints) -> "Source":
        """As `select`, in time and memory that go with the number of `ids` and not with the source."""
        return self.select(ids)

    def expect(self, ids: Ints) -> None:  # noqa: B027
        """Start fetching these examples, which will be read in this order. Returns at once."""

    # What follows from that.

    @property
    def sizes(self) -> Ints:
        """int32 `[n]`, or `[n, k]` for several dimensions."""
        sizes = self.sizes_of(None).view()
        sizes.flags.writeable = False
        return sizes[:, 0] if sizes.shape[1] == 1 else sizes

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the dimensions, in the order of the columns of `sizes`."""
        dimensions = self.schema.dimensions
        if self.schema.complete:
            return dimensions.planned(self.columns_of(np.zeros(0, np.int64)).dims)
        if dimensions.names:
            return dimensions.names
        table, dimensions = unfold_and_bind(measure_records([self[0]], example_number), 1, dimensions)
        return dimensions.planned(table.dims)

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        """The `place` and `cause` of each record that `on_error="skip"` left out, up to 10,000."""
        return self.schema.skipped

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the data, the same in every process."""
        return self._digest()

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> "Source": ...
    def __getitem__(self, index: int | slice) -> "Record | Source":
        if isinstance(index, slice):
            return self.select(np.arange(*index.indices(len(self))))
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no example {index}: the source has {len(self)}.")
        (example,) = self.read([index % len(self)])
        return dict(example)

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    def _each(self, ids: range | list[int]) -> Iterator[Record]:
        """Quicker than iterating, as it reads ahead."""
        for first in range(0, len(ids), _AT_ONCE):
            some = list(ids[first : first + _AT_ONCE])
            yield from (example for _, example in zip(some, self.read(some), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        """Without what is worked out when first needed."""
        kind = type(self)
        return {
            key: value for key, value in vars(self).items() if not isinstance(getattr(kind, key, 0), cached_property)
        }

    def __repr__(self) -> str:
        return f"<Source of {len(self):,} examples>"

    def select(self, ids: Any) -> "Source":
        """The examples with these indices, in that order, or those that a mask of booleans marks."""
        from infeed.sources.views import Selection

        return Selection(self, as_ids(ids, len(self)))

    def filter(self, function: Callable[[Record], Any]) -> "Source":
        """The examples for which `function(example)` is true. Reads each once, now; `select` with a mask is quicker."""
        kept = np.zeros(len(self), bool)
        for index, example in enumerate(self._each(range(len(self)))):
            try:
                kept[index] = bool(function(example))
            except Exception as error:
                error.add_note(f"Raised by filter's function, for example {index}.")
                raise
        return self.select(kept)

    def split(self, held_out: float, *, seed: int = 0) -> "tuple[Source, Source]":
        """The rest, and a random share or count of the examples, both in the source's order.

        Which are held out depends on `len(self)` and the arguments alone, in every process and every release.
        """
        chosen = held_out_ids(len(self), held_out, seed)
        return self.select(~chosen), self.select(chosen)

    def group_by(self, name: str) -> "Source":
        """The same examples, for a Loader that puts only one value of this field in a shard: one task or language."""
        from infeed.sources.views import Constrained

        return Constrained(self, name, "group_by")

    def unique_by(self, name: str) -> "Source":
        """The same examples, for a Loader that puts no value of this field in a shard twice: no false negatives."""
        from infeed.sources.views import Constrained

        return Constrained(self, name, "unique_by")

    def column(self, name: str) -> Array:
        """A field of scalars, or of one shape, as an array. Of stored data, no other field is read."""
        return self.values_of(name, None)

    def assign(self, **fields: Any) -> "Source":
        """With more fields, or others in place of those of the same name. Each has a value for every example."""
        from infeed.sources.views import assigned

        return assigned(self, fields)


def _as_array(table: Table, name: str) -> Array:
    return table.objects(name)[0] if table.fields[name].dtype.hasobject else pad_and_stack(table.ragged(name), ())


def _field_of(fields: Any, name: str) -> Any:
    if name not in fields:
        raise ValueError(f"There is no field {name!r}: the fields are {list(fields)}.")
    return fields[name]
