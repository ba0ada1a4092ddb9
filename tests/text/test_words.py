"""Words and their tags become tokens and aligned labels, as by `is_split_into_words` and `word_ids`."""

import csv
import json

import datasets
import numpy as np
import pandas as pd
import pytest
from corpora import OnDemand
from integrations.pretrained import BERT, ROBERTA, T5, tokenizer_of

import infeed

SENTENCES = [
    ["Wojciech", "didn't", "visit", "Ouagadougou", "."],
    [],
    ["Hi"],
    ["New York", "naïve", "東京", "🙂", "U.S.", "Hi", "1,000"],
]
ROWS = [{"tokens": words, "ner_tags": list(range(len(words))), "id": i} for i, words in enumerate(SENTENCES)]


def usual(tokenizer, row, **options):
    encoded = tokenizer(row["tokens"], is_split_into_words=True, **options)
    words = encoded.word_ids()
    firsts = [word is not None and word != before for before, word in zip([None, *words], words, strict=False)]
    return encoded["input_ids"], [row["ner_tags"][w] if first else -100 for w, first in zip(words, firsts, strict=True)]


def fed(data, policy=None):
    """Each example's ids and labels, as a model gets them."""
    found = {}
    for ids, batch in infeed.Loader(data, policy or infeed.Fixed(3), collate=infeed.Encoder()).with_ids():
        for id, tokens, labels, mask in zip(
            ids, batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True
        ):
            assert (labels[mask == 0] == -100).all()
            found[id] = tokens[mask == 1].tolist(), labels[mask == 1].tolist()
    return [found[id] for id in sorted(found) if id >= 0]


@pytest.mark.parametrize("name", [BERT, ROBERTA, T5])
def test_a_tag_goes_on_the_first_token_of_its_word(name):
    spaced = tokenizer_of(name, add_prefix_space=True) if name == ROBERTA else tokenizer_of(name)
    for tokenizer in {spaced, tokenizer_of(name)}:
        data = infeed.load(ROWS, tokenizer=tokenizer)
        assert fed(data) == [usual(spaced, row) for row in ROWS]
    cut = fed(data, infeed.Fixed(3, max_length=6, oversize="truncate"))
    assert cut == [usual(spaced, row, truncation=True, max_length=6) for row in ROWS]


def as_csv(path):
    with path.open("w", newline="") as file:
        rows = [[json.dumps(row["tokens"]), json.dumps(row["ner_tags"])] for row in ROWS]
        csv.writer(file).writerows([["words", "tags"], *rows])
    return path


@pytest.mark.parametrize(
    "form", ["on demand", "arrays", "jsonl", "csv", "frame", "dataset", "prepared", "stream", "renamed"]
)
def test_every_source_gives_the_same(form, write, tmp_path):
    text = {"tokenizer": tokenizer_of(BERT)}
    dataset = datasets.Dataset.from_list(ROWS).cast_column("ner_tags", datasets.List(datasets.ClassLabel(7)))
    other = [{"Form": row["tokens"], "pos": row["ner_tags"], "text": "", "ner_tags": [9]} for row in ROWS]
    data = {
        "on demand": lambda: infeed.load(OnDemand(ROWS), **text),
        "arrays": lambda: infeed.load([{key: np.array(row[key]) for key in row} for row in ROWS], **text),
        "jsonl": lambda: infeed.load(write("a.jsonl", ROWS), **text),
        "csv": lambda: infeed.load(as_csv(tmp_path / "a.csv"), **text),
        "frame": lambda: infeed.load(pd.DataFrame(ROWS), **text),
        "dataset": lambda: infeed.load(dataset, **text),
        "prepared": lambda: infeed.load(infeed.prepare(dataset, tmp_path / "prepared", **text)),
        "stream": lambda: infeed.stream(dataset.to_iterable_dataset(), window=3, **text),
        "renamed": lambda: infeed.load(other, columns={"words": "Form", "tags": "pos"}, **text),
    }[form]()
    assert fed(data) == [usual(text["tokenizer"], row) for row in ROWS]
    assert form == "stream" or data.dims == ("input_ids",)


