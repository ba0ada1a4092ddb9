"""Fields as they are, with the masks that say what is in them: the default collate, and the `keep=` of the others."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.arrays.padding import concatenate, fill_value
from infeed.arrays.runs import starts_of
from infeed.arrays.sparse import Sparse
from infeed.arrays.types import Array
from infeed.collate.base import Batches, Collate
from infeed.collate.bundle import Axes, Bundle, Side
from infeed.collate.marks import IGNORED
from infeed.collate.unplanned import inner_dims
from infeed.errors import BadExample
from infeed.sources.source import Source
from infeed.store.dimensions import INNER_MASK, SPARSE_PARTS, TOKENS
from infeed.store.table import Field, Table, typed_fields

AUDIO = ("input_values", "input_features", "audio", "waveform")
_LABELS = ("labels", "label")
_TRANSCRIPTS = ("labels", "text", "transcript", "sentence", TOKENS)


@dataclass(frozen=True)
class Arrays(Collate):
    """Each field in its own dtype, `example_mask`, and for each dimension its mask or its segments.

    Unpacked, a dimension gives `<dim>_mask` (bool; `attention_mask` for `input_ids`). Packed, it gives
    `<dim>_segment_ids` (from 1; 0 on padding) and `<dim>_positions`, both int32.

    Args:
        pad: The value of padding along dimensions, or a dict of values by field, with 0 for the rest. By default 0, but
            for `input_ids` the tokenizer's pad id if it has one. `labels` and their like get -100, unless the dict
            names them or the value is negative.
        side: Where in a row the padding goes.
    """

    pad: float | Mapping[str, float] | None = None
    side: Side = "right"

    def __post_init__(self) -> None:
        if self.side not in ("left", "right"):
            raise ValueError(f'side must be "left" or "right", got {self.side!r}.')

    @property
    def counts_steps(self) -> bool:
        return False

    def _fill(self, name: str, bundle: Bundle) -> Any:
        field = bundle.fields[name]
        value: Any
        is_chosen = name in self.pad if isinstance(self.pad, Mapping) else field.ragged and (self.pad or 0) < 0
        if _holds_classes(name, field) and not is_chosen:
            return IGNORED
        if self.pad is None:
            value = (bundle.text.pad_id or 0) if name == TOKENS and field.dtype.kind in "iu" else 0
        elif isinstance(self.pad, Mapping):
            value = self.pad.get(name, 0)
        else:
            value = self.pad if field.ragged and name != "attention_mask" and field.dtype != bool else 0
        if field.dtype.hasobject or (isinstance(value, int) and value == 0):
            return None
        try:
            return value if _holds_classes(name, field) and value == int(value) else fill_value(value, field.dtype)[0]
        except ValueError:
            raise ValueError(
                f"The padding value {value!r} cannot be stored in {name!r}, which is {field.dtype}. Give each field "
                "its own, as in Arrays(pad={'input_ids': 1})."
            ) from None

    def check(self, source: Source, tables: Iterable[Table], stored: bool) -> None:
        for name, field in source.schema.fields.items() if stored else ():
            if name in _LABELS and not field.ragged and field.dtype.kind == "f":
                check_labels_are_numbers(source.columns_of(None), name)

    def output_cells(self, bundle: Bundle) -> list[Array]:
        return bundle.owners(bundle.main_dim, self.side)

    def collate(self, bundle: Bundle) -> Batches:
        fields = typed_fields(bundle.fields)
        if isinstance(self.pad, Mapping) and (unknown := self.pad.keys() - fields.keys()):
            raise ValueError(f"pad names {sorted(unknown)}, but the fields are {list(fields)}.")
        for name in (name for name in _LABELS if name in fields):
            check_labels_are_numbers(bundle.table, name)
        clips = {axis for name in AUDIO if name in fields for axis in fields[name].ragged}
        texts = (fields[name] for name in _TRANSCRIPTS if name in fields)
        if clips and any((one.ragged or one.dtype.hasobject) and clips.isdisjoint(one.ragged) for one in texts):
            check_whole_clips(bundle, clips)
        passed = _Passed(bundle, self.side)
        passed.add_fields(fields, lambda name: self._fill(name, bundle))
        passed.add("example_mask", bundle.example_mask())
        for dim in bundle.dims:
            passed.add_dimension(dim)
        return passed.arrays


def _holds_classes(name: str, field: Field) -> bool:
    """Whether a loss takes the field as it is, and so would learn its padding unless that is -100.

    A `target` is not among them, since it is fed to a decoder too, nor a list of constant length, which marks classes.
    """
    if field.dtype.kind not in "iu" or (field.axes and not field.ragged):
        return False
    last = str(name).rpartition(".")[2]
    return (
        last in ("labels", "label_ids", "ner_tags")
        or last.endswith("_labels")
        or (last == "label" and bool(field.axes))
    )


def check_labels_are_numbers(table: Table, name: str) -> None:
    """Refuse a label that is NaN or infinite, since one makes the loss and then every weight NaN."""
    if table.fields[name].dtype.kind != "f":
        return
    some = np.flatnonzero(table.present(name))
    values, starts = concatenate(table.select(some).ragged(name))
    if not (sound := np.isfinite(values)).all():
        cell = np.unravel_index(sound.argmin(), sound.shape)
        raise BadExample(
            table.place(int(some[np.searchsorted(starts, cell[0], side="right") - 1])),
            f"a label in {name!r} that is no number",
            f"has {values[cell]} in {name!r}, which would make the loss NaN",
            f"Mend it, or leave such examples out: data.filter(lambda example: np.isfinite(example[{name!r}]).all()). "
            "If your own loss passes over them, give the field another name with columns=.",
            joint=" ",
        )


def cut_clip(place: str) -> BadExample:
    cause = "is too long, and a part of its input does not go with its whole transcript or translation"
    remedy = 'Raise the limit, or pass oversize="drop". If you do not use that text, leave it out with columns=.'
    return BadExample(place, "too long, with labels", cause, remedy, joint=" ")


def check_whole_clips(bundle: Bundle, axes: Iterable[str | int]) -> None:
    """Refuse a piece that is cut along one of these `axes`."""
    columns = [bundle.dims.index(axis) for axis in axes if isinstance(axis, str)]
    if (cut := (bundle.lengths[:, columns] < bundle.whole[:, columns]).any(axis=1)).any():
        raise cut_clip(bundle.place(int(cut.argmax())))


def kept_fields(bundle: Bundle, names: Sequence[str], made: Collection[str]) -> dict[str, Sequence[Any]]:
    """Each batch's arrays for the fields in a collate's `keep`, padded as by default. A dict stands for its fields."""
    if not names:
        return {}
    fields = bundle.fields
    parts = {
        name: [key for key in (name, name + INNER_MASK) if key in fields]
        or [key for key in fields if str(key).startswith(f"{name}.")]
        for name in names
    }
    if unknown := [name for name in names if not parts[name]]:
        raise ValueError(f"keep names {unknown}, but the fields are {list(fields)}.")
    if taken := [name for name in names if name in made]:
        raise ValueError(f"keep names {taken}, which this collate makes itself. Leave that out of keep.")
    passed, kept = _Passed(bundle), dict.fromkeys(key for some in parts.values() for key in some)
    passed.add_fields(kept, lambda name: IGNORED if _holds_classes(name, fields[name]) else None)
    for dim in bundle.unplanned:
        if any(dim in fields[key].axes for key in kept):
            passed.add_dimension(dim)
    return {key: value for key, value in passed.arrays.items() if key not in made}


class _Passed:
    """Collects, by key, each batch's arrays for fields that are passed on as they are."""

    def __init__(self, bundle: Bundle, side: Side = "right") -> None:
        self._bundle, self._side = bundle, side
        self.arrays: dict[str, Sequence[Any]] = {}
        self._sparse = [dim for dim in bundle.dims if f"{dim}.{SPARSE_PARTS[2]}" in bundle.fields]

    def add(self, key: str, flat: Array, axes: Axes = ()) -> None:
        if key in self.arrays:
            raise ValueError(f"The field {key!r} has the name of an array that the collate adds. Rename it: columns=.")
        self.arrays[key] = self._bundle.split(flat, axes, self._side)

    def add_fields(self, names: Collection[str], fill: Callable[[str], Any]) -> None:
        """Each field, padded with `fill(name)`, and for an optional one the mask of the examples that have it."""
        bundle = self._bundle
        for name in names:
            owner, _, part = str(name).rpartition(".") if self._sparse else ("", "", "")
            if owner in self._sparse and part in SPARSE_PARTS:
                if part == SPARSE_PARTS[0]:
                    self._add_sparse(owner)
                continue
            field, present, value = bundle.fields[name], bundle.present(name), fill(name)
            if field.dtype.kind == "u" and value is not None and value < 0:  # It becomes signed, to hold its padding.
                signed = np.int32 if field.dtype.itemsize < 4 else np.int64
                flat = bundle.field(name, None, self._side, present).astype(signed)
                flat[~bundle.covered(field.ragged, self._side, present)] = value
            else:
                flat = bundle.field(name, value, self._side, present)
            if value is not None and f"{name}{INNER_MASK}" in bundle.fields:
                flat[~bundle.field(f"{name}{INNER_MASK}", None, self._side, present)] = value
            self.add(name, flat, field.ragged)
            if present is not None and not str(name).endswith(INNER_MASK):
                self.add(f"{name}_present" if field.ragged else f"{name}_mask", bundle.each(present, False))

    def add_dimension(self, dim: str) -> None:
        """Its mask, or if packed its segments."""
        bundle, side = self._bundle, self._side
        is_inner = dim in bundle.unplanned and inner_dims(bundle.table, 0)[bundle.dims.index(dim)]
        if is_inner or dim in self._sparse:
            return
        if bundle.packed:
            self.add(f"{dim}_segment_ids", bundle.segment_ids(dim, side), (dim,))
            self.add(f"{dim}_positions", bundle.positions(dim, side), (dim,))
            return
        of_tokens = dim == TOKENS and TOKENS + INNER_MASK not in bundle.fields
        key, mask = "attention_mask" if of_tokens else f"{dim}_mask", bundle.mask(dim, side)
        if key in self.arrays and of_tokens and bundle.fields[key].axes == (dim,):
            mask &= bundle.field(key, None, side) != 0  # What the data itself masks stays masked.
            self.arrays[key] = bundle.split(mask, (dim,), side)
        else:
            self.add(key, mask, (dim,))

    def _add_sparse(self, name: str) -> None:
        present = self._bundle.present(f"{name}.{SPARSE_PARTS[0]}")
        self.arrays[name], self.arrays[f"{name}_shape"] = _joined_sparse(self._bundle, name, present)
        if present is not None:
            self.add(f"{name}_mask", self._bundle.each(present, False))


