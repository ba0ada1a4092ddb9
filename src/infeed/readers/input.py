"""What a reader is: data that can be read a block at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from infeed.readers.blocks import RecordBlock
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

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "ReadOptions":
        """From the arguments of `load`, `prepare` or `stream`, by name."""
        tokenize = tuple(as_list(given["tokenize"] or ()))
        if (split := given.get("split")) is not None and not (isinstance(split, str) and split):
            raise ValueError(f'split must be a name such as "train"; got {split!r}.')
        columns = _parse_columns(given["columns"])
        return cls(columns, given.get("format"), given["tokenizer"] is not None, tokenize, split)


def _parse_columns(columns: Any) -> Mapping[str, str] | None:
    if columns is None:
        return None
    columns = dict(columns) if isinstance(columns, Mapping) else {name: name for name in as_list(columns)}
    if not columns or not all(isinstance(name, str) for pair in columns.items() for name in pair):
        raise ValueError(f"columns must name at least one field, and only fields; got {columns!r}.")
    return dict(columns)


class Input(ABC):
    aligned = False
    revision = 1  # the latest whose corrections changed what its blocks hold, known once they have been read
    lies_in_files = False  # whether it is pickled as their paths

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.name, self.options = name, options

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

    def place(self, index: int) -> str:
        """Name an example by where it came from. Slow, and meant for messages."""
        for block in self.blocks():
            if index < block.rows:
                return block.place(index)
            index -= block.rows
        return self.name


@dataclass
class Notes:
    """What reading has come across."""

    warnings: dict[str, str] = field(default_factory=dict)  # the first of each kind
    is_corrected: bool = False  # whether revision 1 read the files otherwise

    def warn(self, kind: str, message: str) -> None:
        self.warnings.setdefault(kind, message)


def no_examples(name: str) -> ValueError:
    return ValueError(f"{name} has no examples, so there is nothing to batch.")
