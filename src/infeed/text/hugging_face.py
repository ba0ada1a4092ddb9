"""The tokenizers of `transformers` and of `tokenizers`, and opening whatever `tokenizer=` takes.

No other file reaches into these tokenizers. This one is written for `transformers` 4.57 to 5.x, with the `tokenizers`
that it installs. It uses no underscore names, but it does rely on things that the two do not document:

- The attributes `init_kwargs`, `split_special_tokens` and `tgt_lang`, and Marian's `spm_target`.
- That `tokenizers` raises a bare `Exception` for a text that it cannot encode.
- That `tokenizers` cuts a text at its added tokens before anything else, which `_Rust.encode_with_spans` needs.
"""

import json
import os
import re
import sys
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cache, cached_property, lru_cache
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from infeed.arrays.runs import ranges, starts_of
from infeed.errors import require
from infeed.store.checksums import checksum
from infeed.text.media.processor import Processor
from infeed.text.tokenizer import Bytes, Lists, Runs, Spans, SpecialTokens, Tokenizer, Vocabulary, as_runs

_OLDEST = "4.57.1"
_LIKE_AN_END = re.compile(
    r"</s>|[<\[]\W?(eos|eod|eot|eot_id|im_end|end.?of.?(text|sentence|turn))\W?[>\]]", re.IGNORECASE
)
_LIKE_A_MEDIUM = re.compile("image|img|audio", re.IGNORECASE)


