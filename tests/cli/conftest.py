import json
from pathlib import Path

import pytest

from infeed.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command in an empty folder, and return its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def command(line, *more):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *more])
        return stop.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def write(run):
    """Save records there as JSON Lines."""
    return lambda name, records: Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
