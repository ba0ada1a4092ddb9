"""What every kind of record has in common: its options, the checks of its text, and replacing fields by token ids."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from infeed.arrays.types import Ints
from infeed.errors import BadExample
from infeed.readers.records import MAX_RECORD, Records, Values
from infeed.readers.reporting import Findings, sift
from infeed.store.checksums import checksum
from infeed.store.dimensions import as_list
from infeed.text.extras import is_missing, plain
from infeed.text.hugging_face import is_encoding_failure, open_tokenizer
from infeed.text.tokenizer import Runs, Tokenizer


@dataclass(frozen=True)
class TextOptions:
    """The options that decide how text is tokenised."""

    tokenizer: Tokenizer
    eos: bool | None = None  # None leaves it to the kind of record
    chat_template: str | None = None
    tokenize: tuple[str, ...] = ()  # fields to tokenise each on its own, whatever kind the records are
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    each_turn: bool = False
    classes: Mapping[str, int] = field(default_factory=dict)  # the number of each tag that is a name
    fetch_urls: bool = False
    kinds: tuple[type["RecordKind"], ...] = ()  # to look for in place of the usual ones
    learns_blanks: bool = False  # whether those kinds take a blank response
    in_windows: bool = False  # whether the data is a stream, of which only one window is tokenised at a time
    told: set[str] = field(default_factory=set, compare=False)  # the warnings given, which a stream must not repeat

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "TextOptions | None":
        """From the arguments of `load`, `prepare` or `stream`, by name. None if there is no tokenizer."""
        eos = None if given["eos"] is None else bool(given["eos"])
        template, tokenize = given["chat_template"], tuple(as_list(given["tokenize"] or ()))
        variables, each_turn = given.get("chat_template_kwargs") or {}, bool(given.get("each_turn"))
        if not isinstance(variables, Mapping):
            raise TypeError(f"chat_template_kwargs must be a dict of the template's variables, got {variables!r:.60}.")
        classes = _numbered(given.get("classes"))
        if given["tokenizer"] is not None:
            tokenizer = open_tokenizer(given["tokenizer"])
            settings = eos, template, tokenize, plain(variables), each_turn, classes, bool(given.get("fetch_urls"))
            return cls(tokenizer, *settings, in_windows="window" in given)
        if eos or template is not None or tokenize or variables or each_turn or classes or given.get("fetch_urls"):
            names = "eos, chat_template, chat_template_kwargs, each_turn, fetch_urls, classes and tokenize"
            raise ValueError(f"{names} need a tokenizer. Pass tokenizer= (--tokenizer).")
        return None

    def __post_init__(self) -> None:
        if self.eos and self.end_token() is None:
            raise ValueError(f"eos asks for an end token, but the tokenizer {self.tokenizer.name} has none.")
        self.templates()

    def end_token(self) -> int | None:
        """The id of the tokenizer's, if it has one."""
        if len(ends := self.tokenizer.undeclared_ends) > 1:
            raise ValueError(
                f"The tokenizer {self.tokenizer.name} does not say which of {ends} is its end token. Give the model's "
                "name or folder as the tokenizer, or a transformers.PreTrainedTokenizerFast with eos_token=. To end "
                "the examples with none, pass eos=False (--no-eos)."
            )
        return self.tokenizer.eos_id

    def templates(self) -> Mapping[str, str | None]:
        """The chat templates in use, by name: `chat_template`, the tokenizer's of that name, or the tokenizer's own."""
        own: Any = self.tokenizer.chat_template
        given = self.chat_template
        own = own if isinstance(own, dict) else {"default": own}
        if given is None:
            return dict(own)
        if isinstance(given, str) and given in own:
            return {"default": own[given]}
        if not isinstance(given, str) or "{" not in given:
            raise ValueError(f"chat_template must be the text of a Jinja template, got {given!r:.60}.")
        return {"default": given}

    def given(self) -> str:
        """A digest of the options that the user gave, and of the tokenizer's vocabulary.

        Options at their defaults are left out, so the digest outlasts a new option or a correction to tokenising.
        """
        options = {
            "vocabulary": self.tokenizer.vocabulary,
            "eos": self.eos,
            "chat_template": self.chat_template,
            "chat_template_kwargs": self.variables,
            "tokenize": self.tokenize,
            "each_turn": self.each_turn,
            "classes": self.classes,
        }
        return checksum(json.dumps({name: value for name, value in options.items() if value}, sort_keys=True).encode())

    def identity(self) -> str:
        """Everything here that decides the tokens, for the key of the cache."""
        tokenizer = self.tokenizer
        settings = [self.eos, self.tokenize, self.variables, self.each_turn, self.classes, self.kinds]
        settings += [self.chat_template is None, self.templates()]
        settings += [self.fetch_urls, tokenizer.processor.identity()] if tokenizer.processor else []
        ids = [tokenizer.pad_id, tokenizer.eos_id]
        tokens = [*ids, tokenizer.named_tokens, tokenizer.label_special_tokens, tokenizer.has_types]
        return json.dumps([settings, tokens], default=str) + tokenizer.identity()


