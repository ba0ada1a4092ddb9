"""Who may share a shard."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.arrays.types import Ints


@dataclass(frozen=True, eq=False)
class Codes:
    """The values of a field: example `i` has `labels[codes[i]]`. The name and the labels serve only in messages."""

    name: str
    codes: Ints
    labels: Sequence[Any]

    def __post_init__(self) -> None:
        codes = np.asarray(self.codes).astype(np.int64, casting="same_kind", copy=False)
        if codes.ndim != 1 or codes.min(initial=0) < 0 or codes.max(initial=-1) >= min(len(self.labels), 1 << 31):
            raise ValueError(f"The codes of {self.name!r} must be one index into its labels for each example.")
        object.__setattr__(self, "codes", codes)


@dataclass(frozen=True)
class Constraints:
    groups: Codes | None = None  # a shard holds one value of these
    keys: Codes | None = None  # and none of these twice

    def check(self, examples: int) -> None:
        for field in (self.groups, self.keys):
            if field is not None and len(field.codes) != examples:
                raise ValueError(f"{field.name!r} has {len(field.codes):,} values for {examples:,} examples.")
