"""Tokenising text, prompts with responses, and chats."""

import re
from collections import UserList

import datasets
import numpy as np
import pyarrow as pa
import pytest
import tokenizers
import transformers

import infeed

CHAT = [
    {"role": "user", "content": "Say: assistant"},
    {"role": "assistant", "content": "assistant"},
    {"role": "user", "content": "Héllo 雪?"},
    {"role": "assistant", "content": "Héllo 雪? 🙂"},
]
REPLIES = [message["content"] for message in CHAT[1::2]]
EACH = "{% for m in messages %}"


@pytest.fixture(scope="module")
def smol():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def bert():
    return transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


def targets(source, index=0):
    ids = source[index]["input_ids"]
    turns = source[index]["target_turns"]
    return [ids[turns == turn].tolist() for turn in range(1, turns.max(initial=0) + 1)]


def as_text(ids):
    return bytes(list(ids)).decode()


@pytest.mark.parametrize(
    ("record", "text", "learnt"),
    [
        ({"text": "hé"}, "hé", None),
        ({"Text": " "}, " ", None),
        ({"prompt": "Q?", "response": "A"}, "Q?A", ["A"]),
        ({"prompt": "Q?", "completion": "B"}, "Q?B", ["B"]),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, "Add\n\n1 2\n\n3", ["3"]),
        ({"instruction": "Greet", "input": "", "output": "Hi"}, "Greet\n\nHi", ["Hi"]),
        ({"messages": CHAT[2:]}, "user: Héllo 雪?\nassistant: Héllo 雪? 🙂\n", ["Héllo 雪? 🙂\n"]),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}], "system": "s"},
            "system: s\nuser: a\nassistant: b\n",
            ["b\n"],
        ),
        (
            {"prompt": CHAT[:2] + CHAT[:1], "completion": [{"role": "assistant", "content": "b"}]},
            "user: Say: assistant\nassistant: assistant\nuser: Say: assistant\nassistant: b\n",
            ["b\n"],
        ),
    ],
)
def test_each_kind_of_record_becomes_the_same_ids_from_every_kind_of_data(record, text, learnt, write):
    records = [{**record, "label": 7}] * 2
    kinds = [records, pa.Table.from_pylist(records), datasets.Dataset.from_list(records), write("a.jsonl", records)]
    sources = [infeed.load(data, tokenizer="bytes") for data in kinds]
    for source in sources:
        assert list(source[1]) == ["input_ids", "label", "target_turns"][: 2 if learnt is None else 3]
        assert source[1]["input_ids"].dtype == np.int32
        assert as_text(source[1]["input_ids"]) == text
        assert learnt is None or list(map(as_text, targets(source, 1))) == learnt
    assert len({source.fingerprint for source in sources}) == 1


@pytest.mark.parametrize(
    ("record", "name", "options"),
    [
        ({"text": "a", "body": "b"}, "text", {}),
        ({"text": "a", "text_pair": "b"}, "text", {}),
        ({"prompt": "a", "completion": "b"}, "prompt", {}),
        ({"words": ["a"]}, "words", {}),
        ({"en": "a", "de": "b"}, "en", {"tokenize": ["en", "de"]}),
    ],
)
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_field_of_text_that_is_empty_in_every_record_is_refused(record, name, options, on_error, write):
    empty = [record | {name: record[name][:0]}] * 1500
    for form in (list, lambda rows: write("a.jsonl", rows)):
        with pytest.raises(ValueError, match=f"'{name}', which is empty in every record"):
            infeed.load(form(empty), tokenizer="bytes", on_error=on_error, **options)
        assert len(infeed.load(form([*empty, record]), tokenizer="bytes", on_error=on_error, **options)) == 1501


@pytest.mark.filterwarnings("ignore:Every example has the size 0")
def test_a_window_of_a_stream_may_have_only_empty_texts():
    texts = infeed.stream([{"text": text} for text in ["a", "b", "", "", "c"]], window=2, tokenizer="bytes")
    batches = list(infeed.Loader(texts, infeed.Fixed(1), prefetch=0))
    assert len(batches) == 5


