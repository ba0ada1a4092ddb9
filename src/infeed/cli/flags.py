"""The options that several commands take, and the arguments of `load` that they stand for."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Data = Annotated[
    list[str],
    Argument(metavar="DATA", help="Files, folders, globs or URLs; FIELD=FILE for each of several aligned files."),
]
Tokenizer = Annotated[str | None, Option(metavar="NAME", help='"bytes", a Hugging Face name or a folder.')]
Eos = Annotated[bool, Option("--eos", help="End each example with the tokenizer's end token.")]
ChatTemplate = Annotated[
    Path | None, Option(metavar="FILE", help="A Jinja template to use instead of the tokenizer's.")
]
ChatTemplateKwargs = Annotated[
    str | None, Option(metavar="JSON", help="Variables for the chat template, as an object.")
]
EachTurn = Annotated[bool, Option("--each-turn", help="Make an example of each assistant turn.")]
Split = Annotated[str | None, Option(metavar="NAME", help="Read only the files of this split, such as train.")]
Tokenize = Annotated[list[str] | None, Option(metavar="FIELD", help="Tokenise this field on its own. Repeatable.")]
Column = Annotated[
    list[str] | None, Option(metavar="[FIELD=]COLUMN", help="Keep only this column, as in text=body. Repeatable.")
]
Format = Annotated[str | None, Option(metavar="NAME", help="The format, if the file names do not show it.")]
OnError = Annotated[str, Option(metavar="MODE", help="raise at a bad record, or skip and list it.")]
StorageOptions = Annotated[str | None, Option(metavar="JSON", help="For the file system of URLs, as an object.")]
PackLength = Annotated[str | None, Option(metavar="LENGTH", help="Pack rows of this length; 512,1024 for two.")]
Keep = Annotated[str, Option(metavar="END", help="What truncation keeps: start or end.")]
Dim = Annotated[list[str] | None, Option(metavar="NAME=FIELD,...", help="Declare a dimension. Repeatable.")]
Fixed = Annotated[list[str] | None, Option(metavar="FIELD", help="A list of constant length. Repeatable.")]
Size = Annotated[
    list[str] | None,
    Option(metavar="[DIM=]FORMULA", help="Sizes from columns, as in 'audio=duration*16000'. Repeatable."),
]
Margin = Annotated[
    list[str] | None, Option(metavar="[DIM=]N[%]", help="Room beyond the sizes, as in 160 or audio=10%. Repeatable.")
]
Unplanned = Annotated[
    list[str] | None, Option(metavar="FIELD[=LENGTH]", help="Pad this field, but plan without it. Repeatable.")
]
Optional = Annotated[list[str] | None, Option(metavar="FIELD", help="A field that examples may lack. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def reading_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """From a command's parameters, by name: the arguments of `load` and `prepare` that are not at their defaults."""
    template = given["chat_template"]
    options = {
        "tokenizer": given["tokenizer"],
        "eos": given["eos"],
        "chat_template": template and template.read_text("utf-8-sig"),
        "chat_template_kwargs": _object(
            "--chat-template-kwargs", given["chat_template_kwargs"], '{"enable_thinking": false}'
        ),
        "each_turn": given["each_turn"],
        "tokenize": given["tokenize"],
        "columns": {new: old or new for new, old in _by_name(given["column"])},
        "dims": {name: (fields or name).split(",") for name, fields in _by_name(given["dim"])},
        "fixed": given["fixed"],
        "sizes": _sizes(given["size"] or []),
        "unplanned": {name: _whole(length) if length else None for name, length in _by_name(given["unplanned"])},
        "optional": given["optional"],
        "format": given["format"],
        "split": given["split"],
        "on_error": given["on_error"] != "raise" and given["on_error"],
        "storage_options": _object("--storage-options", given["storage_options"], '{"anon": true}'),
    }
    margin = _margin(given["margin"] or [])  # 0 takes away that of prepared data.
    return {name: value for name, value in options.items() if value} | ({} if margin is None else {"margin": margin})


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
