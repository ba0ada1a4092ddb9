"""`load`: anything that holds examples in, a Source out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.planning.sizes import as_sizes
from infeed.sources.dimensions import Dimensions
from infeed.sources.files.find import is_path, is_prepared
from infeed.sources.from_arrow import table_from_arrow
from infeed.sources.from_python import as_record, table_from_records
from infeed.sources.inputs import Input, Reading, no_examples, open_input, text_only
from infeed.sources.prepare import convert
from infeed.sources.prepared import Folder, Prepared
from infeed.sources.source import OnDemand, Source, Stored, Tokens, measure_on_demand
from infeed.sources.text.in_memory import Tokenised


def load(
    data: Any,
    *,
    dims: Mapping[str, str | Iterable[str]] | None = None,
    sizes: Any = None,
    tokenizer: Any = None,
    eos: bool = False,
    chat_template: str | None = None,
    tokenize: str | Sequence[str] = (),
    columns: str | Sequence[str] | Mapping[str, str] | None = None,
    fixed: Iterable[str] = (),
    format: str | None = None,
) -> Source:
    """Open `data` as a Source.

    Args:
        data: A path, glob or list of paths; a dict from fields to aligned text files; a folder written by
            `prepare`; a `pyarrow.Table` or pandas `DataFrame`; a Hugging Face `Dataset`; or any sequence of
            dicts, tuples or arrays.
        dims: Dimensions other than the first axis of each list, as `{"width": ["image:1"]}`.
        sizes: Upper bounds on the sizes, as an array or a dict by dimension, for data that is costly to read.
        tokenizer: `"bytes"`, a Hugging Face name, a folder or a tokenizer. It turns text, prompts with responses
            and chats into `input_ids`.
        eos: End each example with the tokenizer's end token.
        chat_template: A Jinja template to use instead of the tokenizer's.
        tokenize: Fields of text to tokenise each on its own, under its own name.
        columns: The fields to keep; as a dict, from their new names to their names in the data.
        fixed: Fields whose lists all have the same length, and so are not dimensions.
        format: The format of files whose names do not show it.
    """
    if isinstance(data, Source):
        given = (dims, sizes, tokenizer, chat_template, columns, format)
        if eos or tokenize or fixed or any(option is not None for option in given):
            raise ValueError("This is a Source already, and its options are settled. Pass them to the first load.")
        return data
    if tokenizer is not None and _is_prepared(data):
        raise ValueError(f"{data} is prepared data, whose tokens are settled. Leave out tokenizer= (--tokenizer).")
    dimensions = Dimensions.parse(dims, fixed)
    return _open(data, dimensions, Reading.parse(columns, tokenizer, eos, chat_template, tokenize), sizes, format)


def load_apart(data: Any, apart: Iterable[str]) -> Source:
    """`load` with its defaults, except that these fields do not join the dimension of `input_ids`."""
    return data if isinstance(data, Source) else _open(data, Dimensions().apart(apart), Reading(None, None), None, None)


def _is_prepared(data: Any) -> bool:
    return is_path(data) and is_prepared(Path(data).expanduser())


def _open(data: Any, dimensions: Dimensions, reading: Reading, sizes: Any, format: str | None) -> Source:
    if _is_prepared(data):
        folder = Folder(Path(data).expanduser())
        return Prepared(folder, *_declare(dimensions, sizes, folder.manifest["examples"]), reading.columns)
    if source := open_input(data, reading, format):
        return _load_input(source, dimensions, sizes)
    if isinstance(data, Mapping | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(
            f"Cannot load a {type(data).__name__}. Pass a path, a pyarrow.Table, one split of a Hugging Face "
            "dataset or a sequence of examples; for an iterable without a length, use infeed.stream."
        )
    if len(data) == 0:
        raise no_examples("The data")
    return _load_sequence(data, reading, dimensions, sizes)


def _load_input(source: Input, dimensions: Dimensions, sizes: Any) -> Source:
    text = source.reading.text
    arrow = source.in_place()
    # Ids that are there already need no tokenising, and so no copy.
    if arrow is None or (text and (text.tokenize or text.eos or not arrow.has_only_ids())):
        folder = convert(source, _declare(dimensions, sizes, None)[0])
        return Prepared(folder, *_declare(dimensions, sizes, folder.manifest["examples"]), place=source.place)
    if not (count := arrow.table.num_rows if arrow.rows is None else len(arrow.rows)):
        raise no_examples("The data")
    dimensions, declared = _declare(dimensions, sizes, count)
    table = table_from_arrow(arrow.table, dimensions, rows=arrow.rows, place=arrow.place)
    return Stored(table, dimensions, declared, Tokens(text.tokenizer.pad_id, text.tokenizer.eos_id) if text else None)


def _load_sequence(data: Any, reading: Reading, dimensions: Dimensions, sizes: Any) -> Source:
    in_memory, columns, tokens = isinstance(data, list | tuple | np.ndarray), reading.columns, None
    if reading.text:
        data = Tokenised(data, text_only(data, columns), columns, reading.text)
        columns, tokens, dimensions = None, data.tokens, dimensions.apart(data.separate)
        if isinstance(sizes, Mapping):
            known = {dimensions.declared.get((name, 0), name): found for name, found in data.sizes().items()}
            sizes = {**sizes, **{dim: found for dim, found in known.items() if dim not in sizes}}
    dimensions, declared = _declare(dimensions, sizes, len(data))
    source: Source
    if declared is not None:
        if missing := [dim for dim in dimensions.declared_names if dim not in (dimensions.sized or [dim])]:
            raise ValueError(f"sizes has no entry for the dimensions {missing}. Add one for each.")
        source = OnDemand(data, declared, replace(dimensions, names=dimensions.sized or None), columns)
    elif in_memory:
        records = [as_record(data[i], columns) for i in range(len(data))]
        source = Stored(table_from_records(records, dimensions), dimensions)
    else:
        source = measure_on_demand(data, dimensions, columns)
    source._tokens = tokens
    return source


def _declare(dimensions: Dimensions, sizes: Any, count: int | None) -> tuple[Dimensions, Ints | None]:
    """Check declared sizes, against the number of examples if known, and note what they say about the dimensions."""
    if sizes is None:
        return dimensions, None
    by_name = isinstance(sizes, Mapping)
    parts = [as_sizes(part) for part in (sizes.values() if by_name else [sizes])]
    count = len(parts[0]) if count is None and parts else count
    if not parts or any(len(part) != count or (by_name and part.shape[1] > 1) for part in parts):
        shapes = [list(part.shape) for part in parts]
        raise ValueError(f"sizes has the shape {shapes}, but there are {count} examples. Give each one its size.")
    declared = np.concatenate(parts, axis=1)
    if by_name:
        return replace(dimensions, sized=tuple(sizes)), declared
    return replace(dimensions, count=declared.shape[1]), declared
