"""A Source as an input, so that a view can be prepared."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import xxhash

from infeed.arrays.padding import concatenate
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.readers.blocks import BLOCK_BYTES, BLOCK_ROWS, RecordBlock, Values, shifted
from infeed.readers.input import Input, ReadOptions
from infeed.sources.schema import End
from infeed.sources.source import Source
from infeed.store.dimensions import TARGETS, TOKENS
from infeed.store.table import Table, example_number
from infeed.store.targets import SPANS, span_array
from infeed.store.unfolding import table_from_records


class SourceInput(Input):
    def __init__(self, source: Source, options: ReadOptions) -> None:
        super().__init__(f"A view of {len(source):,} examples", options)
        self._source = source
        keeps_tokens = options.columns is None or options.columns.get(TOKENS) == TOKENS
        self._has_targets = keeps_tokens and any(TARGETS in table.fields for table, _ in self._tables())
        ends = {end: np.unique(source.specials_of(np.arange(len(source)), end)) for end in get_args(End)}
        if any(len(counts) > 1 for counts in ends.values()):
            raise ValueError("The parts frame their examples with different special tokens. Prepare each on its own.")
        self._text = replace(source.schema.text, **{end: counts.max(initial=0).item() for end, counts in ends.items()})

    def _tables(self) -> Iterator[tuple[Table, int]]:
        source = self._source
        cells = starts_of(source.sizes_of(None).sum(axis=1) + BLOCK_BYTES // 4 // BLOCK_ROWS)[:-1]
        firsts = np.flatnonzero(np.diff(cells // (BLOCK_BYTES // 4), prepend=-1)).tolist()
        for first, end in pairwise([*firsts, len(source)]):
            if source.schema.complete:
                yield source.columns_of(np.arange(first, end)), first
            else:
                records, place = list(source.read(list(range(first, end)))), shifted(example_number, first)
                yield table_from_records(records, source.schema.dimensions, place=place), first

    def blocks(self) -> Iterator[RecordBlock]:
        kept = self.options.columns
        for table, first in self._tables():
            columns = {name: _column(table, name) for name in table.fields if name != TARGETS and _is_kept(name, kept)}
            done = (first + len(table)) / len(self._source)
            block = RecordBlock(columns, len(table), shifted(example_number, first), done).named(kept)
            if self._has_targets:
                block.columns[SPANS] = span_array(*table.turns_or_whole().as_runs(len(table)))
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
        return {
            "separate": sorted(renamed.get(name, name) for name in dimensions.separate),
            "dims": [[renamed.get(name, name), axis, dim] for (name, axis), dim in dimensions.declared.items()],
        } | ({"text": asdict(self._text)} if knows_text else {})


def _is_kept(name: str, columns: Any) -> bool:
    return columns is None or name.lower() in {old.lower() for old in columns.values()}


def _column(table: Table, name: str) -> Values:
    """Lists for a field's dimensions, and lists of a fixed size for its other axes."""
    field = table.fields[name]
    if table.columns[name].faulty is not None:
        values = (table.example(index)[name] for index in range(len(table)))
        return [value.tolist() if isinstance(value, np.ndarray | np.generic) else value for value in values]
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
