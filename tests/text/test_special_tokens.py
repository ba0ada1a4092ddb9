"""The tokens around texts, and the seam of a pair."""

import json

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from text.chatting import decoded, reply, tokenizer_of, user
from text.released import spaced_tokenizer

import infeed
from infeed.text.hugging_face import open_tokenizer


@pytest.fixture(scope="module")
def bert():
    return transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


def ids_of(rows, field="input_ids", **options):
    return [example[field].tolist() for example in infeed.load(rows, **options)]


def test_a_response_gains_no_space_from_sentencepiece():
    pairs = [("7*6=", "42"), ("Say:", " hi"), ("Say: ", "hi"), ("", "hi")]
    for tokenizer in (spaced_tokenizer(), transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")):
        data = infeed.load([{"prompt": a, "response": b} for a, b in pairs], tokenizer=tokenizer, eos=False)
        for (prompt, response), example in zip(pairs, data, strict=True):
            assert example["input_ids"].tolist() == tokenizer(prompt + response)["input_ids"]
            learnt = example["input_ids"][example["target_turns"] > 0].tolist()
            assert tokenizer.decode(learnt, skip_special_tokens=True).strip() == response.strip()


def test_special_tokens_that_a_text_has_are_not_doubled(bert):
    tokenizer = spaced_tokenizer()
    texts = ["a", "<s>a", "a</s>", "<s>a</s>\n", ""]
    data = infeed.load(texts, tokenizer=tokenizer, eos=True)
    assert [decoded(e, tokenizer)[0].replace(" ", "").strip() for e in data] == ["<s>a</s>"] * 4 + ["<s></s>"]
    assert (data.schema.text.opening, data.schema.text.closing) == (1, 1)
    assert ids_of(["[CLS] a [SEP]"], tokenizer=bert) == ids_of(["a"], tokenizer=bert)
    (pair,) = infeed.load([{"prompt": "[CLS] a", "response": "b [SEP]"}], tokenizer=bert)
    assert pair["target_turns"].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("row", "tokenize", "is_ended"),
    [
        ({"text": "a"}, (), True),
        ({"text": "a", "label": 1}, (), True),
        ({"prompt": "a", "response": "b"}, (), True),
        ({"instruction": "a", "output": "b"}, (), True),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, (), True),
        ({"en": "a", "de": "b"}, ["en", "de"], True),
        ({"text": "a", "text_pair": "b"}, (), False),
        ({"words": ["a"]}, (), False),
        ({"text": "a", "audio": "a.wav"}, (), False),
        ({"said": "a"}, "said", False),
        ({"query": "a", "passage": "b"}, ["query", "passage"], False),
    ],
)
def test_what_a_model_may_have_to_write_ends_with_the_end_token_by_default(row, tokenize, is_ended, write):
    tokenizer, path = tokenizer_of("qwen3"), write("a.jsonl", [row])
    for eos, expected in [(None, is_ended), (False, False), (True, True)]:
        for data in ([row], path):
            source = infeed.load(data, tokenizer=tokenizer, tokenize=tokenize, eos=eos)
            assert source[0][source.dims[-1]].tolist().count(tokenizer.eos_token_id) == expected


def test_an_end_token_that_every_text_has_is_the_users_own():
    tokenizer = tokenizer_of("qwen3")
    ends = [infeed.load([text], tokenizer=tokenizer).schema.text.appended for text in ("a", "a<|im_end|>")]
    assert ends == [1, 0]


def test_chats_and_texts_are_prepared_together(tmp_path):
    parts = [
        infeed.load([row], tokenizer=tokenizer_of("qwen3")) for row in ("a", {"messages": [user("a"), reply("b")]})
    ]
    folder = infeed.prepare(joined := infeed.concat(parts), tmp_path / "out")
    assert ids_of(folder) == ids_of(joined)


def test_a_tokenizer_for_ctc_or_with_an_end_of_its_own_gets_none(bert, tmp_path):
    (tmp_path / "v.json").write_text(json.dumps({"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4, "a": 5}))
    closing = transformers.PreTrainedTokenizerFast(tokenizer_object=bert.backend_tokenizer, eos_token="[unused1]")
    for tokenizer in (transformers.Wav2Vec2CTCTokenizer(tmp_path / "v.json"), bert, closing):
        assert ids_of(["a a"], tokenizer=tokenizer) == [tokenizer("a a")["input_ids"]]


def test_a_bare_tokenizer_ends_with_the_one_token_that_is_named_so_and_two_are_refused():
    bare = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}))
    assert ids_of(["a"], tokenizer=bare) == [[0]]
    bare.add_special_tokens(["<|endoftext|>"])
    assert ids_of(["a"], tokenizer=bare) == [[0, 1]]
    bare.add_special_tokens(["<|im_end|>"])
    with pytest.raises(ValueError, match=r"which of.*eos_token=.*eos=False"):
        ids_of(["a"], tokenizer=bare)
    assert ids_of(["a"], tokenizer=bare, eos=False) == [[0]]
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=bare, eos_token="<|im_end|>")
    assert ids_of(["a"], tokenizer=wrapped) == [[0, 2]]


