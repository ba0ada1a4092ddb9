"""What records and messages hold beside their texts, and which of that may not be passed over.

There are three things: switches that say what is learnt, the background that a reply depends on, and media. Anything
else is metadata. The errors here have no place yet: the caller that knows the record gives them one.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

from infeed.errors import BadExample

LEAVE_OUT = "leave the field out with columns= (--column)"


def bad_part(kind: str, cause: str, remedy: str = "Mend or remove the example.") -> BadExample:
    """A fault of one record or chat."""
    return BadExample("A record", kind, cause, remedy)


def parsed(value: Any) -> Any:
    """The value that a JSON text holds, or else `value` itself. CSV files keep their lists and dicts so."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def plain(value: Any, nulls: Collection[str] | None = None) -> Any:
    """The value in JSON's types, which give a template no method to call.

    If `nulls` is given, only those keys may hold None, and any other key that does is dropped.
    """
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        kept = (pair for pair in value.items() if pair[1] is not None or nulls is None or pair[0] in nulls)
        return {str(key): plain(entry, nulls) for key, entry in kept}
    if isinstance(value, list | tuple):
        return [plain(entry, nulls) for entry in value]
    if isinstance(value, str):
        return str.__str__(value)
    return plain(value.tolist(), nulls) if hasattr(value, "tolist") else str(value)


def is_missing(value: Any) -> bool:
    """pandas has NaN where others have None, and a CSV file an empty text."""
    return value is None or (isinstance(value, float) and value != value) or (isinstance(value, str) and not value)


def is_filled(value: Any) -> bool:
    """Whether there is a value other than an empty list or dict."""
    if isinstance(value, str):
        return value not in ("", "[]", "{}")
    return not (
        is_missing(value) or getattr(value, "size", 1) == 0 or (isinstance(value, list | tuple | dict) and not value)
    )


