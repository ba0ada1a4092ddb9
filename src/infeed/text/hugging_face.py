"""The tokenizers of `transformers` and of `tokenizers`, and opening whatever `tokenizer=` takes."""

import json
import os
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from infeed.store.checksums import checksum
from infeed.text.pieces import Piecewise
from infeed.text.tokenizer import Bytes, Lists, Runs, Spans, Tokenizer, Vocabulary, as_runs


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
        self.has_types = "token_type_ids" in getattr(original, "model_input_names", ["token_type_ids"])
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

    def _probes(self) -> Any:
        yield "a"
        yield from sorted(self._original.get_vocab())

    def _encode_target(self, text: str, special: bool) -> list[int]:
        return list(self._original(text_target=text, add_special_tokens=special, verbose=False)["input_ids"])

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        return self._frame_of(self._encode_one)

    @cached_property
    def target_frame(self) -> tuple[list[int], list[int]] | None:
        translates = getattr(self._original, "tgt_lang", None) or hasattr(self._original, "spm_target")
        return self._frame_of(self._encode_target) if translates else None

    def _frame_of(self, encode: Callable[[str, bool], list[int]]) -> tuple[list[int], list[int]]:
        for probe in self._probes():
            bare, framed = encode(probe, False), encode(probe, True)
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

    def __getstate__(self) -> dict[str, Any]:
        """A backend's pickle lacks `encode_special_tokens`, so the copy is made anew."""
        return {name: value for name, value in vars(self).items() if name not in ("_own", "_piecewise")}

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
        return len("".join(piece for piece, _ in splitter.pre_tokenize_str(text)) if splitter else text) > 1

    def encode_pairs(self, texts: list[str], seconds: list[str]) -> tuple[Lists, Lists]:
        encodings = self._own.encode_batch_fast([(a, b) if b else a for a, b in zip(texts, seconds, strict=True)])
        return [encoding.ids for encoding in encodings], [encoding.type_ids for encoding in encodings]

    def encode_with_spans(self, texts: list[str], spans: list[Spans]) -> tuple[Runs, Lists]:
        return self._piecewise.encode(texts, spans)

    @cached_property
    def _piecewise(self) -> Piecewise:
        return Piecewise(self._own)


class _Interpreted(_HuggingFace):
    """A `transformers` tokenizer written in Python."""

    has_offsets = False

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

    @cached_property
    def adds_space(self) -> bool:
        return "".join(self._original.tokenize("a")).startswith(("\u2581", "\u0120"))

    def encode_targets(self, texts: list[str]) -> Runs:
        return as_runs([self._encode_target(text, False) for text in texts])

    def encode_pairs(self, texts: list[str], seconds: list[str]) -> tuple[Lists, Lists]:
        pairs = zip(texts, seconds, strict=True)
        encoded = [self._original(a, b or None, return_token_type_ids=True, verbose=False) for a, b in pairs]
        return [one["input_ids"] for one in encoded], [one["token_type_ids"] for one in encoded]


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


def _from_pretrained(name: str) -> Tokenizer:
    try:
        import transformers
    except ImportError:
        raise ImportError(
            f"The tokenizer {name!r} needs transformers: pip install 'infeed[text]'. The tokenizer "
            '"bytes" is built in.'
        ) from None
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
