"""The items of a window that are still to come, and getting the next window ready meanwhile."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from infeed.feed.shards import RankSlice
from infeed.feed.window import Window
from infeed.parallel.threads import Threads
from infeed.planning.plan import Plan


class Stretch(NamedTuple):
    """The items of a window from `first` up to its `end`."""

    window: Window
    plan: Plan
    first: int
    end: int


def expected(stretches: Iterator[Stretch], rank_slice: RankSlice) -> Iterator[Stretch]:
    """While one is in use, another thread plans the next. Sources are told of this rank's examples in each."""

    def following() -> Stretch | None:
        if (stretch := next(stretches, None)) and (source := stretch.window.content.source).schema.remote:
            layout = stretch.plan.layout
            source.expect(layout.pieces.origins(layout.held_by(rank_slice.shards(stretch.first, stretch.end)))[0])
        return stretch

    with closing(Threads(1)) as thread:
        stretch = following()
        while stretch:
            coming = None if stretch.window.content.final else thread.submit(following)
            yield stretch
            stretch = coming.result() if coming else None
