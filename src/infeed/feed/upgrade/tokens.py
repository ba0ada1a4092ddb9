"""The fingerprint that an earlier release gave some data, which is all that a state of version 1 knows the data by.

A correction to reading or tokenising changes the fingerprint. So the data is loaded once more with the corrections
undone, and a state resumes on its own data and is refused for any other. A state's `revision` says which corrections
its release had. Those that would take the old readers or the old search for a chat's turns cannot be undone.
"""

import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from infeed.errors import example_number
from infeed.readers.delimited import as_number
from infeed.readers.find import is_path, is_prepared, open_input
from infeed.readers.formats import Files
from infeed.readers.input import Input
from infeed.sources.load import open_source
from infeed.sources.options import Options
from infeed.sources.schema import Schema
from infeed.sources.source import Source
from infeed.sources.stored import open_columns
from infeed.store.dimensions import TOKENS
from infeed.store.from_arrow import measure_table, stored_targets
from infeed.store.from_python import as_record, measure_records
from infeed.store.table import Record
from infeed.store.targets import SPANS, span_array
from infeed.text.records import TextOptions, first_of, list_array, text_info
from infeed.text.rendering import compiled_template
from infeed.text.tokenizer import Runs, as_runs, joined

Made: TypeAlias = tuple[list[str], dict[str, pa.Array]]  # the fields that tokenising used up, and those that it made

_MARK = "\U0010fffd"  # a private character, put around replies to see where a template writes them
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}


class _CannotTell(Exception):
    """A correction that cannot be undone may concern this data."""


def earlier_fingerprint(source: Source, revision: int) -> str | None:
    """None if it cannot be worked out."""
    try:
        with warnings.catch_warnings(action="ignore"):  # They were given when the data was loaded.
            return source.reloaded(partial(_as_released, revision)).fingerprint
    except _CannotTell:
        return None


def _as_released(revision: int, data: Any, options: Options) -> Source:
    if options.text and options.text.eos is None and open_source(data, options).schema.text.appended:
        options = replace(options, text=replace(options.text, eos=False))
    source = open_source(data, options)
    if "tool_mask" in source.schema.fields:  # It had a dimension of its own.
        source = open_source(data, options := options.apart(["tool_mask"]))
    if (is_path(data) and is_prepared(Path(data))) or not (options.text or source.schema.complete):
        return source  # A folder opens as it was written, and of a dataset only the sizes count.
    found = open_input(data, options.read)
    formats = {file.format for file in found.files} if isinstance(found, Files) else set()
    if formats & {"csv", "tsv"} and any(as_number(str(value)) is not None for value in _objects(source)):
        raise _CannotTell  # A column with a word among its numbers was one of numbers.
    if found is None and _has_huge_numbers(source):
        raise _CannotTell  # Among Python's numbers, those were rounded to floats.
    if revision < 2:
        is_one_file = is_path(data) and Path(data).is_file() and formats <= {"jsonl", "json", "parquet", "arrow"}
        if (formats or isinstance(data, Mapping)) and not is_one_file:
            raise _CannotTell  # Folders, sheets and lines of text were read otherwise.
        if hasattr(data, "iloc") or not source.schema.complete or any(map(_has_dict, _objects(source))):
            raise _CannotTell  # So were the rows of pandas, and the keys of dicts.
        return _with_first_tokens(list(_records(data, found, options)), options) if options.text else source
    if options.text and options.text.tokenize:  # The fields were taken in the data's order.
        places = {str(name).lower(): place for place, name in enumerate(next(_records(data, found, options)))}
        stored = tuple(sorted(options.text.tokenize, key=lambda name: places.get(name.lower(), 0)))
        return open_source(data, replace(options, text=replace(options.text, tokenize=stored)))
    return source


def _objects(source: Source) -> Iterator[Any]:
    """The values of all fields that are not numeric."""
    names = [name for name, field in source.schema.fields.items() if field.dtype.hasobject]
    return (example.get(name) for example in (source if names else ()) for name in names)


def _has_huge_numbers(source: Source) -> bool:
    """Whole numbers that neither int64 nor the floats beside them hold."""
    columns = source.columns_of(None).columns
    return any(
        field.dtype == np.uint64 or (field.dtype.kind == "f" and columns[name].faulty is not None)
        for name, field in source.schema.fields.items()
    )


def _has_dict(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, list) and any(map(_has_dict, value)))


