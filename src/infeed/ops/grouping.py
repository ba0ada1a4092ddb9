"""The one way in which a stream is gathered into batches."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Group:
    """The examples of one batch, and their positions in the stream for errors to quote."""

    key: Any
    size: int  # when full
    examples: list[Any] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)

    @property
    def full(self) -> bool:
        return len(self.examples) == self.size

    def name(self, i: int) -> str:
        return f"example {self.positions[i]}"


def groups(keyed: Iterable[tuple[Any, Any]], sizes: Mapping[Any, int]) -> Iterator[Group]:
    """Gather `(key, example)` by key. A group is given as it fills, and the leftovers in the order of `sizes`."""
    waiting = {key: Group(key, size) for key, size in sizes.items()}
    for position, (key, example) in enumerate(keyed):
        if key not in waiting:
            raise KeyError(f"Example {position} has the key {key!r}. Give it a batch size, as {list(sizes)} have.")
        group = waiting[key]
        group.examples.append(example)
        group.positions.append(position)
        if group.full:
            waiting[key] = Group(key, group.size)
            yield group
    yield from (group for group in waiting.values() if group.examples)


def chunks(examples: Iterable[Any], size: int) -> Iterator[Group]:
    """Consecutive groups of `size` examples; the last may be short."""
    return groups(((None, example) for example in examples), {None: size})
