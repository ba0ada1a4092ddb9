"""Which examples `on_error="skip"` leaves out for their form: their fields, types and lengths.

Without skipping, two examples of different forms are an error, and nobody need say which is at fault. To skip one,
somebody must, so here alone examples are counted: the expected form is the commonest in a sample. The other forms
are counted over all the data, and it is an error if one of them turns out commoner.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from infeed.arrays.types import Ints
from infeed.errors import BadExample, Place, example_number
from infeed.readers.reporting import Findings, sift
from infeed.sources.schema import Schema, settle
from infeed.store.binding import bind
from infeed.store.column import Measured, Objects, Spans
from infeed.store.dimensions import ALWAYS_USED, INNER_MASK, TARGETS, Dimensions
from infeed.store.errors import StoreError
from infeed.store.fingerprint import scattered
from infeed.store.table import Field, place_among
from infeed.store.unfolding import lists_of_lists, unfold_and_bind

T = TypeVar("T")
Columns: TypeAlias = dict[str, Measured]

_SAMPLE = 64


def sample_of(count: int) -> Ints:
    return scattered(count, _SAMPLE)


@dataclass(frozen=True)
class ExpectedSchema:
    """The form that sound examples have."""

    given: Dimensions  # as the options state them
    dimensions: Dimensions  # and as the sample settles them
    fields: dict[str, Field]  # those in which a faulty value would refuse the data
    unfolded: frozenset[str] = frozenset()  # those that are held as several columns
    nested: frozenset[str] = frozenset()  # those of them that are lists of lists of any lengths

    @property
    def key(self) -> str:
        kinds = sorted(ascii([name, _kind(field.dtype, 0), field.axes]) for name, field in self.fields.items())
        return ascii([kinds, sorted(self.nested), sorted(self.dimensions.separate)])

    @classmethod
    def among(cls, count: int, measure: Callable[[Ints], Columns], dimensions: Dimensions) -> "ExpectedSchema":
        """The commonest form of the sound ones in a sample of `count` rows. Without any, it asks for nothing."""
        samples = []
        for row in sample_of(count):
            with suppress(BadExample):
                samples.append(measure(np.array([row])))
        nested = {name for measured in samples for name in lists_of_lists(measured, 1, dimensions)}
        forms: dict[Any, ExpectedSchema] = {None: cls(dimensions, dimensions, {})}
        votes: Counter[Any] = Counter({None: 0})
        for measured in samples:
            try:
                form = cls._of_one(measured, dimensions, nested)
            except StoreError:
                raise
            except ValueError:  # A fault of the options shows when the data is opened.
                continue
            forms[form.key] = form
            votes[form.key] += 1
        return forms[max(votes, key=lambda key: (votes[key], -len(forms[key].dimensions.separate)))]

    @classmethod
    def _of_one(cls, measured: Columns, given: Dimensions, nested: set[str]) -> "ExpectedSchema":
        """In the fields that are `nested` in any example, it is chance if this one's inner lists are of one length."""
        table, schema = settle(measured, 1, Schema(_with_nested(given, measured, nested)), example_number)
        parts = {part for whole in table.wholes.values() for part in whole.parts}
        used = given.used
        is_lenient = given.lenient and any(field.axes for name, field in table.fields.items() if name in used)
        fields = {
            name: field
            for name, field in table.fields.items()
            if (name in used or (field.axes and not is_lenient))
            and not (name == TARGETS or name in parts or given.is_optional(name))
            and (name in ALWAYS_USED or not _is_empty(measured[name]))
        }
        dimensions = replace(given, names=schema.dims, separate=schema.dimensions.separate)
        own = frozenset(name for name in table.wholes if name + INNER_MASK in parts)
        return cls(given, dimensions, fields, frozenset(table.wholes), own)

    def sound(
        self, measure: Callable[[Ints], tuple[T, Columns]], count: int, place: Place, skipped: Findings
    ) -> tuple[Ints, tuple[T, Columns] | None]:
        """Those of `count` rows that have this form, and `measure` of them if there are any. Others are `skipped`.

        `measure` gives the columns of some rows, after whatever else its caller wants to keep of the work.
        """

        def attempt(rows: Ints) -> tuple[T, Columns]:
            found = measure(rows)
            try:
                self.check(found[1], len(rows), place_among(place, rows))
            except BadExample as error:
                if len(rows) == 1:
                    with suppress(ValueError):  # Then it is bad in itself.
                        form = self._of_one(found[1], self.given, set(self.nested)).key
                        skipped.count_form(form, 1, f"{place(int(rows[0]))}: {error.cause}")
                raise
            return found

        return sift(attempt, count, place, skipped)

    def check(self, measured: Columns, count: int, place: Place) -> None:
        """Raise unless these examples have this form. Of several, the one named may not be the one at fault."""
        if not (self.fields or self.nested):
            return
        if odd := sorted((ALWAYS_USED - {TARGETS}) & measured.keys() - self.fields.keys() - self.unfolded):
            cause = f"field {odd[0]!r} is one that most examples lack"
            raise BadExample(place(0), f"the rare field {odd[0]!r}", cause, "Remove it.", 0)
        late = (name for name in lists_of_lists(measured, count, self.given) if name in self.fields)
        nested = self.nested.union(name for name in late if len(self.fields[name].axes) > 1)
        for name in (*self.fields, *self.nested):
            if name not in measured and not self.given.is_optional(name):
                cause, remedy = f"field {name!r} is null or missing", "Fill it in, or remove the example."
                raise BadExample(place(0), f"a null in {name!r}", cause, remedy, 0)
        for name in nested & measured.keys():
            optional = frozenset([name] if self.given.is_optional(name) else [])
            unfold_and_bind({name: measured[name]}, count, Dimensions(optional=optional).nesting(name, name), place)
        plain = {TARGETS: measured[TARGETS]} if TARGETS in measured else {}
        for name, field in self.fields.items():
            if name not in nested and _has_axes_of(name, field, measured[name], place):
                plain[name] = measured[name]
        bind(plain, count, self.dimensions, place, self.fields)


def _with_nested(dimensions: Dimensions, measured: Columns, nested: set[str]) -> Dimensions:
    for name, (_, shape) in measured.items():
        if name in nested and len(shape) > 1:
            dimensions = dimensions.nesting(name, dimensions.leader(name, measured))
    return dimensions


def _has_axes_of(name: str, field: Field, measured: Measured, place: Place) -> bool:
    """Raises unless the values are of the kind of `field`. Empty lists pass, though they show too few axes."""
    column, shape = measured
    if column.faulty:
        column.faulty.refuse(column.rows, place)
    dtype = np.dtype(object) if isinstance(column.values, Objects | Spans) else column.values.dtype
    found, wanted = _kind(dtype, len(shape)), _kind(field.dtype, len(field.axes))
    if found != wanted and not (_is_empty(measured) and (field.axes or field.dtype.hasobject)):
        cause = f"field {name!r} holds {found}, where most examples have {wanted}"
        raise BadExample(place(0), f"another type in {name!r}", cause, index=0)
    return len(shape) == len(field.axes)


def _kind(dtype: np.dtype[Any], rank: int) -> str:
    if dtype.hasobject:
        return "something other than numbers"
    values = "true or false" if dtype.kind == "b" else "numbers"
    return f"{values} along {rank} axes" if rank > 1 else f"a list of {values}" if rank else f"a scalar ({values})"


def _is_empty(measured: Measured) -> bool:
    """An empty list shows neither a type nor its inner axes."""
    return bool(measured[1]) and not np.any(measured[1][0])
