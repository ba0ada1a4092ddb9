"""Checking that a collate, a policy and the data suit each other."""

from typing import Any

from infeed.collate.base import Collate
from infeed.collate.function import check_function_can, needs_sizes
from infeed.planning.dynamic import Dynamic
from infeed.planning.plan import EmptyPlan
from infeed.planning.policy import Policy
from infeed.sources.load import open_source
from infeed.sources.options import Options
from infeed.sources.source import Source


def check_collate(collate: Any, policy: Policy, same_shape: bool, stack: bool) -> None:
    if not isinstance(collate, Collate):
        if not callable(collate) or (isinstance(collate, type) and issubclass(collate, Collate)):
            raise TypeError(
                f"collate must be a Collate such as CausalLM(), or a function of a list of examples; got {collate!r}."
            )
        check_function_can(policy, same_shape or stack)
    if same_shape and isinstance(policy, Dynamic):
        raise ValueError(
            "Dynamic gives each shard its own shape, so it cannot join the shards of several devices in one "
            "array. Use Buckets, which has one shape a step."
        )


def opened_for(data: Any, collate: Any, policy: Policy) -> Source:
    """`load` with its defaults, but for what the collate asks."""
    if isinstance(collate, Collate):
        return open_source(data, Options().apart(collate.apart))
    return open_source(data, Options(), measured=needs_sizes(policy))


def policy_for(collate: Any, policy: Policy, source: Source) -> Policy:
    if not len(source):
        raise EmptyPlan("There are no examples, so the plan would be empty.")
    if not isinstance(collate, Collate):
        return policy
    if source.schema.objection and "labels" not in collate.apart:
        raise ValueError(source.schema.objection)
    return collate.policy_for(policy, source)
