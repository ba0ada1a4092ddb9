"""Taking up a saved mixture: as it was, or with what it had not handed out as each source's backlog."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.feed.mixing.assembly import Carried
from infeed.feed.mixing.draws import Bookmark, Draw, Progress
from infeed.feed.mixing.parts import Part, SourcePart
from infeed.feed.mixing.recipe import MixtureWeights
from infeed.feed.mixing.saved import (
    Unseen,
    bookmark_of,
    packed,
    packed_positions,
    saved_bookmark,
    unpacked,
    unpacked_positions,
)
from infeed.feed.state import check_split_length
from infeed.feed.window import Window
from infeed.planning.policy import Policy
from infeed.planning.sizes import MAX_SIZE


def saved_window(window: Window, recipe: MixtureWeights) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """What a state says of the window's examples: for each source, and as a whole."""
    notes, provenance = window.content.notes, window.content.provenance
    assert provenance is not None
    if not notes.cached:
        draw, carried, line = notes.draw, notes.carried, notes.line
        places = [
            {"carried": packed_positions(old), "drawn": packed_positions(new)}
            for old, new in zip(carried.positions, draw.positions, strict=True)
        ]
        lanes = None if provenance.lanes is None else packed(provenance.lanes[line[provenance.carried[line]]])
        whole = {
            "span": list(draw.span),
            "shares": recipe.shares(*draw.span).tolist(),
            "total": recipe.total if np.isfinite(recipe.total) else None,
            "began": draw.after.began,
            "final": bool(draw.final),
            "ends_pass": bool(draw.ends_pass),
            "lanes": lanes,  # In the order of the line, they hardly change.
            "further": packed(window.pieces.further[:, 0], ascending=True),
        }
        notes.cached.update(places=places, whole=whole)
    return [dict(place) for place in notes.cached["places"]], dict(notes.cached["whole"])


class SavedMixture:
    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._saved, self._sources, self._window = saved, saved["sources"], saved["window"]

    def _positions(self, name: str, key: str) -> Ints:
        return unpacked_positions(self._sources[name].get(key, []))

    def _held(self, name: str) -> Ints:
        return np.sort(np.concatenate([self._positions(name, key) for key in ("carried", "drawn")]), kind="stable")

    def part(self, name: str, own: Part) -> Part:
        return own.restored(self._sources[name], self._held(name)) if name in self._sources else own

    def goes_on_under(self, recipe: MixtureWeights, parts: Sequence[Part]) -> bool:
        """Whether the run would have come to the saved window by itself."""
        mixture, window = recipe.mixture, self._window
        if (list(mixture.names), mixture.by) != (self._saved["names"], self._saved["by"]):
            return False
        for name, part in zip(mixture.names, parts, strict=True):  # A correction may have changed the sizes.
            if isinstance(part, SourcePart) and part.sample.fingerprint != self._sources[name]["source"]:
                return False
        if window is None:
            return True
        return (window["total"] or np.inf) == recipe.total and window["shares"] == recipe.shares(
            *window["span"]
        ).tolist()

    def as_it_was(self) -> tuple[Progress, Draw | None, Carried]:
        saved, names, window = self._saved, self._saved["names"], self._window
        marks = tuple(bookmark_of(self._sources[name]["bookmark"]) for name in names)
        if window is None:
            return Progress(marks, saved["clock"]), None, Carried.nothing(len(names))
        progress = Progress(marks, saved["clock"], window["began"])
        old, new = ([self._positions(name, key) for name in names] for key in ("carried", "drawn"))
        lanes = None if window["lanes"] is None else unpacked(window["lanes"])
        draw = Draw(new, progress, tuple(window["span"]), window["final"], window["ends_pass"])
        return progress, draw, Carried(old, np.zeros((0, 2), np.int64), lanes, by_line=True)

    @cached_property
    def _unseen(self) -> dict[str, Unseen]:
        """For each source of the window: positions instead of masks, and `done` by place among its `begun`."""
        if self._window is None:
            return {}
        held = {name: self._held(name) for name in self._saved["names"]}
        firsts, each = starts_of(np.array(list(map(len, held.values())))), {}
        whole, begun, done = Unseen.of(self._saved, firsts[-1])
        for (name, positions), first, end in zip(held.items(), firsts, firsts[1:], strict=False):
            own = done[(first <= done[:, 0]) & (done[:, 0] < end)]
            own[:, 0] = np.searchsorted(np.flatnonzero(begun[first:end]), own[:, 0] - first)
            each[name] = Unseen(positions[whole[first:end]], positions[begun[first:end]], own)
        return each

    def _bookmark(self, name: str, is_retired: bool) -> Bookmark:
        """With the window's examples put back. Those that are begun stay drawn, unless the source goes."""
        if name not in self._sources:
            return Bookmark()
        mark, unseen = bookmark_of(self._sources[name]["bookmark"]), self._unseen.get(name)
        backlog = np.sort(np.concatenate([mark.backlog, *(unseen[: 1 + is_retired] if unseen else ())]))
        return Bookmark(mark.next, backlog, 0.0, *self._sources[name]["consumed"])

    def rest(self, recipe: MixtureWeights, parts: Sequence[Part], policy: Policy) -> tuple[Progress, Carried]:
        """The progress as of the last item handed out, under a recipe that may differ in every way."""
        names, length = recipe.mixture.names, self._saved.get("split_length")
        marks, carried = [self._bookmark(name, False) for name in names], Carried.nothing(len(names))
        for number, name in enumerate(names):
            if name in self._unseen and len(begun := self._unseen[name].begun):
                limit = int(policy.clip(np.array([[MAX_SIZE]]))[0, 0])
                check_split_length(length, limit if policy.oversize == "split" else None)
                done, sizes = self._unseen[name].done, parts[number].sizes(begun)[:, 0]
                waiting = int(sizes.sum() - np.clip(sizes[done[:, 0]] - done[:, 1], 0, length).sum())
                mark, before = marks[number], sum(map(len, carried.positions))
                marks[number] = replace(mark, examples=mark.examples + len(begun), tokens=mark.tokens + waiting)
                carried.positions[number] = begun
                carried = carried._replace(done=np.vstack([carried.done, done + np.array([before, 0])]))
        return Progress(tuple(marks), *self._clock(recipe)), carried

    def _clock(self, recipe: MixtureWeights) -> tuple[float, float | None]:
        """The clock less what was drawn and not handed out, and the clock at the epoch's start."""
        saved, unit = self._saved, int(self._saved["by"] == "tokens")
        places = [self._sources[name] for name in saved["names"]]
        unseen = sum(place["bookmark"][saved["by"]] - place["consumed"][unit] for place in places)
        if recipe.counts_dropped:
            unseen = sum(len(one.whole) for one in self._unseen.values())
        clock = round(saved["clock"] - sum(place["bookmark"]["owed"] for place in places) - unseen)
        consumed = np.sum([place["consumed"] for place in self._sources.values()], axis=0)
        rate = float(consumed[int(recipe.by_tokens)] / consumed[unit]) if consumed[unit] else 1.0  # if `by` has changed
        return float(round(clock * rate)), self._window and float(round(self._window["began"] * rate))

    def retired(self, names: Sequence[str]) -> dict[str, Any]:
        """The places of the sources that are gone, for a run that has them again."""
        retired = {}
        for name in sorted(self._sources.keys() - set(names)):
            place = {key: kept for key, kept in self._sources[name].items() if key not in ("carried", "drawn", "held")}
            retired[name] = place | {"bookmark": saved_bookmark(self._bookmark(name, True))}
        return retired
