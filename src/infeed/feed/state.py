"""The saved form of a loader's position: plain JSON values, with a version and a checksum."""

import base64
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from infeed.arrays.types import Array
from infeed.sources.checksums import fields_checksum

VERSION = 1


def sealed(kind: str, **fields: Any) -> dict[str, Any]:
    state = {"version": VERSION, "kind": kind, **fields}
    return state | {"checksum": fields_checksum(state)}


def opened(state: Any, kind: str) -> dict[str, Any]:
    """The fields of `state`, once it is known to be whole and of this `kind`."""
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
    if fields["kind"] != kind:
        raise ValueError(f"This state is of a loader over a {fields['kind']}, but this loader is over a {kind}.")
    return fields


def describe(setting: object) -> str:
    """Its `repr`, less the addresses of functions, which differ between processes."""
    return re.sub(r" at 0x\w+", "", ascii(setting))


def encode_mask(mask: Array | None) -> str | None:
    """A bit for each entry, first entry in the highest bit, as Base64. None if there is no mask."""
    return None if mask is None else base64.b64encode(np.packbits(mask).tobytes()).decode()


def decode_mask(text: str | None, count: int) -> Array | None:
    return None if text is None else np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8), count=count) > 0
