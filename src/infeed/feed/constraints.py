"""A source's `group_by` and `unique_by`, as the codes that planning takes."""

import numpy as np

from infeed.planning.constraints import Codes, Constraints
from infeed.sources.source import Source


def constraints_of(source: Source) -> Constraints:
    return Constraints(
        *(_codes(source, name) if name else None for name in (source.schema.group_by, source.schema.unique_by))
    )


def _codes(source: Source, name: str) -> Codes:
    values = source.column(name)
    if not values.dtype.hasobject:
        labels, codes = np.unique(values, return_inverse=True)
        return Codes(name, codes, labels.tolist())
    numbers: dict[object, int] = {}
    try:
        codes = np.fromiter((numbers.setdefault(value, len(numbers)) for value in values), np.int64, len(values))
    except TypeError as error:
        raise ValueError(f"{name!r} must hold a number or text for each example, to group by it ({error}).") from None
    return Codes(name, codes, list(numbers))