def test_a_last_reply_that_its_template_does_not_stop_gets_the_end_token():
    tokenizer, template = tokenizer_of("qwen3"), "{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}"
    for eos, end in [(None, "<|im_end|>"), (False, "")]:
        data = infeed.load(
            [{"messages": [user("a"), reply("b")]}], tokenizer=tokenizer, chat_template=template, eos=eos
        )
        assert decoded(data[0], tokenizer) == (f"user: a.assistant: b.{end}", [f"b.{end}"])


def test_two_texts_are_one_input_with_its_types(bert, write):
    rows = [{"text": "It is late.", "text_pair": "Go home."}, {"text": "Alone.", "text_pair": None}]
    for data, options in [(rows, {}), (write("a.jsonl", rows), {}), (rows, {"sizes": {"other": [1, 1]}})]:
        source = infeed.load(data, tokenizer=bert, **options)
        assert [dim for dim in source.dims if dim != "other"] == ["input_ids"]
        for row, example in zip(rows, source, strict=True):
            assert {key: value.tolist() for key, value in example.items()} == bert(**row, return_attention_mask=False)
    assert ids_of(rows[:1], tokenizer="bytes") == [list(b"It is late.Go home.")]
    python = transformers.ByT5Tokenizer()
    assert ids_of(rows[:1], tokenizer=python) == [python(**rows[0])["input_ids"]]


def test_alpacas_system_and_history_come_before_the_instruction():
    row = {"instruction": "And 2?", "output": "deux", "system": "French.", "history": [["1?", "un"]]}
    assert ids_of([row], tokenizer="bytes") == [list(b"French.\n\n1?\n\nun\n\nAnd 2?\n\ndeux")]
    with pytest.raises(ValueError, match="Example 1: field 'history'"):
        infeed.load([row, {**row, "history": ["1?"]}], tokenizer="bytes")


@pytest.mark.skipif(transformers.__version__ < "5", reason="The tokenizer cannot be built from a dict before that")
def test_labels_get_the_target_languages_code_and_the_cache_knows_it(write):
    vocabulary = {token: i for i, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "\u2581", "a", "b"])}
    path = write("a.jsonl", [{"other": "b", "en": "a"}])
    undirected = transformers.NllbTokenizer(vocab=vocabulary, merges=[], src_lang="eng_Latn")
    with pytest.raises(ValueError, match="no tgt_lang"):
        infeed.load(path, tokenizer=undirected, tokenize=["en", "other"])
    assert len(infeed.load([{"query": "a", "passage": "b"}], tokenizer=undirected, tokenize=["query", "passage"])) == 1
    for language in ("deu_Latn", "fra_Latn"):
        tokenizer = transformers.NllbTokenizer(vocab=vocabulary, merges=[], src_lang="eng_Latn", tgt_lang=language)
        (example,) = infeed.load(path, tokenizer=tokenizer, tokenize=["en", "other"])
        expected = tokenizer("a", text_target="b")
        assert [example["en"].tolist(), example["other"].tolist()] == [expected["input_ids"], expected["labels"]]


def test_whispers_labels_lack_the_token_that_shifting_adds():
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai/whisper-tiny")
    rows = [{"audio": np.zeros(3), "said": "Hi."}]
    assert ids_of(rows, "said", tokenizer=tokenizer, tokenize="said") == [tokenizer("Hi.")["input_ids"][1:]]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.lists(st.text("ab ", min_size=1, max_size=4), max_size=4, unique=True),
    st.lists(
        st.lists(st.sampled_from(["a", "b", "ab", "abab", " "]), max_size=12).map("".join), min_size=1, max_size=3
    ),
)
def test_added_tokens_that_repeat_and_overlap_are_cut_as_the_tokenizer_cuts_them(added, texts):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, " ": 2, "ba": 3}, [("b", "a")]))
    backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in added])
    (ids, starts), _ = open_tokenizer(backend).encode_with_spans(texts, [[]] * len(texts))
    assert [part.tolist() for part in np.split(ids, starts[1:-1])] == [backend.encode(text).ids for text in texts]
