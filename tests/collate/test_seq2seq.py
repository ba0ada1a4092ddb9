import numpy as np
import pytest
from corpora import assert_same_items, name_of, policies

import infeed
from infeed import Fixed, Loader, Seq2Seq, Shards

APART = {"labels": ["labels"]}


def pairs(count):
    rng = np.random.default_rng(0)
    data = [{"input_ids": rng.integers(1, 9, i % 7 + 1), "labels": rng.integers(1, 9, i % 5)} for i in range(count)]
    for example in data[::4]:
        example["labels"][:1] = -100
    return data


def test_filler_rows_are_valid_inputs_without_labels():
    data = [{"source": [1, 2, 3], "target": [4]}, {"source": [5], "target": [6, 7]}]
    (batch,) = Loader(data, Fixed(3), collate=Seq2Seq(pad=9, decoder_start=8), shuffle=False)
    assert {key: value.tolist() for key, value in batch.items()} == {
        "input_ids": [[1, 2, 3], [5, 9, 9], [9, 9, 9]],
        "attention_mask": [[1, 1, 1], [1, 0, 0], [1, 1, 1]],
        "labels": [[4, -100], [6, 7], [-100, -100]],
        "decoder_input_ids": [[8, 4], [8, 6], [8, 9]],
        "example_mask": [True, True, False],
        "num_items_in_batch": 3,
        "loss_weight": [1.0],
    }


@pytest.mark.parametrize("policy", policies(4, oversize="truncate")[:3], ids=name_of)
def test_the_weights_of_a_step_are_its_shards_shares_of_the_labels(policy):
    source = infeed.load(pairs(41), dims=APART)
    ranks = [Loader(source, policy, collate=Seq2Seq(), shards=Shards(rank=rank, world_size=3)) for rank in range(3)]
    for step in zip(*ranks, strict=True):
        counts = [(batch["labels"] != -100).sum() for batch in step]
        assert {int(batch["num_items_in_batch"]) for batch in step} == {max(1, sum(counts))}
        np.testing.assert_allclose([batch["loss_weight"][0] * max(1, sum(counts)) for batch in step], counts, rtol=1e-6)


def test_each_stacked_device_has_its_own_weight():
    shards = Shards(devices=2, stack=True)
    for batch in Loader(infeed.load(pairs(21), dims=APART), Fixed(4), collate=Seq2Seq(), shards=shards):
        counts = (batch["labels"] != -100).sum(axis=(1, 2))
        np.testing.assert_allclose(batch["loss_weight"][:, 0], counts / counts.sum(), rtol=1e-6)


@pytest.mark.parametrize(
    ("example", "options", "key"),
    [
        ({"ja": [1, 2, 3], "en": [4]}, {}, "input_ids"),
        ({"en": [4], "ja": [1, 2, 3], "tags": [0]}, {"inputs": "ja", "labels": "en"}, "input_ids"),
        ({"text": [4], "audio": [0.1, 0.2, 0.3]}, {}, "input_values"),
        ({"mel": np.ones((3, 80), np.float32), "labels": [4]}, {}, "input_features"),
    ],
)
def test_the_inputs_get_the_name_that_models_take(example, options, key):
    (batch,) = Loader([example], Fixed(1), collate=Seq2Seq(**options))
    assert (batch[key].shape[:2], batch["attention_mask"].shape, batch["labels"].tolist()) == ((1, 3), (1, 3), [[4]])
    assert batch[key].dtype == (np.int64 if key == "input_ids" else np.float32)


def test_audio_may_come_from_a_transform_within_its_declared_size():
    def read(example, rng):
        return {"audio": np.ones(rng.integers(1, 9), np.float32), "labels": example["labels"]}

    data = [{"path": f"{i}.wav", "labels": [1] * (i % 4)} for i in range(10)]
    source = infeed.load(data, sizes={"audio": [8] * 10, "labels": [i % 4 for i in range(10)]})
    batches = list(Loader(source, Fixed(3), collate=Seq2Seq(), transform=read, shards=2))
    assert sum(batch["num_items_in_batch"] for batch in batches[::2]) == sum(i % 4 for i in range(10))
    for batch in batches:
        real = batch["example_mask"]
        np.testing.assert_array_equal(batch["attention_mask"][real], batch["input_values"][real])


def test_a_transform_that_changes_the_number_of_labels_is_refused_across_shards():
    def cut(example, rng):
        return example | {"labels": example["labels"][:1]}

    source = infeed.load(pairs(20), dims=APART)
    with pytest.raises(ValueError, match=r"Seq2Seq\(count=False\)"):
        list(Loader(source, Fixed(4), collate=Seq2Seq(), transform=cut, shards=2))
    assert "loss_weight" not in next(iter(Loader(source, Fixed(4), collate=Seq2Seq(count=False), transform=cut)))


def test_packing_is_refused():
    with pytest.raises(ValueError, match=r"cannot pack.*leak"):
        Loader(infeed.load(pairs(3), dims=APART), infeed.Pack((16, 16)), collate=Seq2Seq())


@pytest.mark.parametrize("example", [{"input_ids": [1]}, {"a": [1], "b": [2], "c": [3]}])
def test_fields_that_cannot_be_told_apart_are_refused(example):
    with pytest.raises(ValueError, match="Name them"):
        list(Loader([example], Fixed(1), collate=Seq2Seq()))


def test_labels_of_raw_data_have_a_length_of_their_own():
    raw, loaded = (
        Loader(data, Fixed(4), collate=Seq2Seq()) for data in (pairs(20), infeed.load(pairs(20), dims=APART))
    )
    assert_same_items(list(raw), list(loaded))
