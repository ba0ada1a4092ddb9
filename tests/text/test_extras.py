"""What a record says beside its texts is heeded or refused, and ordinary metadata is neither."""

import json

import datasets
import pyarrow as pa
import pytest
from corpora import OnDemand
from text.chatting import SCHEMA, TOOLS, calls, decoded, reply, result, tokenizer_of, user, written

import infeed

TEA = [user("Tea?"), reply("Yes.")]
PAIR = {"prompt": "Her age? ", "response": "7"}
THINKING = [user("Tea?"), reply("Yes.", reasoning="Thirsty."), user("Milk?"), reply("No.", thinking="Sour.")]


def learnt(first, asked=TEA[0]):
    return [
        turn.removesuffix("<|im_end|>") for turn in written("qwen2_5", [asked, first, user("So?"), reply("No.")])[1]
    ]


def text_of(data, **options):
    return bytes(infeed.load(data, tokenizer="bytes", **options)[0]["input_ids"].tolist()).decode()


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *((key, False, True) for key in ("train", "training", "trainable", "loss", "do_train", "computeLoss", "learn")),
        *((key, 0, 1.0) for key in ("weight", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask", "is_target")),
        *((key, True, False) for key in ("masked", "ignore", "skip_loss", "no_loss", "exclude_from_training")),
        ("train", "false", "True"),
        ("weight", "0", None),
    ],
)
def test_a_switch_on_a_reply_is_heeded(key, off, on):
    assert learnt(reply("Yes.", **{key: off}), user("Tea?") | {key: off}) == ["No."]
    assert learnt(reply([{"type": "text", "text": "Yes.", key: off}])) == ["No."]
    assert learnt(reply("Yes.", **{key: on})) == ["Yes.", "No."]


@pytest.mark.parametrize(
    ("first", "message"),
    [
        (reply("Yes.", loss_scale=2), "loss_scale 2, but 'loss_scale' can only be 0 or 1"),
        (reply("Yes.", mask=1), "'mask', which to some tools"),
        (reply("Yes.", train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]), "'train_detail'"),
        (reply("Yes.", train_on_eos=False), "'train_on_eos'"),
        (reply("Yes.", train=True, weight=0), "both learnt and not"),
        (reply([{"type": "text", "text": "Yes", "train": False}, "."]), "both learnt and not"),
        (user("Yes.") | {"train": True}, "to be learnt by its 'train'"),
        ({"role": "agent", "content": "Yes."}, "unknown role 'agent'"),
        (reply(" "), "blank reply"),
        (user("Yes.") | {"context": "Noon."}, "the 'context' of message 1"),
    ],
)
def test_a_message_that_cannot_be_heeded_is_refused(first, message):
    with pytest.raises(ValueError, match=f"Example 0, field 'messages'.*{message}"):
        learnt(first)


def test_metadata_refuses_nothing():
    notes = {"id": 7, "rank": 0, "model": "m", "target": 0, "training": "run 7", "pii_masked": True, "image_id": 3}
    assert learnt(reply("Yes.", **notes), user("Tea?") | notes | {"weight": 1}) == ["Yes.", "No."]
    assert learnt(reply("", weight=0)) == ["No."]
    more = {"source": "web", "tags": ["a"], "images": [], "context": "", "mask": "User", "prompt": "Make up a chat."}
    assert text_of([{"messages": TEA} | notes | more]) == "user: Tea?\nassistant: Yes.\n"
    assert text_of([PAIR | notes | {"context": 4096, "question": "Her  age?", "tools": None}]) == "Her age? 7"
    setting = {"role": "narrator", "content": "Noon."}
    assert written("smollm2", [setting, TEA[0], setting, TEA[1], setting])[1] == ["Yes.<|im_end|>"]
    assert written("smollm2", [TEA[0], {"role": "AI", "content": "Yes."}])[1] == ["Yes.<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (PAIR | {"system": "Be brief.", "context": "Ann is 7."}, "Be brief.\n\nAnn is 7.\n\nHer age? 7"),
        (
            PAIR | {"system_prompt": "Be brief.", "history": [["Who?", "Ann."]]},
            "Be brief.\n\nWho?\n\nAnn.\n\nHer age? 7",
        ),
        (PAIR | {"context": "Her age?"}, "Her age? 7"),
        ({"instruction": "Age?", "output": "7", "system_message": "Be brief."}, "Be brief.\n\nAge?\n\n7"),
        ({"messages": TEA, "system_prompt": "Be brief."}, "system: Be brief.\nuser: Tea?\nassistant: Yes.\n"),
        ({"messages": TEA, "history": [["Hi", "Ho"]]}, "user: Hi\nassistant: Ho\nuser: Tea?\nassistant: Yes.\n"),
        ({"prompt": json.dumps(TEA[:1]), "completion": "Yes."}, "user: Tea?\nassistant: Yes.\n"),
    ],
)
def test_what_a_reply_depends_on_reaches_the_text_once(row, text, write):
    for data in ([row], OnDemand([row]), pa.Table.from_pylist([row]), write("a.jsonl", [row])):
        example = infeed.load(data, tokenizer="bytes")[0]
        assert bytes(example["input_ids"].tolist()).decode() == text
        assert bytes(example["input_ids"][example["target_turns"] > 0].tolist()) in (b"7", b"Yes.\n")


