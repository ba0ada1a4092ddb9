"""The saved form of a loader's position, version 2.

A state has the same keys, with an int or a string each, for all data and at every step. So a checkpointer that
loads into the state of a new Loader, as `torch.distributed.checkpoint` does, needs no wrapper.

    version     2
    epoch       The epoch of the next batch.
    step        The whole steps that the epoch has handed out, as `Loader.steps_done` counts them.
    examples    How many the data has, not counting those of streams.
    source      The data's fingerprint. For a mixture it is derived from those of its sources; a stream has none.
    position    All that a restore reads: Base64 of Zstandard of a line of JSON, followed by the bytes of its arrays.
    checksum    The XXH3-64 of the other keys, as JSON with sorted keys.

In the line of JSON, `{"bits": n}` stands for the next array of `n` booleans, eight to a byte with the first in the
highest bit. `{"ints": n}` stands for `n` little-endian int64s, stored as all their lowest bytes, then all their next
bytes, and so on, which compresses well. The JSON is a `SavedState`, with the fields that are described below and in
`progress.py`. A set of positions is a mask of those before the bookmark's `next`. Token ranges are three arrays: the
step from the previous range's position, the start, and the length, which is 0 for "to the end".

`sources/order.py` maps a position to an example, and `mixing/dealing.py` a mark to what has been handed out, so those
functions are part of the format. The gaps of an order are each an array of the steps between their edges.

A state holds three points of the run. `progress` is the point after the last whole step, from which any settings can go
on. `window.start` is the point from which the window in hand was drawn. If drawing and planning from there gives that
window again, the run goes on inside it, bit for bit. It can then seek back as far as `window.origin`, where the epoch
began or the settings last changed.
"""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa

from infeed.arrays.id_sets import NOTHING, IdSet
from infeed.arrays.types import Array, Ints
from infeed.feed.progress import (
    TO_THE_END,
    Bookmark,
    Carried,
    Consumed,
    Count,
    Deal,
    Losses,
    Mark,
    Progress,
    StreamMark,
    StreamProfile,
    StreamProgress,
    mask_before,
    positions_before,
)
from infeed.planning.plan import Settings
from infeed.sources.load import load
from infeed.sources.mixture import Mixture
from infeed.sources.source import Source
from infeed.sources.witnesses import Witnesses
from infeed.store.checksums import fields_checksum
from infeed.store.fingerprint import derived, digest
from infeed.store.manifest import fields_as_json, fields_from_json

VERSION = 2
STATE_FILE = "infeed_state.json"  # in a trainer's checkpoint
_POINTS = "start", "origin"  # of a window

DataKind: TypeAlias = Literal["source", "stream", "mixture"]


class SavedOrder(NamedTuple):
    """The arguments of a `SourceOrder`, which says what example a position stands for."""

    key: int | None
    group: int | None  # None for a full shuffle
    blocks: str  # a digest of where the blocks start
    starts: list[int] | None = None  # those places, if they are no longer the source's own
    first_pass: int = 0
    gaps: Sequence[IdSet] = (NOTHING,)  # `out`, and then each of `seen`


class SavedSource(NamedTuple):
    """What a source with a length is known by."""

    examples: int
    fingerprint: str
    input_fingerprint: str
    order: SavedOrder | None  # None if the source is planned whole, so that a position is an index
    witnesses: Witnesses | None = None

    @classmethod
    def of(cls, source: Source, order: SavedOrder | None = None) -> Self:
        source = source.with_all
        return cls(len(source), source.fingerprint, source.input_fingerprint, order, source.witnesses)

    def head_of(self, source: Source, name: str = "") -> Source:
        """The saved data, which `source` is or begins with. Raises if it does not. `name` is its name in a mixture."""
        source = source.with_all
        if (head := next(filter(self._has_fingerprint_of, source.heads(self.examples)), None)) is None:
            raise other_data(
                name,
                f"has changed from {self.examples:,} examples with the fingerprint {self.fingerprint} to "
                f"{len(source):,} with {source.fingerprint}",
                "Load the same data with the same tokenizer and options, and put any new parts after it, as in "
                "infeed.concat([old, new])",
            )
        if field := head.contradicts(self.witnesses or {}):
            remedy = "Load the same examples in the same order (a dataset that changes on purpose needs a set_epoch)"
            raise other_data(name, f"has other values in {field!r}", remedy)
        return head

    def _has_fingerprint_of(self, source: Source) -> bool:
        if self.fingerprint == source.fingerprint or self.input_fingerprint == source.input_fingerprint:
            return True
        if not self.input_fingerprint and self.fingerprint == source.sampled_fingerprint:  # It was upgraded.
            return True
        # Under Fixed with a collate function nothing is measured, so that only the witnesses can be compared.
        unmeasured = digest(np.ones((len(source), 1), np.int32))
        if source.fingerprint != unmeasured or self.witnesses or not source.loaded_from:
            return unmeasured in (self.fingerprint, source.fingerprint)
        with suppress(ValueError):
            measured = load(source.loaded_from[0])
            return self.fingerprint in (measured.fingerprint, measured.sampled_fingerprint)
        return False


