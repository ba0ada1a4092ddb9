"""Every template that trl ships, against Transformers' text and against its twin with generation markers."""

import re
from datetime import datetime

import pytest
import transformers
from text.chatting import SCHEMA, SHIPPED, TOOLS, calls, decoded, reply, result, source_of, tokenizer_of, user
from transformers.utils.chat_template_utils import render_jinja_template

import infeed
from infeed.text.hugging_face import open_tokenizer

NAMES = sorted(path.stem for path in SHIPPED.glob("*.jinja") if not path.stem.endswith("_training"))
LENIENT = {"chat_template_kwargs": {"drop_reasoning": True}}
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
if transformers.__version__ < "5":  # It drops reasoning that a template has another name for, so it is no oracle.
    del CHATS["reasoning"]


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


def said(text):
    return re.findall(r"SAY\d", text)


@pytest.mark.parametrize("name", NAMES)
def test_replies_and_nothing_else_are_learnt_as_the_twin_has_them_unless_a_rule_says_why_not(name):
    tokenizer = open_tokenizer(tokenizer_of(name))
    twin = source_of(f"{name}_training") if (SHIPPED / f"{name}_training.jinja").exists() else None

    def loaded(row, template):
        data = infeed.load([row], tokenizer=tokenizer, chat_template=template, eos=False, **LENIENT)
        return decoded(data[0], tokenizer_of(name))

    def ours(row, template=None):
        text, turns = loaded(row, template)
        assert len(turns) == 2
        assert "ASK" not in "".join(turns)
        assert said("".join(turns)) == said(text)
        return text, bare("".join(turns))

    for kind, chat in CHATS.items():
        row = {"messages": chat, "tools": TOOLS if kind == "tool" else None}
        expected = by_transformers(name, source_of(name), row)
        if expected and row["tools"] and SCHEMA["description"] not in expected[0]:
            with pytest.raises(ValueError, match="would lose the 'tools'"):
                ours(row)
            expected = by_transformers(name, source_of(name), row := row | {"tools": None})
        try:
            text, learnt = ours(row)
        except ValueError as error:
            if expected is None and kind == "tool" and re.search("chat template (would lose|fails)", str(error)):
                continue
            raise
        assert expected is None or text in (expected[0], expected[0] + "<|user|>")
        if not twin or not (marked := by_transformers(name, twin, row)):
            continue
        followed = loaded(row, twin)
        assert (followed[0], "".join(followed[1])) == marked
        if (theirs := bare(marked[1])) == learnt:
            continue
        if "endgeneration" in source_of(name):  # The template has tags of its own, which the twin moves.
            assert learnt == bare(expected[1])
        elif said(theirs) != said(marked[0]):  # The twin writes some of a reply, and never learns it.
            assert set(said(learnt)) > set(said(theirs))
        elif marked[0] != text and ours(row, without_markers(twin))[1] == theirs:
            pass  # The twin writes another text, of which we would learn the same.
        else:  # The twin never learns a tag that the model must write, since no generation prompt gives it.
            prompt = tokenizer_of(name).apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
            assert "</think>" not in prompt
            assert learnt.replace("</think>", "") == theirs.replace("</think>", "")
