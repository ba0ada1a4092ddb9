"""`concat`: several sources, one after another."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, get_args

import numpy as np

from infeed.arrays.id_sets import IdSet
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.readers.find import is_path
from infeed.sources.load import load
from infeed.sources.schema import End, Schema
from infeed.sources.source import NO_IDS, Source, View
from infeed.sources.views import Change
from infeed.store.dimensions import TOKENS, Dimensions
from infeed.store.fingerprint import derived
from infeed.store.joining import by_owner, join, joined_fields
from infeed.store.table import Summary, Table
from infeed.text.records import TextInfo

_FIRST_EXAMPLES = 64  # that show how a folder's examples end


def concat(sources: Iterable[Any]) -> Source:
    """The examples of each of `sources` in turn, with no data copied or read.

    A part is a Source, or anything that `load` takes. Parts need the same dimensions, and the same tokenizer if they
    know theirs. Each keeps its own targets. A field that a part lacks is an error only where a batch needs it.
    """
    if isinstance(sources, Source) or is_path(sources):
        raise TypeError("concat takes a list of sources, as in infeed.concat([a, b]).")
    if not (parts := [load(source) for source in sources]):
        raise ValueError("concat needs at least one source.")
    joined = Concat(parts)
    check_endings(parts, [f"part {number}" for number in range(len(parts))])
    return joined


class _Run(NamedTuple):
    """Some examples of a concat, which all come from one source."""

    source: Source
    name: str  # for messages
    order: list[int]  # where the source has each dimension of the concat
    places: range | Ints  # of its examples in the concat


class Concat(Source):
    """The examples of each of `parts` in turn. `names` say what messages call the parts.

    If an earlier concat has `settled` the schema and the order of each part's dimensions, they are not checked again.
    """

    def __init__(
        self, parts: Sequence[Source], names: Sequence[str] = (), settled: tuple[Schema, list[list[int]]] | None = None
    ) -> None:
        self._names = names = names or [f"part {number}" for number in range(len(parts))]
        self._starts = starts_of(np.array([len(part) for part in parts]))
        if settled is None:
            orders = [order_of_dims(part, parts[0], name, names[0]) for part, name in zip(parts, names, strict=True)]
            settled = _joined_schema([part.schema for part in parts], names), orders
        schema, self._orders = settled
        super().__init__(schema, int(self._starts[-1]), parts, partial(Concat, names=names, settled=settled))
        gaps = [(first, part.left_out.edges) for first, part in zip(self._starts, parts, strict=False) if part.left_out]
        if gaps:
            edges = np.concatenate([first + own for first, own in gaps])
            self.left_out = IdSet.of(edges[::2], edges[1::2])

    @cached_property
    def _runs(self) -> list[_Run]:
        """The parts, with any that are made of concats taken apart in turn. Reading goes through these alone."""
        runs: list[_Run] = []
        stack = [_Run(self, "", list(range(len(self.schema.dims))), range(len(self)))]
        while stack:
            run = stack.pop()
            source = run.source
            base, change = (source.base, source.change) if isinstance(source, View) else (source, Change())
            if not isinstance(base, Concat):
                runs.append(run)
                continue
            inner = [base._run_of(run, change, *some) for some in base._by_part(change.ids)]
            # Of a concat within this one, a part without examples is kept only if no other shows the columns' types.
            stack += reversed(inner if base is self else [one for one in inner if len(one.source)] or inner[:1])
        return runs

    def _by_part(self, ids: Ints | None) -> Iterable[tuple[int, slice | Ints, Ints | None]]:
        """As `by_owner`, but also for all ids, and with the first part at least."""
        if ids is None:
            return ((part, slice(*span), None) for part, span in enumerate(pairwise(self._starts.tolist())))
        return list(by_owner(self._starts, ids)) or [(0, slice(0), NO_IDS)]

    def _run_of(self, run: _Run, change: Change, part: int, chosen: slice | Ints, ids: Ints | None) -> _Run:
        """Those `chosen` of the examples of `run`, which are these `ids` of one part."""
        source, places, held = self._parents[part], run.places, change.held
        if held is not None:
            held = held.select(np.arange(len(held))[chosen] if isinstance(chosen, slice) else chosen)
        if ids is not None or held is not None:
            source = View([source], replace(change, ids=ids, held=held, schema={}))
        name = f"a source in {run.name.removeprefix('a source in ')}" if run.name else self._names[part]
        if isinstance(chosen, slice):
            places = places[chosen]
        else:
            places = places.start + chosen if isinstance(places, range) else places[chosen]
        return _Run(source, name, [self._orders[part][d] for d in run.order], places)

    @cached_property
    def _firsts(self) -> Ints:
        """Where each run starts when they are laid end to end, and last where they end."""
        return starts_of(np.array([len(run.source) for run in self._runs]))

    @cached_property
    def _rows(self) -> Ints | None:
        """Where each example lies among the runs end to end, unless that is its id."""
        if all(isinstance(run.places, range) for run in self._runs):
            return None
        rows = np.empty(len(self), np.int64)
        rows[np.concatenate([np.asarray(run.places, np.int64) for run in self._runs])] = np.arange(len(self))
        return rows

    def _by_run(self, ids: Ints) -> Iterator[tuple[_Run, slice | Ints, Ints]]:
        """Each run that has some of `ids`, with their places in `ids` and their ids in its source."""
        for number, places, some in by_owner(self._firsts, ids if self._rows is None else self._rows[ids]):
            yield self._runs[number], places, some

    @cached_property
    def _sizes(self) -> Ints:
        sizes = np.concatenate([run.source.sizes_of(None)[:, run.order] for run in self._runs])
        return sizes if self._rows is None else sizes[self._rows]

    @cached_property
    def _table(self) -> Table:
        fields, dimensions = dict(self.schema.fields), self.schema.dimensions
        dims = dict.fromkeys(axis for field in fields.values() for axis in field.axes if isinstance(axis, str))
        tables = [run.source.columns_of(None) for run in self._runs]
        table = join(tables, fields, self.schema.dims, tuple(filter(dimensions.is_unplanned, dims))).select(self._rows)
        table.place = partial(_place, tables, [run.name for run in self._runs], self._firsts, self._rows)
        return table

    def sizes_of(self, ids: Ints | None) -> Ints:
        if ids is None or "_sizes" in vars(self):
            return self._sizes if ids is None else self._sizes.take(ids, axis=0)
        sizes = np.empty((len(ids), len(self.schema.dims)), np.int32)
        for run, places, some in self._by_run(ids):
            sizes[places] = run.source.sizes_of(some)[:, run.order]
        return sizes

    def columns_of(self, ids: Ints | None) -> Table:
        return self._table.select(ids)

    def read(self, ids: list[int], raw: bool = False) -> Iterator[Any]:
        readers = np.empty(len(ids), object)
        for run, places, some in self._by_run(np.array(ids, np.int64)):
            readers[places] = run.source.read(some.tolist(), raw)
        return map(next, readers)

    def specials_of(self, ids: Ints, where: End) -> Ints:
        counts = np.zeros(len(ids), np.int64)
        for run, places, some in self._by_run(ids):
            counts[places] = run.source.specials_of(some, where)
        return counts

    @cached_property
    def summary(self) -> Summary:
        each = np.array([np.array(run.source.summary)[:, run.order] for run in self._runs])
        return Summary(each[:, 0].sum(axis=0), each[:, 1].max(axis=0))

    def _block_starts(self, parents: list[Ints]) -> Ints:
        starts = [first + own[:-1] for first, own in zip(self._starts, parents, strict=False)]
        return np.concatenate([*starts, self._starts[-1:]])

    def _block_totals(self, parents: list[Ints]) -> Ints:
        return np.concatenate(parents)

    def _heads(self, count: int) -> Iterator[Source]:
        whole = int(np.searchsorted(self._starts, count, side="right")) - 1
        rest = count - int(self._starts[whole])
        for last in ([head] for head in self._parents[whole].heads(rest)) if rest else [[]]:
            parts = [*self._parents[:whole], *last]
            yield from parts * (len(parts) == 1)
            yield Concat(parts)

    @cached_property
    def _unlike(self) -> list[int]:
        """One run for each way of holding the fields."""
        kinds = {repr((run.source.schema.fields, run.source.schema.complete)): n for n, run in enumerate(self._runs)}
        return list(kinds.values())

    def fetch(self, ids: Ints) -> Source:
        """Runs without an example are in it too where they differ, so that all windows join the same columns."""
        within, inverse, done = dict.fromkeys(self._unlike, NO_IDS), np.empty(len(ids), np.int32), 0
        for number, places, some in by_owner(self._firsts, ids if self._rows is None else self._rows[ids]):
            within[number], inverse[places], done = some, np.arange(done, done + len(some)), done + len(some)
        runs = {number: self._runs[number] for number in sorted(within)}
        parts, names = [run.source.fetch(within[n]) for n, run in runs.items()], [run.name for run in runs.values()]
        return Concat(parts, names, (self.schema, [run.order for run in runs.values()])).select(inverse)

    def _digest(self, *parents: str) -> str:
        return derived("concat", *parents)


def _place(tables: list[Table], names: list[str], firsts: Ints, rows: Ints | None, index: int) -> str:
    row = index if rows is None else int(rows[index])
    run = int(np.searchsorted(firsts, row, side="right")) - 1
    return f"Example {index} ({tables[run].place(row - int(firsts[run]))} of {names[run]})"


def order_of_dims(part: Source, first: Source, name: str, first_name: str) -> list[int]:
    """Where the part has each dimension of the first. Those that have no names yet go by their places."""
    ours, theirs = (one.schema.dimensions.names or one.schema.dimensions.sized for one in (part, first))
    counts = [len(one.schema.dims) for one in (part, first)]
    if counts[0] != counts[1] or (ours and theirs and set(ours) != set(theirs)):
        raise ValueError(
            f"The dimensions of {name} are {list(part.dims)}, but those of {first_name} are {list(first.dims)}. Give "
            "them the same, with load's columns=, dims= or fixed=."
        )
    return [ours.index(dim) for dim in theirs] if ours and theirs else list(range(counts[0]))


def _joined_schema(schemas: list[Schema], names: Sequence[str]) -> Schema:
    # A field of a part that is read on demand is known only if that part holds it in a column.
    fields = joined_fields([dict(schema.fields) for schema in schemas])
    unread = [schema for schema in schemas if not schema.complete]
    fields = {name: field for name, field in fields.items() if all(name in schema.fields for schema in unread)}
    each = [schema.dimensions for schema in schemas]
    dimensions = replace(
        each[0],
        declared={key: dim for one in reversed(each) for key, dim in one.declared.items()},
        fixed=frozenset().union(*(one.fixed for one in each)),
        separate=frozenset().union(*(one.separate for one in each)),
        optional=frozenset().union(*(one.optional for one in each)),
        unplanned={dim: _longest(dim, each) for one in each for dim in one.unplanned},
    )
    return Schema(
        dimensions,
        fields,
        dims=schemas[0].dims,
        complete=not unread,
        unheld=frozenset().union(*(schema.unheld.union(schema.fields) for schema in schemas)) - fields.keys(),
        exact=all(schema.exact for schema in schemas),
        group_by=_shared([schema.group_by for schema in schemas], "group_by"),
        unique_by=_shared([schema.unique_by for schema in schemas], "unique_by"),
        margin=schemas[0].margin if all(schema.margin == schemas[0].margin for schema in schemas) else {},
        remote=any(schema.remote for schema in schemas),
        text=_shared_text([schema.text for schema in schemas], names),
        objection=next((schema.objection for schema in schemas if schema.objection), ""),
        skipped=tuple(one for schema in schemas for one in schema.skipped),
    )


def _longest(dim: str, each: list[Dimensions]) -> int | None:
    """The length that holds an unplanned dimension of every part, if all state one."""
    lengths = [one.unplanned[dim] or 0 for one in each if dim in one.unplanned]
    return max(lengths) if all(lengths) else None


def _shared(fields: list[Any], call: str) -> Any:
    if len(set(fields)) > 1:
        raise ValueError(f"The parts differ in {call}: {sorted(set(fields), key=str)}. Call it on each, or on none.")
    return fields[0]


def _shared_text(texts: list[TextInfo], names: Sequence[str]) -> TextInfo:
    """Ids that came without a tokenizer are taken on trust. The oldest prepared data has only its tokenizer's name."""
    known = [(number, text) for number, text in enumerate(texts) if text.tokenizer is not None]
    if not known:
        return TextInfo()
    at, first = next((pair for pair in known if pair[1].vocabulary), known[0])
    for number, text in known:
        if text.vocabulary != first.vocabulary if text.vocabulary else text.tokenizer != first.tokenizer:
            raise ValueError(
                f"The tokenizer of {names[number]} is {text.tokenizer}, and that of {names[at]} is {first.tokenizer}, "
                f"whose ids {'' if text.vocabulary else 'may '}mean other things. Tokenise all parts with the same one."
            )
    pad_id = next((text.pad_id for _, text in known if text.pad_id is not None), None)
    ends = {end: max(getattr(text, end) for text in texts) for end in get_args(End)}
    ending = _shared_ending([text.ends_with_eos for text in texts], names)
    if len(processed := {text.media: names[number] for number, text in known if text.media}) > 1:
        raise ValueError(
            f"The media of {' and '.join(list(processed.values())[:2])} were loaded with processors that differ in "
            "their settings. Load or prepare all parts with the same one."
        )
    is_described, media = all(text.is_described for _, text in known), next(iter(processed), None)
    return replace(first, pad_id=pad_id, ends_with_eos=ending, is_described=is_described, media=media, **ends)


