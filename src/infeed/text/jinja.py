"""A chat template in Jinja's sandbox, set up as Transformers does it.

Transformers' own function is not called, since importing it takes seconds in each worker process. No other file uses
Jinja. This one is written for Jinja 3.1.6 to 3.1.x, and the one undocumented name in it is `jinja2.utils.Namespace`.
"""

import json
from datetime import datetime
from types import SimpleNamespace
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from infeed.text.extras import bad_part
from infeed.text.messages import REASONING, Chat, Message, Variables

_TODAY = "2024-07-26"  # the day that Llama's templates name when they cannot ask


class _Generation(Extension):
    """`{% generation %}` and its end write the two values of the variable `generation_marks`."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        marks = (nodes.Getitem(nodes.Name("generation_marks", "load"), nodes.Const(i), "load") for i in (0, 1))
        opening, closing = (nodes.Output([mark]) for mark in marks)
        return [opening, nodes.Scope(body), closing]


class _Namespace(Namespace):
    """Python looks some underscore names up on an object, so a template may not set any."""

    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            _refuse(f"a namespace cannot hold {name!r}")
        Namespace.__setitem__(self, name, value)


class _Dict(SimpleNamespace):
    """Makes dicts, but is not their class, whose unbound methods could change one."""

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **more: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, **more)


def _texts(roots: Any) -> frozenset[str]:
    found = (node for root in roots for node in (root, *root.find_all(nodes.Const)) if isinstance(node, nodes.Const))
    return frozenset(node.value for node in found if isinstance(node.value, str))


def _aliased(message: Message) -> Message:
    """Templates read reasoning under either of two keys, and Transformers fills in both."""
    if len(message) > 2 and (key := next((key for key in REASONING if key in message), None)):
        return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


class JinjaTemplate:
    """A chat template that gives the same text on any day.

    Attributes:
        sought: The texts that it compares with or looks for.
        marks_targets: Whether it has `{% generation %}` tags.
    """

    def __init__(self, source: str) -> None:
        extensions: list[type[Extension]] = [_Generation, loopcontrols]
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        jinja.filters["tojson"] = _to_json
        jinja.globals |= {"raise_exception": _refuse, "namespace": _Namespace, "dict": _Dict(fromkeys=dict.fromkeys)}
        try:
            tree = jinja.parse(source)
            methods = [call for call in tree.find_all(nodes.Call) if isinstance(call.node, nodes.Getattr)]
            tests = [*tree.find_all(nodes.Compare), *(argument for call in methods for argument in call.args[:1])]
            self.sought = _texts(tests)
            self.marks_targets = any(name.name == "generation_marks" for name in tree.find_all(nodes.Name))
            self._compiled = jinja.from_string(tree)  # This changes the tree, so it comes last.
        except Exception as error:
            raise ValueError(f"The chat template fails ({error}). Mend it.") from error

    def render(self, chat: Chat, tools: Any, variables: Variables, prompt: bool = False, marks: str = "") -> str:
        """The text, with the generation prompt if `prompt`. Two `marks` may stand for the generation tags."""

        def strftime_now(form: str) -> str:
            return datetime.fromisoformat(variables.get("today", _TODAY)).strftime(form)

        ours = {"messages": list(map(_aliased, chat)), "tools": tools, "add_generation_prompt": prompt}
        ours |= {"generation_marks": marks or ("", ""), "strftime_now": strftime_now}
        try:
            return self._compiled.render({"documents": None, **variables, **ours})
        except Exception as error:  # A template is a program, and can raise anything.
            kind = "the chat template fails"
            raise bad_part(kind, f"{kind} ({error})", "Mend the example or the template.") from error