def _numbered(classes: Any) -> dict[str, int]:
    """From `classes=`, which is the names in order or a model's `label2id`."""
    names = [] if classes is None else as_list(classes)
    numbers = dict(classes) if isinstance(classes, Mapping) else {name: number for number, name in enumerate(names)}
    if len(numbers) < len(names) or not all(isinstance(name, str) and isinstance(numbers[name], int) for name in names):
        raise ValueError(f"classes must list each tag's name once, or map names to numbers; got {classes!r:.80}.")
    return numbers


@dataclass(frozen=True)
class TextInfo:
    """What tokenising leaves for the collates, beside the ids and their targets. Prepared data stores these names."""

    tokenizer: str | None = None
    vocabulary: str | None = None  # a digest, if known
    pad_id: int | None = None
    eos_id: int | None = None
    closing: int = 0  # special tokens at the end of every example, which truncation keeps
    opening: int = 0  # likewise at the start
    between: int = 0  # and between its two texts, if it has two
    appended: int = 0  # 1 if the last of the `closing` is an end token that neither tokenizer nor user asked for
    ends_with_eos: bool | None = None  # None for chats, which end as their template says, and where it is not known
    is_described: bool = False  # whether `ends_with_eos` was filled in, which folders before version 1.3 lack
    media: str | None = None  # if any chat has images or audio: the processor's `description`


def text_info(options: TextOptions) -> TextInfo:
    """What is known of any data with this tokenizer, even if it is tokenised already."""
    tokenizer = options.tokenizer
    return TextInfo(tokenizer.name, tokenizer.vocabulary, tokenizer.pad_id, tokenizer.eos_id, is_described=True)


def first_of(fields: Collection[str], *names: str) -> str:
    """The first of `names` that is one of the `fields`, or else an empty text."""
    return next((name for name in names if name in fields), "")


def list_array(runs: Runs) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(runs[1], pa.int32()), pa.array(runs[0]))


def bad_record(records: Records, row: int, kind: str, cause: str, remedy: str, joint: str = ": ") -> BadExample:
    return BadExample(records.place(row), kind, cause, remedy, row, joint)


def placed(records: Records, row: int, fault: BadExample) -> BadExample:
    """A fault that was found without knowing its record."""
    return fault.at(records.place(row), row)


def check_text(records: Records, row: int, text: Any, what: str, joint: str = ": ") -> None:
    """Refuse a record whose `text` cannot be tokenised. `what` names the text in the message."""
    if text is None:
        kind = cause = f"{what} is null or missing"
        remedy = "Fill it in, or remove the example."
    elif not isinstance(text, str):
        kind, cause, remedy = f"{what} is not text", f"{what} is {text!r:.60}, not text", "Mend or remove the example."
    elif len(text) > MAX_RECORD:
        kind = cause = f"{what} is longer than the limit of {MAX_RECORD:,} characters"
        remedy = "Cut it into several records."
    else:
        try:
            text.encode()
            return
        except UnicodeEncodeError as error:
            kind, remedy = f"{what} holds half a character", "Remove it."
            cause = f"{kind}, {text[error.start]!r}"
    raise bad_record(records, row, kind, cause, remedy, joint)


def texts_of(records: Records, name: str, optional: bool = False) -> list[str]:
    """The checked texts in a field. If it is `optional`, a record that lacks it has an empty text."""
    texts, what = records.values(name), f"field {name!r}"
    if optional:
        texts = ["" if is_missing(text) else text for text in texts]
    for row, text in enumerate(texts):
        check_text(records, row, text, what)
    return texts


def responses_of(records: Records, name: str, options: TextOptions) -> list[str]:
    """As `texts_of`, for texts that are learnt. A blank one would teach the model to say nothing."""
    texts = texts_of(records, name)
    for row, text in enumerate(texts):
        if (not text or text.isspace()) and not options.learns_blanks:
            raise bad_record(
                records, row, f"{name} is blank", f"field {name!r} is blank", "Fill it in, or remove the example."
            )
    return texts


