"""Fields that a collate passes on as they are, with the masks that say what is in them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from infeed.arrays.types import Array
from infeed.collate.block import Axes, Block, Side
from infeed.collate.sparse import joined_sparse, sparse_names
from infeed.collate.unplanned import inner_dims
from infeed.store.dimensions import INNER_MASK, SPARSE_PARTS, TOKENS


class Passed:
    """Collects each item's arrays, by key."""

    def __init__(self, block: Block, side: Side = "right") -> None:
        self._block, self._side = block, side
        self.arrays: dict[str, Sequence[Any]] = {}
        self._sparse = sparse_names(block)

    def add(self, key: str, flat: Array, axes: Axes = ()) -> None:
        if key in self.arrays:
            raise ValueError(f"The field {key!r} has the name of an array that the collate adds. Rename it: columns=.")
        self.arrays[key] = self._block.split(flat, axes, self._side)

    def add_fields(self, names: Collection[str], fill: Callable[[str], Any] = lambda _: None) -> None:
        block = self._block
        for name in names:
            owner, _, part = str(name).rpartition(".") if self._sparse else ("", "", "")
            if owner in self._sparse and part in SPARSE_PARTS:
                if part == SPARSE_PARTS[0]:
                    self._add_sparse(owner)
                continue
            field, present, value = block.fields[name], self._present(name), fill(name)
            flat = block.field(name, value, self._side, present)
            if value is not None and f"{name}{INNER_MASK}" in block.fields:
                flat[~block.field(f"{name}{INNER_MASK}", None, self._side, present)] = value
            self.add(name, flat, field.ragged)
            if present is not None and not str(name).endswith(INNER_MASK):
                self.add(f"{name}_present" if field.ragged else f"{name}_mask", block.each(present, False))

    def add_dimension(self, dim: str) -> None:
        """Its mask, or if packed its segments."""
        block, side = self._block, self._side
        is_inner = dim in block.unplanned and inner_dims(block.table, 0)[block.dims.index(dim)]
        if is_inner or dim in self._sparse:
            return
        if block.packed:
            self.add(f"{dim}_segment_ids", block.segment_ids(dim, side), (dim,))
            self.add(f"{dim}_positions", block.positions(dim, side), (dim,))
            return
        of_tokens = dim == TOKENS and TOKENS + INNER_MASK not in block.fields
        key, mask = "attention_mask" if of_tokens else f"{dim}_mask", block.mask(dim, side)
        if key in self.arrays and of_tokens and block.fields[key].axes == (dim,):
            mask &= block.field(key, None, side) != 0  # What the data itself masks stays masked.
            self.arrays[key] = block.split(mask, (dim,), side)
        else:
            self.add(key, mask, (dim,))

    def _present(self, name: str) -> Array | None:
        return self._block.table.present(name) if self._block.source.schema.dimensions.is_optional(name) else None

    def _add_sparse(self, name: str) -> None:
        present = self._present(f"{name}.{SPARSE_PARTS[0]}")
        self.arrays[name], self.arrays[f"{name}_shape"] = joined_sparse(self._block, name, present)
        if present is not None:
            self.add(f"{name}_mask", self._block.each(present, False))


def kept_fields(block: Block, names: Sequence[str], made: Collection[str]) -> dict[str, Sequence[Any]]:
    """Each item's arrays for the fields in a collate's `keep`, padded with zeros. A dict stands for its fields."""
    if not names:
        return {}
    fields = block.fields
    parts = {
        name: [key for key in (name, name + INNER_MASK) if key in fields]
        or [key for key in fields if str(key).startswith(f"{name}.")]
        for name in names
    }
    if unknown := [name for name in names if not parts[name]]:
        raise ValueError(f"keep names {unknown}, but the fields are {list(fields)}.")
    if taken := [name for name in names if name in made]:
        raise ValueError(f"keep names {taken}, which this collate makes itself. Leave that out of keep.")
    passed, kept = Passed(block), dict.fromkeys(key for some in parts.values() for key in some)
    passed.add_fields(kept)
    for dim in block.unplanned:
        if any(dim in fields[key].axes for key in kept):
            passed.add_dimension(dim)
    return {key: value for key, value in passed.arrays.items() if key not in made}
