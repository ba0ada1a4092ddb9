from infeed.sources.expected import ExpectedSchema as Usual  # MOVED
from infeed.sources.expected import sample_of as sample_of  # MOVED

__all__ = ["Usual", "sample_of"]  # MOVED
