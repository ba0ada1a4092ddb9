"""How a number of examples fills the steps of one bucket."""

from typing import Any, NamedTuple


def slots_for(count: Any, rows: Any, shards: int) -> Any:
    """The rows emitted, filler included, for `count` examples in fitted shards of at most `rows`. Vectorised.

    A fitted bucket takes the fewest steps that it can, and then the fewest rows that fill them.
    """
    shard_count = -(-count // (rows * shards)) * shards
    return -(-count // (shard_count + (shard_count == 0))) * shard_count


class Bucket(NamedTuple):
    lengths: tuple[int, ...]
    cost: float  # of one row
    rows: int  # the most that a shard may have
    exact: bool  # whether it must have just that many

    def holding(self, count: int, shards: int) -> tuple[int, int]:
        """The steps and rows that take all of `count` examples."""
        steps = -(-count // (self.rows * shards))
        return steps, self.rows if self.exact or not steps else slots_for(count, self.rows, shards) // (steps * shards)

    def filled_by(self, count: int, shards: int) -> tuple[int, int]:
        """The steps and rows that take as many of `count` examples as can be had without filler."""
        steps, _ = self.holding(count, shards)
        fewer = self.rows if self.exact or not steps else max(1, count // (steps * shards))
        rows = min((self.rows, fewer), key=lambda rows: count % (rows * shards))
        return count // (rows * shards), rows

    def spent_on(self, count: int, shards: int) -> float:
        steps, rows = self.holding(count, shards)
        return steps * shards * rows * self.cost

    def covers(self, other: "Bucket") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self.lengths, other.lengths, strict=True))
