"""What tokenising learns of the data, beside its tokens."""

import warnings
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Findings:
    """Plain JSON values, since they are stored with the data."""

    revision: int = 1  # the latest whose corrections may have changed these tokens or targets
    notes: dict[str, list[Any]] = field(default_factory=dict)  # for each loss: how many examples, and the first

    def revised(self, may_differ: Any = True) -> None:
        self.revision = 2 if may_differ else self.revision

    def note(self, cause: str, where: str, count: int = 1) -> None:
        """`cause` goes on from "3 examples"."""
        self.notes.setdefault(cause, [0, where])[0] += count

    def add(self, later: "Findings") -> None:
        self.revision = max(self.revision, later.revision)
        for cause, (count, where) in later.notes.items():
            self.note(cause, where, count)

    def warn(self, told: set[str]) -> None:
        """Of each loss that has not been `told`."""
        for cause, (count, where) in self.notes.items():
            if cause not in told:
                told.add(cause)
                warnings.warn(f"{count:,} example(s) {cause}. The first is {where}.", stacklevel=5)
