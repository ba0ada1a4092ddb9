"""Which tokens of a chat are learnt, and that nothing of it is lost."""

import json

import numpy as np
import pyarrow as pa
import pytest
import transformers
from corpora import ARROW_SORTS_KEYS, OnDemand
from hypothesis import given
from hypothesis import strategies as st
from text.chatting import SCHEMA, TOOLS, calls, decoded, reply, result, tokenizer_of, user, written

import infeed
from infeed.parallel.processes import Processes
from infeed.text.hugging_face import open_tokenizer

TWO = [user("Tea?"), reply("Yes."), user("Milk?"), reply("No.")]
THINKING = [user("Tea?"), reply("Yes.", reasoning="Thirsty."), user("Milk?"), reply("No.", thinking="Sour.")]
SHOPPING = [user("Tea?"), calls({"thing": "tea"}), result("2.10"), reply("Two ten.")]
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\nBODY<|im_end|>\n{% endfor %}"
CHATML += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


@pytest.fixture(scope="module")
def smol():
    original = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return original, open_tokenizer(original)


PHRASES = ["", " ", "\n", "a", "Tea?", "<|im_end|>", "<|im_start|>assistant\n", "雪", '"', "zt00000qz", "zn00099qz"]
TEXTS = st.lists(st.sampled_from(PHRASES), max_size=4).map("".join)
MESSAGES = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "system"]), "content": TEXTS}).filter(
    lambda message: message["role"] != "assistant" or message["content"].strip()
)


@given(st.lists(MESSAGES, min_size=1, max_size=24), st.sampled_from(["", " | trim", " | tojson", " | upper"]))
def test_any_roles_in_any_order_with_any_texts_give_exactly_the_replies(chat, change):
    changed = {"": str, " | trim": str.strip, " | upper": str.upper}.get(
        change, lambda t: json.dumps(t, ensure_ascii=False)
    )
    if change == " | upper":  # Where a text and its place are both unknown, it must not spell the template's own.
        chat = [{**message, "content": message["content"].replace("<", "(")} for message in chat]
        if chat[0]["role"] == "assistant":  # Nor is there a prompt to go by.
            with pytest.raises(ValueError, match="message 0 cannot be located"):
                written("smollm2", chat[:1], chat_template=CHATML.replace("BODY", "{{ m.content | upper }}"))
            chat = [user("?"), *chat]
    turns = written("smollm2", chat, chat_template=CHATML.replace("BODY", "{{ m.content" + change + " }}"))[1]
    assert turns == [changed(m["content"]) + "<|im_end|>" for m in chat if m["role"] == "assistant"]


@given(st.lists(st.lists(MESSAGES, min_size=1, max_size=5), min_size=1, max_size=4))
def test_a_real_tokenizer_gives_the_ids_of_transformers_and_the_tokens_that_overlap_a_reply(smol, chats):
    original, opened = smol
    for chat, example in zip(chats, infeed.load([{"messages": c} for c in chats], tokenizer=opened), strict=True):
        expected = original(original.apply_chat_template(chat, tokenize=False), return_offsets_mapping=True)
        assert example["input_ids"].tolist() == expected["input_ids"]
        replies = [m["content"] + "<|im_end|>" for m in chat if m["role"] == "assistant"]
        for turn, said in zip(decoded(example, original)[1], replies, strict=True):
            assert turn == said or (turn == "\n" + said and said[0].isspace())


