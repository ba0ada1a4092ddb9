"""Stored columns as a Source."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from infeed.arrays.types import Array
from infeed.errors import Place, example_number
from infeed.readers.findings import Skipped
from infeed.readers.input import Input, no_examples
from infeed.readers.names import choose_names
from infeed.sources.measuring import Examples
from infeed.sources.options import Options
from infeed.sources.prepared import Indexed, Unindexed
from infeed.sources.schema import Schema
from infeed.sources.sized import are_computed, computed, no_size
from infeed.sources.source import Source
from infeed.sources.stored import Stored
from infeed.store.binding import Disagreement
from infeed.store.column import Measured
from infeed.store.dimensions import Dimensions
from infeed.store.from_arrow import measure_table, stored_targets
from infeed.store.prepared import Folder
from infeed.store.unfolding import unfold_and_bind
from infeed.store.urls import Location
from infeed.text.tokenising import TextInfo, text_info

T = TypeVar("T")
Through = Callable[[dict[str, Measured]], dict[str, Measured]]  # from the stored columns to those of the examples


def with_labels_apart(attempt: Callable[[Dimensions], T], schema: Schema, least: int = 2) -> tuple[T, Schema]:
    """`attempt`, and again with `labels` in a dimension of their own if `least` or more examples ask for that.

    A translation's labels are not as long as its `input_ids`. Only a collate can tell whether that is meant, so the
    schema keeps the error for those that do not take it so. One example alone is a fault, and raises at once.
    """
    try:
        return attempt(schema.dimensions), schema
    except Disagreement as error:
        if error.field != "labels" or error.count < least or ("labels", 0) in schema.dimensions.declared:
            raise
        schema = replace(schema, dimensions=schema.dimensions.apart(["labels"]), objection=str(error))
    return attempt(schema.dimensions), schema


def open_columns(
    measured: Mapping[str, Measured],
    count: int,
    options: Options,
    schema: Schema,
    place: Place,
    kind: Callable[..., Stored] = Stored,
    **known: Any,
) -> Stored:
    """`schema` has what is known of the text, and `known` the further arguments of Stored."""

    def column(name: str) -> Array:
        stored = measured[name][0]
        if stored.faulty and (absent := stored.faulty.absent(stored.stored(np.arange(count)), place)).any():
            raise no_size(place(int(absent.argmax())), name, None)
        alone = Options(dimensions=Dimensions(picked=frozenset([name])), sizes=np.zeros(count, np.int32))
        return open_columns({name: measured[name]}, count, alone, Schema(alone.dimensions), place).column(name)

    @cache
    def unsized() -> Stored:
        blank = replace(options, sizes={"size": np.zeros(count, np.int32)})
        return open_columns(measured, count, blank, schema, place, **known)

    if are_computed(options.sizes):
        examples = Examples(count, lambda ids: list(unsized().read(ids.tolist())), lambda: unsized().fingerprint)
        options = replace(options, sizes=computed(options.sizes, examples, measured, column, place))
        if known.get("reopen"):  # Other processes get the sizes, and do not work them out again.
            known["reopen"] = partial(known["reopen"], options=options)
    dimensions, declared = options.declared(count)
    # Lists that someone built in memory are meant as arrays. Those in a file, or beside text, may be metadata.
    lenient = known.get("reopen") is not None or schema.text.tokenizer is not None
    dimensions = dimensions.picking(options.read.columns, lenient)
    schema = replace(schema, dimensions=dimensions)
    if options.like:
        table, dimensions = unfold_and_bind(measured, count, dimensions, place, options.like)
    else:
        (table, dimensions), schema = with_labels_apart(partial(unfold_and_bind, measured, count, place=place), schema)
    kind = Stored if table.wholes else kind  # Only columns that are in a folder can be read from it by blocks.
    return kind(table, replace(schema, dimensions=dimensions), declared, **known)


def open_folder(folder: Folder, options: Options, place: Place = example_number, through: Through = dict) -> Source:
    manifest, columns = folder.manifest, options.read.columns
    if options.read.split is not None:
        raise ValueError(f"{folder.path} is prepared data, which has no splits. Pass split= (--split) to prepare.")
    reopen = partial(_open_folder_again, folder.path, manifest["key"], through, options=options)
    text, revision = TextInfo(**manifest["text"] or {}), manifest.get("revision", 1)
    skipped = tuple(Skipped(*one) for one in manifest.get("skipped", ()))
    schema = Schema(options.dimensions, remote=folder.shelf.is_remote, text=text, revision=revision, skipped=skipped)
    is_plain = options.dimensions == Dimensions() and options.sizes is None and not (columns or options.like)
    if is_plain and through is dict and "index" in manifest:
        names = choose_names([name for name, *_ in manifest["index"]["fields"]], None, place)
        if list(names) == list(names.values()):
            return Indexed(folder, replace(schema, dimensions=folder.as_prepared(names)), reopen)
    found = through(folder.measured())
    names = choose_names(list(found), columns, lambda _: str(folder.path))
    dimensions = folder.as_prepared(names) if is_plain else folder.dimensions(options.dimensions, names)
    options = replace(options, dimensions=dimensions)
    if options.sizes is None and (declared := folder.declared()) is not None:
        renamed = {old: new for new, old in names.items()}
        sized = [renamed.get(dim, dim) for dim in folder.planning["sized"]]
        options = replace(options, sizes=dict(zip(sized, declared.T, strict=True)) if sized else declared)
    measured, count = {new: found[old] for new, old in names.items()}, manifest["examples"]
    kind = Stored if folder.in_cache else partial(Unindexed, shelf=folder.shelf, names=names)
    return open_columns(measured, count, options, schema, place, kind, digests=folder.digests(names), reopen=reopen)


def _open_folder_again(path: Location, key: str, through: Through, options: Options) -> Source:
    if (folder := Folder(path, again=True, lazily=True)).manifest["key"] != key:
        raise ValueError(f"{path} was prepared anew from other data after it was loaded. Load it again.")
    return open_folder(folder, options, through=through)


def open_in_place(found: Input, options: Options) -> Stored | None:
    """None unless the data is a table in need of no tokenising, and so of no copy."""
    text = options.text
    if (arrow := found.in_place()) is None or (text and (text.tokenize or text.eos or not arrow.has_only_ids())):
        return None
    return _open_arrow(found, arrow, text_info(text) if text else TextInfo(), replace(options, text=None))


def _open_arrow(found: Input, arrow: Any, text: TextInfo, options: Options) -> Stored:
    arrow = arrow or found.in_place()
    table, rows, place = arrow.table, arrow.rows, arrow.place
    if not (count := table.num_rows if rows is None else len(rows)):
        raise no_examples("The data")
    measured = measure_table(table, rows, place) | stored_targets(table, rows, place)
    reopen = partial(_open_arrow, found, None, text, options=options) if found.lies_in_files else None
    schema = Schema(options.dimensions, text=text, revision=found.revision)
    return open_columns(measured, count, options, schema, place, originals=arrow.originals, reopen=reopen)
