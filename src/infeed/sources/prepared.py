"""Prepared data as a Source, of which no more is opened than is asked for."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.errors import example_number
from infeed.sources.schema import Schema, Summary
from infeed.sources.source import Source
from infeed.sources.stored import Stored, settled
from infeed.store.fingerprint import digest, table_digests
from infeed.store.index import Contents
from infeed.store.prepared import DECLARED_FILE, Folder
from infeed.store.shelf import Shelf, WindowShelf
from infeed.store.table import Table

_NO_IDS = np.zeros(0, np.int64)
_FEW = 16  # examples that may be looked at before all the sizes are read


class Excerpt(Source):
    """Some examples with their sizes, and the blocks that hold them. Its pickle needs nothing else of the folder."""

    def __init__(self, schema: Schema, table: Table, sizes: Ints, shelf: WindowShelf, rows: Ints) -> None:
        super().__init__(schema, len(table))
        self._table, self._sizes, self._shelf, self._rows = table, sizes, shelf, rows

    def sizes_of(self, ids: Ints | None) -> Ints:
        return self._sizes if ids is None else self._sizes.take(ids, axis=0)

    def columns_of(self, ids: Ints | None) -> Table:
        return self._table.select(ids)

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        return map(self._table.example, ids)

    def expect(self, ids: Ints) -> None:
        self._shelf.expect(self._rows[ids])

    def _digest(self) -> str:
        return digest(self._sizes, *table_digests(self._table))


def _place(ids: Ints, index: int) -> str:
    return f"Example {index} (Example {ids[index]} of its source)"


class Indexed(Source):
    """A folder as its manifest and its index describe it."""

    def __init__(self, folder: Folder, schema: Schema, reopen: Callable[[], Source]) -> None:
        self._folder, self._reopen, self._looked_at = folder, reopen, 0
        self._facts, self._index, self._shelf = folder.manifest["index"], folder.index(), folder.shelf
        self._contents = contents = self._index.contents
        outline = Table(contents.dims, contents.fields, {}, _NO_IDS, example_number)
        super().__init__(
            settled(schema, outline, exact=DECLARED_FILE not in folder.manifest["arrays"]), folder.manifest["examples"]
        )

    @property
    def dims(self) -> tuple[str, ...]:
        return self.schema.dimensions.planned(self._contents.dims)

    @cached_property
    def _whole(self) -> tuple[Table, Ints]:
        """With the sizes to plan with."""
        if not self._shelf.is_remote:
            self._folder.check_sides()
        listing = self._index.listing(np.arange(len(self._shelf.spots)), None)
        return self._contents.table(self._shelf, None, listing, {}), listing.planned

    @cached_property
    def _empty(self) -> Source:
        return self._excerpt(_NO_IDS)

    def sizes_of(self, ids: Ints | None) -> Ints:
        if ids is None or "_whole" in vars(self):
            return self._whole[1] if ids is None else self._whole[1].take(ids, axis=0)
        return self._index.listing(*self._shelf.locate(ids), sizes_only=True).planned

    def columns_of(self, ids: Ints | None) -> Table:
        return self._whole[0].select(ids) if ids is None or len(ids) else self._empty.columns_of(ids)

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        self._looked_at += len(ids)
        if self._looked_at <= _FEW and "_whole" not in vars(self):
            return self.excerpt(np.array(ids, np.int64)).read(list(range(len(ids))))
        return map(self._whole[0].example, ids)

    @cached_property
    def summary(self) -> Summary:
        return Summary(np.array(self._facts["totals"], np.int64), np.array(self._facts["largest"], np.int64))

    @cached_property
    def block_starts(self) -> Ints:
        return self._shelf.firsts

    def excerpt(self, ids: Ints) -> Source:
        return self._excerpt(ids) if len(ids) else self._empty

    def _excerpt(self, ids: Ints) -> Source:
        blocks, rows = self._shelf.locate(ids)
        listing, shelf = self._index.listing(blocks, rows), self._shelf.part(blocks)
        table = self._contents.table(shelf, rows, listing, {}, partial(_place, ids))
        return Excerpt(self.schema, table, listing.planned, shelf, rows)

    def _digest(self) -> str:
        return str(self._facts["fingerprint"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._reopen, ()


class Unindexed(Stored):
    """A folder whose sizes were all read on opening: it has no index, or the options bind its fields otherwise."""

    def __init__(self, *arguments: Any, shelf: Shelf, names: dict[str, str], **known: Any) -> None:
        super().__init__(*arguments, **known)
        self._shelf, self._names = shelf, names

    @cached_property
    def block_starts(self) -> Ints:
        return self._shelf.firsts

    def excerpt(self, ids: Ints) -> Source:
        contents, (blocks, rows) = Contents.of(self._table), self._shelf.locate(ids)
        listing = contents.listing(self._table, ids)
        shelf = self._shelf.part(blocks)
        table = contents.table(shelf, rows, listing, self._names, partial(_place, ids))
        return Excerpt(self.schema, table, self.sizes_of(ids), shelf, rows)
