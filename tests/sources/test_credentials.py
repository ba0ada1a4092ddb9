"""No text of ours shows a credential, however it was given and however a store quotes it."""

import base64
import json
import traceback
from dataclasses import dataclass
from urllib.parse import quote

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import infeed
from infeed.store.credentials import hide_credentials

SECRET = "Zq7hunter2"


@dataclass
class Identity:
    token: str


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("s3://key:se/cret@bucket/a", "s3://bucket/a"),
        ("ftp://me:two words@host/a", "ftp://host/a"),
        ("https://token@host/a", "https://host/a"),
        ("https://me:p@ss@host:80/a@b?sig=1/2&x", "https://host:80/a@b"),
        ("zip://a::s3://key:secret@bucket/a.zip", "zip://a::s3://bucket/a.zip"),
        ("got ['gs://b/a?token=x', 'https://a:b@h'].", "got ['gs://b/a', 'https://h']."),
        ("s3://bucket/part-?.jsonl", None),
        ("abfss://container@account.dfs.core.windows.net/a", None),
        ("hf://datasets/org/corpus@main/a", None),
        ("http://host:80 refused me@example.org", None),
    ],
)
def test_a_url_loses_its_credentials_and_nothing_else(text, hidden):
    assert hide_credentials(text) == (hidden or text)


@pytest.mark.parametrize(
    "quoted",
    [str, repr, lambda one: repr(repr(one)), lambda one: json.dumps(one, default=repr), lambda one: quote(str(one))],
)
@pytest.mark.parametrize(
    "value",
    [
        SECRET,
        SECRET.encode() + b"\xff\n",
        f"-----BEGIN\n{SECRET}\r\n'\"é\n-----END",
        {"client": [("user", SECRET)]},
        {SECRET},
        Identity(SECRET),
        f"https://host/token?sig={SECRET}",
    ],
)
def test_an_option_is_hidden_in_any_form_however_it_is_quoted(value, quoted):
    options = {"key": value, "region_name": "north-1"}
    hidden = hide_credentials(f"Denied in north-1: {quoted(options)}", options)
    assert hidden.startswith("Denied in north-1")
    assert SECRET not in hidden


def test_short_numeric_and_encoded_secrets_are_hidden_and_other_words_stay():
    login = base64.b64encode(b"me:abc").decode()
    text = f"abc, 123456 and Basic {login} are not in abcdef (403)"
    hidden = hide_credentials(text, ["ftp://me:abc@host", {"pin": 123456, "timeout": 403}])
    assert hidden == "***, *** and Basic *** are not in abcdef (403)"


class Quoting(LocalFileSystem):
    """Local files under `quoting://`. The call that is `failing` raises with all that the store was given."""

    protocol, cachable, failing = "quoting", False, None

    def __init__(self, **options):
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("quoting://"))

    def __getattribute__(self, name):
        if name == Quoting.failing:
            error = RuntimeError(f"Denied: {self.storage_options}")
            error.add_note(SECRET)
            raise error from ValueError(SECRET)
        return super().__getattribute__(name)


@pytest.mark.parametrize(
    "call",
    ["invalidate_cache", "info", "ls", "glob", "open", "cat_file", "makedirs", "pipe_file", "put_file", "rm_file"],
)
def test_no_call_to_a_store_lets_a_credential_into_a_traceback(call, write, tmp_path, monkeypatch):
    fsspec.register_implementation("quoting", Quoting, clobber=True)
    infeed.prepare(write("in/a.jsonl", [{"input_ids": [1]}]), tmp_path / "out")
    write("in/b.jsonl", [{"input_ids": [2]}])
    monkeypatch.setattr(Quoting, "failing", call)
    options = {"key": f"a\n{SECRET}".encode()}
    with pytest.raises(OSError, match="Denied") as raised:
        infeed.prepare(f"quoting://{tmp_path}/in/*.jsonl", f"quoting://{tmp_path}/out", storage_options=options)
    error = raised.value
    while error:
        assert SECRET not in "".join(traceback.format_exception(error))
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize("password", [SECRET, f"{SECRET}/{SECRET}"])
def test_a_file_system_that_keeps_the_login_in_its_paths_does_not_show_it(password, tmp_path):
    url = f"memory://me:{password}@{tmp_path.name}"
    for name in ("a@1", "b@1"):
        fsspec.filesystem("memory").pipe_file(f"{url}/raw/{name}.jsonl", b'{"input_ids": [1]}\n{\n')
    with pytest.warns(UserWarning, match="Skipped") as warned:
        source = infeed.load(infeed.prepare(f"{url}/raw", f"{url}/out", on_error="skip"))
    assert [one.place for one in source.skipped] == [f"memory://{tmp_path.name}/raw/{n}@1.jsonl, line 2" for n in "ab"]
    fsspec.filesystem("memory").rm_file(f"{url}/out/index.bin")
    with pytest.raises(OSError, match=rf"memory://{tmp_path.name}/out/index\.bin does not exist") as raised:
        source[0]
    assert SECRET not in f"{raised.value} {warned[0].message}"
