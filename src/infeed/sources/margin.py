"""Room beyond the sizes, for durations that were rounded and for transforms that stretch."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.planning.sizes import MAX_SIZE
from infeed.sources.schema import End, Summary
from infeed.sources.source import Source
from infeed.store.table import Table

Margin: TypeAlias = int | str  # cells, or a share of the size, as in "10%"
Margins: TypeAlias = Margin | Mapping[str, Margin]

_WHOLE = 10_000  # Shares are counted in hundredths of a percent.
_SHARE = re.compile(r"[0-9]{1,6}(\.[0-9]{1,2})?%")


def checked(margin: Any) -> Margins | None:
    def one(given: Any) -> Margin:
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


def _names(source: Source) -> tuple[str, ...]:
    """Of the dimensions, without reading an example."""
    if source.schema.complete:
        return source.dims
    dimensions, count = source.schema.dimensions, source.sizes_of(np.zeros(0, np.int64)).shape[1]
    if len(names := dimensions.names or dimensions.declared_names) == count:
        return names
    return ("size",) if count == 1 else tuple(f"size_{d}" for d in range(count))


def _terms(source: Source) -> tuple[Ints, Ints]:
    """For each dimension, the factor in parts of `_WHOLE`, and the cells to add."""
    margins = [source.schema.margin.get(dim, 0) for dim in _names(source)]
    factors = [_WHOLE + (int(Fraction(one[:-1]) * 100) if isinstance(one, str) else 0) for one in margins]
    return np.array(factors), np.array([0 if isinstance(one, str) else one for one in margins])


def without_margin(source: Source, sizes: Ints) -> Ints:
    """What these sizes of `source` were before its margin was added."""
    factors, cells = _terms(source)
    return np.asarray(np.maximum(sizes - cells, 0) * _WHOLE // factors, np.int32)


def with_margin(source: Source, margin: Margins | None, declared: Collection[str] = ()) -> Source:
    """A margin that names no dimension is for those whose sizes were `declared`, or else for all."""
    if margin is None:
        return source
    names = _names(source)
    if not isinstance(margin, Mapping):
        held = source.columns_of(np.zeros(0, np.int64)).measured_dims
        bounded = [dim for dim in names if dim in declared or dim not in held]
        margin = dict.fromkeys(bounded or names, margin)
    if unknown := [dim for dim in margin if dim not in names]:
        raise ValueError(f"margin names {unknown}, but the dimensions are {list(names)}.")
    return Widened(source, margin) if any(margin.values()) else source


class Widened(Source):
    """`source` with larger sizes. It keeps the fingerprint, so that a run can resume with another margin."""

    def __init__(self, source: Source, margin: Mapping[str, Margin]) -> None:
        super().__init__(replace(source.schema, margin=margin, exact=False), len(source))
        self._source = source
        self._factors, self._cells = _terms(self)

    def _widened(self, sizes: Ints) -> Ints:
        return np.asarray(np.minimum(-(-self._factors * sizes // _WHOLE) + self._cells, MAX_SIZE), np.int32)

    def sizes_of(self, ids: Ints | None) -> Ints:
        return self._widened(sizes) if len(sizes := self._source.sizes_of(ids)) else sizes

    def columns_of(self, ids: Ints | None) -> Table:
        return self._source.columns_of(ids)

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        return self._source.read(ids, raw)

    def specials_of(self, ids: Ints, where: End) -> Ints:
        return self._source.specials_of(ids, where)

    def values_of(self, name: str, ids: Ints | None) -> Array:
        return self._source.values_of(name, ids)

    @cached_property
    def summary(self) -> Summary:
        if (self._factors != _WHOLE).any():  # Each size is rounded on its own.
            return super().summary
        totals, largest = self._source.summary
        return Summary(totals + len(self) * self._cells, self._widened(largest).astype(np.int64))

    @cached_property
    def block_starts(self) -> Ints:
        return self._source.block_starts

    def excerpt(self, ids: Ints) -> Source:
        return Widened(self._source.excerpt(ids), self.schema.margin)

    def expect(self, ids: Ints) -> None:
        self._source.expect(ids)

    def _digest(self) -> str:
        return self._source.fingerprint


def exceeded(place: str, source: Source, d: int, dim: str, actual: int, planned: int) -> ValueError:
    """For an example that is larger than `planned` along the dimension `d` of `source`, which a batch calls `dim`."""
    names = _names(source)
    margin = source.schema.margin.get(names[d], 0)
    size = int(without_margin(source, np.full(len(names), planned))[d])
    enough: Margin = actual - size
    if isinstance(margin, str) and size:
        enough = f"{math.ceil(Fraction(100 * (actual - size), size))}%"
    argument = {**source.schema.margin, names[d]: enough} if len(names) > 1 else enough
    return ValueError(
        f"{place} has the size {actual} along {dim!r}, more than the {planned} that was planned for: {size} and "
        f"{f'a margin of {margin}' if margin else 'no margin'}. Sizes are upper bounds, also on what a transform "
        f"returns. It needs at least load(..., margin={argument!r}), with which a saved state still resumes; or "
        "declare larger ones with load(..., sizes=)."
    )
