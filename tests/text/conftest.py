import json

import pytest


@pytest.fixture
def write(tmp_path):
    """Save records as JSON Lines."""

    def save(name, records):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / name

    return save
