"""Values that are no array, as several columns that are: dicts, lists of lists of different lengths, sparse arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from infeed.arrays.sparse import as_sparse, is_scipy, is_sparse
from infeed.arrays.types import Array
from infeed.errors import Place, example_number
from infeed.store.binding import bind
from infeed.store.column import Column, Measured, Objects
from infeed.store.dimensions import ALWAYS_USED, INNER_MASK, KIN, SPARSE_PARTS, TARGETS, TOKENS, Dimensions
from infeed.store.from_python import is_untyped, measure_records
from infeed.store.jagged import is_mostly_jagged, padded_lists
from infeed.store.numbers import Numbers
from infeed.store.table import Field, Record, Table, Whole

_PROBES = 256  # examples that show what a column of objects holds

_Unfold: TypeAlias = Callable[[str, Array], dict[str, Measured]]  # a field's name and values -> its parts


def table_from_records(
    records: Sequence[Record],
    dimensions: Dimensions,
    *,
    place: Place = example_number,
    like: Mapping[str, Field] | None = None,
    borrow: bool = False,
) -> Table:
    """Copy `records` into columns. With `like` those are the fields, and there may be no records.

    A table that is used up before the records could change may `borrow` their large arrays.
    """
    return unfold_and_bind(measure_records(records, place, like, borrow), len(records), dimensions, place, like)[0]


def unfold_and_bind(
    measured: Mapping[str, Measured],
    count: int,
    dimensions: Dimensions,
    place: Place = example_number,
    like: Mapping[str, Field] | None = None,
) -> tuple[Table, Dimensions]:
    """The table, and `dimensions` with those of the columns that were made."""
    unfolding = _Unfolding(measured, count, dimensions, place, like)
    columns, wholes = unfolding.columns(measured)
    table = bind(columns, count, unfolding.dimensions, place, like)
    table.wholes = wholes
    return table, unfolding.dimensions


class _Unfolding:
    """Dicts and SciPy's matrices beside other lists pass as objects, unless an option names them."""

    def __init__(
        self,
        measured: Mapping[str, Measured],
        count: int,
        dimensions: Dimensions,
        place: Place,
        like: Mapping[str, Field] | None,
    ) -> None:
        self.dimensions, self._count, self._place, self._like = dimensions, count, place, like
        self._lists = [name for name, (_, shape) in measured.items() if shape and name != TARGETS]
        self._has_tokens = TOKENS in measured
        self._is_bare = not (self._lists or dimensions.sized or dimensions.count)  # with nothing else to size

    def columns(self, measured: Mapping[str, Measured]) -> tuple[dict[str, Measured], dict[str, Whole]]:
        columns: dict[str, Measured] = {}
        wholes = {}
        for name, found in measured.items():
            if not self._count or (unfold := self._way(name, found, measured)) is None:
                columns.setdefault(name, found)  # With `like`, a part comes as missing beside its whole.
                continue
            parts = unfold(name, values := _values(found, self._count))
            if not self._like and (taken := [part for part in parts if part != name and part in measured]):
                raise ValueError(f"The field {taken[0]!r} has the name of a part of {name!r}. Rename it: columns=.")
            wholes[name] = Whole(Column(Objects(len(values), values.take, None)), tuple(parts))
            columns |= parts
        return columns, wholes

    def _way(self, name: str, measured: Measured, beside: Mapping[str, Measured]) -> _Unfold | None:
        (column, shape), dimensions, mask = measured, self.dimensions, f"{name}{INNER_MASK}"
        if len(shape) > 1 and mask in beside and not ((faulty := beside[mask][0].faulty) and faulty.mask.all()):
            self._declare_inner(name)  # It was unfolded before it was stored.
            return None
        if like := self._like:
            if name in like:
                return self._jagged if mask in like else None
            if not any(str(part).startswith(f"{name}.") for part in like):
                return None
            return self._sparse if f"{name}.{SPARSE_PARTS[2]}" in like else self._entries
        is_nested = len(shape) > 1 or column.faulty
        if f"{self._lead(name) if is_nested else name}:1" in dimensions.unplanned:
            return self._jagged
        is_wanted = self._is_bare or dimensions.mentions(name)
        is_strict = not dimensions.lenient or dimensions.used.isdisjoint(self._lists)
        if (is_wanted or is_strict or name in ALWAYS_USED) and is_mostly_jagged(column, self._count):
            return self._jagged
        if shape or not isinstance(column.values, Objects) or column.values.blank is not None:
            return None
        rows = column.stored(np.arange(min(self._count, _PROBES)))
        seen = [value for value in column.values.take(rows) if not (value is None or is_untyped(value))]
        if seen and (is_sparse(seen[0]) or (is_wanted and is_scipy(seen[0]))):
            return self._sparse
        if dimensions.mentions(name) and seen and (isinstance(seen[0], Mapping) or _is_records(seen[0])):
            return self._entries
        return self._entries if self._is_bare and any(map(_has_list, seen)) else None

    def _lead(self, name: str) -> str:
        """The field whose dimensions this one has."""
        return TOKENS if name in KIN - self.dimensions.separate and self._has_tokens else name

    def _declare(self, axes: Mapping[tuple[str, int], str]) -> None:
        """Unless `dims` has."""
        declared = self.dimensions.declared
        self.dimensions = replace(self.dimensions, declared=declared | dict(axes) | declared)

    def _declare_inner(self, name: str) -> None:
        declared, mask = self.dimensions.declared, name + INNER_MASK
        lead = self._lead(name)
        outer = declared.get((name, 0)) or declared.get((lead, 0), lead)
        inner = declared.get((name, 1)) or declared.get((lead, 1), f"{lead}:1")
        self._declare({(name, 0): outer, (name, 1): inner, (mask, 0): outer, (mask, 1): inner})
        if inner == f"{lead}:1":
            self.dimensions = self.dimensions.without_planning(inner)

    def _jagged(self, name: str, values: Array) -> dict[str, Measured]:
        self._declare_inner(name)
        return padded_lists(name, values, self._place, self._like[name] if self._like else None)

    def _measured(self, name: str, values: Array, parts: Callable[[Any], Mapping[str, Any]]) -> dict[str, Measured]:
        """The fields that `parts` makes of each value."""
        records = []
        for index, value in enumerate(values):
            try:
                records.append({} if value is None else {f"{name}.{key}": part for key, part in parts(value).items()})
            except (TypeError, ValueError) as error:
                raise ValueError(f"{self._place(index)}: field {name!r} cannot be read. {error}") from None
        like = self._like and {part: field for part, field in self._like.items() if str(part).startswith(f"{name}.")}
        return measure_records(records, self._place, like)

    def _entries(self, name: str, values: Array) -> dict[str, Measured]:
        """A list of dicts is a dict of lists, which share a dimension. So do tokens and their kin."""
        listed = [value for value in values if isinstance(value, list | tuple)]
        keys = dict.fromkeys(key for value in listed if _is_records(value) for entry in value for key in entry)
        if self._like and not keys:
            keys = dict.fromkeys(key.removeprefix(f"{name}.") for key in self._like if key.startswith(f"{name}."))
        parts = self.columns(self._measured(name, values, partial(_as_mapping, keys)))[0]
        lists, tokens = [key for key, (_, shape) in parts.items() if shape], f"{name}.{TOKENS}"
        if listed:
            self._declare({(key, 0): name for key in lists})
        elif tokens in lists:
            kin = [key for key in lists if key.removeprefix(f"{name}.") in KIN - {"labels"}]
            self._declare({(key, 0): self.dimensions.declared.get((tokens, 0), tokens) for key in kin})
        self.dimensions = self.dimensions.picking(lists, lenient=False)
        return parts

    def _sparse(self, name: str, values: Array) -> dict[str, Measured]:
        """Their stored cells are a dimension, which is planned only if nothing else is."""
        *listed, dense_shape = (f"{name}.{part}" for part in SPARSE_PARTS)
        self._declare({(part, 0): name for part in listed})
        self.dimensions = replace(self.dimensions, fixed=self.dimensions.fixed | {dense_shape})
        if not (self._is_bare or name in (self.dimensions.names or self.dimensions.sized)):
            self.dimensions = self.dimensions.without_planning(name)
        return self._measured(name, values, lambda value: dict(zip(SPARSE_PARTS, as_sparse(value), strict=True)))


