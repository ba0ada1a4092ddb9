"""The fields in which tokenised data says which of its tokens are learnt, which are padding and where documents begin.

Each library has its own names for them. Those whose meaning is certain are listed here, and are read from whichever
dimension `load` gave them. A field that only looks like one of them is refused, so that none is passed over.
"""

from collections.abc import Collection, Iterable, Set
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from infeed.arrays.kernels import address_of
from infeed.arrays.padding import CopyMap, Ragged, concatenate, pad
from infeed.arrays.runs import ranges, starts_of
from infeed.arrays.types import Array, Ints
from infeed.collate.bundle import Bundle
from infeed.errors import BadExample
from infeed.store.dimensions import INNER_MASK, with_parents
from infeed.store.table import Field, Table
from infeed.store.targets import Turns
from infeed.text.extras import is_switch, when_learnt, words_of

IGNORED = -100  # the label of a token that is no target
ATTENTION = "attention_mask"  # 0 on padding. In a row that is packed already, it may number the documents.

# 1 on the tokens that are learnt. Those for tools are 0 on what a tool returned, which the model does not write.
LOSS_MASKS = (
    *("loss_mask", "loss_masks", "label_mask", "labels_mask", "target_mask", "train_mask", "token_loss_mask"),
    *("loss_weights", "loss_weight", "loss_scale", "label_weights", "token_weights"),
    *("tool_mask", "env_mask"),
)
# 1 on the tokens of a reply.
TURN_MASKS = (
    *("assistant_masks", "assistant_mask", "assistant_tokens_mask"),
    *("completion_mask", "response_mask", "answer_mask", "action_mask"),
)
# Where the documents of a row that is packed already lie: their lengths, their starts, or positions that restart.
_LENGTHS = ("seq_lengths", "seq_lens", "seqlens", "sequence_lengths", "doc_lens", "doc_lengths", "document_lengths")
_STARTS = ("cu_seqlens", "cu_seqlens_q", "cu_seq_lens", "cu_seq_lens_q", "cu_seq_lens_k", "cu_doc_lens", "seq_start_id")
_POSITIONS = ("position_ids", "input_pos")
BOUNDS = _LENGTHS + _STARTS
LAYOUT = (ATTENTION, *_POSITIONS, *BOUNDS)

# One number for a whole example.
_WEIGHTS = (
    "sample_weight",
    "example_weight",
    "loss_multiplier",
    "sample_mask",
    "instance_mask",
    "kto_tag",
    *LOSS_MASKS,
)


class Parts(NamedTuple):
    """The tokens of some pieces. Part `i` is `kept[i]` tokens from `offsets[i]` of an example that has `whole[i]`.

    In its piece it comes after `shifts[i]` special tokens, which truncation has moved there.
    """

    offsets: Ints
    kept: Ints
    whole: Ints
    shifts: Ints

    @classmethod
    def uncut(cls, whole: Ints) -> "Parts":
        return cls(np.zeros_like(whole), whole, whole, np.zeros_like(whole))

    def take(self, chosen: Ints) -> "Parts":
        return Parts(*(column[chosen] for column in self))


class Runs(NamedTuple):
    """Run `j` is `lengths[j]` consecutive tokens from `starts[j]` in piece `parts[j]`. In order; may be empty."""

    parts: Ints
    starts: Ints
    lengths: Ints

    def counts(self, parts: int) -> Ints:
        """The tokens in each of so many parts."""
        return np.bincount(self.parts, self.lengths, parts).astype(np.int64)

    def labels(self, values: Array, starts: Ints, shift: bool = False) -> Array:
        """The flat `values` in the runs and -100 elsewhere, given where each part `starts`.

        With `shift`, each label lies one place earlier, at the token that predicts it.
        """
        runs = Runs(*(column[self.lengths > 0] for column in self)) if shift else self
        at, lengths = starts[runs.parts] + runs.starts, runs.lengths[:, None]
        ragged = Ragged(address_of(values) + at * values.itemsize, lengths, (), values.dtype, values)
        return pad(ragged, CopyMap(len(values), at - shift, lengths, lengths), IGNORED)


