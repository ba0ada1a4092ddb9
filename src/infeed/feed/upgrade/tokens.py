"""Data as an earlier release read it. A state of version 1 knows its data only by the fingerprint of that.

A correction to reading or tokenising changes the fingerprint. So the data is loaded once more with the corrections
undone, and a state resumes on its own data and is refused for any other. A state's `revision` says which corrections
its release had. Those that would take the old readers or the old search for a chat's turns cannot be undone.
"""

import itertools
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from infeed.arrays.id_sets import IdSet
from infeed.arrays.padding import Ragged
from infeed.arrays.types import Ints
from infeed.errors import example_number
from infeed.feed.upgrade.kinds import released
from infeed.readers.delimited import as_number
from infeed.readers.find import open_input
from infeed.sources.load import open_source
from infeed.sources.options import Options
from infeed.sources.prepared import find_prepared
from infeed.sources.schema import Schema
from infeed.sources.source import Source
from infeed.sources.stored import Stored, open_columns
from infeed.store.column import Column, Objects
from infeed.store.dimensions import TARGETS, TOKENS
from infeed.store.from_arrow import measure_table, stored_targets
from infeed.store.from_python import as_record, measure_records
from infeed.store.numbers import Numbers
from infeed.store.table import Record, Table
from infeed.store.targets import SPANS, span_array, spans_of
from infeed.text.extras import parsed
from infeed.text.records import TextOptions, first_of, list_array, text_info
from infeed.text.rendering import compiled_template
from infeed.text.tokenizer import Runs, as_runs, joined

Made: TypeAlias = tuple[list[str], dict[str, pa.Array]]  # the fields that tokenising used up, and those that it made

_CANNOT_UNDO = "The first revision tokenised this in a way that is not kept."
_MARK = "\U0010fffd"  # a private character, put around replies to see where a template writes them
_NUMBER = "record_number_in_upgrade"  # a field that no data has
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}


def as_released(source: Source, revision: int, is_it: Callable[[Source], bool]) -> Source | None:
    """`source` as the release of a state had it, or None if no way to undo the corrections `is_it`."""
    if is_it(source):
        return source
    loads: list[Callable[[Any, Options], Source]] = [_reloaded, partial(_reloaded, unended=True), _renumbered]
    for load in loads + [_of_first_revision] * (revision < 2):
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # They were given by `load`.
            if is_it(earlier := source.reloaded(load)):
                return earlier
    return None


def newly_bad(source: Source) -> IdSet | None:
    """The examples that 0.1.0 had and `on_error="skip"` now leaves out, by their ids then.

    None if the others are not those of `source`, as when a view picks its examples by their ids.
    """

    def numbers(load: Callable[[Any, Options], Source]) -> Ints:
        unused = itertools.count()

        def numbered(data: Any, options: Options) -> Source:
            if not (options.text and options.read.skips):
                return load(data, options)
            records = [{**record, _NUMBER: next(unused)} for record in _records(data, options)]
            read = replace(options.read, columns=None, format=None, split=None)
            return load(records, replace(options, read=read, sizes=None, margin=None))

        return source.reloaded(numbered).traced(
            lambda one: one.column(_NUMBER) if _NUMBER in one.schema.fields else np.full(len(one), -1)
        )

    with warnings.catch_warnings(action="ignore"):
        before, now = numbers(_reloaded), numbers(open_source)
    is_kept = np.isin(before, now)
    return IdSet.of(np.flatnonzero(~is_kept)) if np.array_equal(before[is_kept], now) else None


def _reloaded(data: Any, options: Options, unended: bool = False) -> Source:
    """A folder opens as it was written. If that was done anew since, it may have to be `unended`."""
    if find_prepared(data, options.read.storage_options):
        source = open_source(data, options)
        return _without_end_token(source) if unended and source.schema.text.appended else source
    if (text := options.text) and text.tokenize:  # The fields were taken in the data's order.
        places = {str(name).lower(): place for place, name in enumerate(next(_records(data, options)))}
        text = replace(text, tokenize=tuple(sorted(text.tokenize, key=lambda name: places.get(name.lower(), 0))))
    source = open_source(data, options := replace(options, text=text and released(text)))
    if "tool_mask" in source.schema.fields:  # It had a dimension of its own.
        source = open_source(data, options.apart(["tool_mask"]))
    return source


def _with_columns(source: Source, columns: Mapping[str, Column], shortened: Collection[Any] = ()) -> Source:
    """With these in place of its own, and with each example one smaller along the `shortened` dimensions."""

    def smaller(sizes: Ints, dims: tuple[str, ...]) -> Ints:
        return np.asarray(sizes - np.array([dim in shortened for dim in dims]))

    table = source.columns_of(None)
    table = Table(
        table.dims, table.fields, table.columns | dict(columns), smaller(table.sizes, table.dims), table.place
    )
    return Stored((table, smaller(source.sizes_of(None), source.dims)), source.schema)


