"""Which keys each query of a batch sees."""

from typing import Any

import torch


class Reach:
    """Query `i` of a row sees that row's keys from `first[row, i]` to `last[row, i]`, of those that `keep` allows.

    That describes causal, sliding, chunked and packed attention in memory that is linear in the row's length.

    With an `index`, attention runs on one flat row of tokens, and `index[row, i]` says which of them a cell holds, or
    is -1 for padding. Cells that hold the same token must see the same tokens.
    """

    def __init__(self, first: Any, last: Any, keep: Any = None, index: Any = None) -> None:
        self.first, self.last, self.keep, self.index = first, last, keep, index
        self._description = None

    @staticmethod
    def whole(rows: int, length: int, causal: bool, device: Any, window: int | None = None) -> "Reach":
        """Rows of one example each. A query sees keys that are fewer than `window` places away."""
        places = torch.arange(length, device=device).expand(rows, length)
        far = (window or length) - 1
        return Reach((places - far).clamp(min=0), places if causal else (places + far).clamp(max=length - 1))

    def cut_at(self, starts: Any) -> "Reach":
        """Without attention across the places where the bool `starts` says that an example begins."""
        starts, length = starts.to(self.first.device), starts.shape[1]
        places = torch.arange(length, device=starts.device)
        begin = torch.where(starts, places, 0).cummax(1).values
        end = torch.where(starts.roll(-1, 1), places, length - 1).flip(1).cummin(1).values.flip(1)
        return Reach(torch.maximum(self.first, begin), torch.minimum(self.last, end), self.keep, self.index)

    def dense(self) -> Any:
        """Bool `[rows, 1, length, length]`."""
        keys = torch.arange(self.first.shape[1], device=self.first.device)
        mask = (self.first[..., None] <= keys) & (keys <= self.last[..., None])
        return (mask if self.keep is None else mask & self.keep[:, None])[:, None]

    def describe(self) -> Any:
        """`[5, cells]` on the host: each cell's place in its row, `first`, `last`, and its query and its key or -1.

        It is made once for all layers, as it waits for the device.
        """
        if self._description is None:
            cells = torch.arange(self.first.numel(), device=self.first.device).view(self.first.shape)
            queries = cells if self.index is None else self.index.to(cells.device)
            keys = queries if self.keep is None else torch.where(self.keep, queries, -1)
            parts = cells - cells[:, :1], self.first, self.last, queries, keys
            self._description = torch.stack(parts).flatten(1).int().cpu()
        return self._description
