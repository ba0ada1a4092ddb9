"""What the integrations use of a framework's private names: one module for each framework, and nothing elsewhere.

Each module states the oldest version that has those names, which it demands, and the newest that was tested.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

Method: TypeAlias = Callable[..., Any]


def wrap(target: Any, **wrappers: Method) -> None:
    """Replace methods of this one object. Each wrapper gets the method that it replaces as its first argument."""
    for name, wrapper in wrappers.items():
        setattr(target, name, partial(wrapper, getattr(target, name)))


@contextmanager
def setting(target: Any, **values: Any) -> Iterator[None]:
    """Give attributes these values for a while."""
    before = {name: getattr(target, name) for name in values}
    try:
        for name, value in values.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)