def is_single(field: Field) -> bool:
    """Whether each example has one number in it."""
    return not (field.axes or field.dtype.hasobject)


class Marks:
    """Reads fields for the tokens along `dim` of `parts`, one of each example of `table`.

    Its arrays have the tokens of all the parts end to end. Nothing is read until it is asked for.
    """

    def __init__(self, table: Table, dim: str, parts: Parts) -> None:
        self.table, self.dim, self.parts = table, dim, parts

    @cached_property
    def bounds(self) -> Ints:
        """Where each part starts in the arrays, and last where they end."""
        return starts_of(self.parts.kept)

    def of_whole(self, chosen: Ints | None = None) -> "Marks":
        """For all the tokens of these examples, or of all."""
        if chosen is None and np.array_equal(self.parts.kept, self.parts.whole):
            return self
        whole = self.parts.whole if chosen is None else self.parts.whole[chosen]
        return Marks(self.table.select(chosen), self.dim, Parts.uncut(whole))

    def lists(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that the data has, unless as one number for each example."""
        fields = self.table.fields
        return [name for name in names if name in fields and not is_single(fields[name])]

    def spread(self, of_parts: Array) -> Array:
        """Each part's value for each of its tokens."""
        return of_parts.repeat(self.parts.kept)

    def any(self, of_tokens: Array) -> Array:
        """bool: the parts that have one of these tokens."""
        return np.diff(np.searchsorted(np.flatnonzero(of_tokens), self.bounds)) > 0

    def runs(self, numbers: Array) -> Runs:
        """Of equal numbers other than 0, or of True."""
        owners, starts, ends = Turns.numbered(numbers, self.bounds)
        return Runs(owners, starts + self.parts.shifts[owners], ends - starts)

    def cells(self, bundle: Bundle) -> Ints:
        """Where each token lies in a flat array of the bundle that the parts are from."""
        return ranges(bundle.starts((self.dim,)) + self.parts.shifts, self.parts.kept)

    def placed(self, bundle: Bundle, name: str, fill: int) -> Array:
        """A field of integers as a flat int64 array of that bundle, with `fill` wherever it has none."""
        field = self.table.fields[name]
        if field.dtype.kind not in "iub":
            raise ValueError(f"{name!r} must be a list of integers, but it has the dtype {field.dtype}. Convert it.")
        if field.axes == (self.dim,) and field.dtype != bool and self.table.present(name).all():
            return bundle.int64_field(name, fill)
        flat = np.full(len(bundle.mask(self.dim)), fill, np.int64)
        flat[self.cells(bundle)] = self.read(name, fill)
        return flat

    def fault(self, part: int, kind: str, cause: str, remedy: str) -> BadExample:
        """The error for the example that a part is from. `cause` starts with a verb."""
        return BadExample(self.table.place(part), kind, cause, remedy, joint=" ")

    def part_of(self, token: int) -> int:
        return int(np.searchsorted(self.bounds, token, side="right")) - 1

    def _whole_lists(self, name: str) -> tuple[Ragged, Ints | None]:
        """The lists in a field, and which examples have one unless all do, as in a mixture they may not."""
        field, present = self.table.fields[name], self.table.present(name)
        some = None if present.all() else np.flatnonzero(present)
        if some is not None and not len(some):
            return Ragged.over(np.zeros(0, np.int64), np.zeros((0, 1), np.int64)), some
        if field.dtype.hasobject or len(field.axes) != 1:
            raise ValueError(
                f"{name!r} must be a list of numbers with one entry for each token or document, but it has the dtype "
                f"{field.dtype} and the axes {list(field.axes)}. Mend it, or leave it out with columns=."
            )
        lists = self.table.select(some).ragged(name)
        return replace(lists, sizes=lists.sizes * field.cell[0], cell=()) if field.cell else lists, some

    def read(self, name: str, absent: int) -> Array:
        """A field's entry for each token, and `absent` for those of an example that lacks the field."""
        lists, some = self._whole_lists(name)
        parts = self.parts if some is None else self.parts.take(some)
        if self.table.fields[name].axes != (self.dim,) and (odd := lists.sizes[:, 0] != parts.whole).any():
            i = int(odd.argmax())
            raise self.fault(
                i if some is None else int(some[i]),
                f"another length in {name!r}",
                f"has {lists.sizes[i, 0]} entries in {name!r} and {parts.whole[i]} tokens",
                "Give it one entry for each token, those of the prompt too, or leave it out with columns=. For tags "
                f"of words, load the words with tokenizer= and columns={{'words': ..., 'tags': {name!r}}}.",
            )
        values = concatenate(lists.parts(parts.offsets, parts.kept))[0]
        if some is None:
            return values
        flat = np.full(self.bounds[-1], absent, np.result_type(values.dtype, np.int8))
        flat[ranges(self.bounds[some], parts.kept)] = values
        return flat

    def passing(self, masks: Iterable[str], weighed: Collection[str]) -> Array:
        """bool: the tokens that none of the data's `masks` has 0 for. Those that are `weighed` may hold weights."""
        passing = np.ones(self.bounds[-1], bool)
        for name in self.lists(masks):
            values = self.read(name, 1)
            passes = values != 0
            if name not in weighed and values.dtype != bool and (is_weight := values != passes).any():
                token = int(is_weight.argmax())
                raise self.fault(
                    self.part_of(token),
                    f"a weight in {name!r}",
                    f"has the weight {values[token]} in {name!r}, but labels can only say whether a token is learnt",
                    f"Give it only 0 and 1, or pass the collate keep={name!r} and weigh the tokens in your own loss.",
                )
            passing &= passes
        return passing

    @cached_property
    def _attention(self) -> Array | None:
        """The data's attention mask, unless it has none for these tokens, or one that is 1 throughout."""
        table, field = self.table, self.table.fields.get(ATTENTION)
        if field is None or not field.axes:
            return None
        is_apart = field.axes[0] == ATTENTION or not field.ragged  # as it is beside audio, where there are no tokens
        if not (field.axes[0] == self.dim or (is_apart and self.is_for_each_token(ATTENTION))):
            return None
        values = self.read(ATTENTION, 1) if table.present(ATTENTION).any() else None
        return None if values is None or (values == 1).all() else values

    def is_for_each_token(self, name: str) -> bool:
        """Whether a field is a list of numbers that every example has as many of as tokens."""
        axes, table = self.table.fields[name].axes, self.table
        if axes == (self.dim,):
            return True
        return (
            len(axes) == 1 and len(table) > 0 and np.array_equal(table.along(axes, table.sizes)[:, 0], self.parts.whole)
        )

    @cached_property
    def shown(self) -> Array | None:
        """bool: the tokens that are not the data's own padding. None if it has none."""
        return None if self._attention is None or self._attention.all() else np.asarray(self._attention != 0)

    def attention(self, bundle: Bundle) -> Array:
        """The same as a flat array of the bundle that the parts are from."""
        flat = bundle.mask(self.dim)
        if self.shown is not None:
            flat[self.cells(bundle)] = self.shown
        return flat

    @cached_property
    def opens(self) -> Array | None:
        """bool: the tokens that begin a document and are not the first of their part. None if there are none."""
        numbers, named = self._attention, self.lists(_POSITIONS + BOUNDS)
        if numbers is None and not named:
            return None
        opens = np.zeros(self.bounds[-1], bool)
        tokens = np.arange(len(opens)) if self.shown is None else np.flatnonzero(self.shown)
        follows = np.ones(len(tokens) + 1, bool)  # whether one of these `tokens` has another before it in its part
        follows[np.searchsorted(tokens, self.bounds)] = False
        before, after = tokens[:-1][follows[1:-1]], tokens[follows[:-1]]
        if numbers is not None:
            opens[after[numbers[after] != numbers[before]]] = True
        for name in named:
            opens[self._restarts(name, before, after) if name in _POSITIONS else self._listed_starts(name)] = True
        opens[tokens[~follows[:-1]]] = False
        return opens if opens.any() else None

    def _restarts(self, name: str, before: Ints, after: Ints) -> Ints:
        """Those of the tokens `after` whose positions are 0 again. They come next after those `before`."""
        positions = self.read(name, -1)
        later = positions[after].astype(np.int64)
        steps = later - positions[before]
        if (jumps := (steps != 1) & (later > 0) & (steps != after - before)).any():
            raise self.fault(
                self.part_of(int(after[jumps.argmax()])),
                f"{name} that jump",
                f"has {name} that neither count up nor start again from 0, as those of a row that is packed do",
                "Leave the field out with columns=, or take the data as it is with the default collate.",
            )
        return np.asarray(after[later == 0])

    def _listed_starts(self, name: str) -> Ints:
        """The tokens at which a field of BOUNDS says that a document starts."""
        lists, some = self._whole_lists(name)
        values, firsts = concatenate(lists)
        values, counts = values.astype(np.int64), np.diff(firsts)
        owners = (np.arange(len(counts)) if some is None else some).repeat(counts)
        starts = np.cumsum(values) - starts_of(values)[firsts[:-1]].repeat(counts) if name in _LENGTHS else values
        whole, lasts = self.parts.whole[owners], firsts[1:][counts > 0] - 1
        wrong = (values < 0) | (starts > whole)
        if name != "seq_start_id":  # The others end where the row does.
            wrong[lasts] |= starts[lasts] != whole[lasts]
        if wrong.any():
            raise self.fault(
                int(owners[wrong.argmax()]),
                f"{name} that do not fit",
                f"is packed already, but its {name!r} do not fit its {whole[wrong.argmax()]} tokens",
                "Make the documents cover the row, or load the separate examples.",
            )
        within = starts - self.parts.offsets[owners]
        return np.asarray((self.bounds[owners] + within)[(within > 0) & (within < self.parts.kept[owners])])


def has_word(name: Any, words: Set[str]) -> bool:
    return not words.isdisjoint(words_of(name))


def others(bundle: Bundle, used: Collection[str]) -> dict[str, Field]:
    """The fields that are not `used`. A dict's name stands for all that is in it."""
    return {
        name: field
        for name, field in bundle.fields.items()
        if name not in used and not any(parent in used for parent in with_parents(name))
    }


def check_no_masks(unused: dict[str, Field], remedy: str = "") -> None:
    """Refuse a list that looks like a mask. Some libraries mark what is learnt in theirs, and some what is not."""
    for name, field in unused.items():
        is_known = name in LOSS_MASKS or name in TURN_MASKS or name == "shift_labels"
        is_about_inputs = str(name).endswith((ATTENTION, INNER_MASK, "special_tokens_mask"))
        if field.axes and (is_known or (has_word(name, {"mask", "masks"}) and not is_about_inputs)):
            raise ValueError(
                f"The field {name!r} may say which tokens are learnt, and the batch would not have it. {remedy}To use "
                f"it in a loss of your own, pass the collate keep={name!r}. Otherwise leave it out with columns=."
            )


def check_no_weights(bundle: Bundle, unused: dict[str, Field], weights: Collection[str] = ()) -> None:
    """Refuse a number by which an example is to count more or less than others. `weights` are further names of such."""
    for name, field in unused.items():
        if is_single(field) and (name in _WEIGHTS or name in weights or (field.dtype == bool and is_switch(name))):
            usual = int(when_learnt(name))
            pieces = np.flatnonzero(bundle.table.present(name))
            values = concatenate(bundle.table.select(pieces).ragged(name))[0]
            if (odd := values != usual).any():
                raise bundle.bad_example(
                    int(pieces[odd.argmax()]),
                    f"a weight in {name!r}",
                    f"has {values[odd.argmax()]} in {name!r}, but the batch would teach it like any other example",
                    f"To leave such examples out, use data.select(data.column({name!r}) == {usual}). To weigh them in "
                    f"a loss of your own, pass the collate keep={name!r}. If it means something else, leave it out "
                    "with columns=.",
                )
