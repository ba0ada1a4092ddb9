"""Shifted labels, truncation that keeps the end, and the tokenizer's special ids."""

import numpy as np
import pytest
import torch
import transformers
from corpora import examples, heavy_tailed, name_of, policies

import infeed
from infeed import Arrays, CausalLM, Fixed, Loader, Seq2Seq

PAIRS = [{"prompt": "q" * (i % 7), "response": "abcdefghijkl"[: 1 + i % 12]} for i in range(40)]


@pytest.fixture(scope="module")
def roberta():
    return transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("policy", policies(8, oversize="split"), ids=name_of)
def test_shifted_labels_are_the_plain_ones_a_place_earlier(policy, flat):
    data = infeed.load(PAIRS, tokenizer="bytes")
    plain, shifted = (Loader(data, policy, collate=CausalLM(shift=on, flat=flat), shards=2) for on in (False, True))
    for one, other in zip(plain, shifted, strict=True):
        expected = np.pad(one["labels"][:, 1:], [(0, 0), (0, 1)], constant_values=-100)
        np.testing.assert_equal(other, one | {"labels": expected, "shift_labels": expected})


def test_a_model_of_transformers_does_not_shift_them_again():
    config = transformers.LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    model, data = transformers.LlamaForCausalLM(config), infeed.load(PAIRS, tokenizer="bytes")
    batches = (next(iter(Loader(data, Fixed(9), collate=CausalLM(shift=on), to="torch"))) for on in (False, True))
    torch.testing.assert_close(*(model(**batch).loss for batch in batches))


@pytest.mark.parametrize("policy", policies(8, oversize="truncate", keep="end"), ids=name_of)
def test_keeping_the_end_gives_what_the_ends_alone_would(policy):
    data = infeed.load(PAIRS, tokenizer="bytes")
    ends = [{name: values[-8:] for name, values in example.items()} for example in data]
    for collate in (Arrays(side="left"), CausalLM(), CausalLM("last")):
        found, expected = (list(Loader(one, policy, collate=collate, shards=2)) for one in (data, ends))
        np.testing.assert_equal(found, expected)
    plan = Loader(data, policy).plan
    assert CausalLM().report(data, plan).targets == sum((batch["labels"] != -100).sum() for batch in found)


def test_the_end_of_a_text_keeps_its_start_token_which_predicts_nothing(roberta):
    data = infeed.load(["one two three four five six"] * 2, tokenizer=roberta)
    batch, _ = Loader(data, Fixed(1, max_length=5, oversize="truncate", keep="end"), collate=CausalLM(), shards=2)
    assert roberta.decode(batch["input_ids"][0]) == "<s> four five six</s>"
    assert roberta.decode(batch["labels"][batch["labels"] >= 0]) == " five six</s>"
    assert batch["num_items_in_batch"] == 6


@pytest.mark.parametrize("keep", ["start", "end"])
def test_seq2seq_counts_the_labels_of_truncated_text_as_they_are(roberta, keep):
    data = infeed.load(
        [{"source": "a b", "target": "c d e f g h"}] * 2, tokenizer=roberta, tokenize=["source", "target"]
    )
    batch, _ = Loader(data, Fixed(1, max_length=5, oversize="truncate", keep=keep), collate=Seq2Seq(), shards=2)
    assert batch["num_items_in_batch"] == 10


def test_the_default_collate_pads_ids_with_the_tokenizers_pad_id_and_nothing_else(roberta):
    data = infeed.load([{"text": "a", "other": [5]}, {"text": "a b", "other": [5, 5]}], tokenizer=roberta)[:]
    for collate, pad in ((None, 1), (Arrays(pad=0), 0), (Arrays(pad={"other": 0}), 0)):
        (batch,) = Loader(data, Fixed(2), collate=collate, shuffle=False)
        assert (batch["input_ids"][0, -1], batch["other"][0, -1]) == (pad, 0)


@pytest.mark.parametrize("collate", [Arrays(), Arrays(side="left"), CausalLM(), CausalLM(flat=True)], ids=repr)
@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_map_gives_each_example_the_outputs_of_its_own_tokens(policy, collate):
    data = examples(heavy_tailed(60) // 2)
    found = Loader(data, policy, collate=collate, to="torch").map(
        lambda batch: batch["input_ids"][..., None], per_token=True
    )
    np.testing.assert_equal(found, [example["input_ids"][:, None] for example in data])


def test_map_tells_tokens_from_packed_examples_by_shape_or_asks():
    data = examples([5, 2, 7, 3, 4])
    found = Loader(data, infeed.Pack(12, rows=2)).map(lambda batch: (batch["label"], batch["input_ids"]))
    np.testing.assert_equal(found, [(example["label"], example["input_ids"]) for example in data])
    square = Loader(data, infeed.Pack(12, max_segments=12))
    with pytest.raises(ValueError, match="per_token=True or per_token=False"):
        square.map(lambda batch: batch["label"])
    assert square.map(lambda batch: batch["label"], per_token=False) == list(range(5))


def test_rollouts_keep_bfloat16_fields_for_each_token():
    rollouts = [{"input_ids": [1] * n, "advantage": torch.full((n,), n / 4, dtype=torch.bfloat16)} for n in (1, 2, 5)]
    data = infeed.load(rollouts, dims={"tokens": ["input_ids", "advantage"]})
    loader = Loader(data, infeed.Pack(8), per_step=3, to="torch")
    assert next(iter(loader))["advantage"].dtype == torch.bfloat16
    assert [output.tolist() for output in loader.map(lambda batch: batch["advantage"])] == [
        [0.25],
        [0.5] * 2,
        [1.25] * 5,
    ]
