"""Finding what kind of record the data holds, and the one loop that tokenises it."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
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
from infeed.text.records import RecordKind, TextInfo, TextOptions, Tokenised, first_of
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


@dataclass
class Seen:
    """What tokenising has shown of all the records so far, as JSON values."""

    is_empty: dict[str, bool] = field(default_factory=dict)  # for each field of text: whether all its values are
    were_ended: bool = True  # whether every text came with its end token
    has_media: bool = False

    def add(self, later: "Seen") -> None:
        self.is_empty |= {name: is_empty and self.is_empty.get(name, True) for name, is_empty in later.is_empty.items()}
        self.were_ended, self.has_media = self.were_ended and later.were_ended, self.has_media or later.has_media


class Tokenising:
    """One pass over the records of the data called `name`. Without `options`, they pass as they are.

    Attributes:
        first: The first part, which shows the kind of the records.
        parts: The parts of the data, as its reader cuts them, that have not been tokenised yet.
        alone: A function that tokenises any one part. It can be pickled.
        consumed, separate, info: Those of the RecordKind. `info` is final only after `conclude`.
    """

    def __init__(
        self,
        parts: Iterator[Records],
        name: str,
        options: TextOptions | None,
        aligned: bool = False,
        skips: bool = False,
    ) -> None:
        self._paths = options.tokenize if options else ()
        if (first := next(parts := self.with_paths(parts), None)) is None:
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

    def with_paths(self, parts: Iterator[Records]) -> Iterator[Records]:
        """A reader's parts, as `parts` has them."""
        return (records.with_paths(self._paths) for records in parts) if self._paths else parts

    def dimensions(self, given: Dimensions) -> Dimensions:
        """With the fields that tokenising makes in their own dimensions, or in that of the tokens."""
        kin = [name for name in (self._kind.kin if self._kind else ()) if not given.mentions(name)]
        return given.apart(self.separate).declaring({(name, 0): given.of_tokens for name in kin})

    def key(self) -> str:
        """What the first records have settled of how all are tokenised."""
        return ascii(
            [
                type(self._kind).__name__,
                [pair for pair in (vars(self._kind) if self._kind else {}).items() if _is_plain(pair)],
            ]
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy tokenises other parts in the same way."""
        return vars(self) | {"first": None, "parts": None}

    def each(
        self, parts: Iterator[Records], finish: Callable[[Tokenised], T], seen: Seen, skip: int = 0
    ) -> Generator[tuple[T, int, float], None, None]:
        """`finish` of each tokenised part but the first `skip`, with its records and the share of them that is read.

        `seen` takes in each part before its result is given. A copy is in a worker, and starts no others.
        """
        tokenise, alone = self.alone, self.first is None
        noted = parts = self._noting_empty_fields(parts, seen.is_empty)
        deque(islice(parts, skip), 0)
        if self._kind and not alone:  # Rendering is a stage of its own, since threads cannot share it.
            noted, tokenise = self._kind.rendered(parts), partial(self._kind.tokenise, skips=self._skips)

        def work(records: Records) -> tuple[T, bool, bool, int, float]:
            made = tokenise(records)
            return finish(made), made.were_ended, any(made.examples.values(MEDIA_TOKENS)), records.rows, records.done

        with closing(noted), closing(ordered_map(work, noted, "threads", 0 if alone else _THREADS)) as results:
            for result, were_ended, has_media, rows, done in results:
                seen.add(Seen({}, bool(were_ended), has_media))
                yield result, rows, done

    def conclude(self, seen: Seen) -> None:
        """Once all the data has been `seen`."""
        if self.info and seen.were_ended:  # The end tokens are the user's own, so they stay for an encoder too.
            self.info = replace(self.info, appended=0)
        if self.info and self._processor and seen.has_media:
            self.info = replace(self.info, media=self._processor.description())
        if empty := [name for name, is_empty in seen.is_empty.items() if is_empty]:
            raise ValueError(
                f"{self._name} has nothing to tokenise in the field {min(empty)!r}, which is empty in every record. "
                "Name the fields that hold the text, as in columns={'text': 'body'} (--column text=body)."
            )

    def run(self, task: str) -> Iterator[Tokenised]:
        """All the parts, showing progress under the name `task`."""
        examples, seen = 0, Seen()
        with ProgressLine(task) as progress, closing(self.each(self.parts, lambda made: made, seen)) as results:
            for made, rows, done in results:
                yield made
                progress.update(examples := examples + rows, done)
        self.conclude(seen)

    def _noting_empty_fields(
        self, parts: Iterator[Records], is_empty: dict[str, bool]
    ) -> Generator[Records, None, None]:
        for records in parts:
            for name in self._filled:
                if is_empty.get(name, True) and (values := [one for one in records.values(name) if one is not None]):
                    is_empty[name] = all(isinstance(value, str | list) and not value for value in values)
            yield records


def _is_plain(value: Any) -> bool:
    """Whether its text is the same in every process."""
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, str | int | type | TextInfo | None)
