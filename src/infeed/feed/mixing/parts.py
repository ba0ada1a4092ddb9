from infeed.feed.mixing.cycles import SourceCycle as SourcePart  # MOVED

__all__ = ["SourcePart"]  # MOVED
