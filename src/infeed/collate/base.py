"""What a collate is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, ClassVar, TypeAlias

from infeed.arrays.types import Array, Ints
from infeed.collate.block import Block
from infeed.planning.policy import Policy
from infeed.sources.source import Source

Batch: TypeAlias = dict[str, Any]
Batches: TypeAlias = Mapping[str, Sequence[Any]]  # for each key, its value in each item of a block


class Collate(ABC):
    """Turns pieces of examples into the arrays that a model takes. Subclass it, and define `collate`."""

    apart: ClassVar[tuple[str, ...]] = ()
    """Fields such as `labels` that need not be as long as `input_ids`."""

    @abstractmethod
    def collate(self, block: Block) -> Batches:
        """For each key, a list with its value in each item of `block`, as `block.split` gives.

        An array's first axis runs through the item's shards, which have equal shares of it. This may run on two threads
        at once or in a worker process, and how many items a block has varies. So keep no state, and draw random
        numbers only from `block.seeds()`.
        """

    def policy_for(self, policy: Policy, source: Source) -> Policy:
        """The policy to plan with, in place of the user's. Raise if the two cannot work with this collate."""
        return policy

    def output_ids(self, ids: Ints, shards: int, stacked: bool) -> Ints:
        """For `Loader.map`: arrange the `ids` of an item of so many shards as a model's outputs are arranged."""
        return ids

    def output_cells(self, block: Block) -> list[Array]:
        """Likewise for outputs with an entry for each token: each item's piece at each of those places, or -1."""
        return block.owners(block.main_dim)


def as_batches(arrays: Batches, count: int | None = None) -> list[Batch]:
    """Turn each key's values for all the items into each item's values for all the keys."""
    count = len(next(iter(arrays.values()))) if count is None else count
    items = list(map(dict.copy, repeat(dict.fromkeys(arrays), count)))  # each at full size
    for key, values in arrays.items():
        if len(values) != count:
            raise ValueError(f"The collate gave {len(values)} values of {key!r} for {count} items. Use block.split.")
        for item, value in zip(items, values, strict=True):
            item[key] = value
    return items