def _shared_ending(endings: list[bool | None], names: Sequence[str]) -> bool | None:
    """Chats end as their template says, and ids as they came, so those go with either kind of text."""
    named = dict(zip(endings[::-1], names[::-1], strict=True))
    if True in named and False in named:
        raise ValueError(
            f"The examples of {named[True]} end with the end token, and those of {named[False]} do not, so a model "
            "would learn to stop after only one kind. Load or prepare the latter from its text with eos=True (--eos), "
            "or else the former with eos=False (--no-eos)."
        )
    return next((ending for ending in named if ending is not None), None)


def check_endings(parts: Sequence[Source], names: Sequence[str]) -> None:
    """As a Concat does, and also for folders that do not say how their examples end. That may read a block of each."""
    texts = [part.schema.text for part in parts]
    are_old = [not text.is_described and text.eos_id is not None and text.ends_with_eos is None for text in texts]
    endings = [
        True if is_old and text.closing else text.ends_with_eos for is_old, text in zip(are_old, texts, strict=True)
    ]
    if True in endings:
        each = zip(parts, are_old, endings, strict=True)
        endings = [False if is_old and not ending and _lacks_end(part) else ending for part, is_old, ending in each]
    _shared_ending(endings, names)


def _lacks_end(part: Source) -> bool:
    """Its texts may have come with end tokens of their own, or be chats, which all open and stop alike."""
    text, first = part.schema.text, part.fetch(np.arange(min(len(part), _FIRST_EXAMPLES)))
    rows = [ids for example in first if len(ids := example.get(TOKENS, ()))]
    are_alike = all(len({ids[at] for ids in rows}) <= 2 for at in (0, -1))
    are_chats = part.schema.has_targets and not text.opening and are_alike
    return bool(rows) and not are_chats and not any(text.eos_id in ids[-2:] for ids in rows)
