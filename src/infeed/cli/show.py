"""`infeed.show` and `infeed show`: the rows of a batch as plain text, in colour and as HTML.

Every line of an example follows a bar, and the marks of targets are escaped in it, so no text can pass for our own.
"""

import html
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from rich.console import Console
from rich.style import Style

from infeed.cli.inputs import opened, suits_causal_lm, tokenizer_of
from infeed.cli.options import PlanOptions, for_policy
from infeed.cli.passages import Passage, Row, rows_of
from infeed.cli.terminal import printable
from infeed.collate.arrays import Arrays
from infeed.collate.base import Collate
from infeed.collate.causal_lm import CausalLM
from infeed.collate.preference import Preference
from infeed.collate.truncation import media_of
from infeed.feed.loader import Loader
from infeed.planning.fixed import Fixed
from infeed.planning.pack.policy import Pack
from infeed.planning.policy import Policy
from infeed.readers.records import SIDE_IDS
from infeed.sources.source import Source
from infeed.store.dimensions import TOKENS
from infeed.text.hugging_face import open_tokenizer
from infeed.text.tokenizer import Tokenizer

_OPEN, _CLOSE, _BAR = "\u27e6", "\u27e7", "  | "
_ESCAPES = {ord(mark): ascii(mark)[1:-1] for mark in (_OPEN, _CLOSE)}
_BROKEN = "\ufffd"  # what a part of a character decodes to
_LONGEST_CHARACTER = 4  # bytes, and so tokens
_CONTEXT = 16  # tokens before a run, on which its spaces and its first character may depend
# For each kind of text, its style in a terminal and on a page.
_STYLES = {
    "title": ("bold", "font-weight:bold"),
    "note": ("dim", "opacity:.6"),
    "target": ("green", "background:#2da44e40"),
    "special": ("bold magenta", "font-weight:bold;color:#a855f7"),
    "special target": ("bold green", "font-weight:bold;color:#a855f7;background:#2da44e40"),
}


class Shown:
    """Rows to read. `str` gives them without colour, and a notebook displays them."""

    def __init__(self, rows: list[Row], tokenizer: Tokenizer) -> None:
        self._rows = len(rows)
        self._runs = [run for row in rows for run in _row_runs(row, tokenizer)]
        if any(kind == "mark" for _, kind in self._runs):
            self._runs.insert(0, (printable(f"Targets are {_OPEN}in brackets{_CLOSE}.") + "\n", "note"))

    def _joined(self, styled: Callable[[str, str], str]) -> str:
        return "".join(styled(text, kind) for text, kind in self._runs).removesuffix("\n")

    def __str__(self) -> str:
        return self._joined(lambda text, _: text)

    def __repr__(self) -> str:
        return f"<{self._rows:,} row(s) shown>"

    def _repr_html_(self) -> str:
        def styled(text: str, kind: str) -> str:
            return (
                f'<span style="{_STYLES[kind][1]}">{html.escape(text)}</span>' if kind in _STYLES else html.escape(text)
            )

        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<pre class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap">{self._joined(styled)}</pre>'

    def print(self) -> None:
        """In colour, if that is wanted and the output is a terminal."""
        console = Console()
        if console.no_color or not console.color_system or console.legacy_windows:
            print(self)
        else:
            print(self._joined(lambda text, kind: Style.parse(_STYLES.get(kind, ["none"])[0]).render(text)))


def show(batch: Mapping[str, Any], tokenizer: Any) -> Shown:
    """Print a batch as the model gets it: its examples, their targets and special tokens, and the padding.

    In a notebook nothing is printed, and the result displays itself. Its `str` is the text without colour.

    Args:
        batch: From any built-in collate, as arrays of NumPy, torch or JAX.
        tokenizer: As for `load`.
    """
    shown = Shown(rows_of(batch), open_tokenizer(tokenizer))
    if not Console().is_jupyter:
        shown.print()
    return shown


def print_examples(data: Any, options: dict[str, Any], planning: PlanOptions, first: int, count: int) -> None:
    """Show `count` examples of the data, from the number `first` on, as a real Loader gives them."""
    source = opened(data, options)
    if not 0 <= first < len(source):
        raise ValueError(f"--first is {first}, but the examples are numbered from 0 to {len(source) - 1:,}.")
    if (tokenizer := tokenizer_of(options) or source.schema.text.tokenizer) is None:
        raise ValueError("The data does not say what its ids mean. Pass --tokenizer.")
    source = source[first : first + count]
    length, cutting = for_policy(planning.pack or planning.max_length), planning.for_cutting
    policy: Policy = Pack(length, **cutting) if planning.pack else Fixed(1, max_length=length, **cutting)
    loader = Loader(source, policy, collate=collate_for(source), shuffle=False, prefetch=0)
    policy, rows = loader.plan.settings.policy, []  # as the collate has changed it
    for number, (ids, batch) in enumerate(loader.with_ids()):
        for row in rows_of(batch):
            row.number = number
            _name(row, ids.ravel().tolist(), source, first, policy)
            rows.append(row)
    Shown(rows, open_tokenizer(tokenizer)).print()


def collate_for(source: Source) -> Collate:
    if source.dims == SIDE_IDS:
        return Preference()
    return CausalLM(segment_ids=True) if suits_causal_lm(source) else Arrays()