class _HuggingFace(Tokenizer):
    """What the two kinds of Hugging Face tokenizer share."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self.name = getattr(original, "name_or_path", "") or type(original).__name__
        self.pad_id = getattr(original, "pad_token_id", None)
        self.eos_id = getattr(original, "eos_token_id", None)
        self.chat_template = getattr(original, "chat_template", None)
        self.named_tokens = dict(getattr(original, "special_tokens_map", {}))
        self.has_types = "token_type_ids" in getattr(original, "model_input_names", ["token_type_ids"])
        self.is_ctc = any(re.search("CTC|Parakeet", kind.__name__) for kind in type(original).__mro__)
        self.lacks_target_language = getattr(original, "tgt_lang", "") is None

    @abstractmethod
    def _encode_one(self, text: str, special: bool) -> list[int]: ...

    @cached_property
    def vocabulary(self) -> str:
        ids = self._original.get_vocab()
        return checksum(json.dumps(sorted(ids, key=ids.get)).encode())

    def for_masking(self) -> Vocabulary:
        original = self._original
        if getattr(original, "mask_token_id", None) is None:
            return super().for_masking()
        added = (id for id, token in original.added_tokens_decoder.items() if token.special)
        specials = tuple(sorted({*original.all_special_ids, *added}))
        ordinary = np.setdiff1d(list(original.get_vocab().values()), specials).astype(np.int64)
        return Vocabulary(self.vocabulary, original.mask_token_id, specials, ordinary)

    def _probes(self) -> Iterator[str]:
        """Short texts to try. Listing the vocabulary is slow, so that waits until the first has failed."""
        yield "a"
        yield from sorted(self._original.get_vocab())

    def _encode_label(self, text: str, special: bool) -> list[int]:
        return list(self._original(text_target=text, add_special_tokens=special, verbose=False)["input_ids"])

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        return self._added_by(self._encode_one)

    @cached_property
    def label_special_tokens(self) -> SpecialTokens | None:
        translates = getattr(self._original, "tgt_lang", None) or hasattr(self._original, "spm_target")
        return self._added_by(self._encode_label) if translates else None

    @property
    def starts_decoder(self) -> bool:
        return "<|startoftranscript|>" in self.added_tokens and bool(self.special_tokens.before)

    @cached_property
    def _known_ids(self) -> set[int]:
        return set(self._original.get_vocab().values())

    def _added_by(self, encode: Callable[[str, bool], list[int]]) -> SpecialTokens:
        """Encode a short text with special tokens and without, and see what lies around it."""
        for probe in self._probes():
            bare, whole = encode(probe, False), encode(probe, True)
            found = [at for at in range(len(whole)) if bare and whole[at : at + len(bare)] == bare]
            if len(found) == 1:
                return SpecialTokens(whole[: found[0]], whole[found[0] + len(bare) :])
        raise ValueError(f"Cannot tell where {self.name} puts its special tokens. Tokenise the data yourself.")


class _Rust(_HuggingFace):
    """A `tokenizers.Tokenizer`, bare or inside a `transformers` one. It uses all cores."""

    def __init__(self, original: Any, backend: Any) -> None:
        super().__init__(original)
        self._backend = backend
        self._split_special = bool(getattr(original, "split_special_tokens", backend.encode_special_tokens))
        self.added_tokens = {token.content: id for id, token in backend.get_added_tokens_decoder().items()}
        if original is backend and backend.padding:
            self.pad_id = backend.padding["pad_id"]
        if self.eos_id is None:  # A tokenizer.json does not say what its special tokens are for.
            self.undeclared_ends = list(filter(_LIKE_AN_END.fullmatch, self.added_tokens))
        if len(self.undeclared_ends) == 1:
            (end,) = self.undeclared_ends
            self.eos_id, self.named_tokens = self.added_tokens[end], {**self.named_tokens, "eos_token": end}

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

    def __getstate__(self) -> dict[str, Any]:
        """A backend's pickle lacks `encode_special_tokens`, so the copy is made anew."""
        return {name: value for name, value in vars(self).items() if name != "_own"}

    def identity(self) -> str:
        return f"{self._split_special}{self._saved}"

    def _encode_one(self, text: str, special: bool) -> list[int]:
        return list(self._own.encode(text, add_special_tokens=special).ids)

    def encode(self, texts: list[str]) -> Runs:
        return as_runs([encoding.ids for encoding in self._own.encode_batch_fast(texts, add_special_tokens=False)])

    @cached_property
    def adds_space(self) -> bool:
        normalizer, splitter = self._backend.normalizer, self._backend.pre_tokenizer
        text = normalizer.normalize_str("a") if normalizer else "a"
        return len("".join(part for part, _ in splitter.pre_tokenize_str(text)) if splitter else text) > 1

    def encode_pairs(self, texts: list[str], seconds: list[str]) -> tuple[Lists, Lists]:
        encodings = self._own.encode_batch_fast([(a, b) if b else a for a, b in zip(texts, seconds, strict=True)])
        return [encoding.ids for encoding in encodings], [encoding.type_ids for encoding in encodings]

    def encode_with_spans(self, texts: list[str], spans: list[Spans]) -> tuple[Runs, Lists]:
        """Chats repeat their system prompts, tools and history, so each distinct chunk of text is encoded once.

        A chunk runs from one added token to the next. No token reaches across such a cut. Encoding each chat whole
        takes five times as long where the chats share a long system prompt.
        """
        added, cutting = self._cutting_tokens
        bounds = [
            [0, *(m.start() for m in added.finditer(text) if (m[1] or m[0]) in cutting), len(text)] for text in texts
        ]
        numbers: dict[str, int] = {}
        chunks = [
            [numbers.setdefault(text[start:end], len(numbers)) for start, end in pairwise(cuts)]
            for text, cuts in zip(texts, bounds, strict=True)
        ]
        encodings = self._own.encode_batch(list(numbers), add_special_tokens=False)
        lengths = list(map(len, encodings))

        @cache
        def token_at(chunk: int, at: int, is_end: bool) -> int:
            chars = encodings[chunk].token_to_chars  # Listing all the offsets is slow.
            search = bisect_left if is_end else bisect_right
            return search(range(lengths[chunk]), at, key=lambda token: chars(token)[not is_end])

        cuts, sizes = [], []
        for own, chars, found in zip(chunks, bounds, spans, strict=True):
            firsts, row = [0, *accumulate(lengths[chunk] for chunk in own)], []
            for side, cut in enumerate(chain.from_iterable(found)):
                i = min(bisect_right(chars, cut), len(own)) - 1
                row.append(firsts[i] + token_at(own[i], cut - chars[i], side % 2 == 1))
            cuts.append(list(accumulate(row, max)))
            sizes.append(firsts[-1])
        counts, order = np.array(lengths), np.fromiter(chain.from_iterable(chunks), np.int64)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32, counts.sum())
        return (ids[ranges(starts_of(counts)[order], counts[order])], starts_of(np.array(sizes))), cuts

    @cached_property
    def _cutting_tokens(self) -> tuple[re.Pattern[str], set[str]]:
        """A pattern for the added tokens in raw text, and those of them that do not depend on what precedes them.

        An image is hundreds of one token. So a token that begins no other is matched with its repeats, but the last.
        """
        added = {} if self._split_special else self._own.get_added_tokens_decoder()
        raw = [token for token in added.values() if not token.normalized]
        ordered = sorted((token.content for token in raw), reverse=True)
        beginning = {token for before, token in pairwise(ordered) if before.startswith(token)}
        alone, others = (
            "|".join(re.escape(token) for token in ordered if (token in beginning) == begins) or "(?!)"
            for begins in (False, True)
        )
        pattern = re.compile(rf"({alone})(?:\1(?=\1))*|{others}")
        return pattern, {t.content for t in raw if not (t.lstrip or t.single_word or t.content[:1].isspace())}

    def _decode_known(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))


