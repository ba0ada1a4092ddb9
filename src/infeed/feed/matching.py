"""Fitting a Loader's data, policy and collate to each other."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from infeed.collate.base import Collate
from infeed.collate.function import check_function_can, needs_sizes
from infeed.feed.builder import BatchBuilder
from infeed.feed.mixing.supplier import BlocksSupplier, MixtureSupplier, goes_by_blocks
from infeed.feed.stream_supplier import StreamSupplier
from infeed.feed.supplier import Supplier, WholeSource
from infeed.planning.dynamic import Dynamic
from infeed.planning.plan import EmptyPlan, Settings
from infeed.planning.policy import Policy
from infeed.sources.load import open_source
from infeed.sources.mixture import Mixture
from infeed.sources.options import Options
from infeed.sources.source import Source
from infeed.sources.stream import Stream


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


def _drawing(make: Callable[[Settings], Supplier], source: Source | None, settings: Settings, collate: Any) -> Supplier:
    """Windows are drawn by what the collate's policy keeps. Its warnings are for each window to give."""
    if source is not None and isinstance(collate, Collate):
        settings = replace(settings, policy=collate.policy_for(settings.policy, source.excerpt(np.zeros(0, np.int64))))
    return make(settings)


def suppliers_for(
    data: Source | Stream | Mixture, settings: Settings, shuffle: object, builder: BatchBuilder
) -> dict[str, Callable[[], Supplier]]:
    """By the kind of state that each takes up. The first is the one to begin epochs with."""
    if isinstance(data, Stream):
        return {"stream": partial(StreamSupplier.first, data, builder.reader)}
    if isinstance(data, Mixture):
        sized = next((source for source in data.sources.values() if isinstance(source, Source)), None)
        return {
            "mixture": partial(
                _drawing, partial(MixtureSupplier, data, shuffle=shuffle), sized, settings, builder.collate
            )
        }
    both: dict[str, Callable[[], Supplier]] = {
        "source": partial(WholeSource, data),
        "blocks": partial(_drawing, partial(BlocksSupplier, data), data, settings, builder.collate),
    }
    return dict(reversed(both.items())) if len(data) and goes_by_blocks(data, shuffle) else both


def policy_for(collate: Any, policy: Policy, source: Source) -> Policy:
    if not len(source):
        raise EmptyPlan("There are no examples, so the plan would be empty.")
    if not isinstance(collate, Collate):
        return policy
    if source.schema.objection and "labels" not in collate.apart:
        raise ValueError(source.schema.objection)
    return collate.policy_for(policy, source)
