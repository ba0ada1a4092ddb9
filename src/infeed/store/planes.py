"""Whole numbers, packed small.

They are a raw deflate stream of a byte with their width, and then their lowest bytes, their next bytes, and so on.
"""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from infeed.arrays.types import Array, Ints


def packed(sections: Sequence[Array]) -> bytes:
    """The numbers of each of `sections` in turn, which are unsigned."""
    width = np.min_scalar_type(max((section.max(initial=0) for section in sections), default=0)).itemsize
    packer = zlib.compressobj(wbits=-15, strategy=zlib.Z_RLE)
    found = packer.compress(bytes([width]))
    for byte in range(width):
        for section in sections:  # Each gets a Huffman code of its own.
            plane = section.view(np.uint8)[byte :: section.itemsize]
            found += packer.compress(plane.tobytes()) + packer.flush(zlib.Z_BLOCK)
    return found + packer.flush()


def unpacked(content: Any) -> Array:
    body = zlib.decompress(content, -15)
    planes = np.frombuffer(body, np.uint8, offset=1).reshape(body[0], -1)
    numbers: Array = planes[-1].astype(f"u{body[0]}")
    for plane in planes[-2::-1]:
        numbers <<= 8
        numbers |= plane
    return numbers


def as_text(numbers: Any) -> str:
    """For a manifest: packed, in base 64."""
    return base64.b64encode(packed([np.array(numbers, "<u8")])).decode()


def from_text(text: str | Array, dtype: Any = np.int64) -> Ints:
    """Those of a manifest that has been read are numbers already."""
    return unpacked(base64.b64decode(text)).astype(dtype) if isinstance(text, str) else text.view(dtype)
