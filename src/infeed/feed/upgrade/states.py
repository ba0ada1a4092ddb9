"""Reading a state of version 1 as one of version 2.

Version 1 had four kinds: "source", "stream", "mixture" and "blocks". Each has a bit, `seen`, for every piece of the
window in hand. Piece `i < n` is example `i` or its first part, and the further parts of split examples follow, by
example and then by offset, each `split_length` long. That is turned into a backlog and token ranges. The plan is not
made again, so such a state resumes with each example once, but not bit for bit.
"""

import base64
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.id_sets import NOTHING, IdSet
from infeed.arrays.padding import concatenate
from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.errors import BadExample
from infeed.feed.mixing.cycles import SourceCycle
from infeed.feed.mixing.streams import StreamCycle
from infeed.feed.mixing.supplier import MixtureSupplier
from infeed.feed.progress import (
    NO_POSITIONS,
    NO_RANGES,
    TO_THE_END,
    Bookmark,
    Consumed,
    Losses,
    Progress,
    StreamMark,
    StreamProfile,
    StreamProgress,
    mask_before,
    merged_ranges,
    ranges_without,
)
from infeed.feed.state import (
    SavedOrder,
    SavedSource,
    SavedState,
    check_kind,
    other_data,
    unpacked_bits,
    unpacked_ints,
)
from infeed.feed.supplier import Supplier
from infeed.feed.upgrade.tokens import as_released, newly_bad
from infeed.parallel.threads import never_cancel
from infeed.sources.mixture import Mixture
from infeed.sources.order import SourceOrder
from infeed.sources.source import Source
from infeed.sources.stream import Stream
from infeed.store.dimensions import TOKENS
from infeed.store.fingerprint import derived, digest, sampled, table_digests
from infeed.store.manifest import fields_from_json

Old: TypeAlias = Mapping[str, Any]

_VOUCH = " (if the examples and their order are the same, and only read otherwise now, give Loader same_data={!r})"


def upgraded(old: Old, supplier: Supplier, same_data: Collection[str]) -> SavedState:
    """`supplier` and `same_data` are the loader's. Its streams are read as far as the state has come."""
    check_kind("source" if old["kind"] == "blocks" else old["kind"], supplier.kind)
    streams = supplier.streams if isinstance(supplier, MixtureSupplier) else {}
    if old["kind"] == "source":
        assert isinstance(supplier.data, Source)
        return _of_source(old, supplier.data, same_data)
    if old["kind"] == "stream":
        return _of_stream(old, streams[""], same_data)
    return _of_mixture(old, supplier.data, streams, same_data)


# What a window had handed out


class _Unseen(NamedTuple):
    waiting: Array  # a mask of the examples of which something was still to come
    done: Ints  # the token ranges of those that had been handed out


def _unseen(old: Old, examples: int, further: Ints, trusts_further: bool = True) -> _Unseen:
    """`further` has the example of each further part."""
    seen = unpacked_bits(base64.b64decode(old["seen"] or ""), examples + len(further))
    if not len(further):
        return _Unseen(~seen, NO_RANGES)
    seen[examples:] &= trusts_further
    owners = np.append(np.arange(examples), further)
    turns = np.append(np.zeros(examples, np.int64), 1 + np.arange(len(further)) - np.searchsorted(further, further))
    waiting, parts = np.bincount(owners[~seen], minlength=examples) > 0, np.bincount(owners)
    owners, turns = owners[chosen := seen & waiting[owners]], turns[chosen]
    ends = np.where(turns + 1 < parts[owners], (turns + 1) * old["split_length"], TO_THE_END)
    return _Unseen(waiting, merged_ranges(np.column_stack([owners, turns * old["split_length"], ends])))


