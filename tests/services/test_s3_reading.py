"""Reading prepared data from a real S3 server."""

import traceback
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import s3fs
from corpora import megatron

import infeed
from infeed.store.urls import Url


def upload(folder, bucket, options):
    for file in folder.iterdir():
        (Url(bucket, options) / "data" / file.name).upload(file)
    return f"{bucket}/data"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    table = pa.table({"input_ids": [np.full(100 + i % 300, i) for i in range(1000)]})
    return infeed.prepare(table, tmp_path_factory.mktemp("s3") / "data")


def tokens(batches):
    return [batch["input_ids"].tolist() for batch in batches]


@pytest.mark.parametrize("options", [{}, {"transform": lambda example, rng: example, "workers": 2, "processes": True}])
def test_ranks_get_the_batches_of_the_local_folder(s3, folder, options):
    source = infeed.load(upload(folder, *s3), storage_options=s3[1])
    assert source.fingerprint == infeed.load(folder).fingerprint
    for rank in range(2):
        shared = {"policy": infeed.Pack(1024), "shards": infeed.Shards(rank=rank, world_size=2)}
        with infeed.Loader(source, **shared, **options) as loader:
            assert tokens(loader) == tokens(infeed.Loader(infeed.load(folder), **shared, shuffle="blocks"))


def test_version_1_opens(s3):
    fixture = Path(__file__).parents[1] / "fixtures" / "prepared_v1"
    source = infeed.load(upload(fixture, *s3), storage_options=s3[1])
    assert (source.fingerprint, source[1]["id"]) == (infeed.load(fixture).fingerprint, "NA")


def test_a_lost_object_raises_with_its_url_and_reading_goes_on_once_it_is_back(s3, folder):
    url = upload(folder, *s3)
    Url(f"{url}/shard-00000.arrow", s3[1]).unlink()
    loader = infeed.Loader(infeed.load(url, storage_options=s3[1]), infeed.Fixed(8))
    with pytest.raises(OSError, match=f"{url}/shard-00000.arrow does not exist"):
        list(loader)
    upload(folder, *s3)
    assert tokens(loader) == tokens(infeed.Loader(infeed.load(folder), infeed.Fixed(8), shuffle="blocks"))


def test_a_wrong_secret_is_refused_and_not_shown(s3, folder):
    url, options = upload(folder, *s3), s3[1] | {"secret": "wrong-secret"}
    with pytest.raises(PermissionError, match=url) as raised:
        infeed.load(url, storage_options=options)
    assert options["secret"] not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("name", ["a.bin", "a.raw"], ids=["megatron", "flat"])
def test_token_files_are_read_where_they_lie_and_a_change_is_named(s3, name, indexed, monkeypatch):
    (url, options), documents = s3, [[300 + i] * (100 + i % 300) + [50256] for i in range(20_000)]
    store, content = s3fs.S3FileSystem(**options), np.concatenate(documents).astype("<u2").tobytes()
    store.pipe_file(data := f"{url}/{name}", content)
    store.pipe_file(f"{url}/a.idx", megatron(documents))
    given = {"format": "uint16", "separator": 50256} if name == "a.raw" else {}
    if indexed:
        data, given = infeed.prepare(data, f"{url}/index", copy=False, storage_options=options, **given), {}
        assert options["secret"].encode() not in store.cat_file(f"{data}/infeed.json")
    infeed.load(data, storage_options=options, **given)

    def loader(rank):
        source, shards = infeed.load(data, storage_options=options, **given), infeed.Shards(rank=rank, world_size=4)
        return infeed.Loader(source, infeed.Pack(1024, 4), shards=shards)

    for ids, batch in (first := loader(0)).with_ids():
        assert batch["input_ids"][ids[:, 0] >= 0, 0].tolist() == (300 + ids[ids[:, 0] >= 0, 0]).tolist()
    assert first.stats()["bytes_fetched"] < 1.3 * len(content) / 4
    monkeypatch.setattr("infeed.store.token_files._BETWEEN_LOOKS", 0)
    second = loader(1)
    store.pipe_file(f"{url}/{name}", content[2:] + content[:2])
    with pytest.raises(ValueError, match=f"{name} has changed"):
        list(second)