def _values(measured: Measured, count: int) -> Array:
    """What each example holds, as objects."""
    column, shape = measured
    rows, held = column.stored(np.arange(count)), column.as_held().values
    if isinstance(held, Objects):
        return held.take(rows)
    assert isinstance(held, Numbers)
    shapes = zip(*(np.broadcast_to(np.maximum(size, 0), count).tolist() for size in shape), strict=True)
    return np.fromiter((held.row(row).reshape(next(shapes, ())) for row in rows.tolist()), object, count)


def _is_records(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(entry, Mapping) for entry in value)


def _has_list(value: Any) -> bool:
    """Whether it is a dict with a list of numbers somewhere in it."""

    def is_list(entry: Any) -> bool:
        if isinstance(entry, list | tuple):
            return bool(entry) and (isinstance(entry[0], int | float | np.number) or is_list(entry[0]))
        return getattr(entry, "ndim", 0) > 0 or _has_list(entry)

    return isinstance(value, Mapping) and any(map(is_list, value.values()))


def _as_mapping(keys: Iterable[str], value: Any) -> Mapping[str, Any]:
    if _is_records(value):
        return {key: [entry.get(key) for entry in value] for key in keys}
    if not isinstance(value, Mapping):
        raise TypeError(f"It is {value!r:.40}, where other examples have a dict.")
    return value