def _name(row: Row, ids: list[int], source: Source, first: int, policy: Policy) -> None:
    """Say which example each passage is, and what it has lost."""
    is_its = np.array(source.dims) == source.schema.fields[row.field].ragged[0]  # none, if the field is unplanned
    sizes = source.sizes_of(None)
    for passage in row.passages:
        if passage.segment:
            example = ids[passage.segment - 1]
            cut = int((sizes[example] - policy.clip(sizes[[example]])[0]) @ is_its)
            passage.name = f"Example {first + example}"
            if source.schema.text.media:  # Cutting spares an image or takes it whole.
                cut = int(sizes[example] @ is_its) - len(passage.ids)
                (passage.media,) = media_of(source.columns_of(np.array([example])))
            passage.cut_before, passage.cut_after = (cut, 0) if policy.keep == "end" else (0, cut)


def _row_runs(row: Row, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    """Texts, each with its kind."""
    is_filler = not any(passage.segment for passage in row.passages)
    title = f"Row {row.number}" if row.shard is None else f"Shard {row.shard}, row {row.number}"
    yield printable(title + f", {row.field}" * (row.field != TOKENS) + ": filler" * is_filler), "title"
    yield "\n", ""
    for passage in row.passages:
        if not passage.segment:
            what = "Padding" if len(np.unique(passage.ids)) == 1 else "Masked"
            yield f"  {what}: {len(passage.ids):,} token(s)\n", "note"
            continue
        targets = "" if passage.targets is None else f", {passage.targets.sum():,} target(s)"
        yield f"  {passage.name or f'Segment {passage.segment}'}: {len(passage.ids):,} token(s){targets}\n", "note"
        if passage.cut_before:
            yield f"  Cut: {passage.cut_before:,} token(s) before this\n", "title"
        yield from _text_runs(passage, tokenizer)
        if passage.cut_after:
            yield f"  Cut: {passage.cut_after:,} token(s) after this\n", "title"


def _media_in(passage: Passage, tokenizer: Tokenizer) -> dict[int, tuple[int, str]]:
    """From where the tokens of each image or clip start, to where they end and what they stand for.

    A bare batch does not say that, so there each run of a token that is named for a medium is taken for one.
    """
    found = {}
    for kind, (first, second), tokens, *_ in passage.media:
        start, end = (cut - passage.cut_before for cut in tokens)
        if start >= 0 and end <= len(passage.ids):
            found[start] = end, f"image {second} x {first}" if kind == "image" else f"audio {first / second:.1f} s"
    named = {id: name for name, id in tokenizer.added_tokens.items() if re.search("image|audio", name, re.IGNORECASE)}
    start = 0
    for token, run in groupby(() if passage.media else passage.ids.tolist()):
        if (count := len(list(run))) > 1 and token in named:
            found[start] = start + count, named[token]
        start += count
    return found


def _text_runs(passage: Passage, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    ids, media = passage.ids.tolist(), _media_in(passage, tokenizer)
    targets = [False] * len(ids) if passage.targets is None else passage.targets.tolist()
    kinds = [(token in tokenizer.special_ids, is_target) for token, is_target in zip(ids, targets, strict=True)]
    for start, (end, _) in media.items():
        kinds[start:end] = [kinds[start]] * (end - start)
    edges = {0, *media, *(end for end, _ in media.values())}
    starts = [i for i, kind in enumerate(kinds) if i in edges or kind != kinds[i - 1]]
    is_open = is_line_full = False
    yield _BAR, "note"
    for start, text in zip(starts, _decode_runs(tokenizer, ids, starts), strict=True):
        is_special, is_target = kinds[start]
        if is_open and not is_target:
            yield printable(_CLOSE), "mark"
        if start in media:
            end, what = media[start]
            is_special, text = True, f"[{what}, {end - start:,} tokens]"
        *lines, last = text.translate(_ESCAPES).split("\n")
        for line in [*(line + "\n" for line in lines), *[last] * bool(last or not lines)]:
            if is_line_full:
                yield "\n" + _BAR, "note"
            if is_target and not is_open:
                yield printable(_OPEN), "mark"
            yield printable(line), ("special " * is_special + "target" * is_target).strip()
            is_open, is_line_full = is_target, line.endswith("\n")
    if is_open:
        yield printable(_CLOSE), "mark"
    yield "\n", ""


def _decode_runs(tokenizer: Tokenizer, ids: list[int], starts: list[int]) -> Iterator[str]:
    """The text from each of `starts` to the next. A character whose tokens lie in two runs goes to the later."""
    decode = tokenizer.decode
    for start, end in pairwise([*(_character_end(tokenizer, ids, start) for start in starts), len(ids)]):
        context = range(max(0, start - _CONTEXT), start)
        first = next((at for at in context if not decode(ids[at:start]).startswith(_BROKEN)), start)
        before, through = decode(ids[first:start]), decode(ids[first:end])
        yield through[len(before) :] if through.startswith(before) else decode(ids[start:end])


def _character_end(tokenizer: Tokenizer, ids: list[int], place: int) -> int:
    """The nearest place, up to this one, at which a whole character ends."""
    for at in range(place, max(0, place - _LONGEST_CHARACTER), -1):
        endings = (tokenizer.decode(ids[max(0, at - size) : at])[-1:] for size in range(1, _LONGEST_CHARACTER + 1))
        if any(ending != _BROKEN for ending in endings):
            return at
    return 0 if place < _LONGEST_CHARACTER else place
