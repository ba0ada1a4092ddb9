from infeed.arrays.types import Ints
from infeed.sources.sizes import Margin, too_large
from infeed.sources.source import Source


def exceeded(place: str, source: Source, d: int, dim: str, actual: int, planned: int) -> ValueError:  # TEMP
    return too_large(place, source.schema, d, dim, actual, planned)


def without_margin(source: Source, sizes: Ints) -> Ints:  # TEMP
    return Margin.of(source.schema).narrowed(sizes)
