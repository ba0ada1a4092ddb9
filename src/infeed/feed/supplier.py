"""Where an epoch's windows come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, NamedTuple

from infeed.feed.state import recognises
from infeed.feed.window import Content, Losses, Window
from infeed.sources.source import Source


class Found(NamedTuple):
    supplier: "Supplier"  # to go on with
    content: Content | None  # None at an epoch's start
    is_saved: bool = True  # False if it is a new window, of which nothing has been handed out


class Tally:
    """Keeps the `dropped` and `truncated` of a stream or a mixture, as far as windows have been planned."""

    def __init__(self, owner: Any, losses: Losses | None = None) -> None:
        self._owner, self.losses = owner, losses or Losses()

    def note(self, window: Window) -> None:
        before, self.losses = self.losses, window.losses
        self._owner.dropped += window.losses.dropped - before.dropped
        self._owner.truncated += window.losses.truncated - before.truncated

    def publish(self) -> None:
        """After a restore."""
        self._owner.dropped, self._owner.truncated = self.losses


class Supplier(ABC):
    """The examples of one epoch, a window at a time. Every rank's must give the same."""

    kind: ClassVar[str]  # in a state
    is_whole: ClassVar[bool] = False  # whether an epoch is one window, which is there without any reading
    plans_ahead: ClassVar[bool] = False  # whether the next window is planned, and fetched, while one is in use
    has_length = True  # whether an epoch's windows can be planned without reading any example
    epoch: int

    @abstractmethod
    def at(self, epoch: int, window: Window | None) -> "Supplier":
        """The supplier of an epoch from its start. `window` is the latest of this one that was in use, if any."""

    @abstractmethod
    def after(self, previous: Window | None, check: Callable[[], None]) -> Content | None:
        """The first window, or the one after `previous`, which was not final. None if no example is left.

        It may be asked for the same one again, after an error. `check` raises to cancel a long read.
        """

    def planned(self, window: Window) -> None:  # noqa: B027
        """Take note of what became of a window."""

    def extent(self, window: Window) -> tuple[int, float]:
        """The examples up to the end of `window`, and what share of the epoch that is."""
        return len(window.content.source), 1.0

    @abstractmethod
    def saved(self, window: Window | None, step: int, has_begun: bool) -> dict[str, Any]:
        """What `finding` needs, as JSON values. Until the run `has_begun`, ranks may differ in what they know."""

    @abstractmethod
    def finding(self, saved: Mapping[str, Any]) -> AbstractContextManager[Found]:
        """The saved window. Raises if the data differs.

        If that or the block raises, this supplier is as it was.
        """


class WholeSource(Supplier):
    kind, is_whole = "source", True

    def __init__(self, source: Source, epoch: int = 0) -> None:
        self._source, self.epoch = source, epoch

    def at(self, epoch: int, window: Window | None) -> Supplier:
        return WholeSource(self._source, epoch)

    def after(self, previous: Window | None, check: Callable[[], None]) -> Content:
        return Content(self._source)

    def saved(self, window: Window | None, step: int, has_begun: bool) -> dict[str, Any]:
        return {"source": self._source.fingerprint, "examples": len(self._source)}

    @contextmanager
    def finding(self, saved: Mapping[str, Any]) -> Iterator[Found]:
        source = self._source
        if saved["examples"] != len(source) or not recognises(saved, source):
            raise ValueError(
                f"This state is for other data ({saved['examples']:,} examples, fingerprint {saved['source']}) than "
                f"the loader's ({len(source):,} examples, {source.fingerprint}). Load the same data with "
                "the same tokenizer and options, or start afresh with set_epoch()."
            )
        yield Found(self.at(saved["epoch"], None), None if saved["seen"] is None else Content(source))
