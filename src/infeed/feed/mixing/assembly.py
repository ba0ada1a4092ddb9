"""From positions to a window's content."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Array, Ints
from infeed.feed.mixing.draws import Draw
from infeed.feed.mixing.parts import Part
from infeed.feed.mixing.recipe import MixtureWeights
from infeed.feed.window import Content, LeftOver, Window
from infeed.planning.fixed import Fixed
from infeed.planning.pack.policy import Pack
from infeed.planning.policy import Policy
from infeed.planning.windows.provenance import ExampleOrigins, deal_lanes
from infeed.sources.concat import Concat
from infeed.sources.mixture import STRIDE
from infeed.sources.source import Source

_GOLDEN = 0.6180339887498949  # Its multiples are spread evenly round a circle.


class Carried(NamedTuple):
    """Examples that wait from an earlier window, by source and then by position."""

    positions: list[Ints]  # of each source
    done: Ints  # [m, 2]: the place among them and the offset of parts that were handed out
    lanes: Ints | None = None  # of each, or if `by_line`, of each in the order of the window's line
    by_line: bool = False

    @classmethod
    def nothing(cls, sources: int) -> "Carried":
        return cls([np.zeros(0, np.int64)] * sources, np.zeros((0, 2), np.int64))

    @classmethod
    def out_of(cls, window: Window) -> "Carried":
        (examples, done), notes, provenance = window.left_over(), window.content.notes, window.content.provenance
        assert provenance is not None
        lanes = None if provenance.lanes is None else provenance.lanes[examples]
        return cls(notes.by_source(examples), done, lanes)


@dataclass(frozen=True)
class Notes:
    """A window's examples lie by source, and then by position."""

    draw: Draw
    carried: Carried
    positions: Ints
    firsts: Ints  # of each source, and last where they end
    sources: list[Source]
    line: Ints | None  # the examples by group and block, if there are lanes
    cached: dict[str, Any]  # what a state says of it, once asked

    def by_source(self, examples: Ints) -> list[Ints]:
        """The positions of ascending `examples`."""
        return np.split(self.positions[examples], np.searchsorted(examples, self.firsts[1:-1]))


def assemble(
    recipe: MixtureWeights, parts: Sequence[Part], draw: Draw, carried: Carried, policy: Policy, lanes: int
) -> Content:
    """With more than one of `lanes`, each example is dealt to one."""
    each, waited = [], []
    for old, new in zip(carried.positions, draw.positions, strict=True):
        positions = np.concatenate([old, new])
        order = np.argsort(positions, kind="stable") if len(old) and len(new) and old[-1] > new[0] else slice(None)
        each.append(positions[order])
        waited.append((np.arange(len(positions)) < len(old))[order])
    sources, located = zip(*(part.examples(some) for part, some in zip(parts, each, strict=True)), strict=True)
    ids, groups, slots = map(np.concatenate, zip(*located, strict=True))
    counts, is_carried = np.array(list(map(len, each))), np.concatenate(waited)
    numbers = np.arange(len(parts)).repeat(counts)
    source = sources[0] if len(parts) == 1 else Concat(sources, [part.name for part in parts])
    if recipe.mixture.field:
        source = source.assign(**{recipe.mixture.field: numbers})
    examples, line, dealt = np.flatnonzero(is_carried), None, None
    if lanes > 1:
        segments = np.cumsum((np.diff(numbers, prepend=0) != 0) | (np.diff(groups, prepend=0) != 0))
        line, dealt = np.argsort(segments << 42 | slots), np.full(len(ids), -1)
        if carried.lanes is not None:
            dealt[line[is_carried[line]] if carried.by_line else examples] = carried.lanes % lanes
        dealt = deal_lanes(
            line, segments, slots, numbers * _GOLDEN, _loads(recipe, policy, source.sizes_of(None)), dealt, lanes
        )
    provenance = ExampleOrigins(
        numbers, is_carried, dealt, recipe.counted if recipe.by_tokens else None, recipe.largest
    )
    done = np.column_stack([examples[carried.done[:, 0]], carried.done[:, 1]])
    notes = Notes(draw, carried, np.concatenate(each), starts_of(counts), list(sources), line, {})
    passes = np.concatenate([part.passes(some) for part, some in zip(parts, each, strict=True)])
    content = Content(source, draw.final, numbers * STRIDE + ids, int(draw.span[0]), LeftOver(examples, done))
    return replace(content, notes=notes, provenance=provenance, passes=passes)


def _loads(recipe: MixtureWeights, policy: Policy, sizes: Ints) -> Array:
    """About how much of a shard each example takes. Never 0."""
    kept, tokens = recipe.kept(sizes)
    if isinstance(policy, Fixed):
        return np.asarray(kept + 1e-6)
    if isinstance(policy, Pack) and sizes.shape[1] == 1:
        return np.asarray(tokens + 1e-3)
    clipped = sizes if policy.oversize == "split" else np.maximum(policy.clip(sizes.astype(np.int64)), 0)
    return np.asarray(policy.costs(clipped) * kept + 1e-3)