@lru_cache(maxsize=1024)
def words_of(name: Any) -> tuple[str, ...]:
    """The words that the name of a field is made of."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name)))


# Switches. Each tool has its own: OpenAI's `weight`, Axolotl's `train` and `train_detail`, ms-swift's `loss` and
# `loss_scale`, torchtune's `masked`, slime's `step_loss_mask`. So a switch is any name that is made of these words.

_FOR = {"learn", "learnable", "loss", "supervise", "supervised", "target", "train", "trainable", "trained", "training"}
_FACTORS = {"scale", "step", "weight", "weights"}
_AGAINST = {"disable", "dont", "exclude", "excluded", "ignore", "ignored", "masked", "no", "not", "skip"}
_JOINING = {
    *("apply", "as", "calculate", "compute", "do", "enable", "flag", "for", "from", "has", "in"),
    *("include", "is", "mask", "masks", "message", "need", "on", "sample", "should", "this", "to", "turn", "turns"),
    *("use", "with"),
}
_PARTIAL = {"detail", "details", "eos", "eot", "offsets", "ranges", "reasoning", "spans", "thinking"}
_SWITCHING = _FOR | {"ignore", "ignored", "exclude", "excluded", "mask", "masked", "masks", "skip", "weight", "weights"}
_NEVER_DEMANDING = _FACTORS | _AGAINST - {"masked"}  # A factor of 1, or not skipping, makes no target of a question.
_TRUTHS = {"true": 1, "yes": 1, "1": 1, "1.0": 1, "false": 0, "no": 0, "0": 0, "0.0": 0}
_USE_WEIGHT = "In its place, give each reply a 'weight': 1 to learn it, or 0 not to."


@lru_cache(maxsize=1024)
def is_switch(name: str) -> bool:
    words = set(words_of(name))
    is_made_of_them = words <= _FOR | _FACTORS | _AGAINST | _JOINING | _PARTIAL
    return is_made_of_them and bool(words & _SWITCHING) and name != "target"


def when_learnt(switch: str) -> bool:
    """The setting of a switch that means to learn, which for one such as `skip` is False."""
    return sum(word in _AGAINST for word in words_of(switch)) % 2 == 0


def _says_learn(name: str, value: Any, what: str) -> bool | None:
    """What a switch says. None if its value shows that it is none, as that of `"training": "run 7"` does."""
    words = words_of(name)
    setting = _TRUTHS.get(value.strip().lower(), value) if isinstance(value, str) else value
    if not is_filled(value) or (isinstance(setting, str | dict) and {"loss", "weight"}.isdisjoint(words)):
        return None
    if not _PARTIAL.isdisjoint(words):
        cause = f"{what} has the key {name!r}, but a reply is learnt whole or not at all"
        raise bad_part("a switch is for part of a reply", cause, _USE_WEIGHT)
    if setting not in (0, 1):
        cause = f"{what} has the {name} {value!r:.30}, but {name!r} can only be 0 or 1 here"
        raise bad_part("a switch is neither 0 nor 1", cause, _USE_WEIGHT)
    if {"mask", "masks"}.intersection(words) and _FOR.isdisjoint(words[:-1]):
        cause = f"{what} has the key {name!r}, which to some tools marks what is learnt, and to others what is not"
        raise bad_part("a switch is ambiguous", cause, _USE_WEIGHT)
    return bool(setting) == when_learnt(name)


def is_learnt(message: Mapping[str, Any], what: str) -> bool:
    """Whether it is a reply that no switch rules out, be that on the message or on its parts."""
    if len(message) == 2 and isinstance(message["content"], str):
        return bool(message["role"] == "assistant")
    parts = message["content"] if isinstance(message["content"], list) else []
    if message["role"] != "assistant":
        for name, value in (pair for holder in (message, *parts) for pair in holder.items() if is_switch(pair[0])):
            if _NEVER_DEMANDING.isdisjoint(words_of(name)) and _says_learn(name, value, what):
                cause = f"{what} is to be learnt by its {name!r}, but has the role {message['role']!r}"
                remedy = 'Remove that key. Only replies are learnt, or with CausalLM(train_on="all") every token.'
                raise bad_part("a message that is no reply is to be learnt", cause, remedy)
        return False

    def verdicts(holder: Mapping[str, Any]) -> set[bool | None]:
        return {_says_learn(name, value, what) for name, value in holder.items() if is_switch(name)} - {None}

    whole = verdicts(message)
    if len(found := whole.union(*(verdicts(part) or whole or {True} for part in parts))) > 1:
        names = sorted({name for holder in (message, *parts) for name in holder if is_switch(name)})
        raise bad_part("switches disagree", f"{what} is both learnt and not learnt by its {names}", _USE_WEIGHT)
    return False not in found


def check_no_switches(row: Mapping[str, Any]) -> None:
    """Refuse a field that picks among the messages. One value for the whole example is left to the collate."""
    for name, value in row.items():
        if is_switch(name) and is_filled(value):
            held = plain(parsed(value))
            # NeMo's `mask` names the roles that are not learnt.
            masks_replies = name == "mask" and isinstance(held, str) and "assistant" in held.lower()
            if masks_replies or (isinstance(held, list) and not any(isinstance(entry, str) for entry in held)):
                cause = f"field {name!r} is {value!r:.40}, which may say what is learnt"
                raise bad_part(f"{name} may say what is learnt", cause, f"{_USE_WEIGHT} If it does not, {LEAVE_OUT}.")


# Background

SYSTEM = ("system", "system_prompt", "system_message")
TOOLS = ("tools", "functions")
QUESTIONS = ("instruction", "question", "query", "problem", "input")  # what a prompt may be called, or be made of
BACKGROUND = (
    *SYSTEM,
    *TOOLS,
    *("context", "contexts", "documents", "passage", "passages", "history", "chat_history", "conversation_history"),
)

_LABELLING = {"from", "id", "role", "type"}  # keys whose values are no part of what is said


def _texts_in(value: Any, by_name: bool) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for entry in value:
            yield from _texts_in(entry, by_name)
    elif isinstance(value, dict):
        keys = ["name"] if by_name and "name" in value else value.keys() - _LABELLING
        yield from _texts_in([value[key] for key in keys], by_name)


def has_reached(text: str, name: str, value: Any) -> bool:
    """Whether `text` has all the words in the field `name`, however they are spaced. Of tools, the names will do."""
    if value is None or (isinstance(value, str) and value.strip() in text):
        return True
    held = plain(found if isinstance(found := parsed(value), list | dict) else value)
    lacking = [own for own in _texts_in(held, name in TOOLS) if own not in text]
    return not lacking or all(map("".join(text.split()).__contains__, ("".join(own.split()) for own in lacking)))


def check_reached(text: str, row: Mapping[str, Any], names: Collection[str], place: str) -> None:
    """Refuse a record whose `text` lacks one of these fields. `place` is where the user could put it."""
    for name in names:
        if not has_reached(text, name, row.get(name)):
            cause = f"field {name!r} would not reach the model, though the reply may depend on it"
            raise bad_part(f"{name} is left out", cause, f"Put it in {place}, or {LEAVE_OUT}.")


# Media

_MEDIA = {
    **dict.fromkeys(["image", "images", "img", "imgs", "jpeg", "jpg", "png", "webp"], "image"),
    **dict.fromkeys(["audio", "audios", "speech", "wav", "flac", "mp3"], "audio"),
    **dict.fromkeys(["video", "videos", "mp4"], "video"),
    "attachments": "",
}
TAKEN = "\0taken"  # a field of the records whose media a processor has, and whose parts only mark their places
_PROCESSOR = "For images and audio, pass the model's processor as tokenizer=."
_HOLDING = {
    "base",
    "bytes",
    "data",
    "file",
    "filename",
    "filepath",
    "files",
    "input",
    "list",
    "path",
    "paths",
    "url",
    "urls",
}


@lru_cache(maxsize=1024)
def is_medium(name: str) -> bool:
    """Whether a field, a key or a type is named for images, audio or video. `image_url` is, and `image_id` is not."""
    words = set(words_of(name))
    return not words.isdisjoint(_MEDIA) and words <= _MEDIA.keys() | _HOLDING


def kind_of_medium(name: str) -> str:
    """Of a name that `is_medium`: "image", "audio" or "video", or else an empty text."""
    return next(_MEDIA[word] for word in words_of(name) if word in _MEDIA)


def check_no_media(row: Mapping[str, Any], messages: list[Any]) -> None:
    """Refuse a chat with media, wherever they lie: a tokenizer alone cannot give them to the model."""
    if TAKEN in row:
        return
    if name := _medium_in(row):
        remedy = f"{_PROCESSOR} To train on its words alone, {LEAVE_OUT}. If your own code reads it, rename it there."
        raise bad_part("a chat has media", f"field {name!r} holds media, which a tokenizer cannot take", remedy)
    for number, message in enumerate(messages):
        if isinstance(message, dict) and (name := _medium_of(message)):
            cause = f"message {number} holds media ({name!r}), which a tokenizer cannot take"
            raise bad_part("a chat has media", cause, f"{_PROCESSOR} Otherwise remove them.")


def _medium_in(holder: Mapping[str, Any]) -> str:
    for name in filter(is_medium, holder):
        if holder[name] is not False and is_filled(holder[name]):
            return name
    return ""


def _medium_of(message: Mapping[str, Any]) -> str:
    """By its type, its keys or its parts."""
    if isinstance(kind := message.get("type"), str) and is_medium(kind):
        return kind
    if (name := _medium_in(message)) or not isinstance(parts := message.get("content", message.get("value")), list):
        return name
    return next(filter(None, (_medium_of(part) for part in parts if isinstance(part, dict))), "")
