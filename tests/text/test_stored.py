"""What earlier releases stored of data whose tokens have been corrected."""

import json
import re
import shutil
from collections import Counter
from functools import partial
from itertools import chain, islice
from pathlib import Path
from traceback import format_exception_only

import pytest
from text import blank_runs, released_runs
from text.released import POLICIES, ROWS, ids_from, loader, spaced_tokenizer

import infeed

FIXTURE = Path(__file__).parents[1] / "fixtures" / "text_v1"
STATES = json.loads((FIXTURE / "states.json").read_text())
LATER_STATES = json.loads((FIXTURE.parent / "corrected_states_v1.json").read_text())  # saved by 0.1.0
LAST_STATES = json.loads((FIXTURE.parent / "text_v2" / "states.json").read_text())  # likewise
BLANK_STATES = json.loads((FIXTURE.parent / "blank_states_v1.json").read_text())  # likewise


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


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", ["source", "stream"])
@pytest.mark.parametrize("name", ROWS)
def test_a_state_resumes_with_each_example_once(name, kind, policy):
    saved, resumed = STATES[f"{name} {kind} {policy}"], loader(ROWS[name], kind, policy)
    resumed.load_state_dict(saved["state"])
    met = Counter(saved["seen"] + ids_from(resumed.with_ids()))
    parts = Counter(ids_from(loader(ROWS[name], kind, policy).with_ids()))
    if policy == "whole" or name == "chats":
        assert met == parts
        return
    assert met.keys() == parts.keys()  # The number of parts has changed.


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"eos": False}], ids=["default", "eos=False"])
@pytest.mark.parametrize("name", released_runs.RUNS)
def test_a_state_of_the_last_release_resumes_with_each_word_once(name, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved, (resumed, again, fresh) = LAST_STATES[name], (released_runs.RUNS[name](**options) for _ in range(3))
    resumed.load_state_dict(saved["state"])
    seen = [id for first, count in saved["seen"] for id in range(first, first + count)]
    seen += released_runs.words_in(islice(resumed, 2))
    again.load_state_dict(resumed.state_dict())
    assert sorted(seen + released_runs.words_in(again)) == sorted(released_runs.words_in(fresh))


@pytest.mark.parametrize("name", ["file", "background", "stream", "blocks", "mixture with a stream", "prepared again"])
def test_a_state_of_the_last_release_is_refused_for_other_text_unless_the_user_vouches(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for rows in ("pairs", "background"):
        changed = [row | {"prompt": "system " + row["prompt"].partition(" ")[2]} for row in released_runs.ROWS[rows]]
        monkeypatch.setitem(released_runs.ROWS, rows, changed)
    with pytest.raises(ValueError, match="other data") as raised:
        released_runs.RUNS[name]().load_state_dict(LAST_STATES[name]["state"])
    (fingerprint,) = re.findall(r"same_data='(\w+)'", "".join(format_exception_only(raised.value)))
    monkeypatch.setattr(released_runs, "Loader", partial(infeed.Loader, same_data=fingerprint))
    (resumed := released_runs.RUNS[name]()).load_state_dict(LAST_STATES[name]["state"])
    seen = {id for first, count in LAST_STATES[name]["seen"] for id in range(first, first + count)}
    assert seen | set(released_runs.words_in(resumed)) == set(released_runs.words_in(released_runs.RUNS[name]()))


@pytest.mark.filterwarnings("ignore:.*[Ss]kipped")
@pytest.mark.parametrize("name", [name for name in blank_runs.RUNS if name != "view"])
def test_a_state_of_the_last_release_resumes_without_the_records_that_are_bad_now(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved, (resumed, again, fresh) = BLANK_STATES[name], (blank_runs.RUNS[name]() for _ in range(3))
    resumed.load_state_dict(saved["state"])
    seen = saved["seen"] + released_runs.words_in(islice(resumed, 2))
    again.load_state_dict(resumed.state_dict())
    counts, whole = Counter(seen + released_runs.words_in(again)), set(released_runs.words_in(fresh))
    assert counts.keys() == whole
    assert again.epoch == saved["state"]["epoch"] + 1
    assert max(counts.values()) == (2 if name == "mixture" else 1)  # Its smaller source begins a second pass.


@pytest.mark.filterwarnings("ignore:.*[Ss]kipped")
def test_a_state_is_refused_for_a_view_whose_ids_have_moved_until_the_records_are_mended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = BLANK_STATES["view"]
    with pytest.raises(ValueError, match=r"the ids have moved.*Mend those records"):
        blank_runs.RUNS["view"]().load_state_dict(saved["state"])
    mended = [row | {"response": row["response"] or "_"} for row in blank_runs.ROWS["pairs"][:-1]]
    monkeypatch.setitem(blank_runs.ROWS, "pairs", mended)
    with pytest.raises(ValueError, match="same_data") as raised:
        blank_runs.RUNS["view"]().load_state_dict(saved["state"])
    fingerprint = re.findall(r"same_data='(\w+)'", str(raised.value))[0]
    monkeypatch.setattr(blank_runs, "Loader", partial(infeed.Loader, same_data=fingerprint))
    (resumed := blank_runs.RUNS["view"]()).load_state_dict(saved["state"])
    assert {*saved["seen"], *released_runs.words_in(resumed)} == set(released_runs.words_in(blank_runs.RUNS["view"]()))


@pytest.mark.parametrize("name", ["texts", "blocks", "mixture"])
def test_a_state_of_the_last_release_resumes_on_data_that_has_gained_and_lost_examples(name):
    saved, first = LAST_STATES[name], released_runs.loaded("background" if name == "blocks" else "texts")
    seen = [id for start, count in saved["seen"] for id in range(start, start + count)]
    lost = [id for id in range(len(first)) if not set(released_runs.words_in([first[id]])) & set(seen)][:3]
    data = infeed.concat([first, released_runs.loaded("pairs")]).without(lost)
    if name == "mixture":
        sources = {"a": data, "b": released_runs.loaded("background")}
        data = infeed.mix(sources, {"a": 77, "b": 40}, total=150, by="examples")
    shuffle = "blocks" if name == "blocks" else True
    resumed = infeed.Loader(data, released_runs.SPLIT, collate=infeed.CausalLM(), shuffle=shuffle)
    resumed.load_state_dict(saved["state"])
    counts = Counter(seen + released_runs.words_in(resumed))
    wanted = chain(*sources.values()) if name == "mixture" else data
    assert counts.keys() == set(released_runs.words_in(wanted))
    assert max(counts.values()) == (2 if name == "mixture" else 1)


def test_a_released_folder_without_end_tokens_is_mixed_only_with_its_like(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs, chats = (infeed.load(FIXTURE.parent / "text_v2" / name) for name in ("pairs", "switches"))
    for join in (infeed.concat, lambda parts: infeed.mix(dict(zip("ab", parts, strict=True)))):
        with pytest.raises(ValueError, match=r"end with the end token.*eos=True.*eos=False"):
            join([pairs, released_runs.loaded("texts")])
        join([pairs, released_runs.loaded("texts", eos=False)])
        join([released_runs.prepared("pairs", eos=True), released_runs.loaded("texts")])
        join([chats, released_runs.loaded("texts")])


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
    path = write("a.jsonl", [{"prompt": "a", "response": ""}] + [{"prompt": "a", "response": "b"}] * 20)
    monkeypatch.setattr("infeed.readers.lines.ROWS_AT_ONCE", 3)
    with monkeypatch.context() as patch:
        patch.setattr("infeed.sources.convert.complete", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            infeed.prepare(path, tmp_path / "out", tokenizer="bytes", on_error="skip")
    with pytest.warns(UserWarning, match="line 1: field 'response' is blank"):
        infeed.prepare(path, tmp_path / "out", tokenizer="bytes", on_error="skip")
    with pytest.warns(UserWarning, match="line 1: field 'response' is blank"):
        assert len(infeed.load(tmp_path / "out")) == 20
