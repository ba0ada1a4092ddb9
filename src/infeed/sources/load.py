"""`load`: find the data, read it, tokenise it, store it, and open that as a Source."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from infeed.readers.find import are_paths, is_path, open_input
from infeed.sources.graphs import open_dataset
from infeed.sources.options import Options
from infeed.sources.prepared import find_prepared, open_converted, open_prepared
from infeed.sources.sequences import open_sequence
from infeed.sources.source import Source
from infeed.sources.stored import open_in_place
from infeed.sources.witnesses import is_in_memory


def load(
    data: Any,
    *,
    dims: Mapping[str, str | Iterable[str]] | None = None,
    sizes: Any = None,
    margin: int | str | Mapping[str, int | str] | None = None,
    tokenizer: Any = None,
    eos: bool | None = None,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    each_turn: bool = False,
    fetch_urls: bool = False,
    classes: Sequence[str] | Mapping[str, int] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    tokenize: str | Sequence[str] = (),
    columns: str | Sequence[str] | Mapping[str, str] | None = None,
    fixed: Iterable[str] = (),
    unplanned: str | Iterable[str] | Mapping[str, int | None] = (),
    optional: str | Iterable[str] = (),
    format: str | None = None,
    separator: int | None = None,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Source:
    """Open `data` as a Source.

    Args:
        data: A path, glob or list of paths; a dict from fields to aligned text files; a folder written by
            `prepare`; a `pyarrow.Table` or pandas `DataFrame`; a Hugging Face `Dataset`; or any sequence of
            dicts, tuples or arrays.
        dims: Dimensions other than the first axis of each list, as `{"width": ["image:1"]}`.
        sizes: Upper bounds on the sizes, for data that is costly to read: an array, a column's name, a formula such
            as `"duration * 16000"`, a function of the columns, or `infeed.measure(...)`; or a dict of those by
            dimension.
        margin: Room beyond the sizes: so many cells, a share such as `"10%"`, or a dict of those by dimension.
        tokenizer: `"bytes"`, a Hugging Face name, a folder, a tokenizer or a processor. It turns text, prompts with
            responses and chats into `input_ids`.
        eos: Whether each example ends with the tokenizer's end token. By default responses and documents do, and
            texts for encoders and transcripts have only what the tokenizer adds.
        chat_template: A Jinja template to use instead of the tokenizer's, or `"default"` for that. With either,
            prompts with responses become chats.
        chat_template_kwargs: Variables for the template. A row's field of that name goes over them.
        each_turn: Make an example of each assistant turn, with the chat before it as its prompt.
        fetch_urls: Fetch the images and audio that chats give as URLs.
        classes: For words whose tags are names: all the names in order, or a model's `label2id`.
        on_error: `"skip"` leaves out the records that cannot be read or tokenised, and lists them in `skipped`.
        tokenize: Fields of text to tokenise each on its own, under its own name.
        columns: The fields to keep; as a dict, from their new names to their names in the data.
        fixed: Fields whose lists all have the same length, and so are not dimensions. A transform may make them.
        unplanned: Fields or dimensions that are padded, but cost nothing and steer no plan. As a dict, with the
            length that each is always padded to.
        optional: Fields that an example may lack. Batches have a mask for each.
        format: The format of files whose names do not show it. For flat files of token ids, `"uint16"` or `"uint32"`.
        separator: In flat files of token ids, the one that ends each document, or starts it if it starts the file.
        split: In a folder that holds several, such as `train` and `test`, the one to read.
        storage_options: For the fsspec file system of a URL, such as its credentials.
    """
    if tokenizer is not None and (folder := find_prepared(data, storage_options)):
        raise ValueError(
            f"{folder.path} is prepared data, whose tokens are settled. Leave out tokenizer= (--tokenizer)."
        )
    options = Options.parse(locals())
    if isinstance(data, Source) and options.are_given:
        raise ValueError("This is a Source already, and its options are settled. Pass them to the first load.")
    return open_source(data, options)


def _is_dataset(data: Any) -> bool:
    """Whether indexing it gives its examples. That of a table or a frame gives columns."""
    is_table = hasattr(data, "columns") and hasattr(data, "shape")
    return hasattr(data, "__len__") and not (is_table or is_path(data) or are_paths(data) or isinstance(data, Mapping))


def open_source(data: Any, options: Options, measured: bool = True) -> Source:
    """Unless it is `measured`, a dataset is not looked into, and each example has the size 1."""
    if isinstance(data, Source):
        return data
    if folder := find_prepared(data, options.read.storage_options):
        source = open_prepared(folder, options)
    elif not measured and _is_dataset(data):
        source = open_sequence(data, replace(options, sizes=np.ones(len(data), np.int32)))
        _ = is_in_memory(data) and source.witnesses  # A collate function may change the examples that it is given.
    elif (found := open_input(data, options.read, indexed=True)) is None:
        source = open_dataset(data, options)
    else:
        source = options.widened(open_in_place(found, options) or open_converted(found, options))
    source.loaded_from = data, options
    return source
