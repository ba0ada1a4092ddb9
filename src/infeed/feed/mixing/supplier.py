"""A mixture's windows, and finding a saved one again."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from infeed.arrays.random import derive
from infeed.feed.mixing.assembly import Carried, assemble
from infeed.feed.mixing.draws import Bookmark, Draw, Drawer, Progress
from infeed.feed.mixing.parts import Part, SourcePart, StreamPart
from infeed.feed.mixing.recipe import MixtureWeights
from infeed.feed.mixing.resuming import SavedMixture, saved_window
from infeed.feed.mixing.saved import saved_bookmark
from infeed.feed.supplier import Found, Supplier, Tally
from infeed.feed.window import Content, Losses, Window
from infeed.planning.pack.policy import Pack
from infeed.planning.plan import Settings
from infeed.sources.mixture import Mixture
from infeed.sources.schema import REVISION
from infeed.sources.source import Source
from infeed.sources.stream import Stream

WHOLE_LIMIT = 1 << 27  # examples, above which shuffle=True goes by blocks
# Blocks that are shuffled together. More mix better, and take more of the cache. A lane gets two that others have too.
_GROUP, _GROUP_FOR_A_LANE = 256, 32
_PATIENCE = 32  # windows, after which what waits goes out with filler


def goes_by_blocks(source: Source | Stream, shuffle: object) -> bool:
    if isinstance(source, Stream) or not shuffle:
        return False
    return shuffle == "blocks" or source.schema.remote or len(source) > WHOLE_LIMIT


class Consumed(NamedTuple):
    """What has been handed out of one source."""

    examples: int
    tokens: int


class MixtureSupplier(Supplier):
    kind, plans_ahead = "mixture", True

    def __init__(self, mixture: Mixture, settings: Settings, shuffle: object) -> None:
        self.mixture, self._settings, self.epoch = mixture, settings, 0
        self.has_length, self._tally = not mixture.has_streams, Tally(mixture)
        group = max(_GROUP, _GROUP_FOR_A_LANE * settings.shards)
        by_blocks = {name: goes_by_blocks(source, shuffle) for name, source in mixture.sources.items()}
        self._lanes = settings.shards if any(by_blocks.values()) and not settings.per_step else 1
        self._own_parts: list[Part] = [
            StreamPart(self._called(name), source)
            if isinstance(source, Stream)
            else SourcePart(self._called(name), source, self._key(name), group if by_blocks[name] else None)
            for name, source in mixture.sources.items()
        ]
        self._use(self._own_parts)
        self._retired: dict[str, Any] = {}  # the saved places of sources that an earlier run had
        # The epoch's start is worked out when it is needed, from a known point: its epoch, and the progress there.
        self._known = 0, Progress((Bookmark(),) * len(self._parts))
        self._carried, self._losses = Carried.nothing(len(self._parts)), self._tally.losses
        if self.has_length:
            self.recipe.check()

    def _called(self, name: str) -> str:
        return f"the source {name!r}"

    def _key(self, name: str) -> int | None:
        return derive("order", self._settings.seed, name) if self._settings.shuffle else None

    def _use(self, parts: list[Part]) -> None:
        windows = [source.window for source in self.mixture.sources.values() if isinstance(source, Stream)]
        self._parts, self.recipe = (
            parts,
            MixtureWeights(self.mixture, parts, self._settings.policy, self.kind == "blocks"),
        )
        self._drawer = Drawer(self.recipe, parts, self._settings, self._lanes, min(windows, default=None))

    def at(self, epoch: int, window: Window | None) -> Supplier:
        other = copy.copy(self)
        other.epoch, other._carried, other._losses = epoch, Carried.nothing(len(self._parts)), self._tally.losses
        if epoch < self._known[0] or (epoch == self._known[0] and self._known[1].began is not None):
            other._known = 0, Progress((Bookmark(),) * len(self._parts))
        elif window and epoch > self.epoch:
            other._known = self.epoch, window.content.notes.draw.after
        return other

    def _start(self, check: Callable[[], None] = lambda: None) -> Progress:
        """Earlier epochs are drawn to their ends, which reads sizes alone."""
        epoch, progress = self._known
        while epoch < self.epoch:
            if not np.isfinite(self.recipe.total):
                raise ValueError(
                    f"A mixture with a stream and no total= has one endless epoch, and no epoch {self.epoch}."
                )
            while progress.began is None or progress.clock < progress.began + self.recipe.total:
                progress = self._drawer.draw(progress, check).after
            epoch, progress = self._known = epoch + 1, replace(progress, began=None)
        return progress

    def after(self, previous: Window | None, check: Callable[[], None]) -> Content | None:
        progress = previous.content.notes.draw.after if previous else self._start(check)
        carried = Carried.out_of(previous) if previous else self._carried
        for part, waiting, mark in zip(self._parts, carried.positions, progress.bookmarks, strict=True):
            part.forget_before(min([*waiting[:1], *mark.backlog[:1], mark.next]))
        while not any(map(len, (*carried.positions, *(draw := self._drawer.draw(progress, check)).positions))):
            if draw.final:
                return None
            progress = draw.after
        return replace(self._content(draw, carried), losses=previous.losses if previous else self._losses)

    def _content(self, draw: Draw, carried: Carried) -> Content:
        content = assemble(self.recipe, self._parts, draw, carried, self._settings.policy, self._lanes)
        # Pack puts what waits first, and a set number a step leaves nothing. Else it could come late, or never.
        schema = content.source.schema
        if (
            isinstance(self._settings.policy, Pack) and not (schema.group_by or schema.unique_by)
        ) or self._drawer.multiple:
            return content
        return replace(content, overdue=draw.ends_pass or derive("overdue", content.number or 0) % _PATIENCE == 0)

    def planned(self, window: Window) -> None:
        self._tally.note(window)

    def extent(self, window: Window) -> tuple[int, float]:
        after = window.content.notes.draw.after
        return sum(mark.examples for mark in after.bookmarks), (after.clock - after.began) / self.recipe.total

    def consumed(self, window: Window | None, step: int) -> dict[str, Consumed]:
        """What has been drawn, less what the window has yet to hand out."""
        marks = (window.content.notes.draw.after if window else self._start()).bookmarks
        counts = np.array([(mark.examples, mark.tokens) for mark in marks])
        if window and window.content.provenance:
            pieces, sources, seen = window.pieces, window.content.provenance.sources, window.seen_after(step)
            fitting = pieces.kinds < len(pieces.histogram.counts)
            unseen = np.flatnonzero(fitting if seen is None else fitting & ~seen)
            examples, tokens = (
                pieces.origins(unseen)[0],
                (pieces.histogram.sizes @ self.recipe.counted)[pieces.kinds[unseen]],
            )
            counts[:, 0] -= np.bincount(
                sources[np.unique(examples) if len(pieces.further) else examples], minlength=len(marks)
            )
            counts[:, 1] -= np.bincount(sources[examples], tokens, len(marks)).astype(np.int64)
        return {name: Consumed(*count) for name, count in zip(self.mixture.names, counts.tolist(), strict=True)}

    def saved(self, window: Window | None, step: int, has_begun: bool) -> dict[str, Any]:
        notes: Any = window and window.content.notes
        progress, consumed = notes.draw.after if notes else self._start(), self.consumed(window, step)
        places, where = saved_window(window, self.recipe) if window else ([{}] * len(self._parts), None)
        sources = {
            name: part.saved(notes and notes.sources[i], progress.bookmarks[i].next)
            | {
                "revision": REVISION,
                "bookmark": saved_bookmark(progress.bookmarks[i]),
                "consumed": list(consumed[name]),
            }
            | places[i]
            for i, (name, part) in enumerate(zip(self.mixture.names, self._parts, strict=True))
        }
        clock = {"by": self.mixture.by, "clock": progress.clock}
        losses = list(window.losses if window else self._losses)
        saved = {"names": list(sources), "sources": self._retired | sources, "window": where, "losses": losses} | clock
        return dict(json.loads(json.dumps(saved)))  # NumPy's floats pass for JSON's, but torch.load refuses them.

    @contextmanager
    def finding(self, saved: Mapping[str, Any]) -> Iterator[Found]:
        found, former = copy.copy(self), SavedMixture(saved)
        found._use([former.part(name, part) for name, part in zip(self.mixture.names, self._own_parts, strict=True)])
        found.epoch, found._losses = saved["epoch"], Losses(*saved["losses"])
        found._tally, found._carried = Tally(self.mixture, found._losses), Carried.nothing(len(self._parts))
        found._retired = former.retired(self.mixture.names)
        if former.goes_on_under(found.recipe, found._parts):
            progress, draw, carried = former.as_it_was()
            found._known = found.epoch, progress
            yield Found(found, found._content(draw, carried) if draw else None)
        else:
            progress, found._carried = former.rest(found.recipe, found._parts, self._settings.policy)
            found._known = found.epoch, progress
            content = found.after(None, lambda: None)
            yield Found(found, content, is_saved=False) if content else Found(found.at(found.epoch + 1, None), None)
        found._tally.publish()


class BlocksSupplier(MixtureSupplier):
    """One source, of which an epoch is one pass."""

    kind = "blocks"

    def __init__(self, source: Source, settings: Settings) -> None:
        super().__init__(Mixture({"": source}, None, None, "examples", None), settings, "blocks")

    def _called(self, name: str) -> str:
        return "the source"

    def at(self, epoch: int, window: Window | None) -> Supplier:
        other, count = copy.copy(self), len(self._parts[0].sample)
        other._use(self._own_parts)
        other.epoch, other._known = epoch, (epoch, Progress((Bookmark(epoch * count),), float(epoch * count)))
        other._carried = Carried.nothing(1)
        return other