@pytest.mark.parametrize(
    ("name", "chat", "turns"),
    [
        ("gptoss", TWO[:2], ["<|channel|>final<|message|>Yes.<|return|>"]),
        ("glm4_7", TWO, ["</think>Yes.<|user|>", "</think>No.<|user|>"]),
        ("cohere2", TWO[:2], ["Yes.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("qwen3", THINKING[2:], ["<think>\nSour.\n</think>\n\nNo.<|im_end|>"]),
        ("olmo3_think", [user("Tea?"), reply("<think>Hm.</think>Yes.")], ["Hm.</think>Yes.<|endoftext|>"]),
        ("phi3_training", TWO, ["Yes.<|end|>\n", "No.<|end|>\n<|endoftext|>"]),
        ("smolvlm", TWO[:2], [" Yes.<end_of_utterance>"]),
        ("qwen2_5", [TWO[0], reply("Eh.", weight=0), *TWO[2:]], ["No.<|im_end|>"]),
        ("qwen2_5_training", [TWO[0], reply("Eh.", weight=0.0), *TWO[2:]], ["No.<|im_end|>\n"]),
        ("qwen2_5", {"prompt": TWO[:3], "completion": [TWO[3], *TWO[:2]]}, ["No.<|im_end|>", "Yes.<|im_end|>"]),
        ("llama3_1", [TWO[0], calls({"n": 1})], ['{"name": "price", "parameters": {"n": 1}}<|eot_id|>']),
    ],
)
def test_a_turn_runs_from_its_generation_prompt_through_its_stop(name, chat, turns):
    assert written(name, chat)[1] == turns


@pytest.mark.parametrize(
    ("name", "stop"), [("glm4moe", "<|observation|>"), ("gemma4", "<|tool_response>"), ("qwen3", "<|im_end|>")]
)
def test_parallel_calls_are_one_turn_in_a_long_chain_and_at_the_end(name, stop):
    step = [calls({"thing": f"tea{stop}\n"}, {"thing": "milk"}), result("2.10"), result("0.90", 1)]
    turns = written(name, [user("Tea?"), *step * 12, step[0]], TOOLS)[1]
    assert len(turns) == 13
    assert all(turn.endswith(stop) and "milk" in turn and "2.10" not in turn for turn in turns)


def test_a_template_that_acts_on_what_a_reply_says_is_followed():
    body = "{% if 'No' in m.content %}[refusal] {% endif %}{{ m.content }}{% if 'Y' in m.content %} :){% endif %}"
    turns = written("smollm2", TWO, chat_template=CHATML.replace("BODY", body))[1]
    assert turns == ["Yes. :)<|im_end|>", "[refusal] No.<|im_end|>"]


@pytest.mark.parametrize(
    "prompt", ["", "{% if add_generation_prompt %}[assistant {{ messages | length + 1 }}] {% endif %}"]
)
def test_a_header_that_numbers_the_turns_is_not_learnt(prompt):
    template = "{% for m in messages %}[{{ m.role }} {{ loop.index }}] {{ m.content }}<|im_end|>{% endfor %}" + prompt
    assert written("smollm2", TWO * 6, chat_template=template)[1] == ["Yes.<|im_end|>", "No.<|im_end|>"] * 6


def test_what_lies_between_a_turns_generation_blocks_is_not_learnt():
    body = "{% generation %}{{ m.content }}{% endgeneration %} given {% generation %}end{% endgeneration %}"
    assert written("smollm2", TWO[1:2], chat_template=CHATML.replace("BODY", body))[1] == ["Yes.", "end"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "deepseekv3_v5", "gptoss"])
def test_every_spelling_of_calls_and_tools_gives_the_same_example(name):
    arguments = json.dumps({"thing": "tea"})
    flat = {"name": "price", "arguments": arguments}
    shared = [("human", "Tea?"), ("function_call", json.dumps(flat)), ("observation", "2.10"), ("gpt", "Two ten.")]
    rows = [
        {"messages": [SHOPPING[0], calls(arguments), *SHOPPING[2:]], "tools": [SCHEMA]},
        {"messages": [SHOPPING[0], reply(None, tool_calls=np.array([flat])), *SHOPPING[2:]], "tools": np.array(TOOLS)},
        {"messages": [SHOPPING[0], reply(None, function_call=flat), *SHOPPING[2:]], "tools": json.dumps(TOOLS)},
        {"conversations": [{"from": role, "value": value} for role, value in shared], "tools": json.dumps([SCHEMA])},
    ]
    renamed = {"function_call": "tool_call", "observation": "tool_response"}
    rows += [
        {"messages": [{"role": renamed.get(role, role), "content": said} for role, said in shared], "tools": TOOLS}
    ]
    rows += [{"messages": SHOPPING, "tools": TOOLS}, {"messages": SHOPPING, "functions": [SCHEMA]}]
    if name == "deepseekv3_v5":  # It writes calls, but no tools.
        rows = [row | {"tools": None, "functions": None} for row in rows]
    assert [written(name, row) for row in rows] == [written(name, rows[-2])] * len(rows)


def test_arrows_nulls_are_dropped_wherever_its_rows_go_and_a_users_own_are_kept():
    other = {**SCHEMA, "parameters": {"type": "object", "properties": {"n": {"type": "integer", "default": 1}}}}
    rows = [{"messages": SHOPPING, "tools": [SCHEMA]}, {"messages": [user("?"), calls({"n": 2})], "tools": [other]}]
    rows = json.loads(json.dumps(rows, sort_keys=ARROW_SORTS_KEYS))
    table, tokenizer = pa.Table.from_pylist(rows), tokenizer_of("qwen2_5")
    assert len({infeed.load(data, tokenizer=tokenizer).fingerprint for data in (rows, table, table.to_pylist())}) == 1
    chat = [user("?"), calls({"thing": None})]
    for data in ([{"messages": chat}], pa.table({"messages": [json.dumps(chat)]})):
        assert '{"thing": null}' in decoded(infeed.load(data, tokenizer=tokenizer)[0], tokenizer)[1][0]


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("qwen3", {"messages": [{"role": "critic", "content": "Hm."}, *TWO]}, "lose message 0, whose role is 'critic'"),
        ("smollm2", {"messages": SHOPPING}, "lose a tool call of message 1"),
        ("gptoss", {"messages": [user("?"), calls({"n": 1}, {"n": 2})]}, "lose a tool call of message 1"),
        ("glm4moe", {"messages": [user([{"type": "table"}, "What?"]), TWO[1]]}, "lose the 'table' part of message 0"),
        ("qwen2_5", {"messages": [user([{"type": "text", "words": "What?"}])]}, "needs its words in 'text'"),
        ("qwen2_5", {"messages": [user("?"), reply("!", weight=0.5)]}, "message 1 has the weight 0.5"),
        ("qwen2_5", {"messages": [user("?"), reply("", tool_calls=[{}])]}, "needs 'name' and 'arguments'"),
        ("qwen2_5", {"messages": TWO, "tools": "hammer"}, "not a list of JSON schemas"),
        ("qwen2_5", {"messages": TWO, "chat_template_kwargs": [1]}, "not a dict of variables"),
    ],
)
def test_what_would_be_lost_is_refused_by_example(name, row, message):
    with pytest.raises(ValueError, match=f"Example 1, field 'messages'.*{message}"):
        infeed.load([{"messages": TWO}, row], tokenizer=tokenizer_of(name))