@pytest.mark.parametrize("order", [["en", "de"], ["de", "en"]])
def test_fields_are_tokenised_in_the_order_given_whatever_the_order_stored(order, write):
    records = [{"de": "Katze", "id": 7, "en": "cat"}] * 2
    for data in (records, UserList(records), pa.Table.from_pylist(records), write("a.jsonl", records)):
        source = infeed.load(data, tokenizer="bytes", tokenize=order)
        batch = next(iter(infeed.Loader(source, infeed.Fixed(1), collate=infeed.Seq2Seq())))
        assert source.dims == tuple(order)
        assert [as_text(batch[key][0]) for key in ("input_ids", "labels")] == [records[0][name] for name in order]


def test_fields_inside_another_are_tokenised_by_their_paths(write):
    records, order = [{"id": 7, "translation": {"de": "Katze", "en": "cat"}}] * 2, ["translation.en", "translation.de"]
    forms = (records, UserList(records), datasets.Dataset.from_list(records), write("a.jsonl", records))
    sources = [infeed.load(data, tokenizer="bytes", tokenize=order) for data in forms]
    for source in (*sources, infeed.stream(records, tokenizer="bytes", tokenize=order)):
        batch = next(iter(infeed.Loader(source, infeed.Fixed(1), collate=infeed.Seq2Seq())))
        assert [as_text(batch[key][0]) for key in ("input_ids", "labels")] == ["cat", "Katze"]
    assert [as_text(source[1]["translation.de"]) for source in sources] == ["Katze"] * len(sources)


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("chats", [0, 1, 2, 3, 50])
@pytest.mark.parametrize("strays", [0, 1])
def test_with_skipping_the_kind_is_the_first_that_two_records_have(strays, chats):
    records = [{"messages": CHAT}] * strays + [None, "a", "bc"] + [{"messages": CHAT}] * chats
    assert infeed.load(records, tokenizer="bytes", on_error="skip").sizes.tolist() == [1, 2]


def test_with_skipping_one_record_of_each_of_two_kinds_is_refused():
    with pytest.raises(ValueError, match=r"Example 0 has \['text'\] and Example 1 has \['messages'\].*columns="):
        infeed.load(["a", {"messages": CHAT}], tokenizer="bytes", on_error="skip")


@pytest.mark.parametrize(("record", "late"), [({"text": "a"}, {"text_pair": "b"}), ({"words": ["a"]}, {"tags": [1]})])
def test_a_field_to_tokenise_that_only_late_records_have_is_not_passed_over(record, late):
    with pytest.raises(ValueError, match=re.escape(f"Example 3000: field {next(iter(late))!r} is not in the first")):
        infeed.load([record] * 3000 + [record | late], tokenizer="bytes")


def test_a_source_says_whether_its_examples_end_with_the_end_token(smol, tmp_path):
    def ends(record, **options):
        return infeed.load([record], **{"tokenizer": smol, **options}).schema.text.ends_with_eos

    for record in ({"text": "a"}, {"prompt": "a", "response": "b"}):
        assert [ends(record), ends(record, eos=False), ends(record, tokenizer="bytes")] == [True, False, None]
    assert ends({"text": "a"}, tokenizer=transformers.ByT5Tokenizer()) is True
    assert ends({"messages": CHAT}) is ends({"input_ids": [1]}) is None
    folder = infeed.prepare(pa.table({"text": ["a"]}), tmp_path / "out", tokenizer=smol, eos=False)
    assert infeed.load(folder).schema.text.ends_with_eos is False


def test_a_list_of_texts_is_tokenised_without_the_cache(cache_folder):
    assert infeed.load(["see a.txt", "bc", "."], tokenizer="bytes").sizes.tolist() == [9, 2, 1]
    assert not list(cache_folder.iterdir())


def test_a_table_with_a_few_very_long_texts_keeps_every_example():
    lengths = [3_000_000] * 3 + [1] * 3000
    source = infeed.load(pa.table({"text": ["a" * n for n in lengths]}), tokenizer="bytes")
    assert source.sizes.tolist() == lengths


def test_text_is_tokenised_beside_data_that_is_read_on_demand():
    clips = [{"audio": np.zeros(n), "text": "x" * (5 - n)} for n in (1, 2)]
    source = infeed.load(clips, tokenizer="bytes", sizes={"audio": [10, 20]})
    assert (source.dims, source.sizes.tolist()) == (("audio", "input_ids"), [[10, 4], [20, 3]])
    assert as_text(source[1]["input_ids"]) == "xxx"


