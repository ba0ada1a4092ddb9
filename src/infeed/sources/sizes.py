"""Sizes that the user declares: by a column, a formula or a function of columns, and with a margin beyond them."""

import ast
import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample, Place
from infeed.planning.sizes import MAX_SIZE
from infeed.readers.delimited import as_numbers
from infeed.sources.measuring import Examples, Measuring, rounded_up
from infeed.sources.schema import Schema
from infeed.store.from_python import as_column
from infeed.store.paths import keys_below, root_of, value_at

Room: TypeAlias = int | str  # the margin of one dimension: cells, or a share of the size, as in "10%"

_LONGEST = 200  # characters of a formula
_NAME = re.compile(r"\b[^\W\d]\w*(?:\.\w+)*")
_OPERATORS: dict[type, np.ufunc] = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide}
_WHOLE = 10_000  # Shares are counted in hundredths of a percent.
_SHARE = re.compile(r"[0-9]{1,6}(\.[0-9]{1,2})?%")


def each_of(sizes: Any) -> list[Any]:
    return list(sizes.values()) if isinstance(sizes, Mapping) else [sizes]


def are_computed(sizes: Any) -> bool:
    return any(isinstance(one, str | Measuring) or callable(one) for one in each_of(sizes))


class _Columns(dict[str, Array]):
    """Each is read when it is first asked for. `a.b.0` is entry 0 of `b` in the field `a`."""

    def __init__(self, names: Collection[str], read: Callable[[str], Array], place: Place) -> None:
        self._names, self._read, self.place = names, read, place

    def __missing__(self, name: str) -> Array:
        if (field := root_of(name, self._names)) is None:
            raise ValueError(f"sizes needs the field {name!r}, but the fields are {list(self._names)}.")
        if field == name:
            self[name] = self._read(name)
        else:
            keys = keys_below(name, field)
            self[name] = as_column([value_at(value, keys) for value in self[field]])
        return self[name]

    def numbers(self, name: str) -> Array:
        if (column := self[name]).dtype.kind in "iuf" and np.isfinite(column).all():
            return column
        given = column.tolist()  # One word in a column of a CSV file makes all its cells text.
        values = as_numbers(given)
        if (index := next((i for i, value in enumerate(values) if not _is_number(value)), None)) is not None:
            raise _no_size(self.place, index, name, given[index])
        return np.array(values)

    def of_text(self, text: str) -> Array:
        """A field whose name looks like a formula is the field."""
        if text in self._names:
            return self.numbers(text)
        if not np.ndim(found := evaluate(text, self.numbers)):
            raise ValueError(f"The size {text!r} names no field. The fields are {list(self._names)}.")
        return np.asarray(found)


class _ForFunction(dict[str, Array]):
    """A function may want text as well. So text is given as numbers only if all of a column's is that."""

    def __init__(self, columns: _Columns) -> None:
        self._columns = columns

    def __missing__(self, name: str) -> Array:
        self[name] = column = self._columns[name]
        if column.dtype.hasobject:
            if absent := [index for index, value in enumerate(column) if value is None]:
                raise _no_size(self._columns.place, absent[0], name, None)
            with suppress(BadExample):
                self[name] = self._columns.numbers(name)
        return self[name]


def _no_size(place: Place, index: int, name: str, value: Any) -> BadExample:
    cause = f"sizes needs a number in {name!r}, which is {'null or missing' if value is None else f'{value!r:.60}'}"
    return BadExample(
        place(index),
        f"no size in {name!r}",
        cause,
        "Mend it, with a number as in 1234.5, or remove the example.",
        index,
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool) and bool(-np.inf < value < np.inf)


def computed(sizes: Any, examples: Examples, names: Collection[str], read: Callable[[str], Array], place: Place) -> Any:
    """`sizes` with arrays in place of names, formulas and functions. `read` gives each of the fields `names`.

    A field as it stands must hold whole numbers, and all else is rounded up.
    """
    columns = _Columns(names, read, place)

    def array(given: Any) -> Any:
        if isinstance(given, Measuring):
            return given.of_function(examples)
        if isinstance(given, str):
            found = columns.of_text(given)
            return found if given in columns else rounded_up(found)
        return rounded_up(given(_ForFunction(columns))) if callable(given) else given

    if not isinstance(sizes, Mapping):
        return array(sizes)
    found = {dim: array(given) for dim, given in sizes.items()}
    if several := [dim for dim, one in found.items() if isinstance(one, Mapping)]:
        raise ValueError(f"The function for {several[0]!r} returns a dict. Pass it alone: sizes=infeed.measure(...).")
    return found


