"""The checksums of stored formats. Prepared data and loader states hold them, so they must stay as they are."""

import json
from collections.abc import Mapping
from typing import Any

import xxhash


def checksum(content: Any) -> str:
    return str(xxhash.xxh3_64_hexdigest(content))


def fields_checksum(fields: Mapping[str, Any]) -> str:
    """Of JSON values, whatever the order of their keys."""
    return checksum(json.dumps(fields, sort_keys=True).encode())