def _records(data: Any, found: Input | None, options: Options) -> Iterator[Record]:
    """The examples before tokenising."""
    if found is None:
        yield from (as_record(data[index], options.read.columns) for index in range(len(data)))
    for records in found.read() if found else ():
        columns = {name: records.values(name) for name in records.columns}
        yield from (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def _with_first_tokens(records: list[Record], options: Options) -> Source:
    assert options.text
    used, made = _tokenised(records, options.text)
    others = [{name: value for name, value in record.items() if name not in used} for record in records]
    table, place = pa.table(made), example_number
    measured = measure_records(others, place) | stored_targets(table, None, place)
    measured |= measure_table(table.select([TOKENS] if made else []), None, place)
    schema = Schema(options.dimensions, text=text_info(options.text))
    return open_columns(measured, len(records), options.after_reading(), schema, place)


def _tokenised(records: list[Record], text: TextOptions) -> Made:
    fields = records[0]
    if text.tokenize or text.each_turn or text.variables:
        raise _CannotTell
    if chat := first_of(fields, "messages", "conversations"):
        return [chat, "system", "tools"], _chats(records, chat, text)
    if "prompt" in fields and (response := first_of(fields, "response", "completion")):
        if not isinstance(fields["prompt"], str):
            raise _CannotTell
        return ["prompt", response], _pairs([record["prompt"] for record in records], records, response, text)
    if "instruction" in fields and (response := first_of(fields, "output", "response")):
        parts = ["instruction", "input", "context"]
        prompts = ["".join(f"{record[name]}\n\n" for name in parts if record.get(name)) for record in records]
        return [*parts, response], _pairs(prompts, records, response, text)
    if "text" in fields:
        return ["text"], {TOKENS: list_array(_enclosed(text, [record["text"] for record in records]))}
    return [], {}


def _enclosed(text: TextOptions, *parts: list[str]) -> Runs:
    """Each part on its own, between the special tokens even if the text has them already."""
    tokenizer, count = text.tokenizer, len(parts[0])
    before, after = tokenizer.special_tokens
    if text.eos and tokenizer.eos_id is not None and after[-1:] != [tokenizer.eos_id]:
        after = [*after, tokenizer.eos_id]
    return joined(as_runs([before] * count), *map(tokenizer.encode, parts), as_runs([after] * count))


def _pairs(prompts: list[str], records: list[Record], response: str, text: TextOptions) -> dict[str, pa.Array]:
    runs = _enclosed(text, prompts, [record[response] for record in records])
    seams = len(text.tokenizer.special_tokens.before) + np.diff(text.tokenizer.encode(prompts)[1])
    spans = span_array(np.stack([seams, np.diff(runs[1])], axis=1), 2 * np.arange(len(prompts) + 1))
    return {TOKENS: list_array(runs), SPANS: spans}


def _chats(records: list[Record], field: str, text: TextOptions) -> dict[str, pa.Array]:
    """Of plain chats. Every reply was learnt, up to the special token that follows it."""
    texts, spans = zip(*(_written(_plain_chat(record, field), text) for record in records), strict=True)
    runs, cuts = text.tokenizer.encode_with_spans(list(texts), list(spans))
    return {TOKENS: list_array(runs), SPANS: span_array(*as_runs(cuts))}


def _plain_chat(record: Record, field: str) -> list[dict[str, str]]:
    if record.get("system") or record.get("tools") or not isinstance(record[field], list):
        raise _CannotTell
    chat = []
    for message in record[field]:
        given = {key: value for key, value in message.items() if value is not None and key != "weight"}
        role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
        if len(given) != 2 or not (isinstance(role, str) and isinstance(content, str)):
            raise _CannotTell
        role = role.strip().lower()
        chat.append({"role": _ROLES.get(role, role), "content": content})
    return chat


def _written(chat: list[dict[str, str]], text: TextOptions) -> tuple[str, list[tuple[int, int]]]:
    """The chat's text, and the span of each reply in it."""
    tokenizer, template = text.tokenizer, text.templates().get("default")
    if text.eos or re.search(r"\{%\W*generation|strftime_now", template or ""):
        raise _CannotTell

    def rendered(mark: str) -> str:
        marked = [
            one | {"content": mark + one["content"] + mark} if one["role"] == "assistant" else one for one in chat
        ]
        return compiled_template(template).render(list(marked), None, tokenizer.named_tokens)

    whole, parts = rendered(""), rendered(_MARK).split(_MARK)
    if "".join(parts) != whole or len(parts) != 1 + 2 * sum(message["role"] == "assistant" for message in chat):
        raise _CannotTell
    added = sorted(filter(str.strip, tokenizer.added_tokens), key=len, reverse=True)
    ending = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added)) or '(?!)'})" if template else "\n")
    spans = []
    for start, end in np.cumsum([len(part) for part in parts[:-1]], dtype=int).reshape(-1, 2).tolist():
        if not (token := ending.match(whole, end)):
            raise _CannotTell
        spans.append((start, token.end()))
    return whole, spans