class _Shortened(Numbers):
    """Rows without their last number."""

    def locate(self, rows: Ints) -> Ragged:
        return replace(found := super().locate(rows), sizes=found.sizes - 1)


def _without_end_token(source: Source) -> Source:
    table, columns = source.columns_of(None), {}
    texts = [name for name in table.fields if name in {TOKENS, *source.schema.dimensions.separate}]
    for name in texts:
        if isinstance(values := (column := table.columns[name]).values, Numbers):
            columns[name] = column._replace(values=_Shortened(values.chunks, values.dtype))
    if TARGETS in table.fields:
        turns = table.turns_or_whole()
        columns[TARGETS] = Column(spans_of(*turns._replace(ends=turns.ends - 1).as_runs(len(table))))
    return _with_columns(source, columns, {table.fields[name].axes[0] for name in texts})


def _renumbered(data: Any, options: Options) -> Source:
    """Huge whole numbers were rounded to floats, and a sheet's column of mostly numbers kept those beside its words."""
    if not (source := _reloaded(data, options)).schema.complete:
        return source
    table, count, columns = source.columns_of(None), len(source), {}
    for name, field in table.fields.items():
        column = table.columns[name].as_held()
        if field.dtype == np.uint64 or (field.dtype.kind == "f" and table.columns[name].faulty is not None):
            floats = ({name: np.asarray(example[name], float)} for example in source)
            columns[name] = measure_records(list(floats), example_number)[name][0]
        elif isinstance(column.values, Objects) and column.values.blank == "":
            cells = column.values.take(column.stored(np.arange(count)))
            values = np.array([cell if as_number(str(cell)) is None else parsed(cell) for cell in cells], object)
            if 2 * sum(not isinstance(value, str) for value in values) > count:
                columns[name] = Column(Objects(count, values.__getitem__, None))
    return _with_columns(source, columns)


def _records(data: Any, options: Options) -> Iterator[Record]:
    """The examples before tokenising."""
    if (found := open_input(data, options.read)) is None:
        yield from (as_record(data[index], options.read.columns) for index in range(len(data)))
    for records in found.read() if found else ():
        columns = {name: records.values(name) for name in records.columns}
        yield from (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def _of_first_revision(data: Any, options: Options) -> Source:
    if not options.text:
        return _reloaded(data, options)
    records = list(_records(data, options))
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
        raise ValueError(_CANNOT_UNDO)
    if chat := first_of(fields, "messages", "conversations"):
        return [chat, "system", "tools"], _chats(records, chat, text)
    if "prompt" in fields and (response := first_of(fields, "response", "completion")):
        if not isinstance(fields["prompt"], str):
            raise ValueError(_CANNOT_UNDO)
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
        raise ValueError(_CANNOT_UNDO)
    chat = []
    for message in record[field]:
        given = {key: value for key, value in message.items() if value is not None and key != "weight"}
        role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
        if len(given) != 2 or not (isinstance(role, str) and isinstance(content, str)):
            raise ValueError(_CANNOT_UNDO)
        role = role.strip().lower()
        chat.append({"role": _ROLES.get(role, role), "content": content})
    return chat


def _written(chat: list[dict[str, str]], text: TextOptions) -> tuple[str, list[tuple[int, int]]]:
    """The chat's text, and the span of each reply in it."""
    tokenizer, template = text.tokenizer, text.templates().get("default")
    if text.eos or re.search(r"\{%\W*generation|strftime_now", template or ""):
        raise ValueError(_CANNOT_UNDO)

    def rendered(mark: str) -> str:
        marked = [
            one | {"content": mark + one["content"] + mark} if one["role"] == "assistant" else one for one in chat
        ]
        return compiled_template(template).render(list(marked), None, tokenizer.named_tokens)

    whole, parts = rendered(""), rendered(_MARK).split(_MARK)
    if "".join(parts) != whole or len(parts) != 1 + 2 * sum(message["role"] == "assistant" for message in chat):
        raise ValueError(_CANNOT_UNDO)
    added = sorted(filter(str.strip, tokenizer.added_tokens), key=len, reverse=True)
    ending = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added)) or '(?!)'})" if template else "\n")
    spans = []
    for start, end in np.cumsum([len(part) for part in parts[:-1]], dtype=int).reshape(-1, 2).tolist():
        if not (token := ending.match(whole, end)):
            raise ValueError(_CANNOT_UNDO)
        spans.append((start, token.end()))
    return whole, spans
