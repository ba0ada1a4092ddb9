"""What a view changes of its source: which examples it has, which further fields, and what margin on its sizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import xxhash

from infeed.arrays.id_sets import NOTHING, IdSet
from infeed.arrays.types import Array, Ints, whole
from infeed.errors import example_number
from infeed.sources.schema import Schema
from infeed.sources.sizes import Margin
from infeed.store.binding import bind
from infeed.store.column import Column, Measured, Objects
from infeed.store.dimensions import TARGETS, TOKENS, Dimensions
from infeed.store.from_python import measure_values
from infeed.store.numbers import Chunk, Numbers
from infeed.store.table import Record, Table


@dataclass(frozen=True, eq=False)
class Change:
    """Any number of changes in turn come to one, which is what keeps a long chain of views flat."""

    ids: Ints | None = None  # Example `i` of the view is example `ids[i]` of the source.
    left_out: IdSet = NOTHING  # ids that name no example any more
    held: Table | None = None  # further columns, with a row for each example of the view
    assigned: frozenset[str] = frozenset()  # those of them that the user added, which the fingerprint covers
    tokenised: frozenset[str] = frozenset()  # those that were made of the source's text. The rest copy its fields.
    margin: Margin | None = None
    original: Callable[[Any], Any] | None = None  # from a raw example of the source to the user's own
    schema: Mapping[str, Any] = field(default_factory=dict)  # the attributes of the schema that are replaced

    @property
    def only_selects(self) -> bool:
        return self.ids is not None and self.held is None and not (self.margin or self.original or self.schema)

    def behind(self, ids: Ints | None) -> Ints | None:
        """The ids in the source of these examples of the view. None stands for all, on either side."""
        if self.ids is None or ids is None:
            return ids if self.ids is None else self.ids
        return self.ids.take(ids)

    def added(self, index: int) -> Record:
        """The fields that an example of the view has beyond those of the source."""
        assert self.held is not None
        fields = self.held.example(index)
        return {name: value for name, value in fields.items() if name in self.assigned or name in self.tokenised}

    def then(self, later: "Change") -> "Change":
        """It serves to read examples, and so says nothing of those that are left out."""
        held = later.held if self.held is None else self.held.select(later.ids)
        return Change(
            self.behind(later.ids),
            NOTHING,
            held if held is None or later.held is None or self.held is None else held.beside(later.held),
            self.assigned | later.assigned,
            self.tokenised | later.tokenised,
            later.margin or self.margin,
            later.original or self.original,
            {**self.schema, **later.schema},
        )

    @classmethod
    def holding(cls, table: Table, schema: Schema) -> "Change":
        """For the columns that tokenising made of the text of a source with this `schema`."""
        fixed = {name for name, field in table.fields.items() if field.axes and not field.ragged}
        dimensions = replace(schema.dimensions, fixed=schema.dimensions.fixed | fixed)
        replaced = {"dimensions": dimensions, "fields": {**schema.fields, **table.fields}}
        return cls(held=table, tokenised=frozenset(table.fields), schema=replaced)

    @classmethod
    def assigning(
        cls, fields: Mapping[str, Any], schema: Schema, count: int, lengths: Callable[[], dict[str, Ints]]
    ) -> "Change":
        """For `assign` on a source of `count` examples, whose `lengths` along each dimension it may ask for."""
        table = _assigned_table(fields, schema, count, lengths)
        declared = {(name, 0): str(field.axes[0]) for name, field in table.fields.items() if field.ragged}
        dimensions = replace(schema.dimensions, declared=schema.dimensions.declared | declared)
        change = cls.holding(table, replace(schema, dimensions=dimensions))
        return replace(change, assigned=change.tokenised, tokenised=frozenset())


def _assigned_table(
    fields: Mapping[str, Any], schema: Schema, count: int, lengths: Callable[[], dict[str, Ints]]
) -> Table:
    """An array's further axes are fixed. A list of arrays joins the first dimension that has just their lengths."""
    measured = {name: _measured(name, values, count) for name, values in fields.items()}
    declared = {}
    for name, (_, shape) in measured.items():
        if shape and not isinstance(own := shape[0], int):
            known = lengths()
            if dims := [dim for dim, sizes in known.items() if np.array_equal(sizes, own)]:
                declared[name, 0] = dims[0]
            elif (own != own[:1]).any():
                raise ValueError(
                    f"The lists in {name!r} do not have the lengths of any dimension, of {list(known)}. Give "
                    "each example one entry for each of its tokens or frames, or load them together with the data."
                )
    if TARGETS in fields and TOKENS not in fields:
        raise ValueError(f"To say which tokens are learnt, assign 'loss_mask'. {TARGETS!r} belongs with its tokens.")
    table = bind(measured, count, Dimensions(declared, frozenset(fields), tuple(dict.fromkeys(declared.values()))))
    for name, new in table.fields.items():
        if (old := schema.fields.get(name)) and old.ragged and old.ragged != new.ragged:
            raise ValueError(
                f"{name!r} has the dimensions {list(old.ragged)}, so its new values need the same lengths."
            )
    return table


