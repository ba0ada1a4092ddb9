"""The options of `load`, `prepare` and `stream`: checking them, and applying those on sizes to a source."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from infeed.arrays.types import Ints
from infeed.planning.sizes import as_sizes
from infeed.readers.input import ReadOptions
from infeed.sources.measuring import Measuring
from infeed.sources.sizes import Margin, Room, are_computed, checked_margin
from infeed.sources.source import NO_IDS, Source, View
from infeed.sources.views import Change
from infeed.store.dimensions import Dimensions
from infeed.store.table import Field
from infeed.text.records import TextOptions


@dataclass(frozen=True)
class Options:
    """What the user said of the data, sorted by the stage that needs it."""

    read: ReadOptions = field(default_factory=ReadOptions)
    text: TextOptions | None = None
    dimensions: Dimensions = field(default_factory=Dimensions)
    sizes: Any = None  # as the user declared them
    margin: Room | Mapping[str, Room] | None = None
    measuring: Measuring = field(default_factory=Measuring)  # of a dataset's own fields, if no sizes are declared
    like: Mapping[str, Field] | None = None  # the fields that Python examples must have, if those are settled
    on_ray: bool = False  # whether Ray's workers convert the data, which changes nothing of the result

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        """From the arguments of one of those functions, by name. Each takes only some."""
        dimensions = Dimensions.parse(
            given.get("dims"), *(given.get(name, ()) for name in ("fixed", "unplanned", "optional"))
        )
        read = ReadOptions.parse(given)
        if (engine := given.get("engine")) not in (None, "local", "ray"):
            raise ValueError(f'engine must be "local" or "ray"; got {engine!r}.')
        dimensions = dimensions.picking(read.columns, False)
        sizes: Any = given.get("sizes")
        measuring, margin = Measuring(), checked_margin(given.get("margin"))
        if isinstance(sizes, Measuring) and sizes.function is None:
            measuring, sizes = sizes, None
        text = TextOptions.parse(given)
        read = replace(read, has_processor=bool(text and text.tokenizer.processor))
        return cls(read, text, dimensions, sizes, margin, measuring, on_ray=engine == "ray")

    @property
    def are_given(self) -> bool:
        return self.sizes is not None or self != Options()

    def after_reading(self) -> "Options":
        """Those that are left to apply, once the data has been read, tokenised and stored."""
        return Options(dimensions=self.dimensions, sizes=self.sizes)

    def apart(self, names: Any) -> "Options":
        return replace(self, dimensions=self.dimensions.apart(names))

    def widened(self, source: Source) -> Source:
        """`source` with the margin."""
        return with_margin(source, self.margin, self.sizes if isinstance(self.sizes, Mapping) else ())

    def declared(self, count: int | None) -> tuple[Dimensions, Ints | None]:
        """Check declared sizes, against the number of examples if known, and note what they say of the dimensions."""
        if (sizes := self.sizes) is None:
            return self.dimensions, None
        by_name = isinstance(sizes, Mapping)
        if by_name and (both := list(filter(self.dimensions.is_unplanned, sizes))):
            raise ValueError(f"{both} are unplanned, so they need no sizes. Leave them out of one or the other.")
        if are_computed(sizes):  # The data is yet to be read.
            return replace(self.dimensions, sized=tuple(sizes) if by_name else ("size",)), None
        parts = [as_sizes(part) for part in (sizes.values() if by_name else [sizes])]
        count = len(parts[0]) if count is None and parts else count
        if not parts or any(len(part) != count or (by_name and part.shape[1] > 1) for part in parts):
            shapes = [list(part.shape) for part in parts]
            raise ValueError(f"sizes has the shape {shapes}, but there are {count} examples. Give each one its size.")
        declared = np.concatenate(parts, axis=1)
        if by_name:
            return replace(self.dimensions, sized=tuple(sizes)), declared
        return replace(self.dimensions, count=declared.shape[1]), declared


def with_margin(source: Source, margin: Room | Mapping[str, Room] | None, declared: Collection[str] = ()) -> Source:
    """A margin that names no dimension is for those whose sizes were `declared`, or else for all."""
    if margin is None:
        return source
    names = source.schema.dims
    if not isinstance(margin, Mapping):
        # An array of sizes declares every dimension, also those that stored lists have.
        held = () if source.schema.dimensions.count else source.columns_of(NO_IDS).measured_dims
        margin = dict.fromkeys([dim for dim in names if dim in declared or dim not in held] or names, margin)
    if unknown := [dim for dim in margin if dim not in names]:
        raise ValueError(f"margin names {unknown}, but the dimensions are {list(names)}.")
    if not any(margin.values()):
        return source
    widening = Margin.of(replace(source.schema, margin=margin))
    return View([source], Change(margin=widening, schema={"margin": margin, "exact": False}))
