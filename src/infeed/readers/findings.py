"""What reading and tokenising learn of the data, beside its examples: what to warn of, and what was left out."""

import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MOST_LISTED = 10_000  # records left out. All are counted.
SKIP_HINT = 'To leave out such records, pass on_error="skip" (--on-error skip).'

_MOST_KINDS, _FIRSTS, _LONGEST = 20, 5, 300
_OTHER = "other causes"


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
    """Plain JSON values, since a run that is killed leaves them for the next."""

    revision: int = 1  # the latest whose corrections may have changed these examples
    notes: dict[str, list[Any]] = field(default_factory=dict)  # for each kind: how many examples, and the first
    skipped: list[list[str]] = field(default_factory=list)  # the place and cause of the first ones
    causes: dict[str, list[Any]] = field(default_factory=dict)  # for each kind: how many, a cause, the first places

    def revised(self, may_differ: Any = True) -> None:
        self.revision = 2 if may_differ else self.revision

    def note(self, cause: str, where: str, count: int = 1) -> None:
        """`cause` goes on from "3 examples"."""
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
        self.revision = max(self.revision, later.revision)
        for cause, (count, where) in later.notes.items():
            self.note(cause, where, count)
        for kind, counted in later.causes.items():
            self._count(kind, *counted)
        self.skipped += later.skipped[: 2 * MOST_LISTED - len(self.skipped)]  # the first of each of two stages

    def listed(self) -> tuple[Skipped, ...]:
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
        """Of all but the kinds that have been `told`, to which the others are added."""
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