def test_other_columns_can_be_named(write):
    records = [{"en": "cat", "de": "Katze", "id": "007"}]
    for data in (records, write("a.jsonl", records)):
        assert infeed.load(data, tokenizer="bytes", columns={"prompt": "en", "response": "de"}).sizes.tolist() == [8]
        names = {"input_ids": "en", "labels": "de"}
        pairs = infeed.load(data, tokenizer="bytes", columns=names, tokenize=list(names))
        assert (pairs.dims, pairs.sizes.tolist()) == (("input_ids", "labels"), [[3, 5]])
        assert infeed.load(data, tokenizer="bytes", tokenize="de")[0]["id"] == "007"


def test_text_gets_the_usual_special_tokens_and_a_pair_goes_inside_them(bert):
    source = infeed.load([{"text": "Hello there"}, {"text": ""}], tokenizer=bert)
    assert [e["input_ids"].tolist() for e in source] == bert(["Hello there", ""])["input_ids"]
    assert (source.schema.text.pad_id, source.schema.text.closing) == (0, 1)
    pair = infeed.load([{"prompt": "some", "response": "thing"}], tokenizer=bert)
    assert bert.convert_ids_to_tokens(pair[0]["input_ids"]) == ["[CLS]", "some", "thing", "[SEP]"]
    assert bert.convert_ids_to_tokens(targets(pair)[0]) == ["thing", "[SEP]"]


def test_an_end_token_is_added_unless_declined_and_only_once(smol):
    pair = [{"prompt": "a", "response": "b"}]
    a, b = smol.convert_tokens_to_ids(["a", "b"])
    assert infeed.load(pair, tokenizer=smol, eos=False)[0]["input_ids"].tolist() == [a, b]
    ended = infeed.load(pair, tokenizer=smol)
    assert (targets(ended), ended.schema.text.closing) == ([[b, smol.eos_token_id]], 1)
    python_tokenizer = transformers.ByT5Tokenizer()  # which ends every text itself
    ids = infeed.load(["ab"], tokenizer=python_tokenizer, eos=True)[0]["input_ids"]
    assert ids.tolist() == python_tokenizer("ab")["input_ids"]
    chat = infeed.load(
        [{"messages": CHAT[:2]}], tokenizer=smol, eos=True, chat_template=EACH + "{{m.content}}.{% endfor %}"
    )
    assert smol.decode(targets(chat)[0]) == "assistant.<|im_end|>"


def test_saved_padding_and_truncation_never_apply_and_stay_as_they_are(bert, tmp_path):
    bare = tokenizers.Tokenizer.from_str(bert.backend_tokenizer.to_str())
    bare.enable_truncation(4)
    bare.enable_padding(length=32)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=bare)
    wrapped.save_pretrained(tmp_path)
    for tokenizer in (bare, wrapped, tmp_path, tmp_path / "tokenizer.json", "google-bert/bert-base-uncased"):
        assert infeed.load(["a " * 600, "a"], tokenizer=tokenizer).sizes.tolist() == [602, 3]
    assert (bare.truncation["max_length"], bare.padding["length"]) == (4, 32)


def test_ids_that_are_there_already_take_only_the_padding_from_a_tokenizer(smol, write):
    records = [{"input_ids": [5, 6]}]
    for data in (records, pa.Table.from_pylist(records), write("a.jsonl", records)):
        source = infeed.load(data, tokenizer=smol)
        assert (source[0]["input_ids"].tolist(), source.schema.text.pad_id) == ([5, 6], smol.pad_token_id)


