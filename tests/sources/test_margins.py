"""Room beyond the sizes."""

import itertools
import math
import pickle
import re
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import infeed

SAMPLES = np.random.default_rng(0).integers(1000, 9000, 60)
CLIPS = [{"id": i, "duration": round(n / 16000, 2), "samples": n, "text": "ab"} for i, n in enumerate(SAMPLES.tolist())]
ROUNDED = {"audio": "duration * 16000"}


def read(clip, rng):
    return {"audio": np.ones(clip["samples"], np.float32), "id": clip["id"]}


def loader(source, **options):
    return infeed.Loader(source, infeed.Dynamic(20_000), transform=read, **options)


def ids_in(items):
    return [i for item in items for i in item["id"][item["example_mask"]].tolist()]


@pytest.fixture(params=["list", "table", "prepared", "views", "stream"])
def with_margin(request, tmp_path):
    def source(margin):
        if request.param == "stream":
            return infeed.stream(CLIPS, window=16, sizes=ROUNDED, margin=margin)
        if request.param == "prepared":
            return infeed.load(infeed.prepare(CLIPS, tmp_path / "clips", sizes=ROUNDED), margin=margin)
        data = infeed.load(
            CLIPS if request.param == "list" else pa.Table.from_pylist(CLIPS), sizes=ROUNDED, margin=margin
        )
        return infeed.concat([data[30:], data[:30].assign(more=range(30))]) if request.param == "views" else data

    return source


@pytest.mark.parametrize("margin", [80, "8%", {"audio": 80}])
def test_rounded_durations_end_no_epoch_and_lose_no_sample(with_margin, margin):
    items = list(loader(with_margin(margin)))
    assert sorted(ids_in(items)) == list(range(60))
    assert sum(item["audio_mask"].sum() for item in items) == SAMPLES.sum()


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_run_that_stopped_resumes_with_a_larger_margin(with_margin, shuffle):
    def run():
        for item in (first := loader(with_margin(70), shuffle=shuffle)):
            items.append(item)
            states.append(first.state_dict())

    items, states = [], []
    with pytest.raises(ValueError, match=r"and a margin of 70\. .* margin=7\d\)"):
        run()
    second = loader(with_margin(80), shuffle=shuffle)
    second.load_state_dict(states[-1])
    assert sorted(ids_in([*items, *second])) == list(range(60))


@given(st.integers(1, 5000), st.integers(1, 300), st.sampled_from([None, 0, 7, "3%", "12.5%"]))
def test_the_error_names_the_least_margin_that_suffices(size, over, margin):
    def item(margin):
        source = infeed.load([{"id": 0, "samples": actual}], sizes=[size], margin=margin)
        return next(iter(infeed.Loader(source, infeed.Fixed(1), transform=read, prefetch=0)))

    room = math.ceil(size * Fraction(margin[:-1]) / 100) if isinstance(margin, str) else margin or 0
    actual = size + room + over
    with pytest.raises(ValueError, match=f"{size} and (a margin of {margin}|no margin)") as caught:
        item(margin)
    enough, share = re.search(r"margin='?(\d+)(%?)", str(caught.value)).groups()
    assert item(enough + share if share else int(enough))["audio_mask"].sum() == actual
    if not share:
        with pytest.raises(ValueError, match="planned for"):
            item(int(enough) - 1)


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
def test_a_margin_leaves_the_sizes_of_tokens_alone(form):
    data = pickle.loads(pickle.dumps(infeed.load(form(CLIPS), tokenizer="bytes", sizes={"audio": "samples"}, margin=5)))
    sizes = dict(zip(data.dims, data.sizes.T.tolist(), strict=True))
    assert sizes == {"audio": (SAMPLES + 5).tolist(), "input_ids": [2] * 60}
    assert data.summary.totals.tolist() == data.sizes.sum(axis=0).tolist()


def test_measured_sizes_get_room_for_a_transform_that_stretches():
    def stretched(example, rng):
        return {"audio": np.ones(len(example["audio"]) * 11 // 10)}

    data = infeed.load([{"audio": np.ones(n)} for n in (100, 200)], margin="10%")
    items = infeed.Loader(data, infeed.Fixed(1), transform=stretched, shuffle=False)
    assert [item["audio_mask"].sum() for item in itertools.islice(items, 2)] == data.sizes.tolist() == [110, 220]


@pytest.mark.parametrize("margin", [0.01, -1, True, "10", "1e9%", {"audio": 0.5}, [1]])
def test_an_ambiguous_margin_is_refused(margin):
    with pytest.raises(ValueError, match="A margin is a whole number"):
        infeed.load(CLIPS, sizes=ROUNDED, margin=margin)


def test_a_margin_for_no_dimension_is_refused():
    with pytest.raises(ValueError, match=r"margin names \['frames'\], but the dimensions are \['audio'\]"):
        infeed.load(CLIPS, sizes=ROUNDED, margin={"frames": 1})


@pytest.mark.parametrize("mixed", [False, True])
def test_windows_of_a_large_corpus_resume_with_another_margin(mixed, monkeypatch):
    def make(margin):
        data = infeed.load(pa.table({"id": np.arange(count), "n": np.resize(SAMPLES, count)}), sizes="n", margin=margin)
        source = infeed.mix({"clips": data}, by="examples") if mixed else data
        return infeed.Loader(source, infeed.Dynamic(200_000), shuffle="blocks")

    monkeypatch.setattr("infeed.feed.mixing.draws._MOST", 1500)
    count = 5000
    first, second = make(10), make("30%")
    items = list(itertools.islice(first, 50))
    assert first.plan.report().examples < count
    second.load_state_dict(first.state_dict())
    assert sorted(ids_in([*items, *second])) == list(range(count))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_margin_that_splits_examples_otherwise_resumes_with_each_token_once(shuffle):
    def make(margin):
        data = infeed.load([{"x": 100 * n + np.arange(n)} for n in range(5, 25)], margin=margin)
        return infeed.Loader(data, infeed.Fixed(2, max_length=8, oversize="split"), shuffle=shuffle)

    first, resumed = make(0), make(3)
    batches = list(itertools.islice(first, 5))
    resumed.load_state_dict(first.state_dict())
    tokens = [token for batch in [*batches, *resumed] for token in batch["x"][batch["x_mask"]].tolist()]
    assert sorted(tokens) == [100 * n + i for n in range(5, 25) for i in range(n)]


@pytest.mark.parametrize("kind", [list, pa.Table.from_pylist])
def test_an_array_of_sizes_gets_the_margin_in_every_dimension(kind):
    dims = {"tokens": ["input_ids"], "audio": ["audio"]}
    data = infeed.load(kind([{"input_ids": [1]}]), dims=dims, sizes=[[2, 30]], margin=1)
    assert data.sizes.tolist() == [[3, 31]]
