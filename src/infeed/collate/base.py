"""What a collate is: a subclass of `Collate`, or a function such as a DataLoader's `collate_fn`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, ClassVar, TypeAlias

from infeed.arrays.types import Array, Ints
from infeed.collate.bundle import Bundle
from infeed.planning.policy import Policy
from infeed.sources.source import Source
from infeed.store.table import Record, Table

Batch: TypeAlias = dict[str, Any]
Batches: TypeAlias = Mapping[str, Sequence[Any]]  # for each key, its value in each batch of a bundle
CollateFunction: TypeAlias = Callable[[list[Any]], Any]


class Sparsely(list[Any]):
    """The values of a key that some batches do not have. Those have None here."""


class Collate(ABC):
    """Turns pieces of examples into the arrays that a model takes. Subclass it, and define `collate`."""

    apart: ClassVar[tuple[str, ...]] = ()
    """Fields such as `labels` that need not be as long as `input_ids`."""

    @property
    def counts_steps(self) -> bool:
        """Whether a batch tells of its whole step, so that a rank must plan the other ranks' shards too."""
        return True

    @abstractmethod
    def collate(self, bundle: Bundle) -> Batches:
        """For each key, a list with its value in each batch of `bundle`, as `bundle.split` gives.

        An array's first axis runs through the batch's shards, which have equal shares of it. This may run on two
        threads at once or in a worker process, and how many batches a bundle has varies. So keep no state, and draw
        random numbers only from `bundle.seeds()`.
        """

    def policy_for(self, policy: Policy, source: Source) -> Policy:
        """The policy to plan with, in place of the user's. Raise if the two cannot work with this collate.

        It is asked for each window of a mixture or a stream, and `source` may have no examples.
        """
        return policy

    def check(self, source: Source, tables: Iterable[Table], stored: bool) -> None:  # noqa: B027
        """Raise for what can be known to be wrong with the data as a whole, such as that it has nothing to learn.

        It is asked before the first batch is handed out. `tables` has all the examples of `source`, some at a time,
        after any transform. They are read as they are taken, so take no more than it needs. If they are `stored`, they
        are the source's own columns, on this machine.
        """

    def complete(self, examples: Iterable[Record], source: Source) -> None:  # noqa: B027
        """Give examples that were read one by one the fields that they lack and others have, where that is harmless."""

    def output_ids(self, ids: Ints, shards: int, stacked: bool) -> Ints:
        """For `Loader.map`: arrange the `ids` of a batch of so many shards as a model's outputs are arranged."""
        return ids

    def output_cells(self, bundle: Bundle) -> list[Array]:
        """Likewise for outputs with an entry for each token: each batch's piece at each of those places, or -1."""
        return bundle.owners(bundle.main_dim)


def as_batches(arrays: Batches, count: int | None = None) -> list[Batch]:
    """Turn each key's values for all the batches into each batch's values for all the keys."""
    count = len(next(iter(arrays.values()))) if count is None else count
    batches = list(map(dict.copy, repeat(dict.fromkeys(arrays), count)))  # each at full size
    for key, values in arrays.items():
        if len(values) != count:
            raise ValueError(f"The collate gave {len(values)} values of {key!r} for {count} batches. Use bundle.split.")
        for batch, value in zip(batches, values, strict=True):
            batch[key] = value
    for key in (key for key, values in arrays.items() if isinstance(values, Sparsely)):
        for batch in (batch for batch in batches if batch[key] is None):
            del batch[key]
    return batches


def check_function_can(policy: Policy, joins_shards: bool) -> None:
    """A function gets whole examples and decides the shapes itself, so raise for a request that needs otherwise."""
    instead = "or use a built-in collate or a subclass of infeed.Collate"
    if policy.fixed_shapes and not policy.packs:
        raise ValueError(
            f"{type(policy).__name__} promises a few fixed shapes, but a collate function pads as it likes. Use "
            f"Dynamic, which groups by size as well, {instead}."
        )
    if policy.oversize in ("truncate", "split"):
        raise ValueError(
            f'oversize="{policy.oversize}" cuts examples, but a collate function gets them whole. Cut them in the '
            f'dataset, pass oversize="drop", {instead}.'
        )
    if joins_shards:
        raise ValueError(
            "A collate function gives each shard its own shape, so the shards of several devices cannot be joined or "
            f"stacked. Run a process for each device, {instead}."
        )
