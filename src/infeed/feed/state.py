"""The saved form of a loader's position: plain JSON values, with a version and a checksum."""

import base64
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from infeed.arrays.types import Array
from infeed.feed.window import Window
from infeed.planning.pieces import Pieces
from infeed.sources.schema import REVISION
from infeed.sources.source import Source
from infeed.store.checksums import fields_checksum
from infeed.store.fingerprint import digest

VERSION = 1


def sealed(kind: str, **fields: Any) -> dict[str, Any]:
    state = {"version": VERSION, "kind": kind, **fields}
    return state | {"checksum": fields_checksum(state)}


def opened(state: Any, kinds: Sequence[str]) -> dict[str, Any]:
    """The fields of `state`, once it is known to be whole and of one of these `kinds`."""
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
    fields = {key: value for key, value in state.items() if key != "checksum"}
    try:
        whole = state.get("checksum") == fields_checksum(fields)
    except TypeError:
        whole = False
    if not whole:
        raise ValueError("This loader state is damaged: it does not match its checksum. Use an earlier checkpoint.")
    if fields["kind"] not in kinds:
        theirs, ours = ("source" if kind == "blocks" else kind for kind in (fields["kind"], kinds[0]))
        raise ValueError(f"This state is of a loader over a {theirs}, but this loader is over a {ours}.")
    return fields


def describe(setting: object) -> str:
    """Its `repr`, less the addresses of functions, which differ between processes."""
    return re.sub(r" at 0x\w+", "", ascii(setting))


def window_fields(window: Window, step: int) -> dict[str, Any]:
    """What a state says of the window in hand, after so many steps of its plan."""
    return {
        "revision": REVISION,
        "plan": window.plan.fingerprint if window.plan else None,
        "step": step,
        "split_length": window.pieces.oversized.split_length,
        "seen": _encoded(window.seen_after(step)),
        "base": _encoded(window.base),
    } | ({"pieces": len(window.pieces)} if window.pieces.oversized.split_length else {})


def recognises(saved: Mapping[str, Any], source: Source) -> bool:
    """Whether `source`, which has as many examples as were saved, is the saved data, as far as can be told."""
    if saved["source"] == source.fingerprint:
        return True
    if saved.get("revision", 1) < source.schema.revision:
        cause = "This state is from an earlier release, and a correction may since have changed how this data is read"
    elif digest(np.ones((len(source), 1), np.int32)) in (saved["source"], source.fingerprint):
        cause = "Under Fixed with a collate function, as in this run or the saved one, a dataset is not looked into"
    else:
        return False
    parts = " If sizes have changed, later parts of split examples may come again." if saved.get("split_length") else ""
    warnings.warn(f"{cause}. So it is taken for the same data by its number of examples alone.{parts}", stacklevel=2)
    return True


def saved_masks(saved: Mapping[str, Any], source: Source, pieces: Pieces) -> tuple[Array | None, Array | None]:
    """The pieces that were handed out before the saved plan was made, and by now. The former only serves to make
    that plan again, whose fingerprint then shows whether the pieces are the same."""
    before, now = saved["split_length"], pieces.oversized.split_length
    is_corrected = "source" in saved and saved["source"] != source.fingerprint
    if not (is_corrected and None in (before, now)):
        check_split_length(before, now)
    if not is_corrected and saved.get("pieces", len(pieces)) != len(pieces):
        raise ValueError(
            "In the saved epoch, examples were split into other parts, so those handed out cannot be told from the "
            "rest. Keep the margin until the epoch ends."
        )
    return _decoded(saved["base"], pieces, before, False), _decoded(saved["seen"], pieces, before, is_corrected)


def check_split_length(before: int | None, now: int | None) -> None:
    if before != now:
        was, is_now = (f"split at length {n}" if n else "not split" for n in (before, now))
        raise ValueError(
            f"In the saved epoch, examples were {was}; with this policy they are {is_now}, so the parts handed out "
            "cannot be told from the rest. Keep the split length until the epoch ends."
        )


def _encoded(mask: Array | None) -> str | None:
    """A bit for each entry, first entry in the highest bit, as Base64. None if there is no mask."""
    return None if mask is None else base64.b64encode(np.packbits(mask).tobytes()).decode()


def decoded_mask(text: str | None, count: int) -> Array:
    return np.unpackbits(np.frombuffer(base64.b64decode(text or "") + b"\0", np.uint8), count=count) > 0


def _decoded(text: str | None, pieces: Pieces, split_length: int | None, has_other_parts: bool) -> Array | None:
    """After a correction, the further parts of an example follow its first if it was whole. If it was split, their
    bits may be those of other parts, so they count as unseen: a repeat is the lesser harm."""
    if text is None:
        return None
    mask = decoded_mask(text, len(pieces))
    if split_length is None:
        mask[pieces.examples :] = mask[pieces.further[:, 0]]
    elif has_other_parts:
        mask[pieces.examples :] = False
    return mask
