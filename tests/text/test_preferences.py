import json

import pyarrow as pa
import pytest
from text.chatting import reply, tokenizer_of, user

import infeed

ASKED = [user("Hi"), reply("Hello"), user("Sky?")]
BLUE, GREEN = reply("Blue."), reply("Green.")
EXPLICIT = {"prompt": ASKED, "chosen": [BLUE], "rejected": [GREEN]}
WHOLE = {"chosen": [*ASKED, BLUE], "rejected": [*ASKED, GREEN]}


def parts(example, tokenizer):
    """The prompt and the two answers."""
    chosen, rejected, start = example["chosen_ids"], example["rejected_ids"], int(example["prompt_length"])
    assert chosen[:start].tolist() == rejected[:start].tolist()
    return [tokenizer.decode(ids.tolist()) for ids in (chosen[:start], chosen[start:], rejected[start:])]


@pytest.mark.parametrize(
    "row",
    [
        EXPLICIT,
        WHOLE,
        WHOLE | {"prompt": "Sky?"},
        WHOLE | {"prompt": ASKED},
        WHOLE | {"prompt": ASKED[2:]},
        WHOLE | {"prompt": "Human: Hi\nAssistant: Hello\nHuman: Sky?\nAssistant:"},
        WHOLE | {"question": "Sky?"},
        {"prompt": ASKED, "chosen": [ASKED[2], BLUE], "rejected": [{"from": "human", "value": "Sky?"}, GREEN]},
        {"conversations": ASKED, "chosen": {"from": "gpt", "value": "Blue."}, "rejected": GREEN},
        {"messages": ASKED, "chosen": "Blue.", "rejected": "Green."},
        {"instruction": "Sky?", "history": [["Hi", "Hello"]], "chosen": [BLUE], "rejected": [GREEN]},
        {"prompt": ASKED, "chosen": "Blue.", "rejected": GREEN},
        {name: json.dumps(value) for name, value in EXPLICIT.items()},
    ],
)
def test_every_spelling_of_two_chats_gives_the_same_sides(row, write):
    tokenizer = tokenizer_of("qwen2_5")
    prompt = tokenizer.apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True)
    for data in ([row], write("pairs.jsonl", [row])):
        source = infeed.load(data, tokenizer=tokenizer)
        assert source.dims == ("chosen_ids", "rejected_ids")
        assert parts(source[0], tokenizer) == [prompt, "Blue.<|im_end|>\n", "Green.<|im_end|>\n"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "It is", "chosen": " blue", "rejected": " green<|im_end|>"},
        {"chosen": "It is blue", "rejected": "It is green", "source": "our raters"},
    ],
)
def test_each_answer_in_text_ends_with_one_end_token(row):
    tokenizer = tokenizer_of("qwen2_5")
    for data in ([row], pa.Table.from_pylist([row])):
        found = parts(infeed.load(data, tokenizer=tokenizer)[0], tokenizer)
        assert found == ["It is", " blue<|im_end|>", " green<|im_end|>"]


def test_an_answer_in_json_stays_text():
    example = infeed.load([{"prompt": "", "chosen": '{"role": "admin"}', "rejected": "[]"}], tokenizer="bytes")[0]
    assert bytes(example["chosen_ids"].tolist()) == b'{"role": "admin"}'


def test_data_of_another_kind_keeps_it():
    assert infeed.load([WHOLE | {"messages": ASKED[:2]}], tokenizer="bytes").dims == ("input_ids",)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"task": "Sky?", "chosen": "Blue", "rejected": "Green"}, "0 has no 'prompt'.*columns="),
        ({"task": "Sky?", "chosen": "It is blue", "rejected": "It is red"}, "columns={'prompt': 'task'"),
        ({"prompt": "Sky?", "chosen": [ASKED[2], BLUE], "rejected": [GREEN]}, "'chosen': it begins with the prompt"),
        ({"chosen": [BLUE], "rejected": [GREEN]}, "0 has no 'prompt'"),
        (WHOLE | {"rejected": None}, "0: field 'rejected' is null"),
        (EXPLICIT | {"rejected": [user("Well?")]}, "0, field 'rejected': it has no reply"),
        ({"prompt": "Sky?", "chosen": "Blue", "rejected": None}, "field 'rejected' is null"),
    ],
)
def test_a_faulty_pair_is_named(row, message):
    with pytest.raises(ValueError, match=message):
        infeed.load([row], tokenizer="bytes")


def test_a_prompt_that_the_chats_do_not_hold_is_not_dropped_in_silence():
    for prompt in ("Grass?", [user("Grass?")]):
        with pytest.raises(ValueError, match=r"'prompt' is not the prompt.*columns=\['chosen', 'rejected'\]"):
            infeed.load([row := WHOLE | {"prompt": prompt}], tokenizer="bytes")
        assert len(infeed.load([row], tokenizer="bytes", columns=["chosen", "rejected"])) == 1


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "Sky?"}, "Sky?\n\n"),
        ({"instruction": "Colour?", "input": "Sky", "system": "Be brief."}, "Be brief.\n\nColour?\n\nSky\n\n"),
        ({"input": "Sky?", "id": "7"}, "Sky?\n\n"),
        ({"prompt": "Sky? ", "context": "Noon.", "question": "Sky?"}, "Noon.\n\nSky? "),
        ({"prompt": "I"}, "I"),
    ],
)
def test_a_question_comes_before_answers_that_begin_alike(row, prompt, write):
    rows, tokenizer = [row | {"chosen": "It is blue", "rejected": "It is green"}], tokenizer_of("qwen2_5")
    for data in (rows, write("a.jsonl", rows)):
        found = parts(infeed.load(data, tokenizer=tokenizer, eos=False)[0], tokenizer)
        assert found == [prompt, "It is blue", "It is green"]


@pytest.mark.parametrize("name", ["prompt", "question"])
@pytest.mark.parametrize("opening", ["Sky?", "Human: Sky?\nAssistant:"])
def test_a_prompt_that_both_texts_repeat_comes_once(name, opening):
    row, tokenizer = {name: "Sky?", "chosen": f"{opening} Blue", "rejected": f"{opening} Red"}, tokenizer_of("qwen2_5")
    assert parts(infeed.load([row], tokenizer=tokenizer, eos=False)[0], tokenizer) == [opening, " Blue", " Red"]


def test_a_chat_template_that_is_given_makes_chats_of_texts():
    tokenizer, row = tokenizer_of("qwen2_5"), {"question": "Sky?", "chosen": "Blue.", "rejected": "Green."}
    prompt = tokenizer.apply_chat_template(ASKED[2:], tokenize=False, add_generation_prompt=True)
    repeating = row | {"chosen": "Sky? Blue.", "rejected": "Sky? Green."}
    for example in infeed.load([row, repeating], tokenizer=tokenizer, chat_template="default"):
        assert parts(example, tokenizer) == [prompt, "Blue.<|im_end|>\n", "Green.<|im_end|>\n"]
