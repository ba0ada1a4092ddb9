"""Prepared data as a Source: a folder that `prepare` wrote, or the entry of the cache that an input is converted to."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from glob import has_magic
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.errors import Place, example_number
from infeed.readers.find import is_path, is_prepared
from infeed.readers.formats import Tars, format_of
from infeed.readers.input import Input
from infeed.readers.records import choose_names
from infeed.readers.reporting import Skipped, printable
from infeed.readers.tars import Address, Archive
from infeed.sources.convert import convert, origins
from infeed.sources.options import Options, with_margin
from infeed.sources.schema import Schema
from infeed.sources.source import NO_IDS, Source
from infeed.sources.stored import Stored, open_columns
from infeed.sources.token_files import open_token_files, token_files_of
from infeed.store.cache import MANIFEST, MARKER, is_cached
from infeed.store.checksums import checksum
from infeed.store.column import Column, Measured, Objects
from infeed.store.dimensions import MEDIA, Dimensions, NothingToSize
from infeed.store.errors import NotFound, StoreError, damaged
from infeed.store.fingerprint import Digests, column_digest, derived, sampled
from infeed.store.manifest import Json, fields_from_json
from infeed.store.prepared import Folder, IndexedBlocks, MeasuredBlocks, digests_of
from infeed.store.ranges import File
from infeed.store.table import Table
from infeed.store.urls import Location, Url, is_url
from infeed.store.versions import open_any_version
from infeed.text.records import TextInfo

Through: TypeAlias = Callable[[dict[str, Measured]], dict[str, Measured]]  # from stored columns to the examples' own

_BYTES = "bytes"  # the dimension of tar samples that have no other
_FEW = 1 << 27, 1 << 20  # bytes of bare tokens, on a disk and in a store


def find_prepared(data: Any, storage_options: Mapping[str, Any] | None) -> Folder | None:
    """The folder that `data` names, if it is prepared data. Only its manifest is read."""
    if not is_url(data):
        is_here = is_path(data) and is_prepared(path := Path(data).expanduser())
        return open_any_version(path, None, storage_options) if is_here else None
    if has_magic(str(url := Url(data, storage_options))):
        return None
    try:
        return open_any_version(url, None, storage_options)
    except StoreError as error:
        if format_of(url):  # Stores answer in many ways for a path below a file.
            return None
        if not isinstance(error, NotFound):
            raise
    if (url / MARKER).exists():  # The upload was begun.
        raise damaged(url / MANIFEST)
    return None


def open_prepared(folder: Folder, options: Options) -> Source:
    """With the margin that it was prepared with, unless the options give one, or other sizes."""
    if options.read.split is not None:
        raise ValueError(f"{folder.path} is prepared data, which has no splits. Pass split= (--split) to prepare.")
    _repeat_warnings(folder)
    source = _open(folder, options)
    if options.sizes is not None:
        return options.widened(source)
    planning = folder.planning
    if options.read.columns:
        planning = planning.for_columns(options.read.columns, folder.manifest["columns"])
    stored = {dim: one for dim, one in planning.margin.items() if dim in source.dims}
    return with_margin(source, stored or None if options.margin is None else options.margin, planning.sized)


def open_converted(found: Input, options: Options) -> Source:
    """An input through the cache. Tar files and bare tokens stay where they are, and only their index goes there."""
    if files := token_files_of(found, options):
        folder = open_token_files(found, files, options)
        return _open(folder, replace(options, text=None), partial(_row_of_file, folder))
    if isinstance(found, Tars):
        return _open_tars(found, options)
    return _open_entry(convert(found, options), found, options)


def _row_of_file(folder: Folder, index: int) -> str:
    spot = folder.reader.spots[block := np.searchsorted(folder.reader.block_starts, index, side="right") - 1]
    file = folder.parts[spot["file"]].file.location
    return f"{printable(str(file))}, row {spot['first'] + index - folder.reader.block_starts[block]}"


def _open_entry(folder: Folder, found: Input, options: Options, through: Through = dict) -> Source:
    source = _open(folder, options.after_reading(), origins(found, options, folder), through)
    _repeat_warnings(folder)  # Only now, since tar files may be opened twice.
    return source


def _repeat_warnings(folder: Folder) -> None:
    for message in folder.manifest.get("warnings", ()):
        warnings.warn(message, stacklevel=5)


def _open(folder: Folder, options: Options, place: Place = example_number, through: Through = dict) -> Source:
    manifest, planning, columns = folder.manifest, folder.planning, options.read.columns
    is_plain = options.dimensions == Dimensions() and options.sizes is None and not (columns or options.like)
    reopen = partial(_open_again, folder.path, folder.files, manifest["key"] or manifest, through, options=options)
    are_tokens = "tokens" in manifest["parts"][0]
    # Few tokens are digested as any data is, so that they are the same data in whatever format.
    is_digested = are_tokens and sum(part["size"] for part in manifest["parts"]) <= _FEW[folder.reader.is_remote]
    schema = Schema(
        options.dimensions,
        remote=folder.reader.is_remote,
        text=TextInfo(**manifest["text"] or {}),
        skipped=tuple(Skipped(*one) for one in manifest.get("skipped", ())),
        objection="" if options.dimensions.declared else planning.objection,
        input_digest=_input_digest(manifest.get("input_fingerprint"), options),
    )
    if is_plain and through is dict and (binding := manifest["binding"]):
        blocks = IndexedBlocks(folder)
        names = choose_names(list(blocks.fields), None, place)
        if list(names) == list(names.values()):
            schema = replace(schema, dimensions=planning.alone(), exact=not manifest["declared"])
            # Making the columns would double the cost of opening a folder, and a mixture may have thousands.
            schema = schema.of_table(Table(blocks.dims, blocks.fields, {}, NO_IDS, place))
            of_sample = (
                None if manifest.get("is_merged") else binding.get("sampled_fingerprint", binding["fingerprint"])
            )
            fingerprints = (None if is_digested else binding["fingerprint"]), of_sample
            return _with_records(Stored(blocks, schema, fingerprints=fingerprints, reopen=reopen), folder)
    stored, declared = folder.measured()
    stored = through(stored)
    names = choose_names(list(stored), columns, lambda _: str(folder.path))
    planning = planning.for_columns(names, stored)
    options = replace(options, dimensions=planning.alone() if is_plain else planning.under(options.dimensions))
    if is_plain and planning.fields:
        options = replace(options, like=fields_from_json(planning.fields))
    if options.sizes is None and declared is not None:
        sizes = dict(zip(planning.sized, declared.T, strict=True)) if planning.sized else declared
        options = replace(options, sizes=sizes)
    digests = None if is_digested else partial(_digests, folder, names, through is not dict)
    known: dict[str, Any] = {"digests": digests, "reopen": reopen}
    if not is_cached(folder.path):  # There the blocks follow the reading of the input, and a saved shuffle must not.
        known["blocks"] = partial(MeasuredBlocks, folder.reader, names)
    measured = {new: stored[old] for new, old in names.items()}
    return _with_records(open_columns(measured, manifest["examples"], options, schema, place, **known), folder)


def _with_records(source: Source, folder: Folder) -> Source:
    source.records, source.meters = folder.records, folder.meters
    return source


def _digests(folder: Folder, names: Mapping[str, str], is_index: bool, of_sample: bool) -> Digests | None:
    digests = digests_of(folder.manifest, names)
    if not of_sample or folder.manifest.get("is_merged"):
        return None if of_sample else digests
    addresses = _addresses(folder.measured()[0]) if is_index else {}
    for new, old in names.items():
        if old in addresses:
            places = replace(addresses[old], take=partial(_without_checksums, addresses[old].take))
            digests[0][new] = column_digest(Column(places), len(places))
    return sampled(digests)


def _without_checksums(addresses: Callable[[Ints], Array], rows: Ints) -> Array:
    """The addresses of members, as version 0.1.0 had them."""
    return np.fromiter((Address.place_in(packed) if packed else None for packed in addresses(rows)), object, len(rows))


def _open_again(path: Location, files: dict[str, File], key: str | Json, through: Through, options: Options) -> Source:
    """In place of its `key`, a folder that is on no file has its manifest."""
    if not isinstance(key, str):
        return _open(Folder(path, key, files), options)
    if (folder := open_any_version(path, files)).manifest["key"] != key:
        raise ValueError(f"{path} was prepared anew from other data after it was loaded. Load it again.")
    return _open(folder, options, through=through)


def _input_digest(stored: str | None, options: Options) -> str | None:
    """The `stored` one with the options of `load`. None if sizes come from a function, of which nothing is known."""
    if stored is None:
        return None
    dimensions, sizes = options.dimensions, {}
    each = options.sizes if isinstance(options.sizes, Mapping) else {"": options.sizes}
    for dim, given in each.items() if options.sizes is not None else ():
        if not (isinstance(given, str) or hasattr(given, "__len__")):
            return None
        sizes[dim] = given if isinstance(given, str) else checksum(np.asarray(given, "<i8").tobytes())
    said = {
        "columns": list((options.read.columns or {}).items()),
        "dims": list(dimensions.declared.items()),
        "fixed": sorted(dimensions.fixed),
        "unplanned": sorted(dimensions.unplanned),
        "sizes": sizes,
    }
    return derived(stored, {name: one for name, one in said.items() if one}) if any(said.values()) else stored


def _open_tars(found: Tars, options: Options) -> Source:
    """Samples that have no other size are planned by the bytes of their members."""
    through = partial(_with_members, found.archives)
    with suppress(NothingToSize):
        return _open_entry(convert(found, options), found, options, through)
    folder = convert(found, replace(options, sizes={_BYTES: _BYTES}))
    rows = np.arange(folder.manifest["examples"])
    sizes = np.zeros(len(rows), np.int64)
    for addresses in _addresses(folder.measured()[0]).values():
        sizes += [Address.of(packed).size if packed else 0 for packed in addresses.take(rows)]
    return _open_entry(folder, found, replace(options, sizes={_BYTES: sizes}), through)


def _addresses(index: dict[str, Measured]) -> dict[str, Objects]:
    """They are its only columns of bytes, other than the media of chats."""
    columns = {name: column.values for name, (column, _) in index.items() if name != MEDIA}
    return {name: values for name, values in columns.items() if isinstance(values, Objects) and values.blank == b""}


def _with_members(archives: list[Archive], index: dict[str, Measured]) -> dict[str, Measured]:
    """With the content of the members in place of their addresses."""
    members: dict[str, Measured] = {}
    for name, addresses in _addresses(index).items():
        take, (_, rows, faulty) = partial(_read_members, archives, addresses.take), index[name][0]
        members[name] = Column(replace(addresses, take=take), rows, faulty and replace(faulty, held=take)), []
    return index | members


def _read_members(archives: list[Archive], addresses: Callable[[Ints], Array], rows: Ints) -> Array:
    found = (Address.of(packed) if packed else None for packed in addresses(rows))
    return np.fromiter((at and archives[at.archive].read(at) for at in found), object, len(rows))