def _measured(name: str, values: Any, count: int) -> Measured:
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise TypeError(
            f"assign needs a value of {name!r} for each example, in an array or a list; got {values!r:.60}."
        )
    if len(values) != count:
        raise ValueError(f"{name!r} has {len(values):,} values, but the source has {count:,} examples.")
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufc":
        flat = values.flatten()  # a copy, so that the view and its fingerprint stay as they are
        return Column(Numbers([Chunk(count, None, flat)], flat.dtype)), list(values.shape[1:])
    column, shape = measure_values(
        name, values.tolist() if isinstance(values, np.ndarray) else list(values), example_number
    )
    is_block = getattr(values, "ndim", 1) > 1 and not isinstance(column.values, Objects)  # such as a tensor
    return column, list(values.shape[1:]) if is_block else shape


def as_ids(given: Any, count: int, call: str = "select") -> Ints:
    """Indices, which count from the end if negative, or a mask, as a new array of indices below `count`."""
    ids = np.asarray(given if hasattr(given, "__getitem__") or not hasattr(given, "__iter__") else list(given))
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "biu"):
        raise TypeError(f"{call} takes a list of indices or a mask of booleans, got {given!r:.80}.")
    if ids.dtype == bool:
        if len(ids) != count:
            raise ValueError(f"The mask has {len(ids):,} entries, but the source has {count:,} examples.")
        ids = np.flatnonzero(ids)
    elif (odd := (ids >= count) | (ids < -count)).any():
        raise IndexError(f"There is no example {ids[odd.argmax()]}: the source has {count}.")
    ids = ids.astype(np.int32 if count < 2**31 else np.int64)
    ids[ids < 0] += count
    return ids


def held_out_ids(count: int, amount: float, seed: int, groups: Any = None) -> Array:
    """A mask of the examples whose indices scramble to the least numbers.

    With a value in `groups` for each example, those that share one count as one, and come in the order of their firsts.
    Users' validation sets are this function, so it must never change, and shares no code with the shuffles, which may.
    """
    if isinstance(amount, bool) or not isinstance(amount, Real):
        raise TypeError(f"split takes a share such as 0.02, or a count, got {amount!r}.")
    if not 0 < amount < (count if isinstance(amount, Integral) else 1) or count < 2:
        raise ValueError(
            f"split({amount}) of {count:,} examples would leave one side empty. Give a share between 0 and 1, or a "
            "smaller count."
        )
    chosen = int(amount) if isinstance(amount, Integral) else min(max(1, round(float(amount) * count)), count - 1)
    if groups is None:
        keys = _scrambled(count, seed)
        return np.asarray(keys < np.partition(keys, chosen)[chosen])
    if not (members := np.bincount(groups := _numbered(groups, count))).size > 1:
        raise ValueError(
            f"All {count:,} examples belong together, so split would leave one side empty. To part them, pass "
            "by=range(len(data))."
        )
    order = np.argsort(_scrambled(len(members), seed))
    taken = 1 + np.abs(np.cumsum(members[order])[:-1] - chosen).argmin()  # as near to the amount as they come
    return np.isin(groups, order[:taken])


def _numbered(values: Any, count: int) -> Ints:
    """From 0, in the order in which they first come."""
    if (values := np.asarray(values)).shape != (count,):
        raise ValueError(f"by needs one value for each of the {count:,} examples, but has the shape {values.shape}.")
    if values.dtype.hasobject:
        numbers: dict[Any, int] = {}
        return np.fromiter((numbers.setdefault(value, len(numbers)) for value in values), np.int64, count)
    _, firsts, codes = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(firsts.argsort().argsort()[codes])


def _scrambled(count: int, seed: int) -> Array:
    keys = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys += np.uint64(xxhash.xxh3_64_intdigest(f"split/{whole('seed', seed, None)}".encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # One to one, so no two tie.
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return keys
