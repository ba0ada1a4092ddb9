"""Sizes from the data's own columns."""

import itertools
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import infeed

CLIPS = [{"seconds": 0.25 + n / 8, "samples": 30 + 10 * n, "text": "abcd"[: n % 4 + 1]} for n in range(20)]
SAMPLES = [clip["samples"] for clip in CLIPS]


@pytest.fixture(params=["list", "table", "frame", "file", "prepared"])
def data(request, tmp_path):
    (path := tmp_path / "clips.jsonl").write_text("".join(json.dumps(clip) + "\n" for clip in CLIPS))
    if request.param == "prepared":
        infeed.prepare(path, tmp_path / "prepared", tokenizer="bytes")
        return tmp_path / "prepared"
    return {"list": CLIPS, "table": pa.Table.from_pylist(CLIPS), "frame": pd.DataFrame(CLIPS), "file": path}[
        request.param
    ]


def test_a_column_or_a_function_gives_the_sizes_of_an_array(data):
    found = infeed.load(data, sizes={"audio": "samples", "frames": lambda columns: columns["seconds"] * 10})
    frames = [int(np.ceil(clip["seconds"] * 10)) for clip in CLIPS]
    expected = infeed.load(data, sizes={"audio": SAMPLES, "frames": frames})
    assert (found.dims, found.fingerprint) == (expected.dims, expected.fingerprint)
    assert found.sizes[:, found.dims.index("frames")].tolist() == frames


def test_a_wrong_column_is_named(data):
    with pytest.raises(ValueError, match="sizes needs the field 'length'"):
        infeed.load(data, sizes={"audio": "length"})
    with pytest.raises(ValueError, match=r"Example 0 has the size 0\.25"):
        infeed.load(data, sizes={"audio": "seconds"})


@pytest.mark.parametrize(("written", "shown"), [("null", "null or missing"), ("NaN", "nan"), ("Infinity", "inf")])
def test_a_duration_that_is_no_number_is_refused_by_its_line(tmp_path, written, shown):
    (path := tmp_path / "clips.jsonl").write_text(f'{{"duration": 1.5}}\n\n{{"duration": {written}}}\n')
    with pytest.raises(ValueError, match=f"line 3: sizes needs a number in 'duration', which is {shown}. Mend"):
        infeed.load(path, sizes={"audio": "duration * 16000"})


def read(example, rng):
    return {"audio": np.ones(example["samples"], np.float32)}


@pytest.mark.parametrize("mixed", [False, True])
def test_a_stream_of_paths_is_read_by_a_transform_and_resumes(mixed):
    def make():
        clips = infeed.stream(lambda: iter(CLIPS), window=8, sizes={"audio": "samples"})
        source = infeed.mix({"clips": clips}, {"clips": 1}, total=20, by="examples") if mixed else clips
        return infeed.Loader(source, infeed.Dynamic(500), transform=read)

    first, second = make(), make()
    items = list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert sorted(size for item in [*items, *second] for size in item["audio_mask"].sum(axis=1)) == SAMPLES


def test_a_stream_without_sizes_is_measured_through_its_transform():
    def cropped(example, rng):
        return {"audio": np.ones(rng.integers(1, example["samples"]), np.float32)}

    with pytest.warns(UserWarning, match="once more, to measure it"):
        items = list(infeed.Loader(infeed.stream(CLIPS, window=8), infeed.Fixed(1), transform=cropped))
    assert len(items) == len(CLIPS)
    assert all(item["audio_mask"].all() for item in items)


def test_a_stream_takes_no_array():
    with pytest.raises(TypeError, match="come from its fields"):
        infeed.stream(CLIPS, sizes={"audio": SAMPLES})


def test_the_one_word_in_a_column_of_sizes_is_named(write):
    with pytest.raises(ValueError, match=r"line 4: sizes needs a number in 'seconds', which is 'long'"):
        infeed.load(write("a.csv", "path,seconds\na,1.5\nb,2\nc,long\n"), sizes="seconds * 10")
    assert infeed.load([{"seconds": "1.5"}], sizes="seconds * 10").sizes.tolist() == [15]
