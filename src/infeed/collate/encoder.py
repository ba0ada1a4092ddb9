"""The collate for models that read a text whole, as BERT does."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from infeed.arrays.kernels import index, kernel
from infeed.arrays.padding import concatenate
from infeed.arrays.random import below
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.collate.arrays import check_labels_are_numbers
from infeed.collate.base import Batches
from infeed.collate.bundle import Bundle
from infeed.collate.marks import (
    ATTENTION,
    IGNORED,
    LAYOUT,
    LOSS_MASKS,
    Marks,
    Runs,
    check_no_masks,
    check_no_weights,
    has_word,
    is_single,
    others,
)
from infeed.collate.media import for_rows, media_fields
from infeed.collate.targets import TargetRule, examples_in_step, loss_weights
from infeed.collate.tokens import (
    TokenCollate,
    by_tokens,
    encoder_inputs,
    is_token_list,
    require_targets,
    token_field,
)
from infeed.errors import BadExample
from infeed.planning.policy import Policy
from infeed.sources.source import Source
from infeed.store.dimensions import KIN, TOKENS
from infeed.store.table import Field, Table
from infeed.text.hugging_face import open_tokenizer
from infeed.text.texts import TYPES
from infeed.text.tokenizer import Vocabulary

_LABELS = ("labels", "label")
# A list of integers with one of these words in its name holds a class for each word or token.
_TAGS = {"tag", "tags", "label", "labels", "ner", "pos", "upos", "xpos", "chunk", "chunks", "iob", "bio", "slots"}
_PAD_INSTEAD = "Pad instead, with Dynamic or Buckets."


@dataclass(frozen=True, kw_only=True)
class Encoder(TokenCollate):
    """Arrays for BERT and its kin: to predict hidden tokens, to tag tokens, to classify texts or to embed them.

    A batch has `input_ids`, `token_type_ids` if the data does, and `labels` if it does or there is a `mask`. Padded, it
    adds `attention_mask` and `example_mask`; packed, `position_ids`. `num_items_in_batch` counts the labels of its
    whole step, or else the examples, and `loss_weight` is each shard's share of them.

    Several texts, as from `tokenize=["query", "passage"]`, get the keys of sentence-transformers: `query_input_ids`,
    `query_attention_mask` and so on, and `label`.

    Args:
        mask: The share of tokens to hide and predict, which are drawn anew in each epoch.
        tokenizer: For `mask`, as `load` takes it.
        labels: The field with a label for each token or for each example. By default `labels` or `label`, or
            else the one list of tags.
        pad: The id on padding. By default the tokenizer's pad token, else its end token, else 0.
        segment_ids: Add `segment_ids`, from 1 in each row and 0 on padding.
        keep: Other fields to pass on.
        count: If False there is no `num_items_in_batch` or `loss_weight`, and a transform is free to change the
            number of labels.
    """

    mask: float = 0.0
    tokenizer: Any = field(default=None, repr=False)
    labels: str | None = None
    pad: int | None = None
    segment_ids: bool = False
    keep: str | Sequence[str] = ()
    count: bool = True
    _vocabulary: Vocabulary | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.mask, bool) or not (isinstance(self.mask, Real) and 0 <= self.mask <= 1):
            raise ValueError(f"mask must be a share of the tokens, such as 0.15; got {self.mask!r}.")
        if bool(self.mask) != (self.tokenizer is not None):
            raise ValueError("mask and tokenizer go together, as in Encoder(mask=0.15, tokenizer=name).")
        if self.mask and self.labels:
            raise ValueError("With mask, the hidden tokens are the labels. Leave out labels=.")
        super().__post_init__()
        if self.mask:
            object.__setattr__(self, "_vocabulary", open_tokenizer(self.tokenizer).for_masking())

    def policy_for(self, policy: Policy, source: Source) -> Policy:
        text = source.schema.text
        if self._vocabulary and text.vocabulary not in (None, self._vocabulary.digest):
            raise ValueError(f"The data is tokenised by {text.tokenizer}. Give Encoder that tokenizer too.")
        return by_tokens(policy, source, [dim for dim in source.dims if self._is_tags(dim)] if policy.packs else ())

    def check(self, source: Source, tables: Iterable[Table], stored: bool) -> None:
        def rule_for(table: Table) -> TargetRule | None:
            if not is_token_list(table.fields.get(TOKENS)):
                return None
            if self.mask:
                return self._masking(str(table.fields[TOKENS].axes[0]))
            return self._rule(table.fields, name) if (name := self._label_field(table.fields)) else None

        fields = source.schema.fields
        if stored and not self.mask and (name := self._label_field(fields)) and not fields[name].ragged:
            _example_labels(source.columns_of(None), name, source, TOKENS in fields)
        of_labels = "Give them labels from 0. To predict, leave the field out with columns=."
        require_targets(tables, rule_for, "All their tokens are special ones." if self.mask else of_labels)

    def _masking(self, dim: str, keeps_end: bool = False) -> "_Masking":
        assert self._vocabulary
        return _Masking(
            dim=dim, framed=True, keeps_end=keeps_end, has_end_token=False, share=self.mask, vocabulary=self._vocabulary
        )

    def _rule(self, fields: Mapping[str, Field], name: str, keeps_end: bool = False) -> TargetRule | None:
        """What counts among the labels in the field `name`. None if every example does, as with scores."""
        labels, dim = fields[name], str(fields[self._texts(fields)[0]].axes[0])
        if labels.ragged:
            return TargetRule(
                dim=dim,
                labels=name,
                masks=(*LOSS_MASKS, ATTENTION),
                weighed=(*self.keep, ATTENTION),
                framed=True,
                keeps_end=keeps_end,
                has_end_token=False,
            )
        return _Classes(dim=dim, labels=name) if is_single(labels) and labels.dtype.kind in "biu" else None

    def _texts(self, fields: Mapping[str, Field], separate: Container[str] = ()) -> list[str]:
        """The fields of tokens. Those that are `separate` were tokenised by `load`."""
        aside = {*KIN, *_LABELS, self.labels, *self.keep}
        lists = [name for name, one in fields.items() if one.ragged and one.dtype.kind in "iu" and name not in aside]
        texts = [TOKENS] if TOKENS in fields else [name for name in lists if name in separate] or lists
        if not texts or (self.mask and texts != [TOKENS]):
            raise ValueError(
                f"Encoder needs the field {TOKENS!r}, or without mask any lists of ids, but the fields are "
                f"{list(fields)}. For text, pass tokenizer= to load, and name its field as in columns={{'text': ...}}."
            )
        return texts

    def _is_tags(self, name: str) -> bool:
        return name == self.labels or (has_word(name, _TAGS) and name not in LOSS_MASKS and name not in self.keep)

    def _label_field(self, fields: Mapping[str, Field]) -> str | None:
        if self.labels and self.labels not in fields:
            raise ValueError(f"labels names {self.labels!r}, but the fields are {list(fields)}.")
        if name := self.labels or next((name for name in _LABELS if name in fields), None):
            return name
        if not is_token_list(fields.get(TOKENS)):
            return None
        lists = [name for name in fields if is_token_list(fields[name]) and name not in (TOKENS, *KIN, *LAYOUT)]
        aligned = [name for name in lists if fields[name].axes == fields[TOKENS].axes and not has_word(name, {"mask"})]
        tags = [name for name in lists if self._is_tags(name) or (name in aligned and name not in self.keep)]
        if len(tags) > 1 or (tags and not self._is_tags(tags[0])):
            raise ValueError(
                f"The batch would have no labels, though {tags} may hold some. Name the field to learn, as in "
                f"Encoder(labels={tags[0]!r}). To learn none, name them in keep=, or leave them out with columns=."
            )
        return tags[0] if tags else None

    def _inputs(self, bundle: Bundle, name: str, tokens: Array) -> dict[str, list[Array]]:
        dim = str(bundle.fields[name].axes[0])
        arrays, marks = (
            {TOKENS: bundle.split(tokens, dim)},
            TargetRule(dim=dim, keeps_end=bundle.keeps_end).marks_in(bundle),
        )
        if name == TOKENS and TYPES in bundle.fields:
            arrays[TYPES] = bundle.split(marks.placed(bundle, TYPES, 0), dim)
        return arrays | encoder_inputs(bundle, marks, "Use Pack.", segment_ids=self.segment_ids)

    def _without_end_token(self, bundle: Bundle) -> tuple[Bundle, list[str]]:
        """That bundle, and its fields of tokens."""
        texts = self._texts(bundle.fields, bundle.source.schema.dimensions.separate)
        return bundle.without_end_token(*(str(axis) for name in texts for axis in bundle.fields[name].ragged)), texts

    def output_cells(self, bundle: Bundle) -> list[Array]:
        bundle, texts = self._without_end_token(bundle)
        return bundle.owners(str(bundle.fields[texts[0]].axes[0]))

    def _labels(self, bundle: Bundle, tokens: dict[str, Array]) -> tuple[list[Array] | None, TargetRule | None, Ints]:
        """Each batch's labels, the rule that counts them unless examples count, and how many each piece has.

        The hidden ones among the flat `tokens` of each text are changed in place.
        """
        fields, each = bundle.fields, np.ones(len(bundle.lengths), np.int64)
        dim = str(fields[next(iter(tokens))].axes[0])
        if self.mask:
            check_no_masks(others(bundle, self.keep))
            masking = self._masking(dim, bundle.keeps_end)
            counts = masking.runs(masking.marks_in(bundle)).lengths
            return bundle.split(masking.hide(bundle, tokens[TOKENS], counts), dim), masking, counts
        if not (name := self._label_field(fields)):
            return None, None, each
        rule = self._rule(fields, name, bundle.keeps_end)
        if rule and fields[name].ragged:
            check_no_masks(others(bundle, {*self.keep, *LOSS_MASKS}))
            runs = rule.runs(marks := rule.marks_in(bundle))
            labels = runs.labels(marks.placed(bundle, name, IGNORED), bundle.starts((dim,)))
            return bundle.split(labels, dim), rule, runs.counts(len(each))
        if bundle.packed:
            raise ValueError(
                f"{name!r} has a label for each example, and a model's head reads only the first example of a packed "
                f"row. {_PAD_INSTEAD} If you do not train on it, leave it out with columns=."
            )
        labels = _example_labels(bundle.table, name, bundle.source, len(tokens) == 1)
        flat = bundle.split(bundle.each(labels, IGNORED if rule else 0))
        return (flat, rule, (labels >= 0).astype(np.int64)) if rule and len(tokens) == 1 else (flat, None, each)

    def collate(self, bundle: Bundle) -> Batches:
        (bundle, texts), pad_id = self._without_end_token(bundle), self._pad_id(bundle)
        if len(texts) > 1 and bundle.packed:
            raise ValueError(
                f"A model pools each row of {texts} into one vector, so they cannot be packed. {_PAD_INSTEAD}"
            )
        tokens = {name: token_field(bundle, name, pad_id) for name in texts}
        media = for_rows(bundle, media_fields(bundle, self.keep), self.keep)
        labels, rule, own = self._labels(bundle, tokens)
        arrays: dict[str, Sequence[Any]] = {
            f"{text}_{key}" if len(texts) > 1 else key: values
            for text in texts
            for key, values in self._inputs(bundle, text, tokens[text]).items()
        }
        if labels is not None:
            check_no_weights(bundle, others(bundle, {*self.keep, self.labels or ""}))
            arrays["label" if len(texts) > 1 else "labels"] = labels
        if not bundle.packed:
            arrays["example_mask"] = bundle.split(bundle.example_mask())
        if self.count:
            totals = rule.step_totals(bundle, own, "Encoder", read=True) if rule else examples_in_step(bundle)
            arrays |= loss_weights(bundle, own, totals)
        return self._with_kept(bundle, arrays, media)


def _example_labels(table: Table, name: str, source: Source, is_one_text: bool) -> Array:
    """Classes as int64; scores, and several classes at once, as float32."""
    field = table.fields[name]
    if field.dtype.kind not in "biuf":
        raise ValueError(f"{name!r} must hold numbers. Number the classes from 0, as the model's label2id does.")
    are_classes = field.dtype.kind != "f" and not field.axes
    if are_classes and is_one_text:  # A loss for several texts has a meaning of its own for -1.
        return _classes(table, name, source)
    if not (present := table.present(name)).all():
        raise BadExample(
            table.place(int(present.argmin())),
            f"a null in {name!r}",
            f"has nothing in {name!r}, and only a classifier's loss can pass over a missing label",
            f"Fill it in, or leave such examples out: data.filter(lambda example: example[{name!r}] is not None).",
            joint=" ",
        )
    check_labels_are_numbers(table, name)
    return concatenate(table.ragged(name))[0].astype(np.int64 if are_classes else np.float32)


def _given_classes(table: Table, name: str) -> Ints:
    """That of each example, or -100 if it has none."""
    classes, some = np.full(len(table), IGNORED, np.int64), np.flatnonzero(table.present(name))
    classes[some] = concatenate(table.select(some).ragged(name))[0]
    return classes


def _classes(table: Table, name: str, source: Source) -> Ints:
    """That of each example, or -100. Data sets mark an unlabelled one with -1, but -1, 0 and 1 may be a scale."""
    classes = _given_classes(table, name)
    odd = (classes < 0) & (classes != IGNORED)
    if odd.any() and not ((classes[odd] == -1).all() and (classes.max() > 1 or _has_class_above_1(source, name))):
        index, column = int(np.where(odd, classes, 0).argmin()), f"data.column({name!r})"
        raise BadExample(
            table.place(index),
            "a negative class",
            f"has the class {classes[index]} in {name!r}, but a model numbers its classes from 0",
            f"If that is a class, number them so: data.assign({name}=np.unique({column}, return_inverse=True)[1]). "
            f"If it marks an example without a label, use data.assign({name}=np.where({column} < 0, -100, {column})), "
            "or to predict, leave the field out with columns=.",
            joint=" ",
        )
    return np.where(odd, IGNORED, classes)


def _has_class_above_1(source: Source, name: str) -> bool:
    """The examples are read only until one has."""
    return any(isinstance(one := example.get(name), Integral) and int(one) > 1 for example in source)


@dataclass(frozen=True, kw_only=True)
class _Classes(TargetRule):
    """A piece has one target, unless its example is unlabelled."""

    def reads(self, fields: Container[str]) -> list[str]:
        return [self.labels] if self.labels in fields else []

    def runs(self, marks: Marks) -> Runs:
        table, given = marks.table, marks.table.fields.get(self.labels)
        # Where the source has names or no labels at all, a transform has yet to make the classes.
        counts = table.present(self.labels).astype(np.int64) if given else np.ones(len(table), np.int64)
        if given and is_single(given) and given.dtype.kind in "biu":
            counts *= _given_classes(table, self.labels) >= 0
        return Runs(np.arange(len(table)), np.zeros_like(counts), counts)


@kernel
def _hide(tokens: Ints, labels: Ints, cells: Ints, pieces: Ints, ordinary: Ints, mask_id: int) -> None:
    """Each line of `pieces` is a key, a first draw, a run of `cells`, and how many of those to choose.

    As in BERT, eight in ten of the chosen become the mask token, one becomes a random token, and one stays.
    """
    for piece in range(len(pieces)):
        key, draw, first, end, wanted = pieces[piece]
        for at in range(first, end):
            draw += 3
            if below(key, draw, end - at) < wanted:
                wanted -= 1
                cell, tenth = index(cells[at]), below(key, draw + 1, 10)
                labels[cell] = tokens[cell]
                if tenth < 8:
                    tokens[cell] = mask_id
                elif tenth == 8:
                    tokens[cell] = ordinary[index(below(key, draw + 2, len(ordinary)))]


@dataclass(frozen=True, kw_only=True)
class _Masking(TargetRule):
    """`share` of each piece's ordinary tokens are targets, and at least one.

    How many follows from the tokens alone, so every rank can count a step's targets without drawing them.
    """

    share: float
    vocabulary: Vocabulary

    def reads(self, fields: Container[str]) -> list[str]:
        return [name for name in (TOKENS, ATTENTION) if name in fields]

    def runs(self, marks: Marks) -> Runs:
        """One for each part, which tells only how many targets it has."""
        is_ordinary = self._is_ordinary(marks.read(TOKENS, 0))
        ordinary = np.diff(starts_of(is_ordinary if marks.shown is None else is_ordinary & marks.shown)[marks.bounds])
        counts = np.minimum(np.maximum(np.rint(self.share * ordinary).astype(np.int64), 1), ordinary)
        return Runs(np.arange(len(counts)), np.zeros_like(counts), counts)

    def _is_ordinary(self, ids: Ints) -> Array:
        return np.isin(ids, self.vocabulary.specials, invert=True)

    def hide(self, bundle: Bundle, tokens: Ints, counts: Ints) -> Ints:
        """Change the flat `tokens` of `bundle` in place, `counts` of each piece, and return their labels."""
        cells = np.flatnonzero(self._is_ordinary(tokens) & self.marks_in(bundle).attention(bundle))
        starts, offsets = bundle.starts((self.dim,)), bundle.pieces.offsets
        firsts, ends = np.searchsorted(cells, [starts, starts + bundle.lengths[:, bundle.dims.index(self.dim)]])
        draws = np.zeros_like(firsts) if offsets is None else 3 * offsets[:, 0]
        labels, vocabulary = np.full(len(tokens), IGNORED, np.int64), self.vocabulary
        pieces = np.stack([bundle.seeds(), draws, firsts, ends, counts], axis=1)
        _hide(tokens, labels, cells, pieces, vocabulary.ordinary, vocabulary.mask_id)
        return labels