def test_a_template_without_markers_gives_each_reply_with_its_end_token(smol, write):
    chats = [CHAT, [CHAT[0], {"role": "assistant", "content": "a<|im_end|> b "}], CHAT[:1]]
    source = infeed.load(write("a.jsonl", [{"messages": chat} for chat in chats]), tokenizer=smol)
    for i, chat in enumerate(chats):
        assert source[i]["input_ids"].tolist() == smol.apply_chat_template(chat, return_dict=False)
        assert list(map(smol.decode, targets(source, i))) == [m["content"] + "<|im_end|>" for m in chat[1::2]]


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (EACH + "<|im_start|>{{m.role}}\n{{m.content | trim}}<|im_end|>\n{% endfor %}<|endoftext|>", "<|im_end|>"),
        (
            EACH + "{% if m.role == 'user' %}[INST] {{m.content}} [/INST]\n"
            "{% else %}{{m.content.strip()}} {{eos_token}}{% endif %}{% endfor %}",
            " <|im_end|>",
        ),
        (EACH + "<|im_start|>{{m.role}}\n{{m.content | trim}}\n{% endfor %}", "\n"),
        (
            EACH + "{{m.role}}\n{% if m.role == 'assistant' %}{% generation %}{{m.content | trim}}<|im_end|>"
            "{% endgeneration %}{% else %}{{m.content}}{% endif %}\n\n{% endfor %}",
            "<|im_end|>",
        ),
    ],
)
def test_replies_are_found_in_the_usual_families_of_template(smol, template, ending):
    chat = [{**message, "content": f" {message['content']}\n"} for message in CHAT]
    source = infeed.load([{"messages": chat}], tokenizer=smol, chat_template=template, eos=False)
    assert source[0]["input_ids"].tolist() == smol.apply_chat_template(chat, chat_template=template, return_dict=False)
    assert list(map(smol.decode, targets(source))) == [reply + ending for reply in REPLIES]
    as_bytes = infeed.load(
        [{"messages": chat}], tokenizer="bytes", chat_template="{% set eos_token = '<|im_end|>' %}" + template
    )
    assert [as_text(ids)[: len(reply)] for ids, reply in zip(targets(as_bytes), REPLIES, strict=True)] == REPLIES


def test_tool_calls_and_reasoning_that_earlier_turns_lose_are_located(smol):
    template = (
        EACH + "<|im_start|>{{m.role}}\n{{m.content if loop.last else m.content.split('</think>')[-1]}}"
        "{% for call in m.tool_calls %}call {{call.name}}{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    thought = {"role": "assistant", "content": "<think>hm</think>yes"}
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    chats = [{"messages": [CHAT[0], thought, CHAT[0], thought]}, {"messages": [CHAT[0], call, CHAT[0], CHAT[1]]}]
    source = infeed.load(chats, tokenizer=smol, chat_template=template, chat_template_kwargs={"drop_reasoning": True})
    assert list(map(smol.decode, targets(source, 0))) == ["yes<|im_end|>", "<think>hm</think>yes<|im_end|>"]
    assert list(map(smol.decode, targets(source, 1))) == ["call f<|im_end|>", "assistant<|im_end|>"]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"text": None}, {}, "Example 0: field 'text' is null or missing"),
        ({"text": 42}, {}, "Example 0: field 'text' is 42, not text"),
        ({"text": "\ud83d"}, {}, "Example 0: field 'text' holds half a character"),
        ({"body": "a"}, {}, r"\['body'\].*columns="),
        ({"text": "a", "input_ids": [1]}, {}, "both 'text' and 'input_ids'"),
        ({"text": "a"}, {"eos": True}, "bytes has none"),
        ({"text": "a"}, {"tokenize": ["b"]}, r"tokenize names \['b'\]"),
        ({"text": "a"}, {"tokenizer": len}, "tokenizer must be"),
        ({"text": "a b"}, {"tokenizer": tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}))}, "cannot be tok"),
        ({"messages": []}, {}, "Example 0, field 'messages': the chat is"),
        ({"messages": [{"role": "user"}]}, {}, "message 0 is"),
        ({"messages": CHAT}, {"chat_template": "{{messages[0].content}}"}, "Example 0.*turns cannot be located"),
        ({"messages": CHAT}, {"chat_template": "{% generation %}{% endgeneration %}a"}, "turns cannot be located"),
        ({"messages": CHAT}, {"chat_template": "{{raise_exception('no')}}"}, r"Example 0.*template fails \(no\)"),
        ({"messages": CHAT}, {"chat_template": "chatml.jinja"}, "the text of a Jinja template"),
    ],
)
def test_what_cannot_be_tokenised_is_explained(record, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        infeed.load([record], **{"tokenizer": "bytes", **options})


def test_a_tokenizer_without_a_template_or_a_vocabulary_is_refused(bert, tmp_path):
    with pytest.raises(ValueError, match="has no chat template"):
        infeed.load([{"messages": CHAT}], tokenizer=bert)
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Cannot open the tokenizer"):
        infeed.load(["a"], tokenizer=tmp_path)
