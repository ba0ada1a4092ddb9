"""Telling the layout of records from their fields."""

from collections import Counter

import numpy as np

from infeed.readers.blocks import RecordBlock
from infeed.readers.names import SIDES, TAGS, WORDS, choose_names
from infeed.store.dimensions import TOKENS
from infeed.store.targets import SPANS
from infeed.text.chat_layout import Chats
from infeed.text.layout import RecordLayout
from infeed.text.options import TextOptions
from infeed.text.preferences import preference_layout
from infeed.text.texts import Alpaca, Pairs, TextPairs, Texts
from infeed.text.words import Words, holds_words

_DECIDING = ("messages", "conversations", "prompt", "instruction", "text", "chosen", TOKENS)


def typical(block: RecordBlock) -> RecordBlock:
    """The records that fill the fields which decide the layout as most do, so that a stray one does not decide it."""
    columns = {name: block.values(name) for name in _DECIDING if name in block.columns}
    forms = [
        tuple((name, isinstance(value, str)) for name, value in zip(columns, row, strict=True) if value is not None)
        for row in zip(*columns.values(), strict=True)
    ]
    if not (counts := Counter(filter(None, forms))):
        return block
    usual = counts.most_common(1)[0][0]
    return block.only(np.flatnonzero([form == usual for form in forms]))


def find_layout(block: RecordBlock, options: TextOptions, aligned: bool = False) -> RecordLayout:
    """Tell the layout from the fields of the first block. Aligned files need none: each is a field of text."""
    fields = list(block.columns)

    def first(*names: str) -> str:
        return next((name for name in names if name in fields), "")

    layout: RecordLayout
    if options.tokenize:
        if missing := [name for name in options.tokenize if name.lower() not in map(str.lower, fields)]:
            raise ValueError(f"tokenize names {missing}, but the fields are {fields}.")
        names = choose_names(fields, {name: name for name in options.tokenize}, block.place)
        renamed = {old: new for new, old in names.items()}
        return Texts(options, {name: renamed[name] for name in fields if name in renamed})
    if chat := first("messages", "conversations"):
        layout = Chats(options, [chat])
    elif first("prompt") and (response := first("response", "completion")):
        as_messages = isinstance(block.values("prompt")[0], list | tuple | np.ndarray)
        layout = (Chats if as_messages else Pairs)(options, ["prompt", response])
    elif first("instruction") and (response := first("output", "response")):
        layout = Alpaca(options, response)
    elif first("text") and first("text_pair"):
        layout = TextPairs(options)
    elif first("text"):
        layout = Texts(options, {"text": TOKENS})
    elif aligned:
        return Texts(options, {name: name for name in fields if isinstance(block.columns[name], list)})
    elif first(TOKENS):  # The tokenizer only tells the collates how to pad.
        if options.eos:
            raise ValueError("The data is tokenised already, and eos applies to text. Leave it out.")
        return Texts(options, {})
    elif all(map(first, SIDES)):
        layout = preference_layout(block, options)
    elif (words := first(*WORDS)) and holds_words(block, words):
        layout = Words(options, [words, first(*TAGS)] if first(*TAGS) else [words])
    else:
        raise ValueError(
            f"{block.place(0)} has the fields {fields}, which are no layout that can be tokenised: text; prompt with "
            "response or completion; instruction with output; messages; conversations; chosen with rejected; words. "
            "Name your columns, as in columns={'text': 'body'} (--column text=body), or list them in tokenize= "
            "(--tokenize)."
        )
    if taken := first(TOKENS, SPANS):
        raise ValueError(
            f"The data has both {layout.consumed[0]!r} and {taken!r}. Leave out tokenizer= to use the ids that "
            "are there, or pick the fields to tokenise with columns= (--column)."
        )
    return layout
