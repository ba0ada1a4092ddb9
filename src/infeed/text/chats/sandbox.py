"""Jinja as Transformers sets it up for chat templates, without the seconds that importing Transformers takes."""

import json
from types import SimpleNamespace
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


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


def compiled(source: str) -> tuple[Template, frozenset[str], bool]:
    """The template, the texts that it compares with or looks for, and whether it has generation blocks."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    jinja.filters["tojson"] = _to_json
    jinja.globals |= {"raise_exception": _refuse, "namespace": _Namespace, "dict": _Dict(fromkeys=dict.fromkeys)}
    tree = jinja.parse(source)
    methods = [call for call in tree.find_all(nodes.Call) if isinstance(call.node, nodes.Getattr)]
    tests = [*tree.find_all(nodes.Compare), *(argument for call in methods for argument in call.args[:1])]
    has_blocks = any(name.name == "generation_marks" for name in tree.find_all(nodes.Name))
    sought = _texts(tests)  # Compiling changes the tree.
    return jinja.from_string(tree), sought, has_blocks
