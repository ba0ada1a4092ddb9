"""The default collate: every field, with masks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from infeed.arrays.padding import fill_value
from infeed.arrays.types import Array
from infeed.collate.base import Batches, Collate
from infeed.collate.block import Block, Side
from infeed.collate.passing import Passed
from infeed.store.dimensions import TOKENS
from infeed.store.table import typed_fields


@dataclass(frozen=True)
class Arrays(Collate):
    """Each field in its own dtype, `example_mask`, and for each dimension its mask or its segments.

    Unpacked, a dimension gives `<dim>_mask` (bool; `attention_mask` for `input_ids`). Packed, it gives
    `<dim>_segment_ids` (from 1; 0 on padding) and `<dim>_positions`, both int32.

    Args:
        pad: The value of padding along dimensions, or a dict of values by field, with 0 for the rest. By default 0, but
            for `input_ids` the tokenizer's pad id if it has one.
        side: Where in a row the padding goes.
    """

    pad: float | Mapping[str, float] | None = None
    side: Side = "right"

    def __post_init__(self) -> None:
        if self.side not in ("left", "right"):
            raise ValueError(f'side must be "left" or "right", got {self.side!r}.')

    def _fill(self, name: str, block: Block) -> Any:
        field = block.fields[name]
        value: Any
        if self.pad is None:
            value = (block.text.pad_id or 0) if name == TOKENS and field.dtype.kind in "iu" else 0
        elif isinstance(self.pad, Mapping):
            value = self.pad.get(name, 0)
        else:
            value = self.pad if field.ragged and name != "attention_mask" and field.dtype != bool else 0
        if field.dtype.hasobject or (isinstance(value, int) and value == 0):
            return None
        try:
            return fill_value(value, field.dtype)[0]
        except ValueError:
            raise ValueError(
                f"The padding value {value!r} cannot be stored in {name!r}, which is {field.dtype}. Give each field "
                "its own, as in Arrays(pad={'labels': -100})."
            ) from None

    def output_cells(self, block: Block) -> list[Array]:
        return block.owners(block.main_dim, self.side)

    def collate(self, block: Block) -> Batches:
        fields = typed_fields(block.fields)
        if isinstance(self.pad, Mapping) and (unknown := self.pad.keys() - fields.keys()):
            raise ValueError(f"pad names {sorted(unknown)}, but the fields are {list(fields)}.")
        passed = Passed(block, self.side)
        passed.add_fields(fields, lambda name: self._fill(name, block))
        passed.add("example_mask", block.example_mask())
        for dim in block.dims:
            passed.add_dimension(dim)
        return passed.arrays
