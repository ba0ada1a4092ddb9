"""Finding what kind of record the data holds, and the one loop that tokenises it."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from infeed.parallel.ordered import ordered_map
from infeed.readers.records import SIDES, TAGS, TEXT_NAMES, WORDS, Records, choose_names, plain_name
from infeed.readers.reporting import Findings, ProgressLine, no_examples
from infeed.store.dimensions import MEDIA_TOKENS, TOKENS, Dimensions, with_parents
from infeed.store.targets import SPANS
from infeed.text.chats import Chats, is_read
from infeed.text.extras import is_filled, is_medium
from infeed.text.pairs import Alpaca, Pairs
from infeed.text.preferences import ChatPreferences, TextPreferences
from infeed.text.records import RecordKind, TextOptions, Tokenised, first_of
from infeed.text.texts import SeparateFields, Text, TokenIds
from infeed.text.words import Words

T = TypeVar("T")

# A record is of the first kind that it matches.
KINDS: tuple[type[RecordKind], ...] = (Chats, Pairs, Alpaca, Text, TokenIds, ChatPreferences, TextPreferences, Words)

_OF_ALIGNED_FILES = (Chats, Pairs, Alpaca, Text)  # Files that are none of these are each tokenised on their own.
# What some kinds are read as if a chat template is given, or if they have media for a processor.
_AS_CHATS: dict[type[RecordKind], type[RecordKind]] = {Pairs: Chats, Alpaca: Chats, TextPreferences: ChatPreferences}
_TELLING = TEXT_NAMES.union(SIDES, WORDS, [TOKENS, SPANS])  # the fields that a kind may look at
_THREADS = 2  # A tokenizer spreads each part over all cores. A second thread hides the Python between its calls.


class _Match(NamedTuple):
    kind: type[RecordKind]
    fields: tuple[str, ...]
    made_already: str  # a field of the record that tokenising would make, if it has one


def looked_at(options: TextOptions, record: Mapping[str, Any]) -> dict[str, Any]:
    """The record without the values that no kind reads, which may be large. Only a processor reads media."""
    kept = dict.fromkeys(record)
    for name, is_whole in _read_among(tuple(record), options.tokenize, bool(options.tokenizer.processor)).items():
        value = record[name]
        if is_whole or (is_whole is None and (isinstance(value, list | tuple | str) or getattr(value, "ndim", 0) == 1)):
            kept[name] = value
        elif is_whole is not None:
            kept[name] = is_filled(value)
    return kept


@lru_cache(maxsize=64)
def _read_among(names: tuple[Any, ...], tokenize: tuple[str, ...], has_processor: bool) -> dict[Any, bool | None]:
    """True for the fields that are read, False for other media, and None for any that may be tags or a question."""
    wanted = _TELLING.union(TAGS, *(with_parents(plain_name(name)) for name in tokenize))
    found: dict[Any, bool | None] = dict.fromkeys(names) if {*WORDS, *SIDES}.intersection(names) else {}
    for name in names:
        if (known := plain_name(str(name))) in wanted or is_read(known):
            found[name] = known in wanted or has_processor or not is_medium(known)
    return found


def _match(record: Mapping[str, Any], options: TextOptions) -> _Match | None:
    for kind in options.kinds or KINDS:
        if (fields := kind.match(record)) is not None:
            return _Match(kind, fields, first_of(record, TOKENS, SPANS) if fields else "")
    return None


def _match_first(records: Records, options: TextOptions) -> _Match | None:
    """Go by all the fields that the records have. Any record that then lacks one is an error."""
    first = records.take(np.arange(1), records.columns)
    return _match({name: first.values(name)[0] for name in _TELLING.intersection(records.columns)}, options)


def _match_sound(records: Records, options: TextOptions) -> _Match | None:
    """Where bad records are skipped, the first may be a stray. So take the first kind that two records have."""
    columns = {name: records.values(name) for name in _TELLING.intersection(records.columns)}
    seen: dict[_Match, int] = {}
    for row in range(records.rows):
        match = _match({name: values[row] for name, values in columns.items() if values[row] is not None}, options)
        if match and seen.setdefault(match, row) < row:
            return match
    if len(seen) > 1:
        (one, first), (other, second), *_ = seen.items()
        raise ValueError(
            f"{records.place(first)} has {list(one.fields or [TOKENS])} and {records.place(second)} has "
            f"{list(other.fields or [TOKENS])}, which are records of two kinds, and no other record says which is "
            "meant. Remove one, or pick the fields to tokenise with columns= (--column)."
        )
    return next(iter(seen), None)


def _find_kind(records: Records, options: TextOptions, aligned: bool, skips: bool) -> RecordKind:
    """The kind of the data, from its first `records`."""
    fields = list(records.columns)
    if options.tokenize:
        if missing := [name for name in options.tokenize if name.lower() not in map(str.lower, fields)]:
            raise ValueError(f"tokenize names {missing}, but the fields are {fields}.")
        names = choose_names(fields, {name: name for name in options.tokenize}, records.place)
        return SeparateFields(options, {old: new for new, old in names.items()}, records)
    match = (_match_sound(records, options) if skips else None) or _match_first(records, options)
    if aligned and not (match and issubclass(match.kind, _OF_ALIGNED_FILES) and match.fields != SIDES):
        return SeparateFields(
            options, {name: name for name in fields if isinstance(records.columns[name], list)}, records
        )
    if match is None:
        raise ValueError(
            f"{records.place(0)} has the fields {fields}, which are no layout that can be tokenised: text; "
            "prompt with response or completion; instruction with output; messages; conversations; chosen with "
            "rejected; words. Name your columns, as in columns={'text': 'body'} (--column text=body), or list them "
            "in tokenize= (--tokenize)."
        )
    if match.made_already:
        raise ValueError(
            f"The data has both {match.fields[0]!r} and {match.made_already!r}. Leave out tokenizer= to use the ids "
            "that are there, or pick the fields to tokenise with columns= (--column)."
        )
    if match.kind is Text and (words := Words.tagged_in(records)):
        raise ValueError(
            f"The data has both 'text' and {words[0]!r} with {words[1]!r}. To learn the tags, pass columns={words}, "
            "and else columns=['text', ...] (--column)."
        )
    are_chats = options.chat_template is not None or (options.tokenizer.processor and any(map(is_medium, fields)))
    kind = _AS_CHATS.get(match.kind, match.kind) if are_chats else match.kind
    return kind(options, match.fields, records)


def _check_options(kind: RecordKind, options: TextOptions) -> None:
    """Refuse those that would have no effect on the data, which is then not what the user took it for."""
    what = f"the data is tokenised by its fields {kind.consumed[:2] or [TOKENS]}"
    if type(kind) in _AS_CHATS and options.variables:
        raise ValueError(
            f"chat_template_kwargs are for a chat template, but {what}, as plain text. Leave them out, or pass "
            'chat_template="default" to make chats of it.'
        )
    if not isinstance(kind, Chats | Pairs) and (options.chat_template is not None or options.variables):
        raise ValueError(f"chat_template and chat_template_kwargs are for chats, but {what}. Leave them out.")
    if options.classes and not isinstance(kind, Words):
        raise ValueError(f"classes numbers the tags of words, but {what}. Leave it out.")


def _tokenised(kind: RecordKind | None, skips: bool, records: Records) -> Tokenised:
    """Both stages for one part."""
    if kind is None:
        return Tokenised(records, Findings(), records.rows)
    (rendered,) = kind.rendered(iter([records]))
    return kind.tokenise(rendered, skips)


class Tokenising:
    """One pass over the records of the data called `name`. Without `options`, they pass as they are.

    Attributes:
        first: The first part, which shows the kind of the records.
        parts: The parts of the data, as its reader cuts them, that have not been tokenised yet.
        alone: A function that tokenises any one part. It can be pickled.
        consumed, separate, info: Those of the RecordKind. `info` is final only after `run`.
    """

    def __init__(
        self,
        parts: Iterator[Records],
        name: str,
        options: TextOptions | None,
        aligned: bool = False,
        skips: bool = False,
    ) -> None:
        if options and options.tokenize:
            parts = (records.with_paths(options.tokenize) for records in parts)
        if (first := next(parts, None)) is None:
            raise no_examples(name)
        self.first, self.parts = first, chain([first], parts)
        kind = _find_kind(first, options, aligned, skips) if options else None
        if kind and options:
            _check_options(kind, options)
        self._name, self._kind, self._skips = name, kind, skips
        self._processor = options.tokenizer.processor if options and isinstance(kind, Chats) else None
        self.alone = partial(_tokenised, kind, skips)
        self.consumed = kind.consumed if kind else []
        self.separate = kind.separate if kind else list(first.columns) if aligned else []
        self.info = kind.info if kind else None
        # One window of a stream may well have nothing but empty texts.
        self._filled = kind.filled if kind and options and not options.in_windows else ()

    def dimensions(self, given: Dimensions) -> Dimensions:
        """With the fields that tokenising makes in their own dimensions, or in that of the tokens."""
        kin = [name for name in (self._kind.kin if self._kind else ()) if not given.mentions(name)]
        return given.apart(self.separate).declaring({(name, 0): given.of_tokens for name in kin})

    def run(
        self, finish: Callable[[Tokenised], T], task: str, skip: int = 0, on_ray: bool = False
    ) -> Generator[T, None, None]:
        """`finish` of each tokenised part but the first `skip`, in order, showing progress under the name `task`."""
        is_empty: dict[str, bool] = {}
        parts, tokenise = self._noting_empty_fields(is_empty), self.alone
        examples = sum(records.rows for records in islice(parts, skip))
        if on_ray:
            parts = (records.compact() for records in parts)
        elif self._kind:  # Rendering is a stage of its own, since threads cannot share it.
            parts, tokenise = self._kind.rendered(parts), partial(self._kind.tokenise, skips=self._skips)

        def work(records: Records) -> tuple[T, bool, bool, int, float]:
            made = tokenise(records)
            return finish(made), made.were_ended, any(made.examples.values(MEDIA_TOKENS)), records.rows, records.done

        results = ordered_map(work, parts, "ray") if on_ray else ordered_map(work, parts, "threads", _THREADS)
        were_ended, had_media = set(), skip > 0
        with closing(parts), ProgressLine(task) as progress, closing(results):
            for result, is_ended, has_media, rows, done in results:
                yield result
                were_ended.add(is_ended)
                had_media |= has_media
                progress.update(examples := examples + rows, done)
        if self.info and were_ended == {True}:  # The end tokens are the user's own, so they stay for an encoder too.
            self.info = replace(self.info, appended=0)
        if self.info and self._processor and had_media:
            self.info = replace(self.info, media=self._processor.description())
        if empty := [name for name in is_empty if is_empty[name]]:
            raise ValueError(
                f"{self._name} has nothing to tokenise in the field {min(empty)!r}, which is empty in every record. "
                "Name the fields that hold the text, as in columns={'text': 'body'} (--column text=body)."
            )

    def _noting_empty_fields(self, is_empty: dict[str, bool]) -> Generator[Records, None, None]:
        """The parts. Meanwhile `is_empty` says of each field of text whether all its values so far are empty."""
        for records in self.parts:
            for name in self._filled:
                if is_empty.get(name, True) and (values := [one for one in records.values(name) if one is not None]):
                    is_empty[name] = all(isinstance(value, str | list) and not value for value in values)
            yield records
