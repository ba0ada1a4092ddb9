"""A chat template, as a function that gives the same text on any day."""

from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

from infeed.text.chats.messages import REASONING, Chat, Message, bad_chat

OPENS, CLOSES = "\U0010fffc", "\U0010fffd"  # private characters, which stand for the ends of a generation block

_TODAY = "2024-07-26"  # the day that Llama's templates name when they cannot ask


class Template:
    """Without a `source`, each message is its role, a colon and a space, its content, and a newline."""

    def __init__(self, source: str | None) -> None:
        self.sought: frozenset[str] = frozenset()  # the texts that it compares with or looks for
        self._compiled, self.has_blocks = None, True
        if source is None:
            return
        try:
            from infeed.text.chats.sandbox import compiled

            self._compiled, self.sought, self.has_blocks = compiled(source)
        except ImportError:
            raise ImportError("A chat template needs jinja2: pip install 'infeed[text]'.") from None
        except Exception as error:
            raise ValueError(f"The chat template fails ({error}). Mend it.") from error

    def render(
        self, chat: Chat, tools: Any, variables: Mapping[str, Any], prompt: bool = False, marked: bool = False
    ) -> str:
        """Ends with the generation prompt if `prompt`. If `marked`, each generation block is in OPENS and CLOSES."""
        marks = (OPENS, CLOSES) if marked else ("", "")
        if self._compiled is None:
            return "".join(_line(message, marks) for message in chat) + "assistant: " * prompt

        def strftime_now(form: str) -> str:
            return datetime.fromisoformat(variables.get("today", _TODAY)).strftime(form)

        ours = {"messages": list(map(_aliased, chat)), "tools": tools, "add_generation_prompt": prompt}
        try:
            return self._compiled.render(
                {"documents": None, **variables, **ours, "generation_marks": marks, "strftime_now": strftime_now}
            )
        except Exception as error:  # A template is a program, and can raise anything.
            cause = f"the chat template fails ({error})"
            raise bad_chat("the chat template fails", cause, "Mend the example or the template.") from error


template_for = lru_cache(maxsize=8)(Template)


def _line(message: Message, marks: tuple[str, str]) -> str:
    opens, closes = marks if message["role"] == "assistant" else ("", "")
    return f"{message['role']}: {opens}{message['content'] or ''}\n{closes}"


def _aliased(message: Message) -> Message:
    """Templates read reasoning under either of two keys, and Transformers fills in both."""
    if len(message) > 2 and (key := next((key for key in REASONING if key in message), None)):
        return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message
