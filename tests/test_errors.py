"""A bad example's error keeps its parts, wherever it travels."""

import pickle

import pytest

from infeed.errors import BadExample, naming


def too_long(index):
    return BadExample(f"Example {index}", "too long", "has the size 9", "Raise the limit.", index, joint=" ")


def test_it_crosses_processes_whole():
    error = too_long(3)
    error.add_note("In the source 'web'.")
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.kind, copy.index, copy.__notes__) == (str(error), "too long", 3, error.__notes__)


def test_a_caller_renames_the_example():
    with pytest.raises(BadExample) as raised, naming(lambda index: f"a.jsonl, line {index + 1}"):
        raise too_long(3)
    assert str(raised.value) == "a.jsonl, line 4 has the size 9. Raise the limit."
