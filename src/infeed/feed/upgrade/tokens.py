"""The fingerprint that the first release gave some data, which is all that its states know the data by."""

from infeed.sources.source import Source


def first_release_fingerprint(source: Source) -> str | None:
    """None if it cannot be worked out."""
    return None
