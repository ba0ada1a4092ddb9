"""What earlier releases stored of data whose tokens have been corrected."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from text.released import POLICIES, ROWS, ids_from, loader, spaced_tokenizer

import infeed
from infeed.store.writer import Writer

FIXTURE = Path(__file__).parents[1] / "fixtures" / "text_v1"
STATES = json.loads((FIXTURE / "states.json").read_text())
LATER_STATES = json.loads((FIXTURE.parent / "corrected_states_v1.json").read_text())  # saved by 0.1.0
UNCHANGED = ("chats",)


@pytest.mark.parametrize(("name", "text"), [("pairs", "<s> a b"), ("doubled", "<s><s>a"), ("texts", "<s> a")])
def test_a_folder_opens_as_written(name, text):
    assert spaced_tokenizer().decode(infeed.load(FIXTURE / name)[0]["input_ids"]) == text


@pytest.mark.filterwarnings("error")
def test_a_cache_entry_is_not_served_and_a_folder_is_prepared_anew(cache_folder, tmp_path):
    shutil.copytree(FIXTURE / "cache", cache_folder, dirs_exist_ok=True)
    tokenizer = spaced_tokenizer()
    folder = infeed.prepare(
        FIXTURE / "pairs.jsonl", shutil.copytree(FIXTURE / "pairs", tmp_path / "a"), tokenizer=tokenizer
    )
    for data in (infeed.load(FIXTURE / "pairs.jsonl", tokenizer=tokenizer), infeed.load(folder)):
        assert tokenizer.decode(data[0]["input_ids"]) == "<s> ab</s>"


@pytest.mark.filterwarnings("error:This state is from an earlier release")
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", ["source", "stream"])
@pytest.mark.parametrize("name", ROWS)
def test_a_state_resumes_with_each_example_once(name, kind, policy):
    saved, resumed = STATES[f"{name} {kind} {policy}"], loader(ROWS[name], kind, policy)
    resumed.load_state_dict(saved["state"])
    met = Counter(saved["seen"] + ids_from(resumed.with_ids()))
    parts = Counter(ids_from(loader(ROWS[name], kind, policy).with_ids()))
    if policy == "whole" or name in UNCHANGED:
        assert met == parts
        return
    # Where the number of parts has changed, some may be repeated. Those of earlier windows went out as they then were.
    first = saved["state"]["window"]["start"] if kind == "stream" else 0
    lost = [i for i in parts - met if i >= first or i not in met]
    assert not lost


@pytest.mark.parametrize("kind", ["source", "stream"])
@pytest.mark.parametrize("name", ROWS)
def test_a_state_is_refused_for_other_data_of_as_many_examples(name, kind):
    with pytest.raises(ValueError, match="other data"):
        loader(ROWS[name][::-1], kind, "whole").load_state_dict(STATES[f"{name} {kind} whole"]["state"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LATER_STATES)
def test_a_state_resumes_on_data_that_is_now_read_otherwise(name, tmp_path, monkeypatch):
    case = LATER_STATES[name]
    monkeypatch.chdir(tmp_path)
    for path, content in case["files"].items():
        Path(path).write_text(content)
    source = infeed.load(case["data"], tokenizer="bytes", **case["options"])
    resumed = infeed.Loader(source, infeed.Fixed(3), collate=len)
    resumed.load_state_dict(case["state"])
    assert sorted(case["seen"] + ids_from(resumed.with_ids())) == list(range(8))


def test_a_run_that_is_continued_knows_what_the_first_part_showed(write, tmp_path, monkeypatch):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    path = write("a.jsonl", [{"messages": [chat[0], {**chat[1], "reasoning": "c"}]}] + [{"messages": chat}] * 20)
    monkeypatch.setattr("infeed.readers.lines.ROWS_AT_ONCE", 3)
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "finish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            infeed.prepare(path, tmp_path / "out", tokenizer="bytes")
    with pytest.warns(UserWarning, match="1 example.*reasoning.*line 1"):
        infeed.prepare(path, tmp_path / "out", tokenizer="bytes")
    with pytest.warns(UserWarning, match="1 example.*reasoning.*line 1"):
        assert len(infeed.load(tmp_path / "out")) == 21
