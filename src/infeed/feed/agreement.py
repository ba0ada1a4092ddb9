"""Checking that all ranks mean to do the same."""

import json
from collections.abc import Mapping

import numpy as np

from infeed.feed.jobs import Job
from infeed.feed.shards import RankSlice
from infeed.feed.state import describe

_ROOM = 4096  # bytes for one process's account
_CLIP = 200  # characters of one setting


def check_agreement(job: Job, settings: Mapping[str, object], share: RankSlice) -> None:
    """Raise, on every rank alike, unless all have these `settings` and their shares make up whole steps."""
    account = {name: describe(value)[:_CLIP] for name, value in settings.items()}
    mine = json.dumps([account, share.width, share.own[:_CLIP]]).encode().ljust(_ROOM)
    accounts, widths, shares = zip(
        *(json.loads(row.tobytes()) for row in job.gather(np.frombuffer(mine, np.uint8))), strict=True
    )
    differences = []
    for name in account:
        if (odd := next((r for r, other in enumerate(accounts) if other.get(name) != accounts[0].get(name)), 0)) > 0:
            differences.append(
                f"{name} is {accounts[0].get(name)} on rank 0 but {accounts[odd].get(name)} on rank {odd}"
            )
    if len(set(widths)) > 1:
        differences.append(f"world_size * devices is variously {sorted(set(widths))}")
    elif len(share.own) <= _CLIP and (missing := set(range(share.width)).difference(*shares)):
        differences.append(f"no rank takes shard {min(missing)} of {share.width}, so check rank and world_size")
    if differences:
        raise RuntimeError(
            "The ranks' loaders disagree, so examples would be lost or repeated: " + "; ".join(differences) + ". "
            "Give every rank the same data, settings and state."
        )
