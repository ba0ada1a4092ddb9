"""A user's function as the collate, as a DataLoader's `collate_fn` is."""

from collections.abc import Callable
from typing import Any, TypeAlias

from infeed.planning.buckets.policy import Buckets
from infeed.planning.fixed import Fixed
from infeed.planning.policy import Policy

CollateFunction: TypeAlias = Callable[[list[Any]], Any]


def check_function_can(policy: Policy, joins_shards: bool) -> None:
    """It gets whole examples and decides the shapes itself, so raise for a request that depends on either."""
    instead = "or use a built-in collate or a subclass of infeed.Collate"
    if isinstance(policy, Buckets):
        raise ValueError(
            "Buckets promises a few fixed shapes, but a collate function pads as it likes. Use Dynamic, which groups "
            f"by size as well, {instead}."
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


def needs_sizes(policy: Policy) -> bool:
    """Under `Fixed` without a limit it does not matter what the examples are, so none has to be read."""
    return not isinstance(policy, Fixed) or policy.max_length is not None