def other_data(
    name: str, how: str, remedy: str = "Load the same data with the same tokenizer and options"
) -> ValueError:
    """The error for a state of other data. `name` is that of a mixture's source, or empty."""
    called = f"the source {name!r}" if name else "the source"
    afresh = "give the source a new name, so that it starts afresh" if name else "start afresh with set_epoch()"
    return ValueError(f"This state is for other data: {called} {how}. {remedy}, or {afresh}.")


class SavedWitness(NamedTuple):
    span: tuple[int, int]
    fingerprints: tuple[str, str]


class SavedWindow(NamedTuple):
    start: Progress  # without its streams, since those of the later point reach back to it
    fingerprint: str  # of its examples and its plan
    step: int  # the next of that plan
    origin: Progress | None = None  # if that is not `start`


@dataclass(frozen=True)
class SavedState:
    kind: DataKind
    sources: Mapping[str, SavedSource]  # all but the streams, and also those that have left a mixture
    progress: Progress
    window: SavedWindow | None = None  # None if nothing of the next window has been handed out
    shapes_for: str = ""  # a digest of the policy and the sizes that the frozen shapes suit
    by: str = ""  # what a mixture's clock counts
    shares: Mapping[str, float] | None = None  # of a mixture's sources, at its clock
    settings: Mapping[str, Any] | None = None  # of the run, to look up its steps by. Resuming takes no notice of them.

    @property
    def is_whole(self) -> bool:
        """Whether the epoch is planned as one window."""
        return self.kind == "source" and self.sources[""].order is None


def described(settings: Settings, data: object) -> dict[str, Any]:
    """As JSON values, without any function."""
    given = ((field.name, getattr(settings.policy, field.name)) for field in fields(settings.policy) if field.repr)
    policy = type(settings.policy).__name__, {name: value for name, value in given if _is_plain(value)}
    if not isinstance(data, Mixture):
        return vars(settings) | {"policy": policy}
    weights = [float(data.weights[name]) for name in data.names] if isinstance(data.weights, Mapping) else None
    return vars(settings) | {"policy": policy, "mix": {"weights": weights, "total": data.total, "by": data.by}}


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | str | None)
    )


def write_state(saved: SavedState, step: int) -> dict[str, Any]:
    sources = [source for name, source in saved.sources.items() if saved.shares is None or name in saved.shares]
    fingerprints = [source.fingerprint for source in sources]
    state = {
        "version": VERSION,
        "epoch": saved.progress.epoch,
        "step": step,
        "examples": sum(source.examples for source in sources),
        "source": derived("mix", *fingerprints) if saved.kind == "mixture" else "".join(fingerprints),
        "position": _encoded(_state_to_json(saved)),
    }
    return state | {"checksum": fields_checksum(state)}


