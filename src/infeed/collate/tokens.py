"""What the collates for models of tokens share: the options `pad` and `keep`, and a model's inputs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from infeed.arrays.memory import as_int64
from infeed.arrays.padding import mask
from infeed.arrays.types import Array, whole
from infeed.collate.arrays import kept_fields
from infeed.collate.base import Batches, Collate
from infeed.collate.bundle import Bundle
from infeed.collate.marks import ATTENTION, LAYOUT, LOSS_MASKS, TURN_MASKS, Marks, Runs
from infeed.collate.targets import TargetRule
from infeed.planning.policy import Policy
from infeed.sources.source import Source
from infeed.store.dimensions import MEDIA, MEDIA_TOKENS, as_list
from infeed.store.table import Field, Record, Table

_PADDED_WITH = 3  # So many pad tokens in a row at an end of an example are padding, and no part of its text.


class TokenCollate(Collate):
    """The base of frozen dataclasses that have the fields `pad` and `keep`."""

    pad: int | None
    keep: str | Sequence[str]

    def __post_init__(self) -> None:
        if self.pad is not None:
            whole("pad", self.pad, 0)
        object.__setattr__(self, "keep", tuple(as_list(self.keep)))

    def complete(self, examples: Iterable[Record], source: Source) -> None:
        """Text that is mixed with chats has no media."""
        for example in examples if source.schema.text.media else ():
            if example.get(MEDIA) is None:
                example[MEDIA] = b""

    def _pad_id(self, bundle: Bundle) -> int:
        """Masks and labels come from sizes, so any id that the model has will do, the end token's too."""
        choices = self.pad, bundle.text.pad_id, bundle.text.eos_id
        return next((int(choice) for choice in choices if choice is not None), 0)

    def _with_kept(self, bundle: Bundle, arrays: Batches, media: Batches) -> dict[str, Sequence[Any]]:
        """`media` has the images and audio that are laid out already, whether `keep` names them or not."""
        keep = [name for name in self.keep if name not in media]
        return {**arrays, **media, **kept_fields(bundle, keep, arrays)}


def require_targets(tables: Iterable[Table], rule_for: Callable[[Table], TargetRule | None], remedy: str) -> None:
    """Raise if there are examples and none has a target. Data that no rule is for needs none."""
    examples = 0
    for table in tables:
        if (rule := rule_for(table)) is None or rule.counts(table).any():
            return
        examples += len(table)
    if examples:
        raise ValueError(f"There is nothing to learn: no example has a target. {remedy}")


def by_tokens(policy: Policy, source: Source, labels: Collection[str]) -> Policy:
    """If `policy` packs rows of one length, that is the tokens'. Lists that mark them fit wherever the tokens do."""
    tokens = source.schema.dimensions.of_tokens
    if not policy.packs or len(dims := source.dims) == 1 or tokens not in dims:
        return policy
    widened = policy.with_dimensions(len(dims), lambda *sizes: sizes[dims.index(tokens)])
    unknown = [dim for dim in dims if dim not in (tokens, MEDIA_TOKENS, *labels, *LOSS_MASKS, *TURN_MASKS, *LAYOUT)]
    if unknown and widened != policy:
        raise ValueError(
            f"Rows are packed by their tokens, but the lists {unknown} have lengths of their own. Load them with "
            f"unplanned={unknown}, or leave them out with columns=. If they have an entry for each token, say so: "
            f"dims={{{tokens!r}: {['input_ids', *unknown]}}}."
        )
    return widened


def is_token_list(field: Field | None) -> bool:
    return field is not None and field.dtype.kind in "iu" and len(field.axes) == 1 and bool(field.ragged)


def token_field(bundle: Bundle, name: str, fill: int) -> Array:
    """A field of token ids or labels as int64, which is what losses and embeddings take."""
    if not is_token_list(field := bundle.fields[name]):
        raise ValueError(
            f"{name!r} must be a list of integers whose length is a dimension, but it has the dtype {field.dtype} and "
            f"the axes {list(field.axes)}. For text, pass tokenizer= to load; for lists of one length, dims=."
        )
    return bundle.int64_field(name, fill)