@dataclass
class Encoded:
    """The columns that a kind makes of some records."""

    columns: dict[str, dict[str, Values]]  # under the name of the column whose place they take
    findings: Findings = field(default_factory=Findings)
    rows: Ints | None = None  # the record of each example, unless there is one example for each record
    were_ended: bool = False  # whether every text came with its end token


@dataclass(frozen=True)
class Tokenised:
    """The examples that some records gave, with all their fields."""

    examples: Records
    findings: Findings
    records: int  # how many they were made from
    rows: Ints | None = None  # as in Encoded
    were_ended: bool = False  # likewise


class RecordKind(ABC):
    """A kind of record, such as a chat. It replaces some fields by token ids, and leaves the others as they are.

    A kind is a subclass with `match` and `_encode`, and an entry in `tokenising.KINDS`. An instance holds nothing of
    the records that it has seen, and can be pickled, so any process can tokenise any part of the data.

    Attributes:
        consumed: The fields that it replaces.
        filled: Those of them that must not be empty in every record.
        absent: Fields that it would have consumed if the first records had them. No later record may have one.
        separate: The fields that it makes and that must each have their own dimension.
        kin: Those that it makes under names of the data's, and that have an entry for each token.
        info: What collates must know of its examples.
    """

    def __init__(self, options: TextOptions, fields: Sequence[str], first: Records) -> None:
        """`fields` are those that `match` gave, and `first` are the first records."""
        self._options, self._tokenizer = options, options.tokenizer
        self.consumed = list(fields)
        self.filled: Sequence[str] = ()
        self.absent: Sequence[str] = ()
        self.separate: list[str] = []
        self.kin: list[str] = []
        self.info = text_info(options)

    @classmethod
    def match(cls, record: Mapping[str, Any]) -> tuple[str, ...] | None:
        """The fields that make the record one of this kind, or None if it is not one."""
        return None

    def rendered(self, parts: Iterator[Records]) -> Generator[Records, None, None]:
        """The records as `tokenise` takes them. This is the stage for work in Python, which threads cannot share."""
        yield from parts

    @abstractmethod
    def _encode(self, records: Records) -> Encoded: ...

    def tokenise(self, records: Records, skips: bool) -> Tokenised:
        """The examples of records that have been `rendered`. If it `skips` the bad ones, there may be none."""
        if not skips:
            return self._tokenised(records)
        skipped = Findings()
        rows, made = sift(
            lambda some: self._tokenised(records.only(some, self.consumed)), records.rows, records.place, skipped
        )
        if made is None:
            return Tokenised(records.take(rows), skipped, records.rows, rows)
        made.findings.add(skipped)
        if len(rows) == records.rows:
            return made
        return replace(made, records=records.rows, rows=rows if made.rows is None else rows[made.rows])

    def _tokenised(self, records: Records) -> Tokenised:
        try:
            made = self._encode(records)
        except Exception as error:
            if not is_encoding_failure(error):
                raise
            kind, later = "cannot be tokenised", f"or one of the {records.rows - 1:,} after it, " * (records.rows > 1)
            remedy, joint = "Mend the text or the tokenizer.", ", " if later else " "
            raise bad_record(records, 0, kind, f"{later}{kind} ({error})", remedy, joint) from error
        new = {name: values for columns in made.columns.values() for name, values in columns.items()}
        self._check_other_fields(records, new)
        others = replace(records, columns={n: v for n, v in records.columns.items() if n not in self.consumed})
        if made.rows is not None:
            others = others.take(made.rows, records.columns)
        columns: dict[str, Values] = {}
        for name in records.columns:
            if name in others.columns:
                columns[name] = others.columns[name]
            columns |= made.columns.get(name, {})
        return Tokenised(
            replace(others, columns=columns | new), made.findings, records.rows, made.rows, made.were_ended
        )

    def _check_other_fields(self, records: Records, new: Collection[str]) -> None:
        """Refuse a value that one of the `new` fields would overwrite, or that would be left out of the tokens."""
        for name in records.columns:
            if name in self.consumed:
                continue
            if name in new:
                cause = f"field {name!r} is one that tokenising makes"
                remedy = "Remove it, or pick the fields to tokenise with columns= (--column)."
            elif name in self.absent:
                cause = f"field {name!r} is not in the first records, which show what to tokenise"
                remedy = "Give the first record that field too, or leave it out with columns= (--column)."
            else:
                continue
            for row, value in enumerate(records.values(name)):
                if value is not None:
                    raise bad_record(records, row, cause, cause, remedy)
