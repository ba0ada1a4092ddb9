"""Printing, in such a way that the names of files and fields stay text, and that no credential is shown."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from infeed.store.credentials import hide_credentials


def printable(text: str) -> str:
    """`text` with escapes for control characters, and for those that the output's encoding lacks. It is one line."""
    plain = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return plain.encode(encoding, "backslashreplace").decode(encoding)


def print_line(text: str) -> None:
    print(printable(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> None:
    """Columns are set flush right, except those in `left`. Nothing is cut off."""
    from rich.console import Console  # `--help` would wait for these.
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=any(header))
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


class DiscreetStream(io.TextIOBase):
    """Standard error, without the credentials of any URL, and without those in the command's `arguments`.

    Usage errors, tracebacks and the logs of libraries all quote what they were given, and all pass through here.
    Standard output does not, since it has the user's own text. Whatever prints a URL there hides its credentials.
    """

    def __init__(self, stream: TextIO, arguments: Sequence[str]) -> None:
        self._stream, self._secrets = stream, list(_secrets_in(arguments))

    def write(self, text: str) -> int:
        self._stream.write(hide_credentials(text, self._secrets))
        return len(text)

    def flush(self) -> None:
        if not self._stream.closed:
            self._stream.flush()

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()


def _secrets_in(arguments: Sequence[str]) -> Iterator[Any]:
    """Each URL, and whatever looks like storage options. Their flags do not count, as the mistake may be in those."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if found := re.match(r"(?:[^=]*=)??(\s*\{|[\w:+.-]+://)", argument):
            value = argument[found.start(1) :]
            if "--chat-template-kwargs" not in (before, argument.partition("=")[0]):
                try:
                    yield json.loads(value)
                except (ValueError, RecursionError):
                    yield value
