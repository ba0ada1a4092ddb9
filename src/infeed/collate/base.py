"""What a collate is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from infeed.collate.block import Block
from infeed.planning.policy import Policy
from infeed.sources.source import Source

Item: TypeAlias = dict[str, Any]


class Collate(ABC):
    """Turns pieces of examples into the arrays that a model takes."""

    def _planning(self, policy: Policy, source: Source) -> Policy:
        """The policy to plan with, in place of the user's. Raises if the two cannot work with this collate."""
        return policy

    @abstractmethod
    def _collate(self, block: Block) -> list[Item]:
        """The items of `block`. An array's first axis runs through the item's shards, which have equal shares of it."""


def as_items(arrays: Mapping[str, Sequence[Any]]) -> list[Item]:
    """Turn each key's values for all the items into each item's values for all the keys."""
    keys = list(arrays)
    return [dict(zip(keys, values, strict=True)) for values in zip(*arrays.values(), strict=True)]
