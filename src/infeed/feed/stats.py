"""What a loader has handed to this process, and how long that was waited for."""

from collections import Counter

import numpy as np

from infeed.feed.window import BatchRange
from infeed.sources.mixture import STRIDE


class Stats:
    """A batch costs it two assignments. Their tokens are counted a stretch at a time, or when someone asks."""

    def __init__(self) -> None:
        self.waited = 0.0  # seconds
        self._tokens, self._real, self._cells = Counter[str](), 0.0, 0.0
        self._uncounted: BatchRange | None = None
        self._first = self._end = 0

    def handed_out(self, batches: BatchRange, number: int) -> None:
        if batches is not self._uncounted or number != self._end:
            self._count()
            self._uncounted, self._first = batches, number
        self._end = number + 1

    def _count(self) -> None:
        if (batches := self._uncounted) is None or self._first == self._end:
            return
        data, layout, shards = batches.data, batches.stretch.layout, batches.part.shards(self._first, self._end)
        pieces, self._first = layout.held_by(shards), self._end
        classes, sizes, shapes = (
            layout.pieces.size_classes[pieces],
            layout.pieces.histogram.sizes,
            layout.shapes[shards],
        )
        tokens, counts = sizes @ data.source.schema.counted, np.bincount(classes, minlength=len(sizes))
        self._real += float(counts @ sizes.sum(axis=1))
        self._cells += float(shapes[:, 0] @ shapes[:, 1:].sum(axis=1, dtype=float))
        if data.names and data.ids is not None:
            each = np.bincount(data.ids[layout.pieces.origins(pieces)[0]] // STRIDE, tokens[classes], len(data.names))
            self._tokens.update(dict(zip(data.names, each.astype(int).tolist(), strict=True)))
        else:
            self._tokens[""] += int(counts @ tokens)

    def let_go(self) -> None:
        """Of the stretch in hand."""
        self._count()
        self._uncounted = None

    def as_dict(self, fetched: int, names: tuple[str, ...]) -> dict[str, float]:
        self._count()
        tokens = self._tokens.total()
        shares = {f"share/{name}": self._tokens[name] / max(1, tokens) for name in names}
        fill = self._real / max(1.0, self._cells)
        return {"seconds_waited": self.waited, "fill": fill, "tokens": tokens, "bytes_fetched": fetched} | shares
