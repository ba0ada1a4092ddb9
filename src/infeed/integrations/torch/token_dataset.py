"""Pairs of token ids, parsed from text."""

import array
import operator
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints

FIELDS = ("inputs", "targets")


def texts_of(records: Iterable[Any]) -> Iterator[tuple[int, str, str]]:
    """The position, field and text of each field of each record, which has them as keys or as attributes."""
    for position, record in enumerate(records):
        for field in FIELDS:
            text = record.get(field) if isinstance(record, Mapping) else getattr(record, field, None)
            text = text.decode(errors="replace") if isinstance(text, bytes) else text
            if not isinstance(text, str):
                raise ValueError(
                    f"Record {position} has no text as {field!r}: it is {reprlib.repr(record)}. Give it "
                    '"inputs" and "targets", each a string such as "17 4 9".'
                )
            yield position, field, text


class TokenDataset(torch.utils.data.Dataset):
    """Each record's `inputs` and `targets`, whitespace-separated integers, as a pair of int64 tensors.

    `sizes` is their lengths, `[n, 2]`. All tokens lie in one array, which forked workers share.
    """

    def __init__(self, iterable: Iterable[Any]) -> None:
        tokens, lengths = array.array("q"), array.array("i")
        for position, field, text in texts_of(iterable):
            words = text.split()
            try:
                if "_" in text:  # int() would read "1_2" as 12.
                    raise ValueError("it holds an underscore")
                tokens.extend(map(int, words))
            except (OverflowError, ValueError) as error:
                raise ValueError(
                    f"Record {position} has {reprlib.repr(text)} as {field!r}, which is not whitespace-separated "
                    f"64-bit integers ({error}). Turn text into token ids first."
                ) from None
            lengths.append(len(words))
        self._tokens = np.frombuffer(tokens, np.int64)
        self.sizes: Ints = np.frombuffer(lengths, np.int32).reshape(-1, 2)
        self._starts = starts_of(self.sizes.ravel())

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no pair {index} among {len(self)}.")
        at = 2 * (operator.index(index) % len(self))
        first, middle, end = self._starts[at : at + 3].tolist()
        inputs, targets = self._tokens[first:middle], self._tokens[middle:end]
        return torch.from_numpy(inputs.copy()), torch.from_numpy(targets.copy())
