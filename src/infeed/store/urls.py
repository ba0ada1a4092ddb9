"""Opening a URL through fsspec, and naming it without its credentials."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

_URL = re.compile(r"(?:[a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")
_USER = re.compile(r"(?<=://)([^/\s]*|[^/\s:]*:(?!:|\d+/)\S*?)@")  # A password may hold a slash.
_QUERY = re.compile(r"\?[^\s/=?]+=[^\s'\"]*")  # A question mark alone belongs to a glob.
_WEB_QUERY = re.compile(r"(https?://[^\s?]*)(\?[^\s'\"]*)")
_PUBLIC_OPTION = re.compile(r"url|region|host|protocol")
_SHORTEST_SECRET = 4
AT_ONCE = 64  # requests for values, and as many for sizes


def is_url(value: Any) -> bool:
    return isinstance(value, str) and _URL.match(value) is not None


def safe_name(text: str) -> str:
    """A URL, or text that has URLs in it, without any `user:password@` or query."""
    return _USER.sub("", _QUERY.sub("", _WEB_QUERY.sub(r"\1", text)))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from () if _PUBLIC_OPTION.search(str(key)) else _texts(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner)


class Url:
    """A URL and its `storage_options`. As text it is its safe name. Only a pickle, as for a worker, has the rest."""

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        self._url, self._options = url, dict(options or {})
        if url.startswith(("s3://", "s3a://")):  # Its client would keep to ten requests at a time.
            config = self._options.get("config_kwargs") or {}
            self._options["config_kwargs"] = {"max_pool_connections": 2 * AT_ONCE, **config}

    def __str__(self) -> str:
        return safe_name(self._url)

    __repr__ = __str__

    def __truediv__(self, name: str) -> "Url":
        """A file in this folder."""
        first, chain, rest = self._url.partition("::")
        cut = first.index("?") if _WEB_QUERY.match(first) or _QUERY.search(first) else len(first)
        folder = first[:cut] if first[:cut].endswith("/") else first[:cut] + "/"
        return Url(folder + name + first[cut:] + chain + rest, self._options)

    @contextmanager
    def opened(self) -> Iterator[tuple[Any, str]]:
        """The file system, and the path in it. Put only calls of the file system in the block.

        What they raise becomes an OSError that names this URL and has neither credentials nor a cause.
        """
        import fsspec  # type: ignore[import-untyped, unused-ignore]

        try:
            yield fsspec.core.url_to_fs(self._url, **self._options)
        except Exception as error:
            failure = self._failure(error)
            try:
                raise failure from None
            finally:
                failure.__context__ = None

    def _failure(self, error: Exception) -> Exception:
        cause = safe_name(str(error))
        users = [part for user in _USER.findall(self._url) for part in (user, user.partition(":")[2])]
        queries = [pair.rpartition("=")[2] for pair in self._url.partition("?")[2].split("&")]
        for secret in sorted({*users, *queries, *_texts(self._options)}, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                cause = cause.replace(secret, "***").replace(unquote(secret), "***")
        if isinstance(error, ImportError):
            missing = getattr(error.__cause__, "name", None) or error.name
            return ImportError(f"{self} needs the package {missing}, which is not installed. {cause}")
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return FileNotFoundError(f"{self} does not exist.")
        kind = PermissionError if isinstance(error, PermissionError) else OSError
        return kind(f"{self} failed with {type(error).__name__}: {cause}")
