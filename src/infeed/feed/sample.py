from infeed.sources.schema import Schema as Sample  # MOVED

__all__ = ["Sample"]  # MOVED
