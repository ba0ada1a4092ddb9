"""One face for the built-in byte tokenizer, those of `transformers` and those of `tokenizers`."""

import json
import os
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from infeed.arrays.runs import starts_of
from infeed.arrays.types import Ints
from infeed.store.checksums import checksum

Runs: TypeAlias = tuple[Ints, Ints]  # values, and where those of each example start
Spans: TypeAlias = list[tuple[int, int]]


def as_runs(lists: Sequence[Sequence[int]]) -> Runs:
    starts = starts_of(np.fromiter(map(len, lists), np.int64, len(lists)))
    return np.fromiter(chain.from_iterable(lists), np.int32, starts[-1]), starts


class Tokenizer(ABC):
    """Never pads or truncates."""

    name = "bytes"
    pad_id: int | None = None
    eos_id: int | None = None
    chat_template: str | dict[str, str] | None = None

    def __init__(self) -> None:
        self.named_tokens: dict[str, Any] = {}  # such as "eos_token", for chat templates
        self.added_tokens: list[str] = []

    @abstractmethod
    def identity(self) -> str:
        """Everything that decides the ids."""

    @cached_property
    def vocabulary(self) -> str:
        """A digest of what each id means. Tokenizers that share it can share a batch."""
        return self.name

    @abstractmethod
    def encode(self, texts: list[str]) -> Runs:
        """The ids of each text, without special tokens."""

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that usually go before and after a text."""
        return [], []

    def encode_with_spans(self, texts: list[str], spans: list[Spans]) -> tuple[Runs, list[list[int]]]:
        """Also turn each text's spans of characters into start, end, start, end, ... in tokens."""
        heads = [[text[:cut] for span in found for cut in span] for text, found in zip(texts, spans, strict=True)]
        return self.encode(texts), [np.diff(self.encode(parts)[1]).tolist() for parts in heads]


class Bytes(Tokenizer):
    """A token for each byte of UTF-8, whose id is the byte's value."""

    def identity(self) -> str:
        return self.name

    def encode(self, texts: list[str]) -> Runs:
        encoded = [text.encode() for text in texts]
        starts = starts_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        return np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32), starts


class _HuggingFace(Tokenizer):
    """What the two kinds of Hugging Face tokenizer share."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self._original = original
        self.name = getattr(original, "name_or_path", "") or type(original).__name__
        self.pad_id = getattr(original, "pad_token_id", None)
        self.eos_id = getattr(original, "eos_token_id", None)
        self.chat_template = getattr(original, "chat_template", None)
        self.named_tokens = dict(getattr(original, "special_tokens_map", {}))

    @abstractmethod
    def _encode_one(self, text: str, special: bool) -> list[int]: ...

    @cached_property
    def vocabulary(self) -> str:
        ids = self._original.get_vocab()
        return checksum(json.dumps(sorted(ids, key=ids.get)).encode())

    def _probes(self) -> Any:
        yield "a"
        yield from sorted(self._original.get_vocab())

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        for probe in self._probes():
            bare, framed = self._encode_one(probe, False), self._encode_one(probe, True)
            found = [at for at in range(len(framed)) if bare and framed[at : at + len(bare)] == bare]
            if len(found) == 1:
                return framed[: found[0]], framed[found[0] + len(bare) :]
        raise ValueError(f"Cannot tell where {self.name} puts its special tokens. Tokenise the data yourself.")


class _Compiled(_HuggingFace):
    """A `tokenizers.Tokenizer`, bare or inside a `transformers` one. It uses all cores."""

    def __init__(self, original: Any, backend: Any) -> None:
        super().__init__(original)
        self._backend = backend
        self._split_special = bool(getattr(original, "split_special_tokens", backend.encode_special_tokens))
        self.added_tokens = [token.content for token in backend.get_added_tokens_decoder().values()]
        if original is backend and backend.padding:
            self.pad_id = backend.padding["pad_id"]

    @cached_property
    def _saved(self) -> str:
        """The backend without padding and truncation, which `transformers` sets anew at each call."""
        saved: str = self._backend.to_str()
        if not (self._backend.padding or self._backend.truncation):
            return saved
        copy = type(self._backend).from_str(saved)
        copy.no_padding()
        copy.no_truncation()
        return str(copy.to_str())

    @cached_property
    def _own(self) -> Any:
        """A copy, so that neither we nor the caller change the other's settings."""
        copy = type(self._backend).from_str(self._saved)
        copy.encode_special_tokens = self._split_special
        return copy

    def identity(self) -> str:
        return f"{self._split_special}{self._saved}"

    def _encode_one(self, text: str, special: bool) -> list[int]:
        return list(self._own.encode(text, add_special_tokens=special).ids)

    def encode(self, texts: list[str]) -> Runs:
        return as_runs([encoding.ids for encoding in self._own.encode_batch_fast(texts, add_special_tokens=False)])

    def encode_with_spans(self, texts: list[str], spans: list[Spans]) -> tuple[Runs, list[list[int]]]:
        encodings = self._own.encode_batch(texts, add_special_tokens=False)
        cuts: list[list[int]] = []
        for encoding, found in zip(encodings, spans, strict=True):
            offsets = encoding.offsets
            cuts.append([])
            for start, end in found:  # A token that overlaps the span belongs to it.
                cuts[-1].append(bisect_right(offsets, start, key=itemgetter(1)))
                cuts[-1].append(bisect_left(offsets, end, key=itemgetter(0)))
        return as_runs([encoding.ids for encoding in encodings]), cuts