def test_tags_beside_a_text_are_not_passed_over():
    rows = [ROWS[2] | {"text": "Hi"}]
    with pytest.raises(ValueError, match=r"columns=\['tokens', 'ner_tags'\]"):
        infeed.load(rows, tokenizer="bytes")
    assert "labels" in infeed.load(rows, tokenizer="bytes", columns=["tokens", "ner_tags"])[0]


def test_words_need_no_tags():
    data = infeed.load([{"words": words} for words in SENTENCES], tokenizer=tokenizer_of(BERT))
    assert [list(example) for example in data] == [["input_ids"]] * len(SENTENCES)
    assert data[0]["input_ids"].tolist() == usual(tokenizer_of(BERT), ROWS[0])[0]


def test_a_word_that_gives_no_tokens_keeps_its_tag():
    tokenizer, row = tokenizer_of(BERT), {"tokens": ["a", "\u200b", "b", ""], "ner_tags": [1, 2, 3, 4]}
    expected = usual(tokenizer, row | {"tokens": ["a", "[UNK]", "b", "[UNK]"]})
    assert fed(infeed.load([ROWS[0], row], tokenizer=tokenizer))[1] == expected


@pytest.mark.parametrize("form", ["list", "on demand", "jsonl", "prepared", "stream"])
def test_other_tags_lie_on_the_tokens_too_and_do_not_stop_packing(form, write, tmp_path):
    text = {"tokenizer": tokenizer_of(BERT)}
    rows = [row | {"upos": [7 + tag for tag in row["ner_tags"]], "lemmas": row["tokens"]} for row in ROWS]
    data = {
        "list": lambda: infeed.load(rows, **text),
        "on demand": lambda: infeed.load(OnDemand(rows), **text),
        "jsonl": lambda: infeed.load(write("a.jsonl", rows), **text),
        "prepared": lambda: infeed.load(infeed.prepare(write("a.jsonl", rows), tmp_path / "prepared", **text)),
        "stream": lambda: infeed.stream(rows, window=3, **text),
    }[form]()
    for labels, name in [(None, "ner_tags"), ("upos", "upos")]:
        loader = infeed.Loader(data, infeed.Pack(64), collate=infeed.Encoder(labels=labels))
        found = [tag for batch in loader for tag in batch["labels"].ravel().tolist() if tag != -100]
        assert sorted(found) == sorted(tag for row in rows for tag in row[name])


def test_tags_that_are_names_are_numbered_as_the_user_says(write):
    rows = [{"words": ["to", "Oslo"], "ner": ["O", "B-LOC"]}]
    with pytest.raises(ValueError, match=r"columns=\{'words': 'words', 'tags': 'ner'\}"):
        infeed.load(rows, tokenizer="bytes")
    options = {"tokenizer": "bytes", "columns": {"words": "words", "tags": "ner"}}
    for data in (rows, write("a.jsonl", rows)):
        with pytest.raises(ValueError, match=r"classes=\['B-LOC', 'O'\]"):
            infeed.load(data, **options)
        for classes, expected in [(["B-LOC", "O"], [1, 0]), ({"O": 0, "B-LOC": 5}, [0, 5])]:
            labels = infeed.load(data, classes=classes, **options)[0]["labels"]
            assert labels[labels != -100].tolist() == expected


@pytest.mark.parametrize(
    ("words", "tags", "message"),
    [
        (["a", "b"], [1], "has 2 words, but 1 entries in 'ner_tags'"),
        (["a"], ["B-PER"], "tag 'B-PER'. Give all the names"),
        (["a"], [None], "tag None"),
        (["a"], [-1], "tag -1"),
        (["a"], [1 << 40], "tag 1099511627776"),
        (["a"], None, "'ner_tags' is None, not a list"),
        ("a b", [1, 2], "'tokens' is 'a b', not a list"),
        (["a", None], [1, 2], "a word in field 'tokens' is null"),
        (["a", ["b"]], [1, 2], r"a word in field 'tokens' is \['b'\], not text"),
    ],
)
def test_a_bad_sentence_is_named_or_skipped(write, words, tags, message):
    path = write("a.jsonl", [*ROWS, {"tokens": words, "ner_tags": tags, "id": 4}])
    with pytest.raises(ValueError, match=f"line 5.*{message}"):
        infeed.load(path, tokenizer="bytes")
    with pytest.warns(UserWarning, match="line 5"):
        assert len(infeed.load(path, tokenizer="bytes", on_error="skip")) == len(ROWS)
