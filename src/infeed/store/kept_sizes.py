"""Measured sizes in a file: a line that names the format, a line of JSON, and then int32 `[dimensions, examples]`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from infeed.arrays.types import Array
from infeed.store.checksums import checksum

_HEAD = b"infeed sizes 1\n"

ByDimension = dict[Any, Array]  # A dimension without a name has its number.


def read_sizes(path: Path, key: str) -> ByDimension | None:
    """None unless the file is there, whole, and of the data that has this `key`."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        if file.read(len(_HEAD)) != _HEAD:
            raise ValueError(f"{path} exists and does not hold sizes that this release kept. Choose another keep=.")
        with suppress(ValueError, TypeError):
            (seal, dims), body = json.loads(file.readline()), file.read()
            if seal == _seal(key, dims, body):
                return dict(zip(dims, np.frombuffer(body, "<i4").reshape(len(dims), -1), strict=True))
    return None


def _seal(key: str, dims: list[str | int], body: bytes) -> str:
    return checksum(json.dumps([key, dims]).encode() + body)


def write_sizes(path: Path, key: str, sizes: ByDimension) -> None:
    body, draft = np.array(list(sizes.values()), "<i4").tobytes(), path.with_name(f"{path.name}.draft")
    draft.write_bytes(_HEAD + json.dumps([_seal(key, list(sizes), body), list(sizes)]).encode() + b"\n" + body)
    draft.replace(path)
