"""Data on a web server of the test's own, and what is passed to the file systems of other stores."""

import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import infeed

RECORDS = [{"input_ids": [1, 2]}] * 3


class Handler(SimpleHTTPRequestHandler):
    """Serves a folder. A name that is a number is answered with that status."""

    def send_head(self):
        if (stem := self.path.rpartition("/")[2].partition(".")[0]).isdecimal():
            return self.send_error(int(stem))
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def site(write, tmp_path, monkeypatch):
    def on_loopback(host, *arguments, look_up=socket.getaddrinfo, **options):
        assert host == "127.0.0.1", f"The test must not reach {host}."
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    for name in ("a", "b", "more/c"):
        write(f"site/data/{name}.jsonl", RECORDS)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("path", "files"), [("/a.jsonl?token=x", 1), ("/*.jsonl", 2), ("/", 3), ("", 3)])
def test_a_file_a_glob_and_a_folder_are_read(site, path, files):
    assert len(infeed.load(f"{site}/data{path}")) == files * len(RECORDS)


@pytest.mark.parametrize("status", [403, 404, 503])
def test_only_a_file_that_is_missing_is_said_to_be(site, status):
    with pytest.raises(OSError, match=rf"{status}\.jsonl") as raised:
        infeed.load(f"{site}/{status}.jsonl?token=hunter22")
    assert isinstance(raised.value, FileNotFoundError) == (status == 404)
    assert "hunter22" not in str(raised.value)


class Buckets(MemoryFileSystem):
    """Stands in for S3: it has no buckets, and notes its options."""

    protocol, cachable, root_marker, given = "s3", False, "", None

    def __init__(self, **options):
        Buckets.given = options
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("s3://")

    def makedirs(self, path, exist_ok=False):
        pytest.fail("This would create a bucket.")

    def pipe_file(self, path, value, **options):
        raise FileNotFoundError(path)


@pytest.mark.parametrize("where", ["options", "protocol", "configuration"])
def test_s3_gets_the_users_settings_and_no_new_bucket(where, monkeypatch):
    from fsspec.registry import _registry

    monkeypatch.setitem(_registry, "s3", Buckets)
    settings = {"config_kwargs": {"read_timeout": 300}}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings if where == "configuration" else {})
    options = {"options": settings, "protocol": {"s3": settings}}.get(where)
    with pytest.raises(FileNotFoundError, match="no bucket"):
        infeed.prepare(infeed.load(RECORDS), "s3://misspelt/tokens", storage_options=options)
    assert Buckets.given["config_kwargs"] == {"read_timeout": 300, "max_pool_connections": 128}
    assert settings == {"config_kwargs": {"read_timeout": 300}}
