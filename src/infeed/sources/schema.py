"""What is known of a source without reading any example."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from infeed.arrays.types import Ints
from infeed.readers.findings import Skipped
from infeed.store.dimensions import Dimensions
from infeed.store.table import Field
from infeed.text.tokenising import TextInfo

# Raised by each release that corrects how some data is read, tokenised or fingerprinted. A state holds it.
REVISION = 2


End: TypeAlias = Literal["opening", "closing"]


class Summary(NamedTuple):
    """Of the sizes, for each dimension."""

    totals: Ints
    largest: Ints


@dataclass(frozen=True)
class Schema:
    dimensions: Dimensions
    fields: Mapping[str, Field] = field(default_factory=dict)  # those held in columns, which kernels can gather
    complete: bool = False  # whether examples have no other fields, which only reading them would show
    exact: bool = False  # whether the sizes are those of the columns, and not declared bounds
    remote: bool = False  # whether examples are fetched by blocks, so that a rank should keep to its own
    group_by: str | None = None  # a field of which a shard holds one value
    unique_by: str | None = None  # and one of which it holds no value twice
    margin: Mapping[str, int | str] = field(default_factory=dict)  # by which each dimension's sizes were widened
    text: TextInfo = field(default_factory=TextInfo)
    # The latest revision that may have changed this data's fingerprint. An older state cannot vouch for the data.
    revision: int = 1
    # Why `labels` has a dimension of its own though nobody asked for one. An error, except to a collate that would.
    objection: str = ""
    skipped: tuple[Skipped, ...] = ()  # the records that `on_error="skip"` left out
