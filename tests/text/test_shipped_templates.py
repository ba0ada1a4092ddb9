"""Every template that trl ships, against Transformers' text and against its twin with generation markers."""

import re
from datetime import datetime

import pytest
from text.chatting import SHIPPED, TOOLS, calls, decoded, reply, result, source_of, tokenizer_of, user
from transformers.utils.chat_template_utils import render_jinja_template

import infeed
from infeed.text.hugging_face import open_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*example.s. (have|list)")

NAMES = sorted(path.stem for path in SHIPPED.glob("*.jinja") if not path.stem.endswith("_training"))
# Twins that write another text than their templates. Our targets for that text must still be the twin's.
OTHER_TEXT = {
    *("qwen3", "qwen3_v2", "qwen3_instruct_2507_v2", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_6"),
    *("olmo3_instruct", "olmo3_instruct_v2", "olmo3_instruct_v3"),
    *("deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3", "deepseekv3_v2", "deepseekv3_v5", "deepseekv3_v6"),
}
# Twins that mark other targets, which we do not follow.
OTHER_TARGETS = {
    "deepseekv3_v3",  # learns an empty turn in place of a call
    "qwen3_5_nothink",  # writes the reasoning, and never learns it
    *("deepseekv4_1_flash", "deepseekv4_1_flash_1017"),  # never learn the `</think>` that opens an earlier turn
    *("laguna", "laguna_v2", "laguna_v3", "laguna_v4"),  # move the generation tags that the template has itself
}
CHATS = {
    "plain": [user("ASK1"), reply("SAY1"), user("ASK2"), reply("SAY2")],
    "tool": [user("ASK1"), calls({"thing": 'SAY1 "tea"'}), result("ASK2"), reply("SAY2")],
    "reasoning": [
        user("ASK1"),
        reply("SAY1", reasoning_content="SAY3"),
        user("ASK2"),
        reply("SAY2", reasoning_content="SAY4"),
    ],
}


def by_transformers(name, source, row):
    """The text and the marked runs, or None if the template cannot write all of the chat."""
    in_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in row["messages"]]
    for chat in (row["messages"], in_parts):
        try:
            (text,), spans = render_jinja_template(
                [chat],
                row["tools"],
                chat_template=source,
                return_assistant_tokens_mask="endgeneration" in source,
                strftime_now=datetime(2024, 7, 26).strftime,
                **tokenizer_of(name).special_tokens_map,
            )
        except Exception:
            continue
        if all(word in text for word in ("ASK1", "ASK2", "SAY1", "SAY2")):
            marked = {at for start, end in (spans or [[]])[0] for at in range(start, end)}
            return text, "".join(char for at, char in enumerate(text) if at in marked)
    return None


def without_markers(source):
    return re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)


def bare(text):
    """Twins often learn the newline after the token that stops a turn."""
    return re.sub(r"\s", "", text)


@pytest.mark.parametrize("name", NAMES)
def test_replies_and_nothing_else_are_learnt_as_the_twin_has_them_but_for_known_differences(name):
    tokenizer = open_tokenizer(tokenizer_of(name))
    twin = source_of(f"{name}_training") if (SHIPPED / f"{name}_training.jinja").exists() else None

    def ours(row, template=None):
        text, turns = decoded(infeed.load([row], tokenizer=tokenizer, chat_template=template)[0], tokenizer_of(name))
        assert len(turns) == 2
        assert "ASK" not in "".join(turns)
        assert re.findall(r"SAY\d", "".join(turns)) == re.findall(r"SAY\d", text)
        return text, bare("".join(turns))

    for kind, chat in CHATS.items():
        row = {"messages": chat, "tools": TOOLS if kind == "tool" else None}
        expected = by_transformers(name, source_of(name), row)
        try:
            text, learnt = ours(row)
        except ValueError as error:
            if (
                expected is None
                and kind == "tool"
                and re.search("Example 0.*chat template (would lose|fails)", str(error))
            ):
                continue
            raise
        assert expected is None or text in (expected[0], expected[0] + "<|user|>")
        if not twin or not (marked := by_transformers(name, twin, row)):
            continue
        followed = decoded(infeed.load([row], tokenizer=tokenizer, chat_template=twin)[0], tokenizer_of(name))
        assert (followed[0], "".join(followed[1])) == marked
        if bare(marked[1]) != learnt:
            assert name in OTHER_TEXT | OTHER_TARGETS, (kind, learnt, marked[1])
            if name in OTHER_TEXT:
                assert ours(row, without_markers(twin))[1] == bare(marked[1])
