"""A Source as an input, so that a view can be prepared."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import xxhash

from infeed.arrays.padding import concatenate
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.errors import example_number
from infeed.planning.sizes import MAX_SIZE
from infeed.readers.blocks import BLOCK_BYTES, BLOCK_ROWS, RecordBlock, Values, shifted
from infeed.readers.geometric import NODES
from infeed.readers.input import Input, ReadOptions, no_examples
from infeed.sources.margin import without_margin
from infeed.sources.schema import End
from infeed.sources.source import Source
from infeed.store.dimensions import INNER_MASK, TARGETS, TOKENS
from infeed.store.prepared import DECLARED
from infeed.store.table import Record, Table
from infeed.store.targets import SPANS, span_array
from infeed.store.unfolding import table_from_records

_UNSEEN = 1024  # the most cells that a size counts for in a block, if no field has it: a path may stand for hours


class SourceInput(Input):
    def __init__(self, source: Source, options: ReadOptions) -> None:
        super().__init__(f"A view of {len(source):,} examples", options)
        if not len(source):
            raise no_examples(self.name)
        self._source, self._dims = source, source.dims
        self._held = set(self._table(source, 0, 1).measured_dims)
        keeps_tokens = options.columns is None or options.columns.get(TOKENS) == TOKENS
        has_targets, bounded = False, np.zeros(len(self._dims), bool)
        for table, first in self._tables():
            has_targets |= TARGETS in table.fields
            bounded |= np.not_equal(*self._sizes(table, first)).any(axis=0)
            if source.schema.exact and (has_targets or not keeps_tokens):
                break
        self._has_targets, self._bounded = keeps_tokens and has_targets, bounded  # whether each dimension is declared
        ends = {end: np.unique(source.specials_of(np.arange(len(source)), end)) for end in get_args(End)}
        if any(len(counts) > 1 for counts in ends.values()):
            raise ValueError("The parts frame their examples with different special tokens. Prepare each on its own.")
        self._text = replace(source.schema.text, **{end: counts.max(initial=0).item() for end, counts in ends.items()})

    @staticmethod
    def _table(source: Source, first: int, end: int) -> Table:
        if source.schema.complete:
            return source.columns_of(np.arange(first, end))
        records, place = list(source.read(list(range(first, end)))), shifted(example_number, first)
        return table_from_records(records, source.schema.dimensions, place=place)

    def _sizes(self, table: Table, first: int) -> tuple[Ints, Ints]:
        """Those to plan with, less the margin, and those of the columns."""
        source = self._source
        declared = without_margin(source, source.sizes_of(np.arange(first, first + len(table))))
        actual = table.along(self._dims, table.sizes)
        return np.maximum(declared, actual), actual

    def _tables(self) -> Iterator[tuple[Table, int]]:
        source = self._source
        sizes = np.minimum(source.sizes_of(None), [MAX_SIZE if dim in self._held else _UNSEEN for dim in self._dims])
        cells = starts_of(sizes.sum(axis=1) + BLOCK_BYTES // 4 // BLOCK_ROWS)[:-1]
        firsts = np.flatnonzero(np.diff(cells // (BLOCK_BYTES // 4), prepend=-1)).tolist()
        for first, end in pairwise([*firsts, len(source)]):
            yield self._table(source, first, end), first

    def blocks(self) -> Iterator[RecordBlock]:
        kept = self.options.columns
        for table, first in self._tables():
            masks = {name + INNER_MASK for name in table.fields} if table.wholes else set()
            names = [name for name in table.fields if name != TARGETS and name not in masks and _is_kept(name, kept)]
            columns = {name: _column(table, name) for name in names}
            done = (first + len(table)) / len(self._source)
            block = RecordBlock(columns, len(table), shifted(example_number, first), done).named(kept)
            if self._has_targets:
                block.columns[SPANS] = span_array(*table.turns_or_whole().as_runs(len(table)))
            if self._bounded.any():  # As a column, they stay with their examples if some are skipped.
                sizes = self._sizes(table, first)[0][:, self._bounded].astype(np.int32)
                block.columns[DECLARED] = pa.FixedSizeListArray.from_arrays(sizes.ravel(), sizes.shape[1])
            yield block

    def digest(self) -> str:
        """Reads everything, since a fingerprint covers only a sample."""
        hasher = xxhash.xxh3_128()
        for batch in (batch for block in self.blocks() for batch in block.to_arrow().to_batches()):
            hasher.update(batch.schema.serialize().to_pybytes() + batch.serialize().to_pybytes())
        return str(hasher.hexdigest()) + json.dumps(self.description())

    def description(self) -> dict[str, Any]:
        dimensions, knows_text = self._source.schema.dimensions, self._has_targets or self._text.tokenizer is not None
        renamed = {old: new for new, old in (self.options.columns or {}).items()}
        described: dict[str, Any] = {
            "separate": sorted(renamed.get(name, name) for name in dimensions.separate),
            "dims": [[renamed.get(name, name), axis, dim] for (name, axis), dim in dimensions.declared.items()],
        }
        is_told = dimensions.unplanned or dimensions.optional or (NODES, 0) in dimensions.declared
        if self._bounded.any() or self._source.schema.margin or is_told:
            described["planning"] = self._planning(lambda name: renamed.get(name, name))
        return described | ({"text": asdict(self._text)} if knows_text else {})

    def _planning(self, new: Callable[[str], str]) -> dict[str, Any]:
        dimensions, options = self._source.schema.dimensions, self.options
        is_named = bool(self._held.intersection(self._dims) or dimensions.sized)
        is_settled = self._held.intersection(self._dims) and not (options.columns or options.has_tokenizer)
        return {
            "names": self._dims if is_settled else None,
            "sized": [new(dim) for dim, bounded in zip(self._dims, self._bounded, strict=True) if bounded and is_named],
            "count": None if is_named else len(self._dims),
            "margin": {new(dim): one for dim, one in self._source.schema.margin.items()},
            "fixed": sorted(new(name) for name in dimensions.fixed if _is_kept(name, options.columns)),
            "optional": sorted(map(new, dimensions.optional)),
            "unplanned": {new(dim): length for dim, length in dimensions.unplanned.items()},
        }


def _is_kept(name: str, columns: Any) -> bool:
    return columns is None or name.lower() in {old.lower() for old in columns.values()}


def _value(example: Record, name: str, mask: str | None) -> Any:
    """Lists of lists lose the padding that `mask` marks."""
    if not isinstance(value := example[name], np.ndarray | np.generic):
        return value
    return (
        [row[kept].tolist() for row, kept in zip(example[name], example[mask], strict=True)] if mask else value.tolist()
    )


def _column(table: Table, name: str) -> Values:
    """Lists for a field's dimensions, and lists of a fixed size for its other axes."""
    field = table.fields[name]
    mask = name + INNER_MASK if table.wholes and name + INNER_MASK in table.fields else None
    if mask or table.columns[name].faulty is not None:
        parts = Table(
            table.dims, table.fields, {n: table.columns[n] for n in (name, mask) if n}, table.sizes, table.place
        )
        return [_value(parts.example(index), name, mask) for index in range(len(table))]
    if field.dtype.hasobject:
        return list(table.objects(name)[0])
    if field.dtype.kind not in "biuf":
        raise ValueError(f"Arrow cannot store {name!r}, which is {field.dtype}. Leave it out with columns=.")
    array = pa.array(concatenate(table.ragged(name))[0].ravel())
    shapes: Ints = table.along(field.axes, table.sizes).astype(np.int64)
    for axis in reversed(range(len(field.axes))):
        if isinstance(size := field.axes[axis], int) and size:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        else:
            lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
            array = pa.LargeListArray.from_arrays(starts_of(lengths), array)
    return array
