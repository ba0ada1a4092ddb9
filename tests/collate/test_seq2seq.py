import numpy as np
import pytest
from corpora import OnDemand, assert_same_items, name_of, policies
from integrations.pretrained import tokenizer_of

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


@pytest.mark.parametrize("collate", [Seq2Seq(), infeed.Arrays()], ids=["Seq2Seq", "Arrays"])
@pytest.mark.parametrize("kind", [list, OnDemand])
@pytest.mark.parametrize("oversize", ["truncate", "split"])
def test_audio_is_not_cut_under_its_whole_transcript(collate, kind, oversize):
    clips = [{"input_values": np.ones(n, np.float32), "labels": [1, 2, 3]} for n in (10, 100)]
    data = infeed.load(kind(clips), unplanned=["labels"])
    with pytest.raises(ValueError, match=r'Example 1 is too long.*whole transcript.*oversize="drop"'):
        list(Loader(data, Fixed(1, max_length=10, oversize=oversize), collate=collate))
    (batch,) = Loader(data, Fixed(1, max_length=10, oversize="drop"), collate=collate)
    assert batch["labels"].tolist() == [[1, 2, 3]]
    assert list(Loader(data, Fixed(1, max_length=100, oversize=oversize), collate=collate))


def test_neither_a_transcript_nor_features_under_another_name_are_cut():
    for frames, words in [(9, 2), (2, 9)]:
        clips = [{"mel": np.ones((frames, 3)), "words": [1] * words}]
        with pytest.raises(ValueError, match="Example 0 is too long"):
            list(Loader(clips, Fixed(1, max_length=4, oversize="truncate"), collate=Seq2Seq()))


def test_labels_that_are_padded_already_are_not_learnt():
    example = {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": [7, 1, 0, 0, 0]}
    with pytest.raises(ValueError, match=r"Example 0 is padded already, with the id 0.*make the labels -100"):
        list(Loader([example], Fixed(1), collate=Seq2Seq()))
    for mended in [{"labels": [7, 1, -100, -1, -100]}, {"decoder_attention_mask": [1, 1, 0, 0, 0]}]:
        (batch,) = Loader([example | mended], Fixed(1), collate=Seq2Seq())
        assert (batch["labels"].tolist(), batch["num_items_in_batch"]) == ([[7, 1, -100, -100, -100]], 2)
        assert batch["attention_mask"].tolist() == [[1, 1, 0]]


@pytest.mark.parametrize("dims", [None, APART])
def test_the_padding_of_the_inputs_hides_no_label_of_the_same_length(dims):
    data = infeed.load([{"input_ids": [5, 0, 0], "attention_mask": [1, 0, 0], "labels": [7, 8, 9]}], dims=dims)
    (batch,) = Loader(data, Fixed(1), collate=Seq2Seq())
    assert (batch["labels"].tolist(), batch["num_items_in_batch"]) == ([[7, 8, 9]], 3)


def test_the_datas_own_padding_of_audio_and_its_decoder_inputs_reach_the_batch():
    clip = {"input_values": [0.5, 0.5, 0], "attention_mask": [1, 1, 0], "labels": [7, 8], "decoder_input_ids": [3, 7]}
    (batch,) = Loader([clip], Fixed(1), collate=Seq2Seq())
    assert (batch["attention_mask"].tolist(), batch["decoder_input_ids"].tolist()) == ([[1, 1, 0]], [[3, 7]])


def test_data_without_any_label_is_refused():
    with pytest.raises(ValueError, match="nothing to learn"):
        Loader([{"input_ids": [5], "labels": [-100, -100]}], Fixed(1), collate=Seq2Seq())


def test_only_a_decoder_gets_the_end_token_that_load_appends():
    tokenizer = tokenizer_of("openai-community/gpt2")

    def step(data, collate, **options):
        batch, _ = Loader(data, Fixed(1, **options), collate=collate, shards=2)
        assert batch["num_items_in_batch"] == 2 * batch["labels"].size
        return [tokenizer.decode(batch[key][0]) for key in ("input_ids", "labels") if key in batch]

    pairs = infeed.load([{"source": "a b", "target": "c d e"}] * 2, tokenizer=tokenizer, tokenize=["source", "target"])
    assert step(pairs, Seq2Seq()) == ["a b", "c d e<|endoftext|>"]
    assert step(pairs, Seq2Seq(), max_length=2, oversize="truncate") == ["a b", "c d"]
    clips = infeed.load([{"mel": np.ones((3, 2)), "text": "c d"}] * 2, tokenizer=tokenizer)
    assert step(clips, Seq2Seq()) == ["c d"]
    assert step(clips, Seq2Seq(decoder_start=0)) == ["c d<|endoftext|>"]


def test_labels_of_raw_data_have_a_length_of_their_own():
    raw, loaded = (
        Loader(data, Fixed(4), collate=Seq2Seq()) for data in (pairs(20), infeed.load(pairs(20), dims=APART))
    )
    assert_same_items(list(raw), list(loaded))
