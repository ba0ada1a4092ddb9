import json

import numpy as np
import pytest


@pytest.fixture
def examples():
    """A source as plain Python, for comparing."""

    def plain(value):
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    return lambda source: [{name: plain(value) for name, value in example.items()} for example in source]


@pytest.fixture
def write(tmp_path):
    """Save bytes, text, or records as JSON Lines."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def small_blocks(monkeypatch):
    """Three lines to a block, so that a short file has several blocks and shards."""
    monkeypatch.setattr("infeed.readers.lines.ROWS_AT_ONCE", 3)
