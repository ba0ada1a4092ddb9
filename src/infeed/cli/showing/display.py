"""`infeed.show`: the rows of a batch as plain text, in colour and as HTML.

Every line of an example follows a bar, and the marks of targets are escaped in it, so no text can pass for our own.
"""

import html
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from rich.console import Console
from rich.style import Style

from infeed.cli.showing.reading import Passage, Row, rows_of
from infeed.cli.terminal import printable
from infeed.store.dimensions import TOKENS
from infeed.text.decoding import Decoder
from infeed.text.hugging_face import open_tokenizer

_OPEN, _CLOSE, _BAR = "\u27e6", "\u27e7", "  | "
_ESCAPES = {ord(mark): ascii(mark)[1:-1] for mark in (_OPEN, _CLOSE)}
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

    def __init__(self, rows: list[Row], decoder: Decoder) -> None:
        self._rows = len(rows)
        self._runs = [run for row in rows for run in _row_runs(row, decoder)]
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
    shown = Shown(rows_of(batch), Decoder(open_tokenizer(tokenizer)))
    if not Console().is_jupyter:
        shown.print()
    return shown


def _row_runs(row: Row, decoder: Decoder) -> Iterator[tuple[str, str]]:
    """Texts, each with its kind."""
    is_filler = not any(passage.segment for passage in row.passages)
    yield printable(f"Row {row.number}" + f", {row.field}" * (row.field != TOKENS) + ": filler" * is_filler), "title"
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
        yield from _text_runs(passage, decoder)
        if passage.cut_after:
            yield f"  Cut: {passage.cut_after:,} token(s) after this\n", "title"


def _text_runs(passage: Passage, decoder: Decoder) -> Iterator[tuple[str, str]]:
    ids = passage.ids.tolist()
    targets = [False] * len(ids) if passage.targets is None else passage.targets.tolist()
    kinds = [(token in decoder.specials, is_target) for token, is_target in zip(ids, targets, strict=True)]
    starts = [i for i, kind in enumerate(kinds) if not i or kind != kinds[i - 1]]
    is_open = is_line_full = False
    yield _BAR, "note"
    for start, text in zip(starts, decoder.runs(ids, starts), strict=True):
        is_special, is_target = kinds[start]
        if is_open and not is_target:
            yield printable(_CLOSE), "mark"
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
