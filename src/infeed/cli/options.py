"""The options for reading and for planning: how each is declared, parsed and checked, before any data is read."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, CallbackParam, Option

_LARGEST = 2**31 - 1  # of a count or a length


def load_arguments(
    tokenizer: Annotated[str | None, Option(metavar="NAME", help='"bytes", a Hugging Face name or a folder.')] = None,
    eos: Annotated[
        bool | None,
        Option(
            "--eos/--no-eos", help="End every example with the end token, or none. Default: responses and documents."
        ),
    ] = None,
    chat_template: Annotated[
        str | None, Option(metavar="FILE", help="A Jinja template to use instead of the tokenizer's, or default.")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help="Variables for the chat template, as an object.")
    ] = None,
    each_turn: Annotated[bool, Option("--each-turn", help="Make an example of each assistant turn.")] = False,
    fetch_urls: Annotated[bool, Option("--fetch-urls", help="Fetch the media that chats give as URLs.")] = False,
    classes: Annotated[
        list[str] | None, Option("--class", metavar="NAME", help="A tag of words. Repeatable, for all tags in order.")
    ] = None,
    tokenize: Annotated[
        list[str] | None, Option(metavar="FIELD", help="Tokenise this field on its own. Repeatable.")
    ] = None,
    column: Annotated[
        list[str] | None, Option(metavar="[FIELD=]COLUMN", help="Keep only this column, as in text=body. Repeatable.")
    ] = None,
    dim: Annotated[list[str] | None, Option(metavar="NAME=FIELD,...", help="Declare a dimension. Repeatable.")] = None,
    fixed: Annotated[list[str] | None, Option(metavar="FIELD", help="A list of constant length. Repeatable.")] = None,
    size: Annotated[
        list[str] | None,
        Option(metavar="[DIM=]FORMULA", help="Sizes from columns, as in 'audio=duration*16000'. Repeatable."),
    ] = None,
    margin: Annotated[
        list[str] | None,
        Option(metavar="[DIM=]N[%]", help="Room beyond the sizes, as in 160 or audio=10%. Repeatable."),
    ] = None,
    unplanned: Annotated[
        list[str] | None, Option(metavar="FIELD[=LENGTH]", help="Pad this field, but plan without it. Repeatable.")
    ] = None,
    optional: Annotated[
        list[str] | None, Option(metavar="FIELD", help="A field that examples may lack. Repeatable.")
    ] = None,
    format: Annotated[str | None, Option(metavar="NAME", help="The format, if the file names do not show it.")] = None,
    separator: Annotated[
        int | None, Option(metavar="ID", help="The token between the documents of flat token files.")
    ] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="Read only the files of this split, such as train.")
    ] = None,
    on_error: Annotated[str, Option(metavar="MODE", help="raise at a bad record, or skip and list it.")] = "raise",
    storage_options: Annotated[
        str | None, Option(metavar="JSON", help="For the file system of URLs, as an object.")
    ] = None,
) -> dict[str, Any]:
    """The options of every command that reads data, as those arguments of `load` that are not at their defaults."""
    options = {
        "tokenizer": tokenizer,
        "chat_template": chat_template and _template(chat_template),
        "chat_template_kwargs": _object("--chat-template-kwargs", chat_template_kwargs, '{"enable_thinking": false}'),
        "each_turn": each_turn,
        "fetch_urls": fetch_urls,
        "classes": classes,
        "tokenize": tokenize,
        "columns": {new: old or new for new, old in _by_name(column)},
        "dims": {name: (fields or name).split(",") for name, fields in _by_name(dim)},
        "fixed": fixed,
        "sizes": _sizes(size or []),
        "unplanned": {name: _whole(length) if length else None for name, length in _by_name(unplanned)},
        "optional": optional,
        "format": format,
        "split": split,
        "on_error": on_error != "raise" and on_error,
        "storage_options": _object("--storage-options", storage_options, '{"anon": true}'),
    }
    may_be_false = {
        "eos": eos,
        "separator": separator,
        "margin": _margin(margin or []),
    }  # A margin of 0 takes away that of prepared data.
    given = {name: value for name, value in options.items() if value}
    return given | {name: value for name, value in may_be_false.items() if value is not None}


def _template(name: str) -> str:
    return name if name == "default" else Path(name).read_text("utf-8-sig")


def _object(flag: str, text: str | None, example: str) -> dict[str, Any]:
    """The message leaves out the text, which may hold credentials."""
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text or "{}"), dict):
            return found
    raise ValueError(f"{flag} takes a JSON object, as in '{example}'.")


def _by_name(entries: list[str] | None) -> Iterator[tuple[str, str]]:
    return ((name, value) for name, _, value in (entry.partition("=") for entry in entries or ()))


def _whole(text: str) -> Any:
    """Any other text is left for `load` to take or refuse."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else text


def _margin(entries: list[str]) -> Any:
    margins = {dim: _whole(amount) for dim, _, amount in (entry.rpartition("=") for entry in entries)}
    if "" in margins and len(entries) > 1:
        raise ValueError("Give --margin once for all dimensions, or name each, as in --margin audio=160.")
    return margins.get("", margins or None)


