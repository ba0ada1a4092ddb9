"""The form of a state, and the states that releases have stored."""

import itertools
import json
from collections import Counter
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from feed.stored_runs import ROWS, RUNS, mixed, tokens_in

import infeed

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_state_resumes_with_each_token_once_in_a_pass(name, version):
    stored, loader = json.loads((FIXTURES / f"loader_states_v{version}.json").read_text())[name], RUNS[name][-1][0]()
    assert stored["state"]["version"] == version
    loader.load_state_dict(stored["state"])
    counts = Counter(token for first, length in stored["handed_out"] for token in range(first, first + length))
    counts.update(tokens_in(itertools.islice(loader.steps(), 3)))
    state, loader = loader.state_dict(), RUNS[name][-1][0]()
    loader.load_state_dict(state)
    counts.update(tokens_in(loader.steps()))
    times = {source: [counts[token] for row in rows for token in row["input_ids"]] for source, rows in ROWS.items()}
    if "mixture" in name:
        assert all(max(own) - min(own) <= 1 for own in times.values())
        assert counts.total() == pytest.approx(3000, abs=40)
        assert all(consumed.tokens == sum(times[source]) for source, consumed in loader.consumed().items())
    else:
        assert set(times["a"]) == {1}


@pytest.mark.parametrize("name", ["source", "blocks", "stream", "mixture in lanes", "mixture with a stream"])
def test_a_stored_state_is_refused_for_other_data(name, monkeypatch):
    monkeypatch.setitem(ROWS, "b" if "mixture" in name else "a", ROWS["b" if "mixture" in name else "a"][::-1])
    for version in (1, 2):
        with pytest.raises(ValueError, match="other data"):
            RUNS[name][-1][0]().load_state_dict(
                json.loads((FIXTURES / f"loader_states_v{version}.json").read_text())[name]["state"]
            )


def form_of(state):
    return {key: type(value) for key, value in state.items()}


@pytest.mark.parametrize("name", RUNS)
def test_a_state_has_one_flat_form_and_loads_through_torch_distributed_checkpoint(name, tmp_path):
    loader, resumed = (RUNS[name][-1][0]() for _ in "ab")
    form = dict.fromkeys(["version", "epoch", "step", "examples"], int)
    form |= dict.fromkeys(["source", "position", "checksum"], str)
    assert form_of(loader.state_dict()) == form
    list(itertools.islice(loader.steps(), 17))
    assert (form_of(loader.state_dict()), loader.state_dict()["step"]) == (form, 17)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert tokens_in(resumed.steps()) == tokens_in(loader.steps())
    assert form_of(loader.state_dict()) == form


def test_a_checkpoint_of_other_sources_loads_through_torch_distributed_checkpoint(tmp_path):
    loader, resumed = (infeed.Loader(mixed(names), infeed.Pack(40)) for names in ("ab", "bc"))
    list(itertools.islice(loader, 9))
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert resumed.consumed()["b"] == loader.consumed()["b"]


@pytest.mark.parametrize("steps", [0, 7, None])
@pytest.mark.parametrize("name", RUNS)
def test_no_query_changes_the_state(name, steps):
    if name == "generator" and steps is None:
        steps = 30  # It has no second epoch to look at.
    old, asked, other = (RUNS[name][leg][0]() for leg in (0, -1, -1))
    list(itertools.islice(old.steps(), steps))
    for loader in (asked, other):
        loader.load_state_dict(old.state_dict())
        loader.set_epoch(loader.epoch + (steps is None))
    assert asked.plan
    assert asked.specs()
    assert asked.heaviest()
    assert not asked.has_length or len(asked)
    assert "mixture" not in name or asked.consumed()
    assert asked.state_dict() == other.state_dict()
