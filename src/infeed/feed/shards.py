from infeed.feed.ranks import RankSlice as RankSlice  # MOVED
from infeed.feed.ranks import Shards as Shards  # MOVED
from infeed.feed.ranks import rank_slice_of as resolve  # MOVED

__all__ = ["RankSlice", "Shards", "resolve"]  # MOVED
