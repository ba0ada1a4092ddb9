"""Reading prepared data from a real S3 server."""

import pytest

from infeed.store.urls import Url


def test_a_wrong_secret_is_refused_and_not_shown(s3):
    bucket, options = s3
    with Url(f"{bucket}/a", options).opened() as (files, path):
        files.pipe_file(path, b"abc")
        assert files.cat_file(path, start=1, end=2) == b"b"
    wrong = Url(f"{bucket}/a", options | {"secret": "wrong-secret"})
    with pytest.raises(PermissionError, match=bucket) as raised, wrong.opened() as (files, path):
        files.cat_file(path)
    assert "wrong-secret" not in str(raised.value)
