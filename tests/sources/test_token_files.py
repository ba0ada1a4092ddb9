"""Files of bare tokens, which are read where they lie: Megatron's, flat ones, llm.c's and NumPy's."""

import io
import json
import os
import pickle
from collections import Counter
from itertools import islice
from pathlib import Path

import fsspec
import numpy as np
import pytest
from corpora import megatron
from hypothesis import given
from hypothesis import strategies as st
from stores import watching

import infeed

END = 50256
FIXTURES = Path(__file__).parents[1] / "fixtures"
SPLIT = infeed.Pack(512, 2, oversize="split")


def documents(count, seed=0, longest=400):
    """Each starts with its number."""
    random = np.random.default_rng(seed)
    return [
        [i, *random.integers(300, END, size).tolist(), END] for i, size in enumerate(random.integers(1, longest, count))
    ]


def flat(sequences, dtype="<u2"):
    return np.concatenate(sequences).astype(dtype)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def llm_c(array):
    header = np.zeros(256, "<i4")
    header[:3] = (20240520, 1, len(array)) if array.itemsize == 2 else (20240801, 7, len(array))
    return header.tobytes() + array.tobytes()


KINDS = {
    "uint16": ("a.bin", lambda some: flat(some).tobytes(), {"format": "uint16"}),
    "uint32 named as OLMo's": ("a.npy", lambda some: flat(some, "<u4").tobytes(), {"format": "uint32"}),
    "npy": ("a.npy", lambda some: npy(flat(some)), {}),
    "npy of int64": ("a.npy", lambda some: npy(flat(some, "<i8")), {}),
    "llm.c": ("a.bin", lambda some: llm_c(flat(some)), {}),
    "llm.c of uint32": ("a.bin", lambda some: llm_c(flat(some, "<u4")), {}),
    "megatron": ("a.bin", lambda some: flat(some).tobytes(), None),
}


def saved(write, kind, sequences, stem="a"):
    """The path, and the options that read it."""
    name, content, options = KINDS[kind]
    if options is None:
        write(f"{stem}.idx", megatron(sequences))
    return write(stem + name[1:], content(sequences)), {} if options is None else options | {"separator": END}


def read(source):
    return [example["input_ids"].tolist() for example in source]


def tokens_in(loader, steps=None):
    return Counter(
        id for batch in islice(loader, steps) for id in batch["input_ids"][batch["segment_ids"] > 0].tolist()
    )


def loader_of(data, **options):
    return infeed.Loader(data, SPLIT, collate=infeed.CausalLM(segment_ids=True, count=False), **options)