def _unseen_of(old: Old, source: Source, earlier: Source | None) -> _Unseen:
    """For the kinds that do not list their further parts, which therefore follow from the `earlier` sizes.

    If those are not known, and today's give another number of parts, the bits of further parts may be those of other
    examples. They then count as unseen, since a repeat is the lesser harm.
    """
    if not (length := old["split_length"]):
        return _unseen(old, len(source), NO_POSITIONS)
    sizes = (source if earlier is None else earlier).sizes_of(None)
    further = np.arange(len(source)).repeat(np.maximum(sizes[:, 0] - 1, 0) // length)
    if earlier is None and old.get("pieces") == len(source) + len(further):
        earlier = source
    if earlier is not None and old.get("pieces", len(source) + len(further)) != len(source) + len(further):
        raise ValueError(
            "In the saved epoch, examples were split into other parts, so those handed out cannot be told from the "
            "rest. Keep the margin until the epoch ends."
        )
    waiting, done = _unseen(old, len(source), further, earlier is not None)
    return _Unseen(waiting, _moved(done, done[:, 0], source, earlier))


def _moved(done: Ints, ids: Ints, source: Source, earlier: Source | None) -> Ints:
    """Where the `done` ranges of the `earlier` tokens of these examples lie among today's."""
    if earlier is None:  # They may be other tokens now, so these examples come again whole.
        return NO_RANGES
    if earlier is source or not len(done) or TOKENS not in source.schema.fields:
        return done
    moved = []
    for (position, start, end), id in zip(done.tolist(), ids.tolist(), strict=True):
        before, now = (
            concatenate(one.columns_of(np.array([id])).ragged(TOKENS))[0].tolist() for one in (earlier, source)
        )
        if now[: len(before)] == before:
            moved.append([position, start, end])
            continue
        for first, there, size in SequenceMatcher(None, before, now, autojunk=False).get_matching_blocks():
            if (low := max(start, first)) < (high := min(end, first + size)):
                moved.append([position, low + there - first, high + there - first])
    return merged_ranges(np.array(moved, np.int64).reshape(-1, 3))


def _bookmark(end: int, positions: Ints, unseen: _Unseen) -> Bookmark:
    done = np.column_stack([positions[unseen.done[:, 0]], unseen.done[:, 1:]])
    return Bookmark(end, mask_before(end, positions[unseen.waiting]), done=done)


# Knowing the data


class _Versions(NamedTuple):
    """A source without the parts that it has gained since, and with what `without` has taken."""

    now: Source
    earlier: Source | None  # as the state's release read it. None if the user vouches for it.
    gone: IdSet = NOTHING  # the examples of that whose records are bad now

    @property
    def aligned(self) -> Source:
        """`now` by the earlier ids. A neighbour stands in for each example that is gone."""
        ids = self.gone.others_before(np.arange(len(self.now) + len(self.gone))) if self.gone else None
        return self.now if ids is None else self.now.select(ids.clip(max=len(self.now) - 1))


def _versions(old: Old, source: Source, same_data: Collection[str], name: str = "") -> _Versions:
    """Raises for other data."""
    source, count, fingerprint = source.with_all, old.get("examples", len(source)), old["source"]
    if count == len(source) and fingerprint == digest(np.ones((count, 1), np.int32)):
        return _Versions(source, source)  # It was not looked into, so no more is known.
    for now in chain(source.heads(count), [source] if source.skipped and count != len(source) else []):
        earlier = as_released(now, old.get("revision", 1), lambda one: one.sampled_fingerprint == fingerprint)
        if earlier is None:
            continue
        gone = newly_bad(now) if now.skipped and earlier is not now else NOTHING
        if gone is None or len(earlier) != len(now) + len(gone):
            how = "picks its examples by id, and the ids have moved, as records that were once read are now left out"
            raise other_data(name, how, "Mend those records")
        return _Versions(now, earlier, gone)
    if count == len(source) and fingerprint in same_data:
        return _Versions(source, None)
    remedy = _VOUCH.format(fingerprint) if count == len(source) else ""
    if source.record_numbers() is not None:
        remedy += " (to split the examples of each_turn as that release did, pass by=range(len(data)) to split)"
    how = f"has changed from {count:,} examples, as an earlier release read them, to {len(source):,} others"
    raise other_data(name, how, f"Load the same data with the same tokenizer and options{remedy}")


# The four kinds


def _of_source(old: Old, source: Source, same_data: Collection[str]) -> SavedState:
    source, earlier, gone = versions = _versions(old, source, same_data)
    progress = Progress(old["epoch"])
    if old["seen"] is not None:
        waiting, done = _unseen_of(old, versions.aligned, earlier)
        bookmark = Bookmark(len(source), np.delete(waiting, gone.ids()), done=ranges_without(done, gone))
        progress = Progress(old["epoch"], bookmarks={"": bookmark}, epoch_start=0.0)
    return SavedState("source", {"": SavedSource.of(source)}, progress)


def _of_stream(old: Old, stream: StreamCycle, same_data: Collection[str]) -> SavedState:
    """Its fingerprint is of the window's examples, which are those carried into it and those read for it."""
    epoch, window, losses = old["epoch"], old["window"], Losses(*old.get("losses", ()))
    # The first release listed some fields that are part of the tokens, so its fields are taken from the data again.
    fields = fields_from_json(old["fields"]) if old.get("revision", 1) > 1 else None
    profile = StreamProfile(fields, 1, [], []) if fields else None
    if window is None:
        streams = {"": StreamProgress(StreamMark(turn=epoch), profile)}
        return SavedState("stream", {}, Progress(epoch, streams=streams, losses=losses))
    first, end = window["marks"][0], window["marks"][-1]
    positions, unseen = np.append(np.array(window["carried"], np.int64), np.arange(window["start"], end)), []

    def is_right() -> bool:
        source = stream.opened(stream.records(positions), positions, epoch)
        earlier = as_released(source, old.get("revision", 1), lambda one: one.sampled_fingerprint == old["source"])
        if earlier is not None or old["source"] in same_data:
            unseen.append(_unseen_of(old, source, earlier))
        return bool(unseen)

    mark = StreamMark(first, epoch, first, window["iterable"])
    with _offering(old["source"]):
        stream.find(StreamProgress(mark, profile), positions, end, is_right, never_cancel)
    bookmark = _bookmark(end, positions, unseen[0])
    streams = {"": stream.keep(bookmark, end)}
    return SavedState(
        "stream", {}, Progress(epoch, bookmarks={"": bookmark}, streams=streams, epoch_start=0.0, losses=losses)
    )


def _of_mixture(
    old: Old, data: Source | Stream | Mixture, streams: Mapping[str, StreamCycle], same_data: Collection[str]
) -> SavedState:
    """A source that is shuffled by blocks was a mixture of one whose positions went on from epoch to epoch."""
    window, names, by = old["window"], old["names"], old["by"]
    held = {name: _held(old["sources"][name]) if name in names else NO_POSITIONS for name in old["sources"]}
    firsts = dict(zip(names, starts_of(np.array([len(held[name]) for name in names])).tolist(), strict=False))
    unseen = _Unseen(np.zeros(0, bool), NO_RANGES)
    if window:
        further = np.cumsum(unpacked_ints(_inflated(window["further"])))
        unseen = _unseen(old, sum(map(len, held.values())), further)
    # The amounts that were drawn and not handed out go back on the clock.
    put_back = {
        name: old["sources"][name]["bookmark"][by] - old["sources"][name]["consumed"][by == "tokens"] for name in names
    }
    shares = dict(zip(names, window["shares"], strict=True)) if window else None
    total = sum(put_back.values()) if window else 0

    bookmarks, sources, marks, first_pass = {}, {}, {}, old["epoch"] if old["kind"] == "blocks" else 0
    for name, saved in old["sources"].items():
        mark, first, positions = saved["bookmark"], firsts.get(name, 0), held[name]
        done = unseen.done[(first <= unseen.done[:, 0]) & (unseen.done[:, 0] < first + len(positions))] - [first, 0, 0]
        waiting = positions[unseen.waiting[first : first + len(positions)]]
        shift = first_pass * saved.get("examples", 0)
        backlog = np.sort(np.append(_positions(mark["backlog"]), waiting)) - shift
        bookmark = Bookmark(
            mark["next"] - shift,
            mask_before(mark["next"] - shift, backlog),
            done=np.column_stack([positions[done[:, 0]] - shift, done[:, 1:]]),
            owed=mark["owed"] + (put_back[name] - shares[name] * total if shares and name in shares else 0),
            consumed=Consumed(*saved["consumed"]),
        )
        if "starts" in saved:
            marks[name], done = _stream_in_mixture(saved, bookmark, positions, streams.get(name), same_data)
            bookmarks[name] = replace(bookmark, done=done)
        else:
            source = data.sources.get(name) if isinstance(data, Mixture) else data
            sources[name], bookmarks[name] = _source_in_mixture(saved, name, source, bookmark, first_pass, same_data)
    progress = Progress(
        old["epoch"],
        bookmarks=bookmarks,
        streams=marks,
        clock=old["clock"] - total,
        epoch_start=window["began"] if window else None,
        losses=Losses(*old["losses"]),
    )
    return SavedState("source" if old["kind"] == "blocks" else "mixture", sources, progress, by=by, shares=shares)


def _source_in_mixture(
    saved: Old, name: str, source: Source | Stream | None, at: Bookmark, first_pass: int, same_data: Collection[str]
) -> tuple[SavedSource, Bookmark]:
    """`source` is what the loader has under its `name`."""
    order = SavedOrder(saved["key"], saved["group"], saved["blocks"])
    if not isinstance(source, Source):
        return SavedSource(saved["examples"], saved["source"], "", order), at
    source, earlier, gone = versions = _versions(saved, source, same_data, name)
    now = versions.aligned
    starts = now.block_starts if order.group else np.array([0, len(now)])
    if derived(starts) != order.blocks:  # The blocks of data in memory go by the sizes, and so did those of Megatron's.
        others = [] if earlier is None else [earlier.block_starts]
        if found := [one for one in (*others, now.even_blocks()) if derived(one) == order.blocks]:
            starts, order = found[0], order._replace(starts=found[0].tolist())
    ids = SourceOrder(starts, order.group or 1, order.key, first_pass).locate(at.done[:, 0]).ids
    at = replace(at, done=_moved(at.done, ids, now, earlier))
    if not gone:
        return SavedSource.of(source, order), at
    cycle = SourceCycle.of(name, now, order.key, order.group).restored(SavedSource.of(now, order), at, first_pass)
    cycle, at = cycle.rebased(at, SourceCycle.of(name, source, order.key, order.group), gone)
    return cycle.saved, at


def _stream_in_mixture(
    saved: Old, bookmark: Bookmark, held: Ints, stream: StreamCycle | None, same_data: Collection[str]
) -> tuple[StreamProgress, Ints]:
    """It is read from the start of a pass. `stream` is None if the loader's mixture does not have it."""
    needed, moved = np.append(held, bookmark.waiting), [bookmark.done]
    turn = int(np.searchsorted(saved["starts"], needed.min(initial=max(0, bookmark.next - 1)), side="right")) - 1
    progress = StreamProgress(StreamMark(saved["starts"][turn], turn))
    if stream is None:
        return progress, bookmark.done

    def is_it(source: Source) -> bool:
        return saved.get("held") in (
            None,
            digest(source.sizes_of(None), *sampled(table_digests(source.columns_of(None)))),
        )

    def is_right() -> bool:
        earlier = as_released(source := stream.examples(held)[0], saved.get("revision", 1), is_it)
        moved.append(_moved(bookmark.done, np.searchsorted(held, bookmark.done[:, 0]), source, earlier))
        return earlier is not None or saved["held"] in same_data

    stream.go_to(StreamProgress(), Bookmark(), never_cancel)
    _ = stream.summary  # Its first examples settle its fields.
    with _offering(saved.get("held")):
        stream.find(progress, needed, bookmark.next, is_right, never_cancel)
    return stream.keep(bookmark, bookmark.next), moved[-1]


@contextmanager
def _offering(fingerprint: str | None) -> Iterator[None]:
    """Tell a user whose stream is refused how to vouch for it."""
    try:
        yield
    except ValueError as error:
        if fingerprint and not isinstance(error, BadExample):
            error.add_note(f"An earlier release saved this state{_VOUCH.format(fingerprint)}.")
        raise


def _inflated(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text)) if text else b""


def _positions(saved: list[Any]) -> Ints:
    """`[first, bits, start, end]`: a bit for each position from `first` on, and then all from `start` up to `end`."""
    if not saved:
        return NO_POSITIONS
    first, bits, start, end = saved
    return np.append(first + np.flatnonzero(unpacked_bits(_inflated(bits), start - first)), np.arange(start, end))


def _held(saved: Old) -> Ints:
    return np.sort(np.append(_positions(saved.get("carried", [])), _positions(saved.get("drawn", []))))
