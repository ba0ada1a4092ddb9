"""Examples in columns, which kernels gather with no Python for each example; and opening columns as such a source."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from infeed.arrays.types import Array, Ints
from infeed.errors import Place
from infeed.readers.input import Input
from infeed.readers.objects import read_many
from infeed.readers.reporting import no_examples
from infeed.sources.measuring import Examples
from infeed.sources.options import Options
from infeed.sources.schema import Schema, settle
from infeed.sources.sizes import are_computed, computed
from infeed.sources.source import NO_IDS, Source
from infeed.sources.witnesses import Witnessed, Witnesses
from infeed.store.column import Measured
from infeed.store.dimensions import Dimensions
from infeed.store.fingerprint import Digests, digest, sampled, table_digests
from infeed.store.from_arrow import measure_table, stored_targets
from infeed.store.mapped import Watchlist
from infeed.store.table import Summary, Table
from infeed.text.records import TextInfo, text_info

_FEW = 16  # examples that may be looked at before the data is opened whole
_MOST_FETCHED = 1 << 27  # cells, to see whether remote data begins with other data that was digested in another way


class Blocks(Protocol):
    """What a storage format gives: examples in blocks, which are runs of neighbours that are cheap to fetch together.

    This is all that a shuffle by blocks asks of its data, so data that is too large to open whole is never opened so.
    `ids` are valid indices of examples, and None stands for all.
    """

    @property
    def block_starts(self) -> Ints:
        """The first example of each block, and last the number of examples."""

    @property
    def summary(self) -> Summary: ...

    @property
    def block_totals(self) -> Ints | None:
        """The sum of each block's sizes along the first dimension, if that is known without reading them."""

    def fingerprint_of(self, count: int) -> str | None:
        """That of the first `count` examples alone, if they are whole files whose own are known."""

    def sizes_of(self, ids: Ints | None) -> Ints:
        """int32 `[m, k]`: the sizes to plan with. No block is read for them, and the caller must not change them."""

    def fetch(self, ids: Ints | None) -> tuple[Table, Ints]:
        """These examples over just their blocks, with their `sizes_of`. The cost does not grow with the rest."""


class Originals(NamedTuple):
    """The user's own form of the examples. Only a collate function has a use for it."""

    data: Any


