"""What the integrations use of a framework's private names: one module for each framework, and nothing elsewhere.

Each module states the oldest version that has those names, which it demands, and the newest that was tested.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

from packaging.version import Version

Method: TypeAlias = Callable[..., Any]


def require(framework: ModuleType, oldest: str, what: str) -> None:
    """Raise unless `framework` is at least of the version `oldest`, which `what` needs."""
    name, found = framework.__name__, framework.__version__
    if Version(found).release < Version(oldest).release:
        raise ImportError(
            f"{what} needs {name} {oldest} or later, and this is {found}. Upgrade it: pip install '{name}>={oldest}'."
        )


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