def evaluate(text: str, value_of: Callable[[str], Any]) -> Any:
    """Arithmetic on named arrays, such as `duration * 16000`. It is parsed, and never run as code.

    `text` has numbers, `+ - * /`, brackets, and names, which may have dots.
    """
    names = iter(_NAME.findall(text))

    def value(node: ast.expr | None) -> Any:
        match node:
            case ast.Name():
                return value_of(next(names))
            case ast.Constant(value=int(number) | float(number)):
                return float(number)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                with np.errstate(all="ignore"):  # What is not finite is refused later, with its example.
                    return _OPERATORS[type(operator)](value(left), value(right), dtype=np.float64)
        raise ValueError(
            f"{text!r:.80} is no field and no formula. A formula has fields, numbers, + - * / and brackets, as in "
            f"'duration * 16000', and at most {_LONGEST} characters."
        )

    tree = None
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(_NAME.sub("x", text).strip(), mode="eval").body if len(text) <= _LONGEST else None
    return value(tree)


def checked_margin(margin: Any) -> Room | dict[str, Room] | None:
    def one(given: Any) -> Room:
        if isinstance(given, str) and _SHARE.fullmatch(given):
            return given
        if isinstance(given, int | np.integer) and not isinstance(given, bool) and 0 <= given <= MAX_SIZE:
            return int(given)
        raise ValueError(  # 0.01 could be seconds, or one in a hundred.
            "A margin is a whole number in the unit of the sizes, as 160 samples are 10 ms at 16 kHz, or a share "
            f'such as "12.5%"; got {given!r:.60}.'
        )

    if isinstance(margin, Mapping):
        return {dim: one(given) for dim, given in margin.items()}
    return None if margin is None else one(margin)


@dataclass(frozen=True, eq=False)
class Margin:
    """Room beyond the sizes, for durations that were rounded and for transforms that stretch."""

    factors: Ints  # for each dimension, in parts of `_WHOLE`
    cells: Ints  # and what is added to that

    @classmethod
    def of(cls, schema: Schema) -> "Margin":
        rooms = [schema.margin.get(dim, 0) for dim in schema.dims]
        factors = [_WHOLE + (int(Fraction(room[:-1]) * 100) if isinstance(room, str) else 0) for room in rooms]
        return cls(np.array(factors), np.array([0 if isinstance(room, str) else room for room in rooms]))

    @property
    def has_shares(self) -> bool:
        return bool((self.factors != _WHOLE).any())

    def widened(self, sizes: Ints) -> Ints:
        return np.asarray(np.minimum(-(-self.factors * sizes // _WHOLE) + self.cells, MAX_SIZE), np.int32)

    def narrowed(self, sizes: Ints) -> Ints:
        """What these sizes were before they were widened."""
        return np.asarray(np.maximum(sizes - self.cells, 0) * _WHOLE // self.factors, np.int32)


def too_large(place: str, schema: Schema, d: int, dim: str, actual: int, planned: int) -> BadExample:
    """For an example that is larger than `planned` along the dimension `d` of `schema`, which a batch calls `dim`."""
    names = schema.dims
    room = schema.margin.get(names[d], 0)
    size = int(Margin.of(schema).narrowed(np.full(len(names), planned))[d])
    enough: Room = actual - size
    if isinstance(room, str) and size:
        enough = f"{math.ceil(Fraction(100 * (actual - size), size))}%"
    argument = {**schema.margin, names[d]: enough} if len(names) > 1 else enough
    cause = (
        f"has the size {actual} along {dim!r}, more than the {planned} that was planned for: {size} and "
        f"{f'a margin of {room}' if room else 'no margin'}"
    )
    remedy = (
        f"Sizes are upper bounds, also on what a transform returns. It needs at least load(..., margin={argument!r}), "
        "with which a saved state still resumes; or declare larger ones with load(..., sizes=)."
    )
    return BadExample(place, f"larger than its size along {dim!r}", cause, remedy, joint=" ")