class Stored(Source):
    """Examples in columns.

    Args:
        data: A table with the sizes to plan it with; or blocks of such, of which no more is opened than is asked for.
        schema: What the columns do not tell. If it is `complete` already, they are not asked.
        fingerprints: The `fingerprint` and the `sampled_fingerprint` of the data, or None for one that is not known.
        digests: Or else a call that gives the digests of the columns, if those are known; if told so, the sampled ones.
        count: For so many first examples of the blocks, which are only to be compared with others.
        originals: The dataset or list that the columns were made from, if its examples are the same.
        reopen: A call that makes this source again, and is pickled in its place. For data that lies in files.
    """

    def __init__(
        self,
        data: tuple[Table, Ints] | Blocks,
        schema: Schema,
        *,
        fingerprints: tuple[str | None, str | None] = (None, None),
        digests: Callable[[bool], Digests | None] | None = None,
        count: int | None = None,
        originals: Any = None,
        reopen: Callable[[], Source] | None = None,
    ) -> None:
        self._fingerprints, self._digests, self._reopen = fingerprints, digests, reopen
        self._originals = None if originals is None else Originals(originals)
        self._data, self._looked_at = data, 0
        self.watched = Watchlist()  # the files that the originals lie in
        self._blocks = None if isinstance(data, tuple) else data
        count = len(data[0]) if isinstance(data, tuple) else count or int(data.block_starts[-1])
        super().__init__(schema if schema.complete else schema.of_table(self._empty), count)

    @cached_property
    def _empty(self) -> Table:
        return self._blocks.fetch(NO_IDS)[0] if self._blocks else self._whole[0].select(NO_IDS)

    @cached_property
    def _whole(self) -> tuple[Table, Ints]:
        return self._data if isinstance(self._data, tuple) else self._data.fetch(None)

    def sizes_of(self, ids: Ints | None) -> Ints:
        if ids is not None and self._blocks and "_whole" not in vars(self):
            return self._blocks.sizes_of(ids)
        return self._whole[1] if ids is None else self._whole[1].take(ids, axis=0)

    def columns_of(self, ids: Ints | None) -> Table:
        return (self._whole[0] if ids is None or len(ids) else self._empty).select(ids)

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        if raw and self._originals:
            self.watched.check(len(ids))
            return read_many(self._originals.data, ids)
        self._looked_at += len(ids)
        if self._blocks and self._looked_at <= _FEW and "_whole" not in vars(self):
            return map(self._blocks.fetch(np.array(ids, np.int64))[0].example, range(len(ids)))
        return map(self._whole[0].example, ids)

    @cached_property
    def summary(self) -> Summary:
        return super().summary if self._blocks is None else self._blocks.summary

    def _block_starts(self, parents: list[Ints]) -> Ints:
        return super()._block_starts(parents) if self._blocks is None else self._blocks.block_starts

    def _block_totals(self, parents: list[Ints]) -> Ints:
        totals = self._blocks.block_totals if self._blocks else None
        return super()._block_totals(parents) if totals is None else totals

    def _heads(self, count: int) -> Iterator[Source]:
        if self._blocks and (known := self._blocks.fingerprint_of(count)):
            schema = replace(self.schema, input_digest=known)
            yield Stored(self._blocks, schema, fingerprints=(known, known), count=count)
            if self.schema.remote and self.block_totals[self.block_starts[1:] <= count].sum() > _MOST_FETCHED:
                return
        ids, in_place = np.arange(count), self._reopen is not None and not (self._digests or self._fingerprints[0])
        table, sizes = self._blocks.fetch(ids) if self._blocks else (self.columns_of(ids), self.sizes_of(ids))

        def digests(of_sample: bool) -> Digests:
            found = table_digests(table, in_place=in_place)
            return sampled(found) if of_sample else found

        yield Stored((table, sizes), replace(self.schema, input_digest=None), digests=digests)

    def fetch(self, ids: Ints) -> Source:
        return super().fetch(ids) if self._blocks is None else Stored(self._blocks.fetch(ids), self.schema)

    def _digest(self, *parents: str, of_sample: bool = False) -> str:
        if known := self._fingerprints[of_sample]:
            return known
        if digests := self._digests and self._digests(of_sample):
            return digest(self._whole[1], *digests)
        digests = table_digests(self._whole[0], in_place=self._reopen is not None)
        return digest(self._whole[1], *sampled(digests) if of_sample else digests)

    def _sampled_digest(self, *parents: str) -> str:
        return self._digest(of_sample=True)

    def _changed_field(self, saved: Witnesses) -> str | None:
        """For a state of the same list or dataset, when that was read on demand."""
        return Witnessed(self._originals.data, None).changed_field(saved) if self._originals else min(saved)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (self._reopen, ()) if self._reopen else super().__reduce_ex__(protocol)


def open_columns(
    measured: Mapping[str, Measured],
    count: int,
    options: Options,
    schema: Schema,
    place: Place,
    *,
    blocks: Callable[[Table, Ints], Blocks] | None = None,
    digests: Callable[[bool], Digests | None] | None = None,
    originals: Any = None,
    reopen: Callable[..., Source] | None = None,
) -> Stored:
    """The `measured` columns of `count` examples as a source. `schema` has what is known of their text.

    `blocks` is for columns that lie in a folder's blocks, and `reopen` takes `options=`. The rest are as for Stored.
    """

    def column(name: str) -> Array:
        if (stored := measured[name][0]).faulty:  # Some numbers may be in quotes. What is none is refused later.
            return stored.faulty.held(stored.stored(np.arange(count)))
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
    dims, sizes = schema.dims, table.sizes
    if dims != table.dims or declared is not None:
        sizes = sizes[:, : len(dims)].copy()
    if declared is not None:
        sizes[:, [dims.index(dim) for dim in dimensions.sized or dims]] = declared
    # Columns that were unfolded lie in memory, and not in the folder.
    data = blocks(table, sizes) if blocks and not table.wholes else (table, sizes)
    return Stored(data, schema, digests=digests, originals=originals, reopen=reopen)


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
    if (watched := Watchlist(arrow.mapped)).files:
        measured = {name: (column.lying_in(watched), shape) for name, (column, shape) in measured.items()}
    reopen = partial(_open_arrow, found, None, text, options=options) if found.lies_in_files else None
    schema = Schema(options.dimensions, text=text)
    source = open_columns(measured, count, options, schema, place, originals=arrow.originals, reopen=reopen)
    source.watched = watched
    return source