@pytest.mark.parametrize(
    ("row", "name", "value"),
    [
        (PAIR, "input", "Ann is 7."),
        (PAIR, "documents", [{"title": "Ann", "text": "She is 7."}]),
        (PAIR, "tools", TOOLS),
        (PAIR, "history", "Ann is 7."),
        ({"prompt": "Age?", "chosen": "7", "rejected": "8"}, "passage", "Ann is 7."),
        ({"messages": TEA}, "context", "Noon."),
        ({"messages": TEA}, "tools", TOOLS),
        ({"messages": TEA[:1]}, "response", "Yes."),
        ({"messages": TEA}, "loss_mask", [0, 0]),
        ({"conversations": TEA}, "mask", "User,Assistant"),
        ({"messages": TEA}, "images", ["a.png"]),
        ({"messages": TEA}, "audio_path", "a.wav"),
        ({"prompt": TEA[:1], "chosen": TEA[1:], "rejected": [reply("No.")]}, "image", "a.png"),
    ],
)
def test_a_field_that_would_be_passed_over_is_refused_until_it_is_left_out(row, name, value, write):
    rows = [row | {name: None}, row | {name: value}]
    for data in (rows, write("a.jsonl", rows)):
        with pytest.raises(ValueError, match=f"(Example 1|line 2).*'{name}'.*columns="):
            infeed.load(data, tokenizer="bytes")
        assert len(infeed.load(data, tokenizer="bytes", columns=list(row))) == 2


@pytest.mark.parametrize(
    "asked",
    [
        user([{"type": "image"}, "What?"]),
        user([{"type": "image_url", "image_url": {"url": "a.png"}}]),
        user([{"video": "a.mp4"}]),
        user("What?") | {"images": ["a.png"]},
        {"from": "User", "value": "a.flac", "type": "audio"},
    ],
)
def test_media_in_a_message_are_refused(asked):
    with pytest.raises(ValueError, match="message 0 holds media"):
        written("qwen2_5_vl", [asked, TEA[1]])


def test_images_that_a_dataset_would_decode_are_noticed_without_that():
    images = [[], [{"bytes": b"not an image", "path": None}]]
    data = datasets.Dataset.from_dict({"messages": [TEA] * 2, "images": images})
    data = data.cast_column("images", datasets.List(datasets.Image()))
    with pytest.raises(ValueError, match=r"Example 0.*'images' holds media"):
        infeed.load(data.select([1, 0]), tokenizer="bytes")
    assert len(infeed.load(data.select([0]), tokenizer="bytes")) == 1


@pytest.mark.parametrize(
    ("name", "chat", "message"),
    [
        ("qwen3", THINKING, "each_turn=True"),
        ("qwen3", [user("?"), reply("<think>Hm.</think>!"), *TEA], "each_turn=True"),
        ("qwen2_5", THINKING, "does not write"),
        ("qwen3", [user("?"), reply("!", thought="Hm.")], "does not write"),
    ],
)
def test_reasoning_that_a_template_would_drop_is_refused_unless_the_user_lets_it(name, chat, message):
    with pytest.raises(ValueError, match=f"message 1 has reasoning.*{message}.*drop_reasoning"):
        written(name, chat)
    text, turns = written(name, chat, chat_template_kwargs={"drop_reasoning": True})
    assert text == tokenizer_of(name).apply_chat_template(
        [{**m, "reasoning_content": m.get("thinking")} for m in chat], tokenize=False
    )
    assert len(turns) == len(chat) // 2


@pytest.mark.parametrize("name", ["llama3_1", "gemma4"])
def test_words_beside_a_call_that_would_not_be_learnt_are_refused_and_are_in_a_message_of_their_own(name):
    with pytest.raises(ValueError, match=r"words beside a tool call.*message of their own"):
        written(name, [user("?"), calls({"n": 1}, content="One moment."), result("2"), TEA[1]])
    turns = written(name, [user("?"), reply("One moment."), calls({"n": 1}), result("2"), TEA[1]])[1]
    assert "One moment." in turns[0]


def test_tools_that_the_system_message_describes_need_no_template():
    assert written("smollm2", {"messages": TEA, "system": json.dumps(SCHEMA), "tools": TOOLS})[1] == ["Yes.<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "name", "options"),
    [
        (PAIR, "response", {}),
        ({"instruction": "Age?", "output": "7"}, "output", {}),
        ({"prompt": "Age?", "chosen": "7", "rejected": "8"}, "chosen", {}),
        ({"en": "a", "de": "b"}, "de", {"tokenize": ["en", "de"]}),
    ],
)
def test_a_blank_response_is_a_bad_record(row, name, options):
    rows = [row, row | {name: ""}, row | {name: " \n"}]
    with pytest.raises(ValueError, match=f"Example 1: field '{name}' is blank"):
        infeed.load(rows, tokenizer="bytes", **options)
    with pytest.warns(UserWarning, match="Skipped 2"):
        assert len(infeed.load(rows, tokenizer="bytes", on_error="skip", **options)) == 1


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"instruction": "Age?", "input": "Ann", "output": "7"}, "Age?\n\nAnn"),
        ({"prompt": "Age?", "context": "Ann", "completion": "7"}, "Ann\n\nAge?"),
    ],
)
def test_a_chat_template_that_is_given_makes_a_chat_of_a_pair(row, asked, write):
    tokenizer, path = tokenizer_of("qwen2_5"), write("a.jsonl", [row | {"system": "Be brief."}])
    expected = written("qwen2_5", [{"role": "system", "content": "Be brief."}, user(asked), reply("7")])
    assert decoded(infeed.load(path, tokenizer=tokenizer)[0], tokenizer) != expected
    with pytest.raises(ValueError, match='chat_template="default"'):
        infeed.load(path, tokenizer=tokenizer, chat_template_kwargs={"enable_thinking": False})
    for template in ("default", tokenizer.chat_template):
        assert decoded(infeed.load(path, tokenizer=tokenizer, chat_template=template)[0], tokenizer) == expected
    with pytest.raises(ValueError, match=r"are for chats, but.*\['text'\]"):
        infeed.load(["a"], tokenizer=tokenizer, chat_template="default")
