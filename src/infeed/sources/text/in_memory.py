"""Tokenising a Python sequence, without the cache."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.sources.blocks import TEXT_NAMES, Block, choose_names, plain_name, shifted
from infeed.sources.from_python import Record, as_record
from infeed.sources.progress import Progress
from infeed.sources.source import Tokens, targets_table
from infeed.sources.table import example_number
from infeed.sources.text.layouts import SPANS, TextOptions, find_layout, span_runs
from infeed.sources.text.tokenizer import Runs

_ROWS = 1024


class Tokenised:
    """A sequence whose text is replaced by token ids. These are held here; the rest is read on demand."""

    def __init__(self, data: Any, text_only: Any, columns: Mapping[str, str] | None, options: TextOptions) -> None:
        """`text_only` is `data`, or the same text without what is costly to read."""
        self._data, self._columns = data, columns
        wanted = TEXT_NAMES | set(map(plain_name, options.tokenize))
        made: dict[str, list[pa.Array]] = {}
        layout = None
        with Progress("Tokenising") as progress:
            for first in range(0, len(data), _ROWS):
                records = [
                    {name: value if plain_name(str(name)) in wanted else None for name, value in record.items()}
                    for record in (
                        as_record(text_only[i], columns) for i in range(first, min(len(data), first + _ROWS))
                    )
                ]
                block = Block.of_records(records, shifted(example_number, first)).named(None)
                layout = layout or find_layout(block, options)
                for name, values in layout.apply(block).columns.items():
                    if not isinstance(values, list):
                        made.setdefault(name, []).append(values)
                progress.update(first + block.rows, (first + block.rows) / len(data))
        assert layout is not None
        self._consumed, self.separate = set(layout.consumed), layout.separate
        spans = [span_runs(array) for array in made.pop(SPANS, [])]
        targets = targets_table(*_joined(spans)) if spans else None
        self.tokens = Tokens(options.tokenizer.pad_id, options.tokenizer.eos_id, layout.closing, targets)
        self._runs = {
            name: _joined([(array.values.to_numpy(), array.offsets.to_numpy()) for array in arrays])
            for name, arrays in made.items()
        }

    def sizes(self) -> dict[str, Ints]:
        return {name: np.diff(starts) for name, (_, starts) in self._runs.items()}

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> Record:
        given = as_record(self._data[index], self._columns)
        ids = {name: values[starts[index] : starts[index + 1]].copy() for name, (values, starts) in self._runs.items()}
        record: Record = {}
        for name, old in choose_names(list(given), None, example_number).items():
            if name in self._consumed:
                record |= {name: ids[name]} if name in ids else ids
            else:
                record[name] = given[old]
        return record


def _joined(parts: list[Runs]) -> Runs:
    lengths = np.concatenate([np.diff(starts) for _, starts in parts])
    return np.concatenate([values for values, _ in parts]), starts_of(lengths)
