"""The errors of all packages: for one bad example, with its parts as data, and for a library that is too old."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Self, TypeAlias

from packaging.version import Version

Place: TypeAlias = Callable[[int], str]  # names the example with an index, for a message


def example_number(index: int) -> str:
    return f"Example {index}"


class BadExample(ValueError):
    """A fault of one example or record, which leaving it out would mend. Only these can be skipped.

    Args:
        place: What the user calls it, such as `"Example 3"` or `"train.jsonl, line 7"`.
        kind: A few words that are the same for all examples with this fault. Reports count examples by it.
        cause: What is wrong with this one, as a clause without a full stop.
        remedy: What to do about it, in whole sentences.
        index: Its position among the examples that the raising code was given, if it has one.
        joint: What stands between the place and the cause. `" "` suits a cause that starts with a verb.
    """

    def __init__(
        self, place: str, kind: str, cause: str, remedy: str = "", index: int | None = None, joint: str = ": "
    ) -> None:
        self.place, self.kind, self.cause, self.remedy = place, kind, cause, remedy
        self.index, self._joint = index, joint
        super().__init__(f"{place}{joint}{self.explanation}")

    @property
    def explanation(self) -> str:
        """The message without its place."""
        return f"{self.cause}. {self.remedy}".rstrip()

    def at(self, place: str, index: int | None = None) -> Self:
        """The same fault, for a caller that knows the example by another name."""
        return type(self)(place, self.kind, self.cause, self.remedy, index, self._joint)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.place, self.kind, self.cause, self.remedy, self.index, self._joint), vars(self)


@contextmanager
def naming(place: Place) -> Iterator[None]:
    """Make a BadExample from the block name its example as `place` does."""
    try:
        yield
    except BadExample as error:
        if error.index is None:
            raise
        renamed = error.at(place(error.index), error.index)
        raise renamed.with_traceback(error.__traceback__) from error.__cause__


def require(framework: ModuleType, oldest: str, what: str) -> None:
    """Raise unless `framework` is at least of the version `oldest`, which `what` needs."""
    name, found = framework.__name__, framework.__version__
    if Version(found).release < Version(oldest).release:
        raise ImportError(
            f"{what} needs {name} {oldest} or later, and this is {found}. Upgrade it: pip install '{name}>={oldest}'."
        )
