"""Prepared data is opened no further than needed, and is the same however much of it is opened."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import infeed
from infeed.store.manifest import read_manifest, sealed

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDS = [
    {
        "prompt": "?" * (1 + i * 7 % 300),
        "response": "é" * (1 + i % 7),
        "id": f"00{i}",
        "url": None if i % 9 == 4 else "u",
        "score": None if i == 11 else i / 2,
        "rank": "none" if i == 13 else i,
        "meta": {"title": i if i % 2 else "Dune"},
        "flags": [True, False][: i % 3],
        "marks": [[1], [2, 3]] if i == 5 else [[i]],
    }
    for i in range(40)
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The same data in blocks of three examples, opened by its index and opened whole."""
    root = tmp_path_factory.mktemp("lazy")
    (root / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("infeed.readers.lines.ROWS_AT_ONCE", 3)
        indexed = infeed.prepare(root / "a.jsonl", root / "indexed", tokenizer="bytes")
    plain, manifest = shutil.copytree(indexed, root / "plain"), read_manifest(indexed / "infeed.json")
    manifest["binding"] = None
    (plain / "infeed.json").write_bytes(sealed(manifest))
    return indexed, plain


def test_the_index_tells_what_opening_everything_would(folders, examples):
    lazy, whole = map(infeed.load, folders)
    assert (lazy.schema, lazy.dims, lazy.fingerprint) == (whole.schema, whole.dims, whole.fingerprint)
    np.testing.assert_array_equal(lazy.summary, whole.summary)
    np.testing.assert_array_equal(lazy.block_starts, [*range(0, 40, 3), 40])
    np.testing.assert_array_equal(lazy.sizes, whole.sizes)
    assert (
        examples(lazy) == examples(whole) == examples(infeed.load(folders[0].with_name("a.jsonl"), tokenizer="bytes"))
    )


@settings(max_examples=25)
@given(ids=st.lists(st.integers(0, 39)), which=st.integers(0, 1), prefix=st.sampled_from(["", "file://"]))
def test_a_fetch_has_the_examples_of_a_selection(folders, examples, ids, which, prefix):
    source, ids = infeed.load(f"{prefix}{folders[which]}"), np.array(ids, np.int64)
    expected, fetched = infeed.load(folders[1]).select(ids), source.fetch(ids)
    np.testing.assert_array_equal(source.sizes_of(ids), expected.sizes_of(None))
    np.testing.assert_array_equal(fetched.sizes, expected.sizes)
    assert examples(fetched) == examples(pickle.loads(pickle.dumps(fetched))) == examples(expected)


@pytest.mark.parametrize(("name", "row"), [("url", 4), ("score", 11), ("rank", 13)])
def test_a_faulty_value_is_refused_only_where_it_is_used(folders, name, row):
    source = infeed.load(folders[0])
    assert source.fetch(np.array([20, 1])).column(name).tolist() == [RECORDS[20][name], RECORDS[1][name]]
    with pytest.raises(ValueError, match=f"Example {row} of its source.*{name}"):
        source.fetch(np.array([20, row])).column(name)


def test_options_apply_to_fetches_too(folders, examples):
    source = infeed.load(folders[0], columns={"input_ids": "input_ids", "name": "id"}, sizes=np.full(40, 400))
    fetched = source.fetch(np.array([7, 2]))
    assert (fetched.sizes.tolist(), examples(fetched)) == ([400, 400], examples([source[7], source[2]]))


@pytest.mark.parametrize("longest", [255, 256, 1 << 16])
def test_sizes_of_any_width_come_back(tmp_path, longest):
    table = pa.table({"input_ids": [np.ones(n, np.int8) for n in (0, longest, 3)]})
    assert infeed.load(infeed.prepare(table, tmp_path / "out")).sizes.tolist() == [0, longest, 3]


def test_dictionaries_within_a_field_are_read_in_every_block(tmp_path):
    kinds = pa.StructArray.from_arrays([pa.array(["a", "b"] * 20).dictionary_encode()], ["kind"])
    table = pa.table({"input_ids": list(np.ones((40, 4000), np.int64)), "meta": kinds})
    source = infeed.load(infeed.prepare(table, tmp_path / "out"))
    assert len(source.block_starts) > 3
    assert source[39]["meta"] == {"kind": "b"}


def test_a_window_reads_only_its_own_blocks(folders, tmp_path, examples):
    folder = shutil.copytree(folders[0], tmp_path / "out")
    for path in sorted(folder.glob("*.arrow"))[1:]:
        path.write_bytes(bytes(path.stat().st_size))
    source, sound = infeed.load(folder), infeed.load(folders[0])
    assert source.fingerprint == sound.fingerprint
    assert examples(source.fetch(np.arange(40))[:6]) == examples(sound[:6])
    with pytest.raises(ValueError, match=r"shard-00000_0001\.arrow is damaged"):
        source[6]


def test_a_file_that_is_cut_short_shows_at_once(folders, tmp_path):
    for name in ("index.bin", "shard-00000_0002.arrow"):
        path = shutil.copytree(folders[0], tmp_path / name) / name
        path.write_bytes(path.read_bytes()[:-1])
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            infeed.load(path.parent)


def test_a_folder_may_be_deleted_once_it_is_loaded(folders, tmp_path, examples):
    source = infeed.load(shutil.copytree(folders[0], tmp_path / "out"))
    shutil.rmtree(tmp_path / "out")
    assert examples(source) == examples(infeed.load(folders[0]))


@given(data=st.data())
def test_fuzz_damage_to_an_index_is_an_error_and_never_a_wrong_size(folders, tmp_path_factory, data):
    path = shutil.copytree(folders[0], tmp_path_factory.mktemp("damaged"), dirs_exist_ok=True) / "index.bin"
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"index\.bin is damaged"):
        infeed.load(path.parent).sizes_of(np.arange(40))


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_the_fixture_with_an_index_opens(prefix, examples):
    source = infeed.load(f"{prefix}{FIXTURES / 'prepared_indexed'}")
    assert examples(source.fetch(np.array([3, 0]))) == [
        {"input_ids": [51, 63, 97, 97, 97], "url": None, "target_turns": [0, 0, 1, 1, 1]},
        {"input_ids": [48, 63], "url": "u", "target_turns": [0, 0]},
    ]
    assert (source.fingerprint, source.block_starts.tolist()) == ("beede894a26a13e07835e058e8d136c4", [0, 3, 4])


@pytest.mark.parametrize("name", ["prepared_v1", "prepared_v1_1"])
def test_folders_without_an_index_open_from_a_url(name, examples):
    here, there = infeed.load(FIXTURES / name), infeed.load(f"file://{FIXTURES / name}")
    assert (examples(there), there.fingerprint) == (examples(here), here.fingerprint)
