"""A policy truncates texts as their tokenizer would."""

from itertools import product

import pytest
from integrations.pretrained import BERT, ROBERTA, T5, tokenizer_of

import infeed

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]


def cutting(name, keep):
    return tokenizer_of(name) if keep == "start" else tokenizer_of(name, truncation_side="left")


def truncated(data, field, length, keep="start", side="right"):
    policy = infeed.Fixed(7, max_length=length, oversize="truncate", keep=keep)
    mask = "attention_mask" if data.dims == ("input_ids",) else f"{field}_mask"
    loader = infeed.Loader(data, policy, collate=infeed.Arrays(side=side))
    return loader.map(lambda batch: [row[real].tolist() for row, real in zip(batch[field], batch[mask], strict=True)])


@pytest.mark.parametrize(("keep", "side"), [("start", "right"), ("end", "left")])
@pytest.mark.parametrize("length", [11, 12])
@pytest.mark.parametrize("name", [BERT, ROBERTA, T5])
def test_the_longer_text_of_a_pair_loses_tokens_first(name, length, keep, side):
    tokenizer = cutting(name, keep)
    pairs = [(" ".join(WORDS[:a]), " ".join(WORDS[::-1][:b])) for a, b in product(range(11), range(11))]
    data = infeed.load([{"text": a, "text_pair": b} for a, b in pairs], tokenizer=tokenizer)
    usual = [tokenizer(a, b or None, truncation=True, max_length=length) for a, b in pairs]
    for field in usual[0].keys() - {"attention_mask"}:
        assert truncated(data, field, length, keep, side) == [one[field] for one in usual]


@pytest.mark.parametrize("keep", ["start", "end"])
@pytest.mark.parametrize("name", [BERT, T5])
def test_each_field_in_tokenize_keeps_its_special_tokens(name, keep):
    tokenizer = cutting(name, keep)
    rows = [{"source": " ".join(WORDS[:n]), "target": " ".join(WORDS[n:])} for n in range(12)]
    data = infeed.load(rows, tokenizer=tokenizer, tokenize=["source", "target"])
    for field in data.dims:
        usual = tokenizer([row[field] for row in rows], truncation=True, max_length=7)["input_ids"]
        assert truncated(data, field, 7, keep) == usual


def test_prepared_pairs_are_truncated_alike(write, tmp_path):
    tokenizer, first, second = tokenizer_of(BERT), " ".join(WORDS), "yes or no"
    folder = infeed.prepare(
        write("a.jsonl", [{"text": first, "text_pair": second}]), tmp_path / "a", tokenizer=tokenizer
    )
    usual = tokenizer(first, second, truncation=True, max_length=10)["input_ids"]
    assert truncated(infeed.load(folder), "input_ids", 10) == [usual]
