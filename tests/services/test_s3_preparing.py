"""Preparing from and to a real S3 server."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs

import infeed

RECORDS = [{"text": "a" * (1 + i % 300), "n": i} for i in range(9000)]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def test_raw_files_are_prepared_from_a_bucket_into_it(s3, tmp_path):
    url, options = s3
    store, given = s3fs.S3FileSystem(**options), {"tokenizer": "bytes", "storage_options": options}
    pq.write_table(pa.Table.from_pylist(RECORDS[8000:]), parquet := io.BytesIO())
    store.pipe_file(f"{url}/raw/0.jsonl", lines(RECORDS[:7000]))
    store.pipe_file(f"{url}/raw/1.jsonl.gz", gzip.compress(lines(RECORDS[7000:8000])))
    store.pipe_file(f"{url}/raw/more/2.parquet", parquet.getvalue())
    (tmp_path / "all.jsonl").write_bytes(lines(RECORDS))
    expected = infeed.load(tmp_path / "all.jsonl", tokenizer="bytes").fingerprint

    assert infeed.load(f"{url}/raw", **given).fingerprint == expected
    assert len(infeed.load(f"{url}/raw/*.jsonl*", **given)) == 8000
    folder = infeed.prepare(f"{url}/raw/", f"{url}/out", **given)
    assert infeed.load(folder, storage_options=options).fingerprint == expected
    manifest = store.cat_file(f"{folder}/infeed.json").decode()
    assert f"{url}/raw/0.jsonl" in manifest
    assert options["secret"] not in manifest

    infeed.prepare(f"{url}/raw/1.jsonl.gz", folder, **given)
    assert len(infeed.load(folder, storage_options=options)) == 1000


def test_a_cached_file_is_not_fetched_until_it_changes(s3, monkeypatch):
    url, options = s3
    store, given = (
        s3fs.S3FileSystem(skip_instance_cache=True, **options),
        {"tokenizer": "bytes", "storage_options": options},
    )
    store.pipe_file(f"{url}/a.jsonl", lines(["a", "bb"]))
    infeed.load(f"{url}/*.jsonl", **given)
    with monkeypatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "_open", None)
        assert infeed.load(f"{url}/*.jsonl", **given).sizes.tolist() == [1, 2]
    store.pipe_file(f"{url}/a.jsonl", lines(["aa", "b"]))
    assert infeed.load(f"{url}/*.jsonl", **given).sizes.tolist() == [2, 1]


def test_a_refusal_names_the_url_and_not_the_key(s3, tmp_path):
    url, options = s3
    (path := tmp_path / "a.jsonl").write_bytes(lines(["a"]))
    for data, folder in [(f"{url}/a.jsonl", tmp_path / "out"), (path, f"{url}/out")]:
        with pytest.raises(PermissionError, match=url) as caught:
            infeed.prepare(data, folder, tokenizer="bytes", storage_options=options | {"secret": "wrong-secret"})
        assert "wrong-secret" not in str(caught.value)


def test_a_glob_passes_over_the_markers_of_folders(s3):
    url, options = s3
    store = s3fs.S3FileSystem(**options)
    for name, content in {"raw/": b"", "raw/more_$folder$": b"", "raw/more/a.jsonl": lines(["a"])}.items():
        store.call_s3("put_object", Bucket=url.removeprefix("s3://"), Key=name, Body=content)
    assert len(infeed.load(f"{url}/raw/**", tokenizer="bytes", storage_options=options)) == 1
