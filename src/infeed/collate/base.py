"""What a collate is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, ClassVar, TypeAlias

from infeed.arrays.types import Ints
from infeed.collate.block import Block
from infeed.planning.policy import Policy
from infeed.sources.source import Source

Item: TypeAlias = dict[str, Any]


class Collate(ABC):
    """Turns pieces of examples into the arrays that a model takes."""

    _apart: ClassVar[tuple[str, ...]] = ()  # fields that do not join `input_ids`, when the Loader opens the data

    def _planning(self, policy: Policy, source: Source) -> Policy:
        """The policy to plan with, in place of the user's. Raises if the two cannot work with this collate."""
        return policy

    def _output_ids(self, ids: Ints, shards: int, stacked: bool) -> Ints:
        """Arrange the `ids` of an item of so many shards as a model's outputs for its examples are arranged."""
        return ids

    @abstractmethod
    def _collate(self, block: Block) -> list[Item]:
        """The items of `block`. An array's first axis runs through the item's shards, which have equal shares of it."""


def as_items(arrays: Mapping[str, Sequence[Any]]) -> list[Item]:
    """Turn each key's values for all the items into each item's values for all the keys."""
    items = list(map(dict.copy, repeat(dict.fromkeys(arrays), len(next(iter(arrays.values()))))))  # each at full size
    for key, values in arrays.items():
        for item, value in zip(items, values, strict=True):
            item[key] = value
    return items
