"""Keeping passwords, tokens and storage options out of everything that we print, raise or store."""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

# What stands before the `@` of a URL. After a colon that starts no port, a password may hold slashes and spaces.
_LOGIN = re.compile(r"(?<=://)((?:[^/\s:]*:(?![:\s]|\d+(?:[/\s'\"]|$)).*?)??[^/\s]*)@")
_AZURE = re.compile(r"\b(abfss?|wasbs?|az)://$")  # These URLs have the name of a container there.
# In a web address every `?` starts a query. Elsewhere one without a `name=` after it belongs to a glob.
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*|(://[^\s'\"]*?)\?[^\s/=?]+=[^\s'\"]*")
_PUBLIC_OPTION = re.compile(r"(^|_)(url|endpoint|region|host|protocol)(_name)?$")
_WORD = re.compile(r"[A-Za-z0-9]{4,}")
_DEEPEST = 8  # levels of options within options, which may refer to one another


def hide_credentials(text: str, given: Any = None) -> str:
    """`text` without the `user:password@` and the query of any URL in it. Call this before shortening the text.

    Args:
        given: What the writer of the text was given and may quote: `storage_options`, or a list of those and URLs.
            Their secrets become `***`, whole or in part, and however they were escaped.
    """
    hidden = _LOGIN.sub(_without_login, text)
    hidden = _QUERY.sub(lambda found: found[1] or found[2], hidden)
    forms = {form for secret in _secrets(given, _DEEPEST) for form in _forms(secret) if form.strip()}
    for form in sorted(forms, key=len, reverse=True):
        # A very short secret would also match inside ordinary words.
        pattern = re.escape(form) if len(form) > 3 else rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])"
        hidden = re.sub(pattern, "***", hidden)
    return hidden


def logins_in(text: str) -> list[str]:
    """Each `user:password` or token that stands before the `@` of a URL."""
    return [found[1] for found in _LOGIN.finditer(text) if not _without_login(found)]


def _without_login(found: re.Match[str]) -> str:
    is_container = ":" not in found[1] and _AZURE.search(found.string, max(0, found.start() - 9), found.start())
    return found[0] if is_container else ""


def _secrets(value: Any, depth: int, is_public: bool = False) -> Iterator[str | bytes]:
    """Every value in the options, other than the addresses of servers. Of a URL, only its login and its query."""
    if isinstance(value, str) and (is_public or re.match(r"[\w:+.-]+://", value)):
        for login in logins_in(value):
            yield from (login, login.partition(":")[2] or login)
        for query in re.findall(r"\?(.*?)(?:::|$)", value):
            yield from (pair.partition("=")[2] or pair for pair in query.split("&") if "=" in pair or "http" in value)
    elif isinstance(value, str | bytes | bytearray | memoryview):
        yield value if isinstance(value, str) else bytes(value)
    elif isinstance(value, int | float):
        yield from _WORD.findall("" if isinstance(value, bool) else str(value))
    elif depth and isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _secrets(inner, depth - 1, bool(_PUBLIC_OPTION.search(str(key))))
    elif depth and isinstance(value, list | tuple | set | frozenset):
        for inner in value:
            yield from _secrets(inner, depth - 1, is_public)
    elif depth and value is not None:  # such as a library's own object for credentials
        yield from (repr(value), str(value))
        yield from _secrets(getattr(value, "__dict__", None), min(depth - 1, 2))


def _forms(secret: str | bytes) -> set[str]:
    """The ways in which a message may spell a secret, and each word of it, for a message that quotes a part."""
    raw = secret if isinstance(secret, bytes) else secret.encode(errors="backslashreplace")
    text = raw.decode(errors="replace")
    forms = {text, unquote(text), quote(raw), quote(raw, safe=""), quote_plus(raw), repr(raw)[2:-1]}
    for _ in range(2):  # An error may quote another that quotes the secret.
        forms |= {escape(form)[1:-1] for form in forms for escape in (repr, json.dumps)}
    encoded = {base64.b64encode(raw).decode(), raw.hex()} if len(raw) > 3 else set()
    return forms | encoded | {*_WORD.findall(text), *_WORD.findall(unquote(text))}
