"""What each bucket does with the examples that do not fill a step: pad them, or pass them to a larger bucket.

Buckets come in an order in which one that covers another is later.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from infeed.planning.buckets.capacity import Bucket

_BEAM = 32  # partial plans kept
_TARGETS = 3  # larger buckets that leftovers may go to


class Share(NamedTuple):
    """One bucket's part in a plan."""

    steps: int
    rows: int
    kept: int  # examples; the others that reach it go on to `target`
    target: int | None


def _larger(buckets: Sequence[Bucket], index: int, most: int) -> list[int]:
    return list(islice((t for t in range(index + 1, len(buckets)) if buckets[t].covers(buckets[index])), most))


def padded_tails(buckets: Sequence[Bucket], counts: Sequence[int], shards: int) -> list[Share]:
    """Keep every example at the least cost that a beam search finds; never more than if each pads its own."""
    # The change in cost, what later buckets have received, and the shares so far.
    beam: list[tuple[float, dict[int, int], tuple[Share, ...]]] = [(0.0, {}, ())]
    for index, bucket in enumerate(buckets):
        options, targets = [], _larger(buckets, index, _TARGETS)
        for change, received, shares in beam:
            count = counts[index] + received.get(index, 0)
            received = {target: passed for target, passed in received.items() if target != index}
            options.append((change, received, (*shares, Share(*bucket.holding(count, shards), count, None))))
            full = count - count % (bucket.rows * shards)
            for steps, rows in dict.fromkeys(bucket.filled_by(part, shards) for part in (count, full, 0)):
                kept = steps * rows * shards
                for target in targets if kept < count else ():
                    had = counts[target] + received.get(target, 0)
                    extra = buckets[target].spent_on(had + count - kept, shards) - buckets[target].spent_on(had, shards)
                    options.append(
                        (
                            change + extra + kept * bucket.cost - bucket.spent_on(count, shards),
                            received | {target: had + count - kept - counts[target]},
                            (*shares, Share(steps, rows, kept, target)),
                        )
                    )
        beam = sorted(options, key=lambda option: option[0])[:_BEAM]
    return list(beam[0][2])


def dropped_tails(buckets: Sequence[Bucket], counts: Sequence[int], shards: int) -> list[Share] | None:
    """Fill every step, and lose less than one step of the last bucket. None unless that covers all the others.

    The examples to lose are drawn from all buckets alike. So that no step is left short wherever they come from,
    each bucket that has steps passes on at least as many as are lost.
    """
    if not all(buckets[-1].covers(bucket) for bucket in buckets):
        return None
    margin = 0
    while True:
        reached, shares = list(counts), []
        for index, bucket in enumerate(buckets):
            target = next(iter(_larger(buckets, index, 1)), None)
            steps, rows = bucket.filled_by(max(0, reached[index] - (0 if target is None else margin)), shards)
            shares.append(Share(steps, rows, steps * rows * shards, target))
            if target is not None:
                reached[target] += reached[index] - shares[-1].kept
        lost = reached[-1] - shares[-1].kept
        if all(count - share.kept >= lost for count, share in zip(reached, shares, strict=True) if share.kept):
            return shares
        margin = lost


def carried_tails(buckets: Sequence[Bucket], counts: Sequence[int], shards: int) -> list[Share]:
    """Fill every step, and leave each bucket's leftovers out."""
    filled = [bucket.filled_by(count, shards) for bucket, count in zip(buckets, counts, strict=True)]
    return [Share(steps, rows, steps * rows * shards, None) for steps, rows in filled]
