"""Tar shards as a Source: their index is stored in the cache, and their members are read when they are wanted."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.readers.files import Tars
from infeed.readers.tars import Address, Archive
from infeed.sources.convert import convert, origins
from infeed.sources.opening import open_folder
from infeed.sources.options import Options
from infeed.sources.source import Source
from infeed.store.column import Column, Measured, Objects
from infeed.store.dimensions import NothingToSize

_BYTES = "bytes"


def open_tars(found: Tars, options: Options) -> Source:
    """Samples that have no other size are planned by the bytes of their members."""
    reading = partial(_reading, found.archives)
    try:
        folder = convert(found, options)
        return open_folder(folder, options.after_reading(), origins(found, options, folder), reading)
    except NothingToSize:
        options = replace(options, sizes={_BYTES: _BYTES})
    folder = convert(found, options)
    rows = np.arange(folder.manifest["examples"])
    sizes = np.zeros(len(rows), np.int64)
    for addresses in _addresses(folder.measured()).values():
        sizes += [Address.of(packed).size if packed else 0 for packed in addresses.take(rows)]
    options = replace(options, sizes={_BYTES: sizes})
    return open_folder(folder, options.after_reading(), origins(found, options, folder), reading)


def _addresses(index: dict[str, Measured]) -> dict[str, Objects]:
    """Its only columns of bytes."""
    columns = {name: column.values for name, (column, _) in index.items()}
    return {name: values for name, values in columns.items() if isinstance(values, Objects) and values.blank == b""}


def _reading(archives: list[Archive], index: dict[str, Measured]) -> dict[str, Measured]:
    """With the members in place of their addresses."""
    members: dict[str, Measured] = {}
    for name, addresses in _addresses(index).items():
        take, (_, rows, faulty) = partial(_read, archives, addresses.take), index[name][0]
        members[name] = Column(replace(addresses, take=take), rows, faulty and replace(faulty, held=take)), []
    return index | members


def _read(archives: list[Archive], addresses: Callable[[Ints], Array], rows: Ints) -> Array:
    found = (Address.of(packed) if packed else None for packed in addresses(rows))
    return np.fromiter((at and archives[at.archive].read(at.offset, at.size) for at in found), object, len(rows))
