"""A prepared folder keeps declared sizes, and what was said of the dimensions."""

import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import infeed

CLIPS = [
    {"id": n, "duration": 0.01 * (1 + n % 7), "text": "abcd"[: n % 4 + 1], "meta": {"frames": 5 + n}} for n in range(40)
]
ROWS = [
    {
        "id": n,
        "x": [n] * (1 + n % 5),
        "box": [1, 2],
        "spans": [[1] * k for k in range(1, 2 + n % 3)],
        "score": n or None,
    }
    for n in range(40)
]


def audio(clip, rng):
    tokens = {"input_ids": clip["input_ids"]} if "input_ids" in clip else {}
    return {"audio": np.ones(round(clip["duration"] * 1000), np.float32), "id": clip["id"], **tokens}


def image(clip, rng):
    return {"image": np.ones((1 + clip["id"], clip["meta"]["frames"]), np.uint8)}


CASES = {
    "formula": (CLIPS, {"sizes": {"audio": "duration * 1000"}, "margin": "12.5%"}, audio),
    "unnamed": (CLIPS, {"sizes": lambda columns: columns["duration"] * 1000, "margin": 3}, audio),
    "beside tokens": (CLIPS, {"sizes": {"audio": infeed.measure(lambda clip: 70)}, "tokenizer": "bytes"}, audio),
    "unplanned tokens": (CLIPS, {"sizes": {"audio": [70] * 40}, "tokenizer": "bytes", "unplanned": "input_ids"}, audio),
    "image": (CLIPS, {"sizes": {"h": "id + 1", "w": "meta.frames"}, "dims": {"h": "image", "w": "image:1"}}, image),
    "bounds": (ROWS, {"sizes": [9] * 40, "columns": ["x", "box"], "fixed": "box"}, None),
    "fields": (ROWS, {"unplanned": {"spans": 4}, "optional": "score", "fixed": "box"}, None),
    "unplanned": (ROWS, {"unplanned": "box", "optional": "score", "columns": ["box", "x", "score"]}, None),
}


def batches(source, transform, **options):
    items = infeed.Loader(source, infeed.Fixed(16), transform=transform, **options)
    return [{name: np.asarray(values).tolist() for name, values in item.items()} for item in items]


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
@pytest.mark.parametrize("case", CASES)
def test_the_folder_gives_the_sizes_and_batches_that_load_gives(tmp_path, case, form):
    records, options, transform = CASES[case]
    expected = infeed.load(form(records), **options)
    folder = infeed.prepare(form(records), f"file://{tmp_path / 'a'}", **options)
    for found in (
        infeed.load(folder),
        pickle.loads(pickle.dumps(infeed.load(infeed.prepare(expected, tmp_path / "b")))),
    ):
        assert found.sizes_of(np.array([5, 1])).tolist() == expected.sizes_of(np.array([5, 1])).tolist()
        assert (found.dims, found.sizes.tolist()) == (expected.dims, expected.sizes.tolist())
        assert found.summary.totals.tolist() == expected.summary.totals.tolist()
        assert batches(found, transform, shuffle=False) == batches(expected, transform, shuffle=False)
        assert sum(sum(item["example_mask"]) for item in batches(found, transform, shuffle="blocks")) == 40


def test_a_file_has_one_fingerprint_loaded_or_prepared_and_long_clips_share_blocks(tmp_path):
    (path := tmp_path / "clips.jsonl").write_text("".join(json.dumps(clip) + "\n" for clip in CLIPS))
    options = {"sizes": {"audio": "duration * 1e7"}, "tokenizer": "bytes"}
    found = infeed.load(infeed.prepare(path, tmp_path / "clips", **options))
    assert found.fingerprint == infeed.load(path, **options).fingerprint
    assert found.block_starts.tolist() == [0, 40]


def test_options_of_load_go_over_those_of_the_folder(tmp_path):
    folder = infeed.prepare(CLIPS, tmp_path / "clips", sizes={"audio": "meta.frames"}, margin=10)
    given = [{}, {"margin": 0}, {"margin": 2}, {"columns": ["id"]}, {"sizes": {"audio": "id + 1"}}]
    assert [infeed.load(folder, **options).sizes[0] for options in given] == [15, 5, 7, 15, 1]


def test_other_sizes_replace_the_folder_and_none_leave_no_trace(tmp_path):
    for sizes in ("meta.frames", "id + 1"):
        infeed.prepare(CLIPS, tmp_path, sizes={"audio": sizes})
    assert infeed.load(tmp_path).sizes[0] == 1
    infeed.prepare(pa.Table.from_pylist(CLIPS), tmp_path, tokenizer="bytes")
    assert (infeed.load(tmp_path).dims, infeed.load(tmp_path).sizes[:2].tolist()) == (("input_ids",), [1, 2])


def test_sizes_stay_with_their_examples_as_a_source_is_tokenised_and_some_are_skipped(tmp_path):
    clips = infeed.load([clip | {"text": None} if clip["id"] == 3 else clip for clip in CLIPS], sizes={"audio": "id"})
    with pytest.warns(UserWarning, match="(?i)skip"):
        found = infeed.load(infeed.prepare(clips[::-1], tmp_path, tokenizer="bytes", on_error="skip"))
    assert found.sizes[:, found.dims.index("audio")].tolist() == [n for n in range(39, -1, -1) if n != 3]


def test_damaged_sizes_are_noticed(tmp_path):
    path = infeed.prepare(CLIPS, tmp_path, sizes={"audio": "id"}) / "index.bin"
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(ValueError, match=r"index\.bin"):
        infeed.load(tmp_path, columns=["id"])


@pytest.mark.parametrize("options", [{}, {"fixed": ["id"]}], ids=["by the index", "whole"])
def test_version_1_2_opens(options):
    found = infeed.load(Path(__file__).parents[1] / "fixtures" / "prepared_v1_2", **options)
    assert (found.dims, found.sizes.tolist()) == (("audio",), [12, 22, 32])
    assert batches(found, audio, shuffle=False)[0]["input_ids"][:2] == [[97, 0, 0, 0], [97, 98, 0, 0]]


def test_an_empty_view_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no examples"):
        infeed.prepare(infeed.load(CLIPS, sizes={"audio": "id"})[:0], tmp_path)
