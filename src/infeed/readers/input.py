"""What a reader is: data that can be read a block at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from infeed.readers.blocks import RecordBlock
from infeed.readers.findings import Findings
from infeed.readers.findings import no_examples as no_examples
from infeed.store.dimensions import as_list

if TYPE_CHECKING:
    from infeed.readers.tables import Arrow


@dataclass(frozen=True)
class ReadOptions:
    """The options that decide what is read."""

    columns: Mapping[str, str] | None = None  # from the new names of the fields to keep, to their names in the data
    format: str | None = None
    has_tokenizer: bool = False
    tokenize: tuple[str, ...] = ()  # fields that hold text, beside those with the usual names
    split: str | None = None
    skips: bool = False  # whether bad records are left out
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    irregular: frozenset[str] = frozenset()  # fields that are meant to have nulls, or inner lists of different lengths

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "ReadOptions":
        """From the arguments of `load`, `prepare` or `stream`, by name."""
        tokenize = tuple(as_list(given["tokenize"] or ()))
        if (split := given.get("split")) is not None and not (isinstance(split, str) and split):
            raise ValueError(f'split must be a name such as "train"; got {split!r}.')
        if (on_error := given.get("on_error", "raise")) not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip"; got {on_error!r}.')
        if not isinstance(storage := given.get("storage_options"), Mapping | None):
            raise TypeError(f"storage_options must be a dict, not a {type(storage).__name__}.")
        columns = _parse_columns(given["columns"])
        named = (name for option in ("optional", "unplanned") for name in as_list(given.get(option) or ()))
        irregular = frozenset(name.removesuffix(":1") for name in named)
        has_tokenizer = given["tokenizer"] is not None
        return cls(columns, given.get("format"), has_tokenizer, tokenize, split, on_error == "skip", storage, irregular)


def _parse_columns(columns: Any) -> Mapping[str, str] | None:
    if columns is None:
        return None
    columns = dict(columns) if isinstance(columns, Mapping) else {name: name for name in as_list(columns)}
    if not columns or not all(isinstance(name, str) for pair in columns.items() for name in pair):
        raise ValueError(f"columns must name at least one field, and only fields; got {columns!r}.")
    return dict(columns)


class Input(ABC):
    aligned = False
    revision = 1  # the latest whose corrections changed what it holds, as far as is known without reading it
    lies_in_files = False  # whether it is pickled as their paths

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.name, self.options = name, options
        self.findings = Findings()  # of the latest reading of its blocks

    @abstractmethod
    def blocks(self) -> Iterator[RecordBlock]:
        """The same blocks at every call, with the columns asked for."""

    @abstractmethod
    def digest(self) -> str:
        """Covers all the content."""

    def description(self) -> dict[str, Any]:
        """What the manifest of prepared data must say, beyond what tokenising tells."""
        return {}

    def in_place(self) -> "Arrow | None":
        """The data as one table, if that takes no copy."""
        return None