def checked_version(state: Any) -> int:
    """Raise unless `state` is whole, and of a version that can be read."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if not isinstance(version, int):
        raise ValueError(
            "This is not a loader state, or it is damaged: it has no version. Pass what state_dict() gave."
        )
    if version > VERSION:
        raise ValueError(
            f"This loader state has format version {version}, newer than the {VERSION} that this release of infeed "
            "reads. Upgrade infeed."
        )
    try:
        is_intact = state.get("checksum") == fields_checksum({k: v for k, v in state.items() if k != "checksum"})
    except TypeError:
        is_intact = False
    if not is_intact:
        raise ValueError("This loader state is damaged: it does not match its checksum. Use an earlier checkpoint.")
    return version


def check_kind(saved: str, own: DataKind) -> None:
    if saved != own:
        raise ValueError(f"This state is of a loader over a {saved}, but this loader is over a {own}.")


def read_state(state: Mapping[str, Any]) -> SavedState:
    saved = _decoded(state["position"])
    window = saved["window"]
    return SavedState(
        saved["kind"],
        {name: SavedSource(n, a, b, o and _order_from_json(o), dict(w)) for name, n, a, b, o, *w in saved["sources"]},
        _progress_from_json(saved["progress"]),
        window
        and SavedWindow(**window | {key: _progress_from_json(window[key]) for key in _POINTS if window.get(key)}),
        saved["shapes_for"],
        saved["by"],
        saved["shares"] and dict(saved["shares"]),
        saved.get("settings"),
    )


# What goes by a source's name is a list, so that no name can be taken for the mark of an array.


def _state_to_json(saved: SavedState) -> dict[str, Any]:
    window = saved.window
    return {
        "kind": saved.kind,
        "sources": [
            [name, *one[:3], one.order and _order_to_json(one.order), *(one.witnesses or {}).items()]
            for name, one in saved.sources.items()
        ],
        "progress": _progress_to_json(saved.progress),
        "window": window
        and window._asdict() | {key: _progress_to_json(at) for key in _POINTS if (at := getattr(window, key))},
        "shapes_for": saved.shapes_for,
        "by": saved.by,
        "shares": saved.shares and list(saved.shares.items()),
        "settings": saved.settings,
    }


def _order_to_json(order: SavedOrder) -> list[Any]:
    return [*order[:-1], *(np.diff(gaps.edges, prepend=0) for gaps in order.gaps)]


def _order_from_json(saved: list[Any]) -> SavedOrder:
    order = SavedOrder(*saved[:5])
    return order._replace(gaps=tuple(IdSet(np.cumsum(steps)) for steps in saved[5:]) or order.gaps)


def _progress_to_json(progress: Progress) -> dict[str, Any]:
    return vars(progress) | {
        "bookmarks": [[name, _bookmark_to_json(bookmark)] for name, bookmark in progress.bookmarks.items()],
        "streams": [[name, _stream_to_json(stream)] for name, stream in progress.streams.items()],
    }


def _progress_from_json(saved: dict[str, Any]) -> Progress:
    typed: dict[str, Any] = {
        "count": Count(*saved["count"]),
        "losses": Losses(*saved["losses"]),
        "bookmarks": {name: _bookmark_from_json(bookmark) for name, bookmark in saved["bookmarks"]},
        "streams": {name: _stream_from_json(stream) for name, stream in saved["streams"]},
    }
    return Progress(**saved | typed)


def _bookmark_to_json(bookmark: Bookmark) -> dict[str, Any]:
    """A key is left out if it would hold nothing."""
    saved: dict[str, Any] = {"next": bookmark.next, "owed": bookmark.owed, "consumed": bookmark.consumed}
    if bookmark.mark:
        saved["mark"] = bookmark.mark
    if len(bookmark.backlog):
        saved["backlog"] = bookmark.backlog
    if len((carried := bookmark.carried).positions):
        saved["carried"] = [mask_before(bookmark.next, carried.positions), carried.waited, carried.lanes]
    if len(bookmark.done):
        positions, starts, ends = bookmark.done.T
        saved["done"] = [np.diff(positions, prepend=0), starts, np.where(ends == TO_THE_END, 0, ends - starts)]
    return saved


def _bookmark_from_json(saved: dict[str, Any]) -> Bookmark:
    typed: dict[str, Any] = {"consumed": Consumed(*saved["consumed"])}
    if "mark" in saved:
        cell, charge, counted, deal, steps = saved["mark"]
        typed["mark"] = Mark(
            cell, charge, counted, deal and Deal(*deal)._replace(path=list(map(tuple, deal[3]))), steps
        )
    if "carried" in saved:
        mask, waited, lanes = saved["carried"]
        typed["carried"] = Carried(positions_before(saved["next"], mask), waited, lanes)
    if "done" in saved:
        steps, starts, lengths = saved["done"]
        typed["done"] = np.column_stack([np.cumsum(steps), starts, np.where(lengths, starts + lengths, TO_THE_END)])
    return Bookmark(**saved | typed)


def _stream_to_json(stream: StreamProgress) -> dict[str, Any]:
    mark, profile = stream.mark, stream.profile
    return {
        "mark": mark._replace(state=json.dumps(mark.state)),
        "profile": profile and profile._asdict() | {"fields": fields_as_json(profile.fields)},
        "witnesses": [[witness.span, witness.fingerprints] for witness in stream.witnesses],
    }


def _stream_from_json(saved: dict[str, Any]) -> StreamProgress:
    (position, turn, offset, state), profile = saved["mark"], saved["profile"]
    return StreamProgress(
        StreamMark(position, turn, offset, json.loads(state)),
        profile and StreamProfile(**profile | {"fields": fields_from_json(profile["fields"])}),
        [SavedWitness(tuple(span), tuple(fingerprints)) for span, fingerprints in saved["witnesses"]],
    )


def _encoded(values: dict[str, Any]) -> str:
    arrays: list[bytes] = []

    def stored(value: Array | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value.dtype == bool:
            arrays.append(np.packbits(value).tobytes())
            return {"bits": len(value)}
        arrays.append(value.astype("<i8").view(np.uint8).reshape(-1, 8).T.tobytes())
        return {"ints": len(value)}

    line = json.dumps(values, default=stored, separators=(",", ":")).encode() + b"\n"
    return base64.b64encode(pa.compress(b"".join([line, *arrays]), "zstd", asbytes=True)).decode()


def _decoded(text: str) -> Any:
    content = io.BytesIO(pa.input_stream(pa.py_buffer(base64.b64decode(text)), compression="zstd").read())

    def restored(entry: dict[str, Any]) -> Any:
        if "bits" in entry:
            return unpacked_bits(content.read(-(-entry["bits"] // 8)), entry["bits"])
        return unpacked_ints(content.read(8 * entry["ints"])) if "ints" in entry else entry

    return json.loads(content.readline(), object_hook=restored)


def unpacked_bits(content: bytes, count: int) -> Array:
    """Bits that `content` is too short for are False."""
    return np.unpackbits(np.frombuffer(content or b"\0", np.uint8), count=count).view(bool)


def unpacked_ints(content: bytes) -> Ints:
    return np.ascontiguousarray(np.frombuffer(content, np.uint8).reshape(8, -1).T).view("<i8").ravel()
