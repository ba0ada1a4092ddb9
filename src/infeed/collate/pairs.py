"""Truncating two texts that make one input, as tokenizers do by default: the longer one loses tokens first."""

import numpy as np

from infeed.arrays.padding import concatenate
from infeed.arrays.ragged import Ragged
from infeed.arrays.runs import ranges
from infeed.arrays.types import Ints
from infeed.text.tokenising import TextInfo


def kept_of_pairs(tokens: Ragged, lengths: Ints, text: TextInfo, keeps_end: bool) -> tuple[Ints, Ints]:
    """Which of these examples are pairs, and the places of the `lengths` tokens that each of those keeps.

    Places count on through all the examples. The first text ends at the token that also closes the second.
    """
    ids, starts = concatenate(tokens)
    firsts, closings = starts[:-1] + text.opening, starts[1:] - text.closing
    separators = np.flatnonzero(ids == ids[closings].repeat(np.diff(starts)))
    seams = np.append(separators, len(ids))[np.searchsorted(separators, firsts)]
    room = lengths - text.opening - text.between - text.closing
    pairs = np.flatnonzero((seams + text.between <= closings) & (room > 0))
    firsts, seams, closings, room = firsts[pairs], seams[pairs], closings[pairs], room[pairs]
    seconds = seams + text.between
    first, second = seams - firsts, closings - seconds
    shorter = np.minimum(np.minimum(first, second), room // 2)
    of_first = np.where(first <= second, shorter, room - shorter)
    runs = [
        (firsts - text.opening, text.opening),
        (seams - of_first if keeps_end else firsts, of_first),
        (seams, text.between),
        (closings - (room - of_first) if keeps_end else seconds, room - of_first),
        (closings, text.closing),
    ]
    return pairs, ranges(*(np.stack(np.broadcast_arrays(*column), 1).ravel() for column in zip(*runs, strict=True)))
