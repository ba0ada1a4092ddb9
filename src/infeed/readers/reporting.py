"""What reading tells the user: its warnings, the bad records that it left out, and how far it has come."""

import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from infeed.arrays.types import Ints
from infeed.errors import BadExample, Place

T = TypeVar("T")

MOST_LISTED = 10_000  # of the records that are left out. All are counted.
SKIP_HINT = 'To leave out such records, pass on_error="skip" (--on-error skip).'

_MOST_KINDS = 20  # of fault in a warning
_FIRSTS = 5  # places for each kind
_LONGEST = 300  # characters of a cause
_OTHER = "other causes"
_PARTS = 8  # that rows are cut into when one of them is bad
_QUIET = 2.0  # seconds before the first line of progress, so that quick work shows none
_ON_TERMINAL, _IN_LOG = 0.2, 10.0  # seconds between such lines


class Skipped(NamedTuple):
    """A record that was left out."""

    place: str  # such as "train.jsonl, line 7"
    cause: str


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _position(place: str) -> tuple[str, int]:
    name, _, number = place.rpartition(" ")
    return name, int(number) if number.isdecimal() else 0


@dataclass
class Findings:
    """What to warn of, and what was left out. Plain JSON values, since a killed run leaves them for the next."""

    notes: dict[str, list[Any]] = field(default_factory=dict)  # for each kind: how many examples, and the first
    skipped: list[list[str]] = field(default_factory=list)  # the place and cause of the first ones
    causes: dict[str, list[Any]] = field(default_factory=dict)  # for each kind: how many, a cause, the first places
    forms: dict[str, list[Any]] = field(default_factory=dict)  # likewise, of sound records that were not as expected

    def note(self, cause: str, where: str, count: int = 1) -> None:
        """A warning that counts examples. `cause` goes on from "3 examples", and `where` names the first."""
        self.notes.setdefault(cause, [0, where])[0] += count

    def remark(self, kind: str, message: str) -> None:
        """A warning that counts nothing. The first of each kind is given."""
        self.note(kind, message, 0)

    def skip(self, place: str, cause: str, kind: str = _OTHER) -> None:
        """Leave out a record. The arguments are the `place`, `explanation` and `kind` of its `BadExample`."""
        cause = printable(cause[:_LONGEST])
        self._count(kind, 1, cause, [place])
        if len(self.skipped) < MOST_LISTED:
            self.skipped.append([place, cause])

    def count_form(self, form: str, count: int, first: str) -> None:
        """Of records that were left out only for being unlike the others. `first` says which is the first, and why."""
        if form in self.forms or len(self.forms) < MOST_LISTED:
            self.forms.setdefault(form, [0, first])[0] += count

    def check_kept(self, kept: int, name: str) -> None:
        """The expected form is that of a sample. Raise if the whole data shows that it was not the commonest."""
        count, first = max(self.forms.values(), default=(0, ""))
        if count > kept:
            raise ValueError(
                f"{name} has records of several forms, and skipping would keep {kept:,} of one and leave out {count:,} "
                f"of another, such as {first.removesuffix('.')}. Remove the records of the form that you do not want, "
                "or leave out the field in which they differ with columns= (--column)."
            )

    def _count(self, kind: str, count: int, cause: str, places: list[str]) -> None:
        if kind == _OTHER or (kind not in self.causes and len(self.causes) >= _MOST_KINDS):
            kind = cause = _OTHER
        held = self.causes.setdefault(kind, [0, cause, []])
        held[0] += count
        held[2] += places[: _FIRSTS - len(held[2])]

    @property
    def left_out(self) -> int:
        return sum(count for count, _, _ in self.causes.values())

    def add(self, later: "Findings") -> None:
        """Take in the findings of later records, or of a later stage."""
        for cause, (count, where) in later.notes.items():
            self.note(cause, where, count)
        for kind, counted in later.causes.items():
            self._count(kind, *counted)
        for form, counted in later.forms.items():
            self.count_form(form, *counted)
        self.skipped += later.skipped[: 2 * MOST_LISTED - len(self.skipped)]  # the first of each of two stages

    def listed(self) -> tuple[Skipped, ...]:
        """The first records that were left out, by file and line."""
        ordered = sorted(self.skipped, key=lambda one: _position(one[0]))
        return tuple(Skipped(*one) for one in ordered[:MOST_LISTED])

    def by_cause(self) -> str:
        """A line for each cause, with its first places."""
        lines = []
        for count, cause, places in sorted(self.causes.values(), key=lambda counted: -counted[0]):
            more = f" Then {'; '.join(places[1:])}{'; ...' * (count > len(places))}" if count > 1 else ""
            lines.append(f"\n  {count:,} like {places[0]}: {cause.removesuffix('.')}.{more}")
        return "".join(lines)

    def messages(self) -> list[str]:
        told = [
            f"{count:,} example(s) {cause}. The first is {first}." if count else first
            for cause, (count, first) in self.notes.items()
        ]
        if count := self.left_out:
            which = "them" if count <= MOST_LISTED else f"the first {MOST_LISTED:,}"
            told.append(f"Skipped {count:,} bad record(s). The source's `skipped` lists {which}.{self.by_cause()}")
        return told

    def warn(self, told: set[str]) -> None:
        """Give the warnings, except those of a kind in `told`, and add their kinds to `told`."""
        notes = {kind: note for kind, note in self.notes.items() if kind not in told}
        told.update(notes)
        for message in Findings(notes=notes, causes=self.causes).messages():
            warnings.warn(message, stacklevel=5)

    def nothing_left(self, name: str) -> ValueError:
        if not self.causes:
            return no_examples(name)
        return ValueError(f"{name} has no examples: all {self.left_out:,} record(s) are bad.{self.by_cause()}")


def no_examples(name: str) -> ValueError:
    return ValueError(f"{name} has no examples, so there is nothing to batch.")


def sift(attempt: Callable[[Ints], T], count: int, place: Place, skipped: Findings | None) -> tuple[Ints, T | None]:
    """Those of `count` rows that are sound, and `attempt` of them, or None if there are none.

    A row is bad, and goes into `skipped`, if on its own it raises a `BadExample`. Any other error is no fault of a
    record, and is raised, as is every error without `skipped`.
    """
    kept = np.ones(count, bool)

    def tried(rows: Ints) -> list[T]:
        try:
            return [attempt(rows)]
        except ValueError as error:  # A bad row may cause an error of another kind while others are with it.
            if skipped is None:
                raise
            if len(rows) == 1:
                if not isinstance(error, BadExample):
                    raise
                kept[rows] = False
                skipped.skip(place(int(rows[0])), error.explanation, error.kind)
                return []
        for part in np.array_split(rows, min(_PARTS, len(rows))):
            tried(part)
        return []

    if found := tried(np.arange(count)):
        return np.arange(count), found[0]
    rows = np.flatnonzero(kept)
    return rows, attempt(rows) if len(rows) else None


class ProgressLine:
    """A line on standard error that shows how far long work has come."""

    def __init__(self, task: str, unit: str = "examples") -> None:
        self._task, self._unit, self._start = task, unit, time.monotonic()
        self._due = self._start + _QUIET
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._shown = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown and self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def update(self, examples: int, done: float) -> None:
        """`done` is the share of the work that is finished."""
        if (now := time.monotonic()) < self._due or sys.stderr is None:
            return
        self._due, self._shown = now + (_ON_TERMINAL if self._terminal else _IN_LOG), True
        line = f"{self._task}: {done:.0%}, {examples:,} {self._unit}, {now - self._start:.0f} s"
        print(f"\r{line}\x1b[K" if self._terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