def test_a_system_field_is_kept_beside_another_system_message():
    row = {"messages": [{"role": "system", "content": "Be brief."}, *TWO], "system": "Be kind."}
    assert written("smollm2", row)[0].count("Be ") == 2
    assert written("smollm2", {**row, "system": "Be brief."})[0].count("Be ") == 1


def test_variables_come_from_the_option_then_the_row_and_the_day_is_fixed(write):
    path = write("a.jsonl", [{"messages": TWO}, {"messages": TWO, "chat_template_kwargs": {"reasoning_effort": "low"}}])
    tokenizer = tokenizer_of("gptoss")
    for variables, day in [({}, "2024-07-26"), ({"today": "2030-01-02"}, "2030-01-02")]:
        data = infeed.load(path, tokenizer=tokenizer, chat_template_kwargs={"reasoning_effort": "high", **variables})
        for example, effort in zip(data, ["high", "low"], strict=True):
            assert f"Current date: {day}\n\nReasoning: {effort}" in decoded(example, tokenizer)[0]


@pytest.mark.parametrize(
    "source", ["{{ namespace(__html__=1) }}", "{{ dict.clear(messages[0]) }}", "{{ ''.__class__.x }}"]
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(ValueError, match="template fails"):
        written("smollm2", TWO, chat_template=CHATML.replace("BODY", "{{ m.content }}" + source))


@pytest.mark.filterwarnings("error")
def test_each_turn_learns_all_reasoning_and_repeats_the_other_fields(write):
    chats = [THINKING, TWO[:1], [TWO[0], reply("Eh.", weight=0), *THINKING[2:]]]
    rows, tokenizer = [{"n": n, "messages": chat} for n, chat in enumerate(chats)], tokenizer_of("qwen3")
    first, second = (f"<think>\n{a}\n</think>\n\n{b}<|im_end|>" for a, b in [("Thirsty.", "Yes."), ("Sour.", "No.")])
    for given_as in (rows, OnDemand(rows), pa.Table.from_pylist(rows), write("a.jsonl", rows)):
        data = infeed.load(given_as, tokenizer=tokenizer, each_turn=True)
        assert [(e["n"], decoded(e, tokenizer)[1]) for e in data] == [
            (0, [first]),
            (0, [second]),
            (1, []),
            (2, [second]),
        ]
    sized = infeed.load(OnDemand(rows), tokenizer=tokenizer, each_turn=True, sizes={"frames": [5, 6, 7]})
    assert sized.sizes[:, sized.dims.index("frames")].tolist() == [5, 5, 6, 7]


def test_processes_and_the_cache_give_the_same_examples_and_errors(write, monkeypatch):
    rows = [{"messages": [user(str(n)), *TWO[1:]]} for n in range(40)]
    tokenizer, submit, tasks = tokenizer_of("qwen3"), Processes.submit, []
    monkeypatch.setattr("infeed.readers.objects._ROWS", 3)
    expected = infeed.load(rows, tokenizer=tokenizer).fingerprint

    monkeypatch.setattr("infeed.text.chats._PARTS_FOR_PROCESSES", 14)
    monkeypatch.setattr(Processes, "submit", lambda self, task: tasks.append(task) or submit(self, task))
    infeed.load(rows[:-1], tokenizer=tokenizer)
    assert not tasks
    assert infeed.load(rows, tokenizer=tokenizer).fingerprint == expected
    assert len(tasks) == 14
    with pytest.raises(ValueError, match="Example 40, field 'messages': message 1 has reasoning"):
        infeed.load([*rows, {"messages": THINKING}], tokenizer=tokenizer)

    path = write("a.jsonl", rows)
    assert [infeed.load(path, tokenizer=tokenizer).fingerprint for _ in range(2)] == [expected] * 2
