"""Which tokens a language model learns to predict, by its turns and by the data's own labels and masks."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from infeed.arrays.padding import mask
from infeed.arrays.types import Array
from infeed.collate.bundle import Bundle
from infeed.collate.marks import IGNORED, LAYOUT, LOSS_MASKS, TURN_MASKS, Marks, Runs
from infeed.collate.targets import TargetRule
from infeed.collate.truncation import media_of
from infeed.errors import BadExample
from infeed.store.dimensions import MEDIA, TARGETS, TOKENS
from infeed.store.table import Table
from infeed.store.targets import Turns

_SHIFTED = "shift_labels"  # Each lies at the token that predicts it. They go over `labels`, as in Transformers.
LABELS = ("labels", _SHIFTED)


@dataclass(frozen=True, kw_only=True)
class NextTokens(TargetRule):
    """A token is a target if every field lets it be one, and if a token of its own document comes before it.

    Labels that are the next tokens throughout are shifted already. They are moved back, and the loss masks with them.

    Args:
        turns: Whether it must lie in a response or an assistant's turn. Labels say that for themselves. Otherwise it
            must only not stand for an image or a clip.
        last: Whether only the last run of a document counts.
    """

    turns: bool
    last: bool

    def reads(self, fields: Container[str]) -> list[str]:
        names = [*LABELS, *LOSS_MASKS, *LAYOUT, *([*TURN_MASKS, TARGETS] if self.turns else [MEDIA])]
        found = [name for name in names if name in fields]
        return [*found, TOKENS] if any(name in found for name in LABELS) else found

    def runs(self, marks: Marks) -> Runs:
        return self._runs(marks)[0]

    def targets(self, marks: Marks, bundle: Bundle, tokens: Array) -> tuple[Runs, Array]:
        """The runs in `bundle`, and the flat array that has their values: its `tokens`, unless labels have others."""
        runs, is_own = self._runs(marks)
        if is_own is None or not is_own.any():
            return runs, tokens
        values, chosen = tokens.copy(), marks.spread(is_own)
        values[marks.cells(bundle)[chosen]] = marks.read("labels", IGNORED)[chosen]
        return runs, values

    def _runs(self, marks: Marks) -> tuple[Runs, Array | None]:
        """Also, if there are labels, the parts in which they differ from the tokens without being shifted."""
        parts, reads, is_own = marks.parts, self.reads(marks.table.fields), None
        if not reads:
            starts = np.minimum(parts.kept, 1)
            return Runs(np.arange(len(starts)), starts + parts.shifts, parts.kept - starts), None
        if reads == [TARGETS]:
            owners, starts, ends = _known_turns(marks.table)
            documents = owners
        else:
            read = marks.of_whole() if self.last else marks
            marked, is_own = self._marked(read)
            if not self.last:
                return marks.runs(marked), is_own
            owners, starts, ends = Turns.numbered(marked, read.bounds)
            documents = owners if read.opens is None else owners + np.cumsum(read.opens)[read.bounds[owners] + starts]
        if self.last:
            chosen = np.flatnonzero(ends > starts)
            chosen = chosen[np.diff(documents[chosen], append=-1) != 0]
            owners, starts, ends = owners[chosen], starts[chosen], ends[chosen]
        offsets, kept = parts.offsets[owners], parts.kept[owners]
        starts = np.minimum(np.maximum(starts - offsets, 1), kept)
        lengths = np.maximum(np.minimum(ends - offsets, kept) - starts, 0)
        return Runs(owners, starts + parts.shifts[owners], lengths), is_own

    def _marked(self, marks: Marks) -> tuple[Array, Array | None]:
        """bool: the targets among the tokens; and the parts with labels of their own, as above."""
        table, marked = marks.table, marks.passing(LOSS_MASKS, self.weighed)
        has_labels, is_own = np.zeros(len(table), bool), None
        if any(name in table.fields for name in LABELS):
            labels, has_labels, are_shifted = _labels(marks)
            labelled = marked & (labels >= 0)
            marked &= labelled if has_labels.all() else labelled | ~marks.spread(has_labels)
            labelled &= labels != marks.read(TOKENS, 0)
            is_own = marks.any(labelled if marks.shown is None else labelled & marks.shown) | are_shifted
            if len(suspects := np.flatnonzero(is_own)):
                are_shifted[suspects] = self._are_shifted(marks.of_whole(suspects))
                marked[1:] = np.where(marks.spread(are_shifted)[1:], marked[:-1], marked[1:])
                is_own &= ~are_shifted
        if self.turns and marks.lists(TURN_MASKS):
            marked &= marks.passing(TURN_MASKS, self.weighed)
        if self.turns and TARGETS in table.fields and not has_labels.all():
            marked &= _in_turns(marks) | marks.spread(has_labels)
        for part, media in enumerate(() if self.turns or MEDIA not in table.fields else media_of(table)):
            for medium in media:
                start, end = np.clip(medium.tokens - marks.parts.offsets[part], 0, marks.parts.kept[part])
                marked[marks.bounds[part] + start : marks.bounds[part] + end] = False
        return _predicted(marks, marked), is_own

    def _are_shifted(self, marks: Marks) -> Array:
        """bool: which of these whole examples, whose labels are not their tokens, have the next tokens for labels."""
        (labels, _, are_declared), tokens = _labels(marks), marks.read(TOKENS, 0)
        labelled = marks.passing(LOSS_MASKS, self.weighed) & (labels >= 0)
        shown = np.ones(len(labels), bool) if marks.shown is None else marks.shown
        has_next = np.roll(_predicted(marks, np.ones(len(labels), bool)), -1)
        # A label may be the next document's first token, or padding if the labels of that are padding too.
        is_next = (labels == np.roll(tokens, -1)) & np.roll(shown | labelled, -1)
        is_next[marks.bounds[1:][marks.parts.kept > 0] - 1] = False
        others = labelled & shown & ~is_next
        are_shifted = ~marks.any(others & has_next) & (are_declared | (marks.parts.kept > 1))
        if (wrong := are_declared & ~are_shifted).any():
            raise marks.fault(
                int(wrong.argmax()),
                f"{_SHIFTED} that are not the next tokens",
                f"has {_SHIFTED} that are not its next tokens",
                "Give them as 'labels' instead, each one place later, at the token that is predicted.",
            )
        if (beyond := are_shifted & marks.any(others)).any():
            raise marks.fault(
                int(beyond.argmax()),
                "a shifted label beyond the tokens",
                "has labels that are shifted already, and the last is a token that its input_ids lack, so it would "
                "not be learnt",
                "Append that token to input_ids, and -100 to the labels. To do without it, make that label -100.",
            )
        return np.asarray(are_shifted)


def _labels(marks: Marks) -> tuple[Array, Array, Array]:
    """The label of each token; the parts that have labels; and those among them whose are `shift_labels`."""
    table, labels = marks.table, None
    has = {name: table.present(name) if name in table.fields else np.zeros(len(table), bool) for name in LABELS}
    for name in (name for name in LABELS if name in table.fields):
        values = marks.read(name, IGNORED)
        if values.dtype.kind not in "iu" and table.fields[name].dtype.kind not in "iu":
            raise ValueError(f"{name!r} must be a list of integers, but it has the dtype {values.dtype}. Convert it.")
        labels = values if labels is None else np.where(marks.spread(has[name]), values, labels)
    assert labels is not None
    return labels, has["labels"] | has[_SHIFTED], has[_SHIFTED]


def _predicted(marks: Marks, marked: Array) -> Array:
    """Unmark, in place, the tokens that nothing predicts: padding, and the first of a part or a document."""
    marked[marks.bounds[:-1][marks.parts.kept > 0]] = False
    if marks.shown is not None:
        marked[1:] &= marks.shown[1:] & marks.shown[:-1]
    if marks.opens is not None:
        marked &= ~marks.opens
    return marked


def _in_turns(marks: Marks) -> Array:
    """bool: the tokens of a response or an assistant's turn."""
    (owners, *cuts), parts = _known_turns(marks.table), marks.parts
    starts, ends = (np.clip(cut - parts.offsets[owners], 0, parts.kept[owners]) for cut in cuts)
    return mask(int(marks.bounds[-1]), marks.bounds[owners] + starts, ends - starts)


def _known_turns(table: Table) -> Turns:
    turns = table.turns()
    if (lost := turns.starts < 0).any():
        owner, before, after = (int(column[lost.argmax()]) for column in turns)
        raise BadExample(
            table.place(owner),
            "targets that do not fit the tokens",
            f"has {after} tokens after its transform and {~before} before, so it is no longer known which are the "
            "response",
            f'Cut or extend {TARGETS!r} alike, return "labels" too, or pass train_on="all".',
            joint=" ",
        )
    return turns
