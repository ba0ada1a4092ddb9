"""Which sizes hold for the fields that a transform returns."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

import infeed

CLIPS = [{"frames": 30 + 10 * n, "text": "abcd"[: n + 1]} for n in range(4)]
FRAMES = [clip["frames"] for clip in CLIPS]


def one_item(source, transform):
    loader = infeed.Loader(source, infeed.Fixed(4), shuffle=False, collate=infeed.Seq2Seq(), transform=transform)
    return next(iter(loader))


def assert_speech(item):
    assert item["attention_mask"].sum(axis=1).tolist() == FRAMES
    assert [bytes(row[row >= 0].tolist()).decode() for row in item["labels"]] == [clip["text"] for clip in CLIPS]


def reader(names):
    def read(example, rng):
        made = {"audio": np.ones(example["frames"], np.float32), "labels": list(example["text"].encode())}
        return {name: made[name] for name in names}

    return read


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist], ids=["list", "table"])
def test_sizes_go_by_name_in_any_order(form):
    sizes = {"audio": FRAMES, "labels": [1, 2, 3, 4]}
    for declared, returned in itertools.product(itertools.permutations(sizes), repeat=2):
        source = infeed.load(form(CLIPS), sizes={name: sizes[name] for name in declared})
        assert_speech(one_item(source, reader(returned)))


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist], ids=["list", "table"])
def test_new_labels_need_no_sizes(form):
    assert_speech(one_item(infeed.load(form(CLIPS), sizes={"audio": FRAMES}), reader(["audio", "labels"])))


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist], ids=["list", "table"])
def test_a_new_list_that_varies_is_padded(form):
    def read(example, rng):
        return {"audio": np.ones(example["frames"], np.float32), "letters": list(example["text"].encode())}

    source = infeed.load(form(CLIPS), sizes={"audio": FRAMES})
    assert_speech(one_item(source, read))
    alone = infeed.Loader(source, infeed.Fixed(1), transform=read, shuffle=False)  # No batch shows that it varies.
    assert [bytes(item["letters"][0].tolist()).decode() for item in alone] == [clip["text"] for clip in CLIPS]


def test_a_new_list_of_one_length_is_refused_by_name():
    source = infeed.load(pa.Table.from_pylist(CLIPS), sizes={"audio": FRAMES})
    with pytest.raises(ValueError, match=r"(?s)'letters'.*sizes.*unplanned=.*fixed="):
        one_item(source, lambda example, rng: {"audio": np.ones(example["frames"]), "letters": [1, 2]})


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist], ids=["list", "table"])
def test_tokens_that_become_labels_keep_their_sizes(form):
    def read(example, rng):
        return {"labels": example["input_ids"], "audio": np.ones(example["frames"], np.float32)}

    assert_speech(one_item(infeed.load(form(CLIPS), tokenizer="bytes", sizes={"audio": FRAMES}), read))


def test_a_tables_sizes_serve_the_one_field_that_has_another_name():
    source = infeed.load(pa.Table.from_pylist(CLIPS), sizes={"length": FRAMES})
    item = next(iter(infeed.Loader(source, infeed.Fixed(4), shuffle=False, transform=reader(["audio"]))))
    assert item["audio_mask"].sum(axis=1).tolist() == FRAMES
