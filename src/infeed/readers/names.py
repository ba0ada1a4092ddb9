"""The names of fields: those that mean something to us, and picking and renaming."""

from collections.abc import Mapping

from infeed.errors import Place
from infeed.store.dimensions import KIN, TOKENS
from infeed.store.targets import with_targets

_ANY_CASE = frozenset(
    {"completion", "context", "conversations", "input", "instruction", "messages", "output", "prompt", "response"}
    | {"system", "text", "tools"}
)
SIDES = ("chosen", "rejected")  # of a preference pair
SIDE_IDS = ("chosen_ids", "rejected_ids")  # the tokens of each, with the prompt's
PROMPT_LENGTH = "prompt_length"  # how many of them come before the answer
WORDS = ("words", "tokens")  # a text that is split already
TAGS = ("labels", "tags", "ner_tags")  # a class for each word

TEXT_NAMES = _ANY_CASE | {"chat_template_kwargs", "history", "text_pair"}  # not SIDES, which may be columns of numbers
KNOWN_NAMES = _ANY_CASE | KIN | {TOKENS}


def plain_name(name: str) -> str:
    return name.strip().lower()


def choose_names(found: list[str], columns: Mapping[str, str] | None, place: Place) -> dict[str, str]:
    """Map the names to use to those `found`. Names that we know or are asked for match in any letter case."""
    if len(set(found)) < len(found):
        raise ValueError(f"{place(0)}: two columns share a name in {found}. Rename one.")
    loose = {plain_name(name): name for name in reversed(found) if isinstance(name, str)}
    if columns is None:
        known = {old: new for new, old in loose.items() if new in KNOWN_NAMES and new not in found}
        return {known.get(name, name): name for name in found}
    columns = with_targets(columns, found)
    if missing := [old for old in columns.values() if old not in found and plain_name(old) not in loose]:
        raise ValueError(f"{place(0)}: columns names {missing}, but the fields there are {found}.")
    return {new: old if old in found else loose[plain_name(old)] for new, old in columns.items()}