@pytest.mark.parametrize("way", ["disk", "store", "index", "index in a store", "copy"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_its_documents_by_blocks(kind, way, write, tmp_path, cache_folder, monkeypatch):
    watching()
    monkeypatch.setattr("infeed.sources.prepared._FEW", (1 << 27, 1 << 27))
    path, options = saved(write, kind, sequences := documents(700))
    prefix = "watched://" * ("store" in way)
    data = f"{prefix}{path}"
    if way not in ("disk", "store"):
        data, options = infeed.prepare(data, f"{prefix}{tmp_path}/out", copy=way == "copy", **options), {}
    source = infeed.load(data, **options)
    assert len(source.block_starts) > 3
    assert source.block_totals.sum() == sum(map(len, sequences))
    assert read(source) == read(pickle.loads(pickle.dumps(source))) == sequences
    assert source.fingerprint == infeed.load([{"input_ids": one} for one in sequences]).fingerprint
    assert tokens_in(loader_of(source, shuffle="blocks")) == Counter(flat(sequences).tolist())
    assert any([*cache_folder.rglob("*.arrow"), *tmp_path.rglob("*.arrow")]) == (way == "copy")


@given(st.lists(st.sampled_from([300, 301, END]), min_size=1, max_size=60).filter(lambda ids: END in ids))
def test_a_document_ends_with_the_separator_or_starts_with_it_if_its_file_does(write, monkeypatch, ids):
    monkeypatch.setattr("infeed.readers.tokens._LEAST_BLOCK", 8)
    monkeypatch.setattr("infeed.readers.tokens._check_no_other_separator", lambda *_: None)
    expected = [[]]
    for id in ids:
        expected += [[]] * (id == END == ids[0])
        expected[-1] = [*expected[-1], id]
        expected += [[]] * (id == END != ids[0])
    path = write(f"{hash(tuple(ids))}.bin", np.array(ids, "<u2").tobytes())
    assert read(infeed.load(path, format="uint16", separator=END)) == list(filter(None, expected))


def test_files_of_several_types_are_one_source_and_mix_like_any(write, tmp_path):
    sequences = documents(300)
    write("in/0.npy", npy(flat(sequences[:100])))
    write("in/1.npy", npy(flat(sequences[100:], "<u4")))
    write("in/2.npy", npy(np.zeros(0, "<u2")))
    source = infeed.load(tmp_path / "in", separator=END)
    assert read(source) == sequences
    other = infeed.load([{"input_ids": [7] * 30}] * 50)
    with loader_of(infeed.mix({"files": source, "list": other}), workers=1, processes=True) as loader:
        assert tokens_in(loader) == Counter(flat(sequences).tolist() + [7] * 1500)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (flat(documents(50), "<u4"), {"format": "uint16"}, 'Pass format="uint32"'),
        (flat([np.tile(flat(documents(50)), 2)]), {"format": "uint32"}, "which is no id"),
        (np.tile(flat(documents(50)) % 30_000, 2), {"format": "uint32", "separator": END % 30_000}, "be of uint16"),
        (np.tile(flat([[*range(100, 131), 0, 0, 0, 0]] * 50), 2), {"format": "uint32", "separator": 0}, "be of uint16"),
        (np.tile(flat(documents(50)) % 30_000, 2), {"format": "uint32", "separator": 128_001}, "be of uint16"),
        (flat(documents(50)), {"format": "uint16", "separator": 299}, "50256, which seems to be its separator"),
        (flat(documents(50)), {"format": "uint16", "separator": 3}, "50256, which seems to be its separator"),
        (flat(documents(50))[:-3], {"format": "uint16", "separator": 299}, "has no token 299"),
        (flat(documents(50)), {"format": "uint16", "separator": 100257}, "cannot have the token"),
        (flat(documents(50)), {"format": "uint16", "separator": None}, "Pass separator="),
        (flat(documents(50)), {}, 'Pass format="uint16" or "uint32"'),
        (flat(documents(50)).tobytes()[:-1], {"format": "uint16"}, "is cut off"),
        (llm_c(flat(documents(50)))[:-2], {}, "is cut off"),
        (llm_c(flat(documents(50))), {"format": "uint32"}, "says that its ids are uint16"),
        (npy(np.ones((3, 4), "<u2")), {}, "not one run of token ids"),
        (npy(np.ones(4)), {}, "not one run of token ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_type_or_separator_is_refused(write, tmp_path, content, options, message):
    path, options = write("a.bin", bytes(content)), {"separator": END} | options
    with pytest.raises(ValueError, match=rf"a\.bin.*{message}"):
        infeed.load(path, **options)
    with pytest.raises(ValueError, match=rf"a\.bin.*{message}"):
        infeed.prepare(path, tmp_path / "out", copy=False, **options)


@pytest.mark.parametrize("separator", [0, 200, END])
@pytest.mark.parametrize("saved", [bytes, npy, llm_c])
def test_ids_may_be_far_beyond_a_vocabulary_of_text(write, saved, separator):
    """As those of the items in a catalogue are."""
    sequences = [[*range(10**7 + 500 * i, 10**7 + 500 * i + 1 + i % 499), separator] for i in range(2000)]
    path = write("a.bin", saved(flat(sequences, "<u4")))
    assert read(infeed.load(path, format="uint32", separator=separator)) == sequences


def test_what_cannot_stay_in_place_is_refused_and_so_is_a_copy_of_a_file(write, tmp_path):
    with pytest.raises(ValueError, match="Leave out copy=False"):
        infeed.prepare(write("a.txt", "a"), tmp_path / "out", tokenizer="bytes", copy=False)
    with pytest.raises(ValueError, match="separator is for flat files"):
        infeed.load(tmp_path / "a.txt", separator=END)
    for name in ("in/a.npy", "in/a copy.npy"):
        write(name, npy(flat(documents(5))))
    with pytest.raises(ValueError, match="would come twice"):
        infeed.load(tmp_path / "in", separator=END)


@pytest.mark.parametrize("change", ["a token", "longer", "gone"])
@pytest.mark.parametrize("prefix", ["", "watched://"])
@pytest.mark.parametrize("kind", ["uint16", "megatron"])
def test_a_file_that_has_changed_since_its_index_was_made_is_named(kind, prefix, change, write, tmp_path):
    watching()
    path, options = saved(write, kind, sequences := documents(700))
    folder = infeed.prepare(f"{prefix}{path}", tmp_path / "out", copy=False, **options)
    sequences[400][1] = 5
    saved(write, kind, sequences + [[1, END]] * (change == "longer"))
    if change == "gone":
        path.unlink()
    with pytest.raises(ValueError, match=r"a\.bin has changed or gone"):
        read(infeed.load(folder))
    if change != "gone":
        assert read(infeed.load(infeed.prepare(f"{prefix}{path}", folder, copy=False, **options)))[:700] == sequences


@pytest.mark.parametrize("prefix", ["", "watched://"])
def test_a_flat_file_is_scanned_once_and_again_when_it_has_changed(prefix, write, monkeypatch):
    watching()
    path, options = saved(write, "uint16", sequences := documents(700))
    infeed.load(f"{prefix}{path}", **options)
    with monkeypatch.context() as patch:
        patch.setattr("infeed.sources.token_files._scan", None)
        assert read(infeed.load(f"{prefix}{path}", **options)) == sequences
    sequences[400][1] = 5
    saved(write, "uint16", sequences)
    os.utime(path, (1, 1))
    assert read(infeed.load(f"{prefix}{path}", **options)) == sequences


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("kind", ["uint16", "megatron"])
def test_a_rank_fetches_about_its_share(kind, indexed, write, tmp_path):
    watching()
    path, options = saved(write, kind, documents(20_000))
    data = f"watched://{path}"
    if indexed:
        data, options = infeed.prepare(data, f"watched://{tmp_path}/out", copy=False, **options), {}
    infeed.load(data, **options)
    watch, source = watching(), infeed.load(data, **options)
    loader = loader_of(source, shards=infeed.Shards(rank=1, world_size=4))
    assert tokens_in(loader).total() == pytest.approx(source.block_totals.sum() / 4, rel=0.02)
    assert loader.stats()["bytes_fetched"] <= watch.bytes < 1.3 * path.stat().st_size / 4


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("held_out", [lambda data: data[:300], lambda data: data.split(12)[1]], ids=["first", "split"])
def test_held_out_documents_cost_their_own_blocks_once(held_out, shuffle, write, tmp_path):
    watching()
    path, options = saved(write, "uint16", documents(20_000))
    folder = infeed.prepare(f"watched://{path}", f"watched://{tmp_path}/out", copy=False, **options)
    watch, source = watching(), held_out(infeed.load(folder))
    loader = loader_of(source, shuffle=shuffle)
    assert tokens_in(loader) == tokens_in(loader)
    assert sum(name == "a.bin" and size > 1024 for name, _, size in watch.requests) == len(source.block_starts) - 1
    if len(source) == 300:
        sizes = sum(size for name, _, size in watch.requests if name.endswith(".index"))
        assert sizes < (tmp_path / "out" / "shard-00000.index").stat().st_size / 10


@pytest.mark.parametrize("few", [0, 1 << 27], ids=["large", "small"])
@pytest.mark.parametrize("way", ["in place", "index", "copy"])
def test_a_run_goes_on_when_files_are_added(way, few, write, tmp_path, monkeypatch):
    monkeypatch.setattr("infeed.sources.prepared._FEW", (few, few))
    monkeypatch.setattr("infeed.sources.convert._MOST_AT_ONCE", few)
    sequences = documents(900)

    def grown(files):
        for number in range(files):
            write(f"in/{number}.npy", npy(flat(sequences[300 * number :][:300])))
        if way == "in place":
            return loader_of(infeed.load(tmp_path / "in", separator=END), shuffle="blocks")
        folder = infeed.prepare(tmp_path / "in", tmp_path / "out", separator=END, copy=way == "copy")
        return loader_of(infeed.load(folder), shuffle="blocks")

    before = tokens_in(first := grown(2), 50)
    (second := grown(3)).load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert before + tokens_in(second) == Counter(flat(sequences).tolist())
    sequences[5][1] += 1
    with pytest.raises(ValueError, match="for other data"):
        grown(3).load_state_dict(first.state_dict())


def test_a_state_goes_from_a_disk_to_a_store_and_to_an_index(write, tmp_path, monkeypatch):
    watching()
    monkeypatch.setattr("infeed.sources.prepared._FEW", (1 << 27, 0))
    path, _ = saved(write, "megatron", documents(700))
    tokens_in(first := loader_of(infeed.load(path), shuffle="blocks"), 20)
    state, rest = first.state_dict(), tokens_in(first)
    for data in (f"watched://{path}", infeed.prepare(f"watched://{path}", tmp_path / "out", copy=False)):
        (second := loader_of(infeed.load(data))).load_state_dict(state)
        assert tokens_in(second) == rest


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_what_megatron_core_writes_is_read(tmp_path, dtype):
    indexed, torch = pytest.importorskip("megatron.core.datasets.indexed_dataset"), pytest.importorskip("torch")
    builder, sequences = indexed.IndexedDatasetBuilder(str(tmp_path / "a.bin"), dtype), documents(50)
    for sequence in sequences:
        builder.add_document(torch.tensor(sequence), [len(sequence)])
    builder.finalize(str(tmp_path / "a.idx"))
    assert read(infeed.load(tmp_path / "a")) == sequences


def test_an_index_of_version_2_opens():
    store, sequences = fsspec.filesystem("memory"), [[1, 2, 9], [3, 9], [4, 9], [5, 6, 9]]
    store.pipe({"/fixture/a.bin": flat(sequences[:2]).tobytes(), "/fixture/a.idx": megatron(sequences[:2])})
    store.pipe_file("/fixture/b.npy", npy(flat(sequences[2:], "<u4")))
    source = infeed.load(FIXTURES / "prepared_v2_of_tokens")
    assert read(source) == sequences
    files = infeed.load(["memory://fixture/a.bin", "memory://fixture/b.npy"], separator=9)
    assert source.input_fingerprint == files.input_fingerprint == "2d3acbd50c1df6a342107946f64ff852"


@pytest.mark.parametrize("few", [0, 1 << 27], ids=["large", "small"])
@pytest.mark.parametrize("name", ["whole", "blocks", "mixture"])
def test_a_state_of_version_1_resumes_on_megatrons_files(name, few, write, monkeypatch):
    monkeypatch.setattr("infeed.sources.prepared._FEW", (few, few))
    stored = json.loads((FIXTURES / "megatron_states_v1.json").read_text())[name]
    source = infeed.load(saved(write, "megatron", [[i] * (1 + i * 7 % 600) for i in range(3000)])[0])
    data = infeed.mix({"a": source}) if name == "mixture" else source
    loader = infeed.Loader(data, infeed.Pack(2048, 2), shuffle=name == "whole" or "blocks")
    loader.load_state_dict(stored["state"])
    rest = [id for ids, _ in loader.with_ids() for id in ids[ids >= 0].tolist()]
    assert sorted(stored["seen"] + rest) == list(range(3000))
