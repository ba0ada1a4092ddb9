"""A source's `group_by` and `unique_by`, as the codes that planning takes."""

from itertools import pairwise

import numpy as np
import xxhash

from infeed.arrays.padding import concatenate
from infeed.planning.constraints import Codes, Constraints
from infeed.sources.source import Source

_AT_ONCE = 1 << 14  # examples whose sequences are copied together


def constraints_of(source: Source) -> Constraints:
    return Constraints(
        *(_codes(source, name) if name else None for name in (source.schema.group_by, source.schema.unique_by))
    )


def _sequence_codes(source: Source, name: str) -> Codes:
    """Equal sequences, such as the tokens of one text, share a code."""
    digests = np.empty(len(source), np.uint64)
    for first in range(0, len(source), _AT_ONCE):
        ids = np.arange(first, min(len(source), first + _AT_ONCE))
        flat, starts = concatenate(source.columns_of(ids).ragged(name))
        digests[ids] = [xxhash.xxh3_64_intdigest(flat[a:b].tobytes()) for a, b in pairwise(starts.tolist())]
    _, firsts, codes = np.unique(digests, return_index=True, return_inverse=True)
    return Codes(name, codes, [f"as in example {first}" for first in firsts.tolist()])


def _codes(source: Source, name: str) -> Codes:
    if name in source.schema.fields and source.schema.fields[name].ragged:
        return _sequence_codes(source, name)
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
