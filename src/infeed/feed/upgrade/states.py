"""Reading a state of version 1 as one of version 2.

Version 1 had four kinds: "source", "stream", "mixture" and "blocks". Each has a bit, `seen`, for every piece of the
window in hand. Piece `i < n` is example `i` or its first part, and the further parts of split examples follow, by
example and then by offset, each `split_length` long. That is turned into a backlog and token ranges. The plan is not
made again, so such a state resumes with each example once, but not bit for bit.
"""

import base64
import warnings
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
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
)
from infeed.feed.state import (
    SavedOrder,
    SavedSource,
    SavedState,
    check_kind,
    fields_from_json,
    unpacked_bits,
    unpacked_ints,
)
from infeed.feed.supplier import Supplier, never_cancel
from infeed.feed.upgrade.tokens import earlier_fingerprint
from infeed.sources.mixture import Mixture
from infeed.sources.source import Source
from infeed.sources.stream import Stream
from infeed.store.fingerprint import digest, table_digests

Old: TypeAlias = Mapping[str, Any]


def upgraded(old: Old, supplier: Supplier) -> SavedState:
    """`supplier` is the loader's. Its streams are read as far as the state has come."""
    check_kind("source" if old["kind"] == "blocks" else old["kind"], supplier.kind)
    streams = supplier.streams if isinstance(supplier, MixtureSupplier) else {}
    if old["kind"] == "source":
        assert isinstance(supplier.data, Source)
        return _of_source(old, supplier.data)
    return _of_stream(old, streams[""]) if old["kind"] == "stream" else _of_mixture(old, supplier.data, streams)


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


def _unseen_of(old: Old, source: Source, is_corrected: bool) -> _Unseen:
    """For the kinds that do not list their further parts, which therefore follow from the sizes.

    After a correction to tokenising, the sizes of that time are not known, and the bits of further parts may be those
    of other examples. They then count as unseen, since a repeat is the lesser harm.
    """
    if not (length := old["split_length"]):
        return _unseen(old, len(source), NO_POSITIONS)
    further = np.arange(len(source)).repeat(np.maximum(source.sizes_of(None)[:, 0] - 1, 0) // length)
    if not is_corrected and old.get("pieces", len(source) + len(further)) != len(source) + len(further):
        raise ValueError(
            "In the saved epoch, examples were split into other parts, so those handed out cannot be told from the "
            "rest. Keep the margin until the epoch ends."
        )
    return _unseen(old, len(source), further, not is_corrected)


def _bookmark(end: int, positions: Ints, unseen: _Unseen) -> Bookmark:
    done = np.column_stack([positions[unseen.done[:, 0]], unseen.done[:, 1:]])
    return Bookmark(end, mask_before(end, positions[unseen.waiting]), done=done)


def _is_corrected(old: Old, source: Source) -> bool:
    """Whether the state is not for `source` as it is read today, but as the state's release read it."""
    if old["source"] == source.fingerprint:
        return False
    if (earlier := earlier_fingerprint(source, old.get("revision", 1))) is None:
        warnings.warn(
            "This state is from an earlier release, and a correction may since have changed how this data is read. "
            "So it is taken for the same data by its number of examples alone.",
            stacklevel=2,
        )
    return earlier in (None, old["source"])


# The four kinds


def _of_source(old: Old, source: Source) -> SavedState:
    if not (is_corrected := old["examples"] == len(source) and _is_corrected(old, source)):
        SavedSource(old["examples"], old["source"], "", None).check(source)
    progress = Progress(old["epoch"])
    if old["seen"] is not None:
        waiting, done = _unseen_of(old, source, is_corrected)
        progress = Progress(old["epoch"], bookmarks={"": Bookmark(len(source), waiting, done=done)}, epoch_start=0.0)
    return SavedState("source", {"": SavedSource.of(source)}, progress)


def _of_stream(old: Old, stream: StreamCycle) -> SavedState:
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
        if (is_corrected := _is_corrected(old, source)) or source.fingerprint == old["source"]:
            unseen.append(_unseen_of(old, source, is_corrected))
        return bool(unseen)

    mark = StreamMark(first, epoch, first, window["iterable"])
    stream.find(StreamProgress(mark, profile), positions, end, is_right, never_cancel)
    bookmark = _bookmark(end, positions, unseen[0])
    streams = {"": stream.keep(bookmark, end)}
    return SavedState(
        "stream", {}, Progress(epoch, bookmarks={"": bookmark}, streams=streams, epoch_start=0.0, losses=losses)
    )


def _of_mixture(old: Old, data: Source | Stream | Mixture, streams: Mapping[str, StreamCycle]) -> SavedState:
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

    bookmarks, sources, marks = {}, {}, {}
    for name, saved in old["sources"].items():
        mark, first, positions = saved["bookmark"], firsts.get(name, 0), held[name]
        done = unseen.done[(first <= unseen.done[:, 0]) & (unseen.done[:, 0] < first + len(positions))] - [first, 0, 0]
        waiting = positions[unseen.waiting[first : first + len(positions)]]
        shift = old["epoch"] * saved["examples"] if old["kind"] == "blocks" else 0
        backlog = np.sort(np.append(_positions(mark["backlog"]), waiting)) - shift
        bookmarks[name] = Bookmark(
            mark["next"] - shift,
            mask_before(mark["next"] - shift, backlog),
            done=np.column_stack([positions[done[:, 0]] - shift, done[:, 1:]]),
            owed=mark["owed"] + (put_back[name] - shares[name] * total if shares and name in shares else 0),
            consumed=Consumed(*saved["consumed"]),
        )
        if "starts" in saved:
            marks[name] = _stream_in_mixture(saved, bookmarks[name], positions, streams.get(name))
        else:
            sources[name] = _source_in_mixture(saved, data.sources.get(name) if isinstance(data, Mixture) else data)
    progress = Progress(
        old["epoch"],
        bookmarks=bookmarks,
        streams=marks,
        clock=old["clock"] - total,
        epoch_start=window["began"] if window else None,
        losses=Losses(*old["losses"]),
    )
    return SavedState("source" if old["kind"] == "blocks" else "mixture", sources, progress, by=by, shares=shares)


def _source_in_mixture(saved: Old, source: Source | Stream | None) -> SavedSource:
    """`source` is what the loader has under its name."""
    order = SavedOrder(saved["key"], saved["group"], saved["blocks"])
    if isinstance(source, Source) and saved["examples"] == len(source) and _is_corrected(saved, source):
        return SavedSource.of(source, order)
    return SavedSource(saved["examples"], saved["source"], "", order)


def _stream_in_mixture(saved: Old, bookmark: Bookmark, held: Ints, stream: StreamCycle | None) -> StreamProgress:
    """It is read from the start of a pass. `stream` is None if the loader's mixture does not have it."""
    needed = np.append(held, bookmark.waiting)
    turn = int(np.searchsorted(saved["starts"], needed.min(initial=max(0, bookmark.next - 1)), side="right")) - 1
    progress = StreamProgress(StreamMark(saved["starts"][turn], turn))
    if stream is None:
        return progress

    def is_right() -> bool:
        source = stream.examples(held)[0]
        return saved.get("held") in (None, digest(source.sizes_of(None), *table_digests(source.columns_of(None))))

    stream.go_to(StreamProgress(), Bookmark(), never_cancel)
    _ = stream.summary  # Its first examples settle its fields.
    stream.find(progress, needed, bookmark.next, is_right, never_cancel)
    return stream.keep(bookmark, bookmark.next)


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
