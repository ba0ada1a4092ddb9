"""Examples in columns, which kernels gather with no Python for each example; and opening columns as such a source."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.errors import Place
from infeed.readers.input import Input
from infeed.readers.objects import read_many
from infeed.readers.reporting import no_examples
from infeed.sources.measuring import Examples
from infeed.sources.options import Options
from infeed.sources.schema import Schema, settle
from infeed.sources.sizes import are_computed, computed, no_size
from infeed.sources.source import NO_IDS, Source, even_blocks
from infeed.store.column import Measured
from infeed.store.dimensions import Dimensions
from infeed.store.fingerprint import digest, table_digests
from infeed.store.from_arrow import measure_table, stored_targets
from infeed.store.table import Blocks, Summary, Table
from infeed.text.records import TextInfo, text_info

StoredBlocks: TypeAlias = Blocks[tuple[Table, Ints]]

_FEW = 16  # examples that may be looked at before the data is opened whole


class Originals(NamedTuple):
    """The user's own form of the examples. Only a collate function has a use for it."""

    data: Any


class TableBlocks:
    """The `Blocks` of a table that is at hand whole, with the sizes to plan it with."""

    def __init__(self, table: Table, sizes: Ints) -> None:
        self._table, self._sizes = table, sizes

    @property
    def block_starts(self) -> Ints:
        return even_blocks(len(self._table), self.summary)

    @cached_property
    def summary(self) -> Summary:
        return Summary.of(self._sizes)

    def sizes_of(self, ids: Ints | None) -> Ints:
        return self._sizes if ids is None else self._sizes.take(ids, axis=0)

    def fetch(self, ids: Ints | None) -> tuple[Table, Ints]:
        return self._table.select(ids), self.sizes_of(ids)


class Stored(Source):
    """Examples in blocks of columns, of which no more is opened than is asked for.

    Args:
        schema: What the columns do not tell.
        fingerprint: That of the data, if it is known.
        digests: Or else those of the columns, if they are known.
        originals: The dataset or list that the columns were made from, if its examples are the same.
        reopen: A call that makes this source again, and is pickled in its place. For data that lies in files.
    """

    def __init__(
        self,
        blocks: StoredBlocks,
        schema: Schema,
        *,
        fingerprint: str | None = None,
        digests: list[dict[str, str]] | None = None,
        originals: Any = None,
        reopen: Callable[[], Source] | None = None,
    ) -> None:
        self._blocks, self._fingerprint, self._digests, self._reopen = blocks, fingerprint, digests, reopen
        self._originals = None if originals is None else Originals(originals)
        self._is_at_hand, self._looked_at = isinstance(blocks, TableBlocks), 0
        count = len(self._whole[0]) if self._is_at_hand else int(blocks.block_starts[-1])
        super().__init__(schema.of_table(self._empty), count)

    @cached_property
    def _whole(self) -> tuple[Table, Ints]:
        return self._blocks.fetch(None)

    @cached_property
    def _empty(self) -> Table:
        return self._blocks.fetch(NO_IDS)[0]

    @property
    def _is_open(self) -> bool:
        return self._is_at_hand or "_whole" in vars(self)

    def sizes_of(self, ids: Ints | None) -> Ints:
        if ids is None:
            return self._whole[1]
        return self._whole[1].take(ids, axis=0) if self._is_open else self._blocks.sizes_of(ids)

    def columns_of(self, ids: Ints | None) -> Table:
        return (self._whole[0] if ids is None or len(ids) else self._empty).select(ids)

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        if raw and self._originals:
            return read_many(self._originals.data, ids)
        self._looked_at += len(ids)
        if self._is_open or self._looked_at > _FEW:
            return map(self._whole[0].example, ids)
        return map(self._blocks.fetch(np.array(ids, np.int64))[0].example, range(len(ids)))

    @cached_property
    def summary(self) -> Summary:
        return self._blocks.summary

    def _block_starts(self, parents: list[Ints]) -> Ints:
        return self._blocks.block_starts

    def fetch(self, ids: Ints | None) -> Source:
        if ids is None or self._is_at_hand:  # A view keeps the originals, and is pickled without a copy of files.
            return super().fetch(ids)
        return Stored(TableBlocks(*self._blocks.fetch(ids)), self.schema)

    def _digest(self, *parents: str) -> str:
        return self._fingerprint or digest(self._whole[1], *self._digests or table_digests(self._whole[0]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (self._reopen, ()) if self._reopen else super().__reduce_ex__(protocol)


def planned_sizes(table: Table, dimensions: Dimensions, declared: Ints | None) -> Ints:
    """The table's sizes along its planned dimensions, with any that were `declared` in place of the measured ones."""
    dims = dimensions.planned(table.dims)
    sizes = table.sizes if dims == table.dims and declared is None else table.sizes[:, : len(dims)].copy()
    if declared is not None:
        sizes[:, [dims.index(dim) for dim in dimensions.sized or dims]] = declared
    return sizes


def open_columns(
    measured: Mapping[str, Measured],
    count: int,
    options: Options,
    schema: Schema,
    place: Place,
    *,
    blocks: Callable[[Table, Ints], StoredBlocks] = TableBlocks,
    digests: list[dict[str, str]] | None = None,
    originals: Any = None,
    reopen: Callable[..., Source] | None = None,
) -> Stored:
    """The `measured` columns of `count` examples as a source. `schema` has what is known of their text.

    `blocks` is for columns that lie in a folder's blocks, and `reopen` takes `options=`. The rest are as for Stored.
    """

    def column(name: str) -> Array:
        stored = measured[name][0]
        if stored.faulty and (absent := stored.faulty.absent(stored.stored(np.arange(count)), place)).any():
            raise no_size(place, int(absent.argmax()), name, None)
        alone = Options(dimensions=Dimensions(picked=frozenset([name])), sizes=np.zeros(count, np.int32))
        return open_columns({name: measured[name]}, count, alone, Schema(alone.dimensions), place).column(name)

    @cache
    def unsized() -> Stored:
        blank = replace(options, sizes={"size": np.zeros(count, np.int32)})
        return open_columns(measured, count, blank, schema, place, digests=digests, reopen=reopen)

    if are_computed(options.sizes):
        examples = Examples(count, lambda ids: list(unsized().read(ids.tolist())), lambda: unsized().fingerprint)
        options = replace(options, sizes=computed(options.sizes, examples, measured, column, place))
        if reopen:  # Other processes get the sizes, and do not work them out again.
            reopen = partial(reopen, options=options)
    dimensions, declared = options.declared(count)
    # Lists that someone built in memory are meant as arrays. Those in a file, or beside text, may be metadata.
    dimensions = dimensions.picking(options.read.columns, reopen is not None or schema.text.tokenizer is not None)
    known = replace(schema, dimensions=dimensions, exact=declared is None)
    table, schema = settle(measured, count, known, place, options.like)
    blocks = TableBlocks if table.wholes else blocks  # Columns that were unfolded lie in memory, and not in the folder.
    sizes = planned_sizes(table, schema.dimensions, declared)
    return Stored(blocks(table, sizes), schema, digests=digests, originals=originals, reopen=reopen)


def open_in_place(found: Input, options: Options) -> Stored | None:
    """None unless the data is an Arrow table in need of no tokenising, and so of no copy."""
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
    schema = Schema(options.dimensions, text=text)
    return open_columns(measured, count, options, schema, place, originals=arrow.originals, reopen=reopen)