def _joined_sparse(bundle: Bundle, name: str, present: Array | None) -> tuple[list[Sparse], list[Array]]:
    """Each batch's one sparse array, whose leading axes are those of `example_mask`, and the shapes of its examples."""
    if (bundle.lengths != bundle.whole)[:, bundle.dims.index(name)].any():
        raise ValueError(f'{name!r} is sparse, so it cannot be cut. Allow more entries, or pass oversize="drop".')
    *listed, dense_shape = (f"{name}.{part}" for part in SPARSE_PARTS)
    pieces = np.arange(len(bundle.table)) if present is None else np.flatnonzero(present)
    (indices, starts), (values, _) = map(concatenate, map(bundle.table.select(pieces).ragged, listed))
    shapes = bundle.split(bundle.field(dense_shape, present=present))
    firsts = starts_of(np.array([one[..., 0].size for one in shapes]))  # of each batch's places for examples
    places = (bundle.starts(()) - firsts[bundle.batch_of])[pieces].repeat(np.diff(starts))
    bounds = starts[np.searchsorted(bundle.batch_of[pieces], np.arange(len(bundle) + 1))]
    stated, joined = bundle.source.schema.dimensions.length_of(name), []
    for batch, own in enumerate(shapes):
        cells, leading = slice(bounds[batch], bounds[batch + 1]), own.shape[:-1]
        at = np.column_stack([*np.unravel_index(places[cells], leading), indices[cells]])
        shape = np.array([*leading, *own.reshape(-1, own.shape[-1]).max(axis=0, initial=1)], np.int64)
        count = stated * leading[0] if stated else int(bundle.unplanned_lengths.rounded(np.array(len(at))))
        joined.append(_padded(Sparse(at, values[cells], shape), count))
    return joined, shapes


def _padded(sparse: Sparse, count: int) -> Sparse:
    """With zeros at its last index, which change nothing once they are added to it."""
    indices, values, shape = sparse
    more, last = count - len(values), indices[-1:] if len(values) else np.zeros((1, len(shape)), np.int64)
    zeros = np.zeros(more, values.dtype)
    return Sparse(np.vstack([indices, last.repeat(more, axis=0)]), np.append(values, zeros), shape)
