"""Where an epoch's windows come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, TypeAlias

from infeed.feed.state import recognises
from infeed.feed.window import Content, Window
from infeed.sources.source import Source

Found: TypeAlias = "tuple[Supplier, Content | None]"


class Supplier(ABC):
    """The examples of one epoch, a window at a time. Every rank's must give the same."""

    kind: ClassVar[str]  # in a state
    is_whole: ClassVar[bool] = False  # whether an epoch is one window, which is there without any reading
    epoch: int

    @abstractmethod
    def at(self, epoch: int) -> "Supplier":
        """The supplier of another epoch."""

    @abstractmethod
    def after(self, previous: Window | None, check: Callable[[], None]) -> Content | None:
        """The first window, or the one after `previous`, which was not final. None if no example is left.

        It may be asked for the same one again, after an error. `check` raises to cancel a long read.
        """

    def planned(self, window: Window) -> None:  # noqa: B027
        """Take note of what became of a window."""

    @abstractmethod
    def saved(self, window: Window | None, has_begun: bool) -> dict[str, Any]:
        """What `finding` needs, as JSON values. Until the run `has_begun`, ranks may differ in what they know."""

    @abstractmethod
    def finding(self, saved: Mapping[str, Any]) -> AbstractContextManager[Found]:
        """A saved window, or None at an epoch's start, and the supplier to go on with. Raises if the data differs.

        If that or the block raises, this supplier is as it was.
        """


class WholeSource(Supplier):
    kind, is_whole = "source", True

    def __init__(self, source: Source, epoch: int = 0) -> None:
        self._source, self.epoch = source, epoch

    def at(self, epoch: int) -> Supplier:
        return WholeSource(self._source, epoch)

    def after(self, previous: Window | None, check: Callable[[], None]) -> Content:
        return Content(self._source)

    def saved(self, window: Window | None, has_begun: bool) -> dict[str, Any]:
        return {"examples": len(self._source)}

    @contextmanager
    def finding(self, saved: Mapping[str, Any]) -> Iterator[Found]:
        source = self._source
        if saved["examples"] != len(source) or not recognises(saved, source):
            raise ValueError(
                f"This state is for other data ({saved['examples']:,} examples, fingerprint {saved['source']}) than "
                f"the loader's ({len(source):,} examples, {source.fingerprint}). Load the same data with "
                "the same tokenizer and options, or start afresh with set_epoch()."
            )
        yield self.at(saved["epoch"]), None if saved["seen"] is None else Content(source)