class _Interpreted(_HuggingFace):
    """A `transformers` tokenizer written in Python."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.added_tokens = list(original.get_added_vocab())

    def identity(self) -> str:
        kind, settings = type(self._original), self._original.init_kwargs
        plain = {key: value for key, value in settings.items() if isinstance(value, bool | int | float | str)}
        return json.dumps(
            [kind.__module__, kind.__name__, plain, self._original.get_vocab(), self.frame], sort_keys=True
        )

    def _encode_one(self, text: str, special: bool) -> list[int]:
        encoded = self._original(text, add_special_tokens=special, padding=False, truncation=False, verbose=False)
        return list(encoded["input_ids"])

    def encode(self, texts: list[str]) -> Runs:
        return as_runs([self._encode_one(text, False) for text in texts])


def open_tokenizer(given: Any) -> Tokenizer:
    """Open whatever `tokenizer=` takes. The result can be passed as `tokenizer=` again, at no cost."""
    if isinstance(given, Tokenizer):
        return given
    if isinstance(given, str) and given == "bytes":
        return Bytes()
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        return _from_pretrained(str(path)) if path.exists() else _from_hub(os.fspath(given))
    backend = getattr(given, "backend_tokenizer", given)
    if hasattr(backend, "encode_batch_fast"):
        return _Compiled(given, backend)
    if hasattr(given, "get_added_vocab"):
        return _Interpreted(given)
    raise TypeError(
        f'tokenizer must be "bytes", a Hugging Face name, a folder, or a tokenizer of `transformers` or '
        f"`tokenizers`; got a {type(given).__name__}."
    )


def import_transformers(purpose: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError(
            f"{purpose} needs transformers: pip install 'infeed[text]'. The tokenizer \"bytes\" is built in."
        ) from None
    return transformers


def _from_pretrained(name: str) -> Tokenizer:
    transformers = import_transformers(f"The tokenizer {name!r}")
    try:
        if Path(name).is_file():
            return open_tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_file=name))
        opened = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if opened.get_vocab().keys() <= opened.get_added_vocab().keys():  # as from a folder with only a model
            raise ValueError("it has no vocabulary.")
        return open_tokenizer(opened)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f'Cannot open the tokenizer {name!r}: {cause}\nGive "bytes", the name of a model on the Hugging Face '
            "Hub, or a folder written by save_pretrained."
        ) from error


_from_hub = lru_cache(maxsize=4)(_from_pretrained)
