"""Arithmetic on named arrays, written as text: `duration * 16000`. It is parsed, and never run as code."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

_LONGEST = 200
_NAME = re.compile(r"\b[^\W\d]\w*(?:\.\w+)*")
_OPERATORS: dict[type, np.ufunc] = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide}


def evaluate(text: str, value_of: Callable[[str], Any]) -> Any:
    """`text` has names, which may have dots, numbers, `+ - * /` and brackets."""
    names = iter(_NAME.findall(text))

    def value(node: ast.expr | None) -> Any:
        match node:
            case ast.Name():
                return value_of(next(names))
            case ast.Constant(value=int(number) | float(number)):
                return float(number)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                with np.errstate(all="ignore"):  # What is not finite is refused later, with its example.
                    return _OPERATORS[type(operator)](value(left), value(right), dtype=np.float64)
        raise ValueError(
            f"{text!r:.80} is no field and no formula. A formula has fields, numbers, + - * / and brackets, as in "
            f"'duration * 16000', and at most {_LONGEST} characters."
        )

    tree = None
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(_NAME.sub("x", text).strip(), mode="eval").body if len(text) <= _LONGEST else None
    return value(tree)