def _sizes(entries: list[str]) -> dict[str, str]:
    """A dimension without a name gets that of its column, or else "size"."""
    sizes: dict[str, str] = {}
    for entry in entries:
        dim, _, formula = (part.strip() for part in entry.rpartition("="))
        if (dim := dim or (formula if formula.isidentifier() else "size")) in sizes:
            raise ValueError(f"--size gives the dimension {dim!r} twice. Name each, as in --size audio=samples.")
        sizes[dim] = formula
    return sizes


def check_count(value: int | None) -> int | None:
    if value is not None and not 0 < value <= _LARGEST:
        raise BadParameter(f"{value} is not from 1 to {_LARGEST:,}.")
    return value


def _count(help: str, metavar: str = "N") -> Any:
    return Option(callback=check_count, metavar=metavar, help=help)


def _lengths(option: CallbackParam, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isascii() and part.isdigit() and part[0] != "0" and int(part[:11]) <= _LARGEST for part in parts):
        raise ValueError(
            f"{option.opts[0]} takes a length such as 2048, or one for each dimension, as in 512,1024; got {text!r}."
        )
    return tuple(map(int, parts))


def length_option(help: str) -> Any:
    """An option whose value is a tuple of one length, or of one for each dimension."""
    return Option(parser=str, callback=_lengths, metavar="LENGTH", help=help)


def for_policy(lengths: Sequence[int] | None) -> Any:
    """One length as a number, and several as a tuple."""
    return lengths and (lengths[0] if len(lengths) == 1 else tuple(lengths))


PackLength = Annotated[Any, length_option("Pack rows of this length; 512,1024 for two.")]
Keep = Annotated[str, Option(metavar="END", help="What truncation keeps: start or end.")]


@dataclass(frozen=True)
class PlanOptions:
    """The options that choose a policy and say how its steps are made."""

    pack: PackLength = None
    buckets: Annotated[int | None, _count("Pad to at most K shapes.", "K")] = None
    dynamic: Annotated[bool, Option("--dynamic", help="Give each shard a shape of its own.")] = False
    budget: Annotated[int | None, _count("Cells in a shard. Default: 16384, or what the largest example needs.")] = None
    cost: Annotated[
        str | None, Option(metavar="FORMULA", help="The cells of a row, as in 'height*width'. Default: the sum.")
    ] = None
    rows: Annotated[int | None, _count("Rows in a shard: of Pack, of Fixed in the comparison, else the most.")] = None
    shards: Annotated[int, _count("Shards in a step.")] = 1
    per_step: Annotated[int | None, _count("Random examples in a step, which the policy only arranges.")] = None
    oversize: Annotated[str, Option(metavar="MODE", help="error, drop, truncate or split.")] = "error"
    keep: Keep = "start"
    max_length: Annotated[Any, length_option("Longer examples are oversize.")] = None
    max_segments: Annotated[int | None, _count("The most examples in a packed row.")] = None
    multiple_of: Annotated[int, _count("Start each packed example at a multiple of this.")] = 1
    remainder: Annotated[str, Option(metavar="MODE", help="pad the last step, or drop it.")] = "pad"
    seed: Annotated[int, Option(metavar="N", help="Of the shuffle.")] = 0

    def __post_init__(self) -> None:
        if bool(self.pack) + bool(self.buckets) + self.dynamic > 1:
            raise ValueError("Give one of --pack, --buckets and --dynamic, or none to compare them.")
        if self.oversize not in ("error", "drop", "truncate", "split"):
            raise ValueError(f"--oversize must be error, drop, truncate or split; got {self.oversize!r}.")
        if self.keep not in ("start", "end"):
            raise ValueError(f"--keep must be start or end; got {self.keep!r}.")
        if self.keep == "end" and self.oversize != "truncate":
            raise ValueError("--keep says what truncation keeps. Add --oversize truncate.")
        if self.remainder not in ("pad", "drop"):
            raise ValueError(f"--remainder must be pad or drop; got {self.remainder!r}.")
        if self.pack and self.max_length:
            raise ValueError("With --pack, the length of a row is the limit. Leave out --max-length.")
        if (self.max_segments or self.multiple_of > 1) and (self.buckets or self.dynamic):
            flag = "--max-segments" if self.max_segments else "--multiple-of"
            raise ValueError(f"{flag} applies to packed rows. Leave it out, or use --pack.")
        if self.pack and self.budget and (cells := (self.rows or 1) * sum(self.pack)) > self.budget:
            raise ValueError(f"The packed rows take {cells} cells, more than --budget {self.budget}. Raise it.")

    @property
    def compares(self) -> bool:
        return not (self.pack or self.buckets or self.dynamic)

    @property
    def for_cutting(self) -> dict[str, Any]:
        """The arguments of every policy that say what becomes of an example that is too long."""
        return {"oversize": self.oversize, "keep": self.keep}

    @property
    def for_loader(self) -> dict[str, Any]:
        """The arguments of `plan` and `Loader` that are not at their defaults."""
        names = "shards", "per_step", "seed", "remainder"
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(PlanOptions, name)}
