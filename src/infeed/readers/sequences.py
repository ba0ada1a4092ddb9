"""Any Python object with a length and indexing."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from infeed.errors import example_number
from infeed.readers.blocks import RecordBlock, shifted
from infeed.readers.input import ReadOptions
from infeed.readers.names import SIDES, TAGS, TEXT_NAMES, WORDS, plain_name
from infeed.readers.tables import text_only
from infeed.store.from_python import as_record
from infeed.store.table import Record

_ROWS = 1024


def check_sequence(data: Any) -> None:
    if isinstance(data, Mapping | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(
            f"Cannot load a {type(data).__name__}. Pass a path, a pyarrow.Table, one split of a Hugging Face "
            "dataset or a sequence of examples; for an iterable without a length, use infeed.stream."
        )


def text_blocks(data: Any, options: ReadOptions) -> Iterator[RecordBlock]:
    """The fields that a tokenizer may want. The others keep their names and places, and hold None."""
    wanted = TEXT_NAMES.union(SIDES, WORDS, TAGS, map(plain_name, options.tokenize))
    data = text_only(data, options.columns)

    def read(index: int) -> Record:
        is_void = (example := data[index]) is None or isinstance(example, float | int)
        return {} if is_void and options.skips else as_record(example, options.columns)

    for first in range(0, len(data), _ROWS):
        end = min(len(data), first + _ROWS)
        records = [
            {name: value if plain_name(str(name)) in wanted else None for name, value in record.items()}
            for record in map(read, range(first, end))
        ]
        yield RecordBlock.of_records(records, shifted(example_number, first), end / len(data)).named(None)


def _reads_batches(data: Any) -> bool:
    """Whether `data.__getitems__(ids)` stands for `data[i]` of each.

    It does not if a subclass has overridden only `__getitem__`, nor for a Hugging Face dataset with a transform, which
    may pad to the longest example that it is given.
    """
    if not hasattr(type(data), "__getitems__"):
        return False
    datasets, inner = sys.modules.get("datasets"), data
    while datasets and type(inner).__name__ == "Subset":
        inner = inner.dataset
    if datasets and isinstance(inner, datasets.Dataset) and inner.format["type"] == "custom":
        return False
    owners = (vars(kind) for kind in type(data).__mro__ if vars(kind).keys() & {"__getitem__", "__getitems__"})
    return callable(next(owners).get("__getitems__"))


def read_many(data: Any, ids: list[int]) -> Iterator[Any]:
    """Through `__getitems__` if there is one. If that raises, one by one, so that an error comes in its turn."""
    if len(ids) > 1 and _reads_batches(data):
        with suppress(Exception):
            if isinstance(examples := data.__getitems__(ids), list | tuple) and len(examples) == len(ids):
                return iter(examples)
    return map(data.__getitem__, ids)