def check_no_padding(bundle: Bundle, dim: str, labels: Array, runs: Runs, pad_id: int | None, remedy: str) -> None:
    """Refuse targets that begin or end with the data's own padding. `runs` are the targets among the flat `labels`."""
    if pad_id is None:
        return
    long = np.flatnonzero(runs.lengths >= _PADDED_WITH)
    firsts = bundle.starts((dim,))[runs.parts[long]] + runs.starts[long]
    for at in (firsts, firsts + runs.lengths[long] - _PADDED_WITH):
        some = np.flatnonzero(labels[at + 1] == pad_id)
        if len(some) and (padded := (labels[at[some, None] + np.arange(_PADDED_WITH)] == pad_id).all(axis=1)).any():
            raise bundle.bad_example(
                int(runs.parts[long[some[padded.argmax()]]]),
                "padding among the targets",
                f"is padded already, with the id {pad_id}, and that padding would be learnt",
                f"Tokenise without padding, or {remedy}.",
            )


def distinct_pad_id(bundle: Bundle) -> int | None:
    """The tokenizer's, unless it also ends texts."""
    return None if bundle.text.pad_id == bundle.text.eos_id else bundle.text.pad_id


def boundaries(bundle: Bundle, marks: Marks, *, joined: bool, segment_ids: bool, remedy: str = "") -> dict[str, Array]:
    """The flat arrays that tell a model where the examples are, and the documents of those that are packed already.

    Those that are `joined` in rows get `position_ids`, and padded ones an `attention_mask`. That cannot keep documents
    apart, and `remedy` says what does.
    """
    dim, starts = marks.dim, bundle.starts((marks.dim,))
    if not joined:
        if marks.opens is not None:
            cause = "is packed already, and its documents would attend to each other in a padded row"
            raise marks.fault(marks.part_of(int(marks.opens.argmax())), "packed already", cause, remedy)
        flat = {ATTENTION: as_int64(marks.attention(bundle))}
    elif marks.shown is None and marks.opens is None:
        flat = {"position_ids": bundle.position_ids(dim, starts, bundle.lengths[:, bundle.dims.index(dim)])}
    else:
        segments = _segments(marks)
        firsts, rows = starts[segments.parts] + segments.starts, bundle.pieces.rows[segments.parts]
        flat = {"position_ids": bundle.position_ids(dim, firsts, segments.lengths)}
        numbers = (1 + np.arange(len(rows)) - np.searchsorted(rows, rows)).astype(np.int32)
        cells = len(flat["position_ids"])
        return flat | {"segment_ids": mask(cells, firsts, segments.lengths, numbers)} if segment_ids else flat
    return flat | {"segment_ids": bundle.segment_ids(dim)} if segment_ids else flat


def _segments(marks: Marks) -> Runs:
    """The documents of each piece, without the data's own padding."""
    documents = np.ones(marks.bounds[-1], np.int64) if marks.opens is None else 1 + np.cumsum(marks.opens)
    segments = marks.runs(documents if marks.shown is None else documents * marks.shown)
    owners = segments.parts
    of = documents[marks.bounds[owners] + segments.starts - marks.parts.shifts[owners]]
    if (holes := (np.diff(owners) == 0) & (np.diff(of) == 0)).any():
        raise marks.fault(
            int(owners[holes.argmax()]),
            "an attention_mask that hides tokens",
            "has an attention_mask that hides tokens in its middle, which a packed row cannot express",
            "Remove those tokens, or pad instead, with Dynamic or Buckets.",
        )
    return segments


def encoder_inputs(bundle: Bundle, marks: Marks, remedy: str, *, segment_ids: bool = False) -> dict[str, list[Array]]:
    """Each batch's `boundaries` for an encoder. An empty row is unmasked, since models fail on an empty input."""
    flat = boundaries(bundle, marks, joined=bundle.packed, segment_ids=segment_ids, remedy=remedy)
    arrays = {key: bundle.split(array, marks.dim) for key, array in flat.items()}
    for shown in arrays.get(ATTENTION, ()):
        shown[~shown.any(axis=1)] = 1
    return arrays


def without_cache(bundle: Bundle) -> Batches:
    """Transformers tells the examples of a row apart by their positions only if there is no cache and no mask."""
    return {"use_cache": [False] * len(bundle)}
