"""The form that most examples have, by which `on_error="skip"` tells the others to be bad."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.errors import Place
from infeed.sources.opening import with_labels_apart
from infeed.sources.schema import Schema
from infeed.store.binding import bind
from infeed.store.column import Measured, Objects, Spans
from infeed.store.dimensions import ALWAYS_USED, TARGETS, Dimensions
from infeed.store.table import Field
from infeed.store.unfolding import unfold_and_bind

_SAMPLE = 64


def sample_of(count: int) -> Ints:
    """A few rows from all over, at uneven steps: every other row may be bad."""
    return np.unique((np.arange(_SAMPLE if count else 0) * 0.618034 % 1 * count).astype(np.int64))


def _kind(dtype: np.dtype[Any], rank: int) -> str:
    if dtype.hasobject:
        return "something other than numbers"
    values = "true or false" if dtype.kind == "b" else "numbers"
    return f"{values} along {rank} axes" if rank > 1 else f"a list of {values}" if rank else f"a scalar ({values})"


def _is_empty(measured: Measured) -> bool:
    """An empty list shows neither a type nor its inner axes."""
    return bool(measured[1]) and not np.any(measured[1][0])


@dataclass(frozen=True)
class Usual:
    dimensions: Dimensions
    fields: dict[str, Field]  # those in which a faulty value would refuse the data
    unfolded: frozenset[str] = frozenset()  # those that are held as several, which only loading them checks

    @classmethod
    def among(cls, count: int, measure: Callable[[Ints], dict[str, Measured]], dimensions: Dimensions) -> "Usual":
        """The commonest form of the sound ones in a sample of `count` rows. Without any, it asks for nothing."""
        forms: dict[Any, Usual] = {None: cls(dimensions, {})}
        votes: Counter[Any] = Counter({None: 0})
        for row in sample_of(count):
            with suppress(ValueError):
                form = cls._of_one(measure(np.array([row])), dimensions)
                kinds = frozenset((name, _kind(f.dtype, 0), f.axes) for name, f in form.fields.items())
                forms[key := (kinds, form.dimensions.separate)] = form
                votes[key] += 1
        return forms[max(votes, key=lambda key: (votes[key], -len(forms[key].dimensions.separate)))]

    @classmethod
    def _of_one(cls, measured: dict[str, Measured], dimensions: Dimensions) -> "Usual":
        (table, unfolded), schema = with_labels_apart(
            partial(unfold_and_bind, measured, 1), Schema(dimensions), least=1
        )
        parts = {part for whole in table.wholes.values() for part in whole.parts}
        used = dimensions.used
        is_lenient = dimensions.lenient and any(field.axes for name, field in table.fields.items() if name in used)
        fields = {
            name: field
            for name, field in table.fields.items()
            if (name in used or (field.axes and not is_lenient))
            and not (name == TARGETS or name in parts or dimensions.is_optional(name))
            and (name in ALWAYS_USED or not _is_empty(measured[name]))
        }
        return cls(replace(schema.dimensions, names=unfolded.planned(table.dims)), fields, frozenset(table.wholes))

    def check(self, measured: dict[str, Measured], count: int, place: Place) -> None:
        """Raise unless these examples have this form. Of several, the one named may not be the one at fault."""
        if not self.fields:
            return
        if odd := sorted((ALWAYS_USED - {TARGETS}) & measured.keys() - self.fields.keys() - self.unfolded):
            raise ValueError(f"{place(0)}: field {odd[0]!r} is one that most examples lack. Remove it.")
        bound = {TARGETS: measured[TARGETS]} if TARGETS in measured else {}
        for name, field in self.fields.items():
            if name not in measured:
                raise ValueError(f"{place(0)}: field {name!r} is null or missing. Fill it in, or remove the example.")
            column, shape = measured[name]
            if column.faulty:
                column.faulty.refuse(column.rows, place)
            dtype = np.dtype(object) if isinstance(column.values, Objects | Spans) else column.values.dtype
            found, wanted = _kind(dtype, len(shape)), _kind(field.dtype, len(field.axes))
            if found != wanted and not (_is_empty(measured[name]) and (field.axes or field.dtype.hasobject)):
                raise ValueError(f"{place(0)}: field {name!r} holds {found}, where most examples have {wanted}.")
            if len(shape) == len(field.axes):
                bound[name] = column, shape
        bind(bound, count, self.dimensions, place, self.fields)