class _Python(_HuggingFace):
    """A `transformers` tokenizer written in Python."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.added_tokens = dict(original.get_added_vocab())

    def identity(self) -> str:
        kind, settings = type(self._original), self._original.init_kwargs
        plain = {key: value for key, value in settings.items() if isinstance(value, bool | int | float | str)}
        return json.dumps(
            [kind.__module__, kind.__name__, plain, self._original.get_vocab(), self.special_tokens], sort_keys=True
        )

    def _encode_one(self, text: str, special: bool) -> list[int]:
        encoded = self._original(text, add_special_tokens=special, padding=False, truncation=False, verbose=False)
        return list(encoded["input_ids"])

    def encode(self, texts: list[str]) -> Runs:
        return as_runs([self._encode_one(text, False) for text in texts])

    @cached_property
    def adds_space(self) -> bool:
        return "".join(self._original.tokenize("a")).startswith(("\u2581", "\u0120"))

    def encode_labels(self, texts: list[str]) -> Runs:
        return as_runs([self._encode_label(text, False) for text in texts])

    def encode_pairs(self, texts: list[str], seconds: list[str]) -> tuple[Lists, Lists]:
        pairs = zip(texts, seconds, strict=True)
        encoded = [self._original(a, b or None, return_token_type_ids=True, verbose=False) for a, b in pairs]
        return [one["input_ids"] for one in encoded], [one["token_type_ids"] for one in encoded]

    def _decode_known(self, ids: list[int]) -> str:
        return str(self._original.decode(ids, clean_up_tokenization_spaces=False, spaces_between_special_tokens=False))


def is_encoding_failure(error: Exception) -> bool:
    """Whether this is how `tokenizers` refuses a text."""
    return type(error) is Exception


def open_tokenizer(given: Any) -> Tokenizer:
    """Open whatever `tokenizer=` takes. The result can be passed as `tokenizer=` again, at no cost."""
    if isinstance(given, Tokenizer):
        return given
    if isinstance(given, str) and given == "bytes":
        return Bytes()
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        return _from_pretrained(str(path)) if path.exists() else _from_hub(os.fspath(given))
    if hasattr(given, "apply_chat_template") and hasattr(vars(given).get("tokenizer"), "get_added_vocab"):
        return _with_processor(open_tokenizer(given.tokenizer), given)
    if hasattr(given, "get_added_vocab") and (transformers := sys.modules.get("transformers")):
        require(transformers, _OLDEST, "Tokenising")
    backend = getattr(given, "backend_tokenizer", given)
    if hasattr(backend, "encode_batch_fast"):
        return _Rust(given, backend)
    if hasattr(given, "get_added_vocab"):
        return _Python(given)
    raise TypeError(
        f'tokenizer must be "bytes", a Hugging Face name, a folder, a tokenizer of `transformers` or '
        f"`tokenizers`, or a processor; got a {type(given).__name__}."
    )


def _with_processor(tokenizer: Tokenizer, processor: Any) -> Tokenizer:
    """One that has no token for any medium, such as Whisper's, is only a holder of its tokenizer."""
    tokenizer.chat_template = getattr(processor, "chat_template", None) or tokenizer.chat_template
    found = Processor(processor, tokenizer.added_tokens)
    tokenizer.processor = found if found.markers or isinstance(processor, Exception) else None
    return tokenizer


def _processor_of(name: str, transformers: Any) -> Any:
    """If it cannot be opened, as when it needs torchvision, then the error. Text alone does not need it."""
    try:
        return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (ImportError, OSError, ValueError, TypeError, AttributeError) as error:
        return ValueError(str(error))


def _from_pretrained(name: str) -> Tokenizer:
    try:
        import transformers
    except ImportError:
        raise ImportError(
            f"The tokenizer {name!r} needs transformers: pip install 'infeed[text]'. The tokenizer "
            '"bytes" is built in.'
        ) from None
    require(transformers, _OLDEST, "Tokenising")
    try:
        if Path(name).is_file():
            return open_tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_file=name))
        opened = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if opened.get_vocab().keys() <= opened.get_added_vocab().keys():  # as from a folder with only a model
            raise ValueError("it has no vocabulary.")
        tokenizer = open_tokenizer(opened)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f'Cannot open the tokenizer {name!r}: {cause}\nGive "bytes", the name of a model on the Hugging Face '
            "Hub, or a folder written by save_pretrained."
        ) from error
    if any(map(_LIKE_A_MEDIUM.search, tokenizer.added_tokens)):
        return _with_processor(tokenizer, _processor_of(name, transformers))
    return tokenizer


_from_hub = lru_cache(maxsize=4)(_from_pretrained)
