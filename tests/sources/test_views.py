import itertools
import json
import pickle
import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from corpora import OnDemand, assert_same_items
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

import infeed
from infeed import CausalLM, Fixed, Loader, Pack

PAIRS = [{"prompt": "q" * (1 + i % 4), "response": f"a{i}", "number": i, "name": f"n{i}"} for i in range(24)]
HELD = [3, 7, 8, 14, 16, 18]  # of 24 examples, by split(0.25, seed=7). Users rely on it.
HOLDERS = {"list": list, "table": pa.Table.from_pylist, "dataset": datasets.Dataset.from_list, "on demand": OnDemand}


@pytest.fixture(params=HOLDERS)
def source(request):
    return infeed.load(HOLDERS[request.param](PAIRS), tokenizer="bytes")


@pytest.fixture(scope="module")
def bert():
    return transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


def learnt(data, **options):
    rows = Loader(data, Fixed(3), collate=CausalLM(), shards=2, **options).map(lambda item: item["labels"])
    return [bytes(row[row != -100].tolist()).decode() for row in rows]


def responses(numbers):
    return [f"a{number}" for number in numbers]


class Counted(OnDemand):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.examples[index]


STEPS = st.one_of(
    st.tuples(st.just("slice"), st.slices(24)),
    st.tuples(st.just("select"), st.lists(st.integers(-99, 99), min_size=1, max_size=12)),
    st.tuples(st.just("filter"), st.integers(2, 3)),
    st.tuples(st.sampled_from(["twice", "assign"]), st.none()),
)


@given(st.sampled_from([list, OnDemand]), st.lists(STEPS, min_size=1, max_size=4))
def test_nested_views_give_the_batches_of_the_same_examples_loaded_anew(holder, steps):
    view, rows = infeed.load(holder(PAIRS), tokenizer="bytes"), PAIRS
    for kind, value in steps:
        if kind == "slice":
            view, rows = view[value], rows[value]
        elif kind == "select":
            ids = [i % (2 * len(rows)) - len(rows) for i in value]
            view, rows = view.select(ids), [rows[i] for i in ids]
        elif kind == "filter":
            view, rows = view.filter(lambda e, k=value: e["number"] % k), [r for r in rows if r["number"] % value]
        elif kind == "twice":
            view, rows = infeed.concat([view, view[:1]]), rows + rows[:1]
        else:
            view, rows = view.assign(number=np.arange(len(rows))), [r | {"number": i} for i, r in enumerate(rows)]
        if not rows:
            assert len(view) == 0
            return
    anew = infeed.load(rows, tokenizer="bytes")
    np.testing.assert_equal(list(view), list(anew))
    assert view.column("name").tolist() == [row["name"] for row in rows]
    for collate in (None, CausalLM(keep="number")):
        found, expected = (list(Loader(one, Pack(16), collate=collate, shards=2)) for one in (view, anew))
        assert_same_items(found, expected)


def through_parquet(source, folder):
    pq.write_table(pa.Table.from_pylist(list(source)), folder / "copy.parquet")
    return folder / "copy.parquet"


def shards_of(source, folder):
    return str(infeed.prepare(source, folder / "prepared") / "*.arrow")


def streamed_shards(source, folder):
    return pa.ipc.open_file(infeed.prepare(source, folder) / "shard-00000.arrow").read_all().to_pylist()


WAYS = {
    "Subset": lambda source, _: Subset(source, range(24)),
    "ConcatDataset": lambda source, _: ConcatDataset([source[:5], Subset(source, range(5, 24))]),
    "list": lambda source, _: list(source),
    "columns": lambda source, _: infeed.load(list(source), columns=["input_ids"]),
    "dataset": lambda source, _: datasets.Dataset.from_list(list(source)),
    "pickle": lambda source, _: pickle.loads(pickle.dumps(source[:])),
    "parquet": through_parquet,
    "shards": shards_of,
    "rows of shards": streamed_shards,
}


@pytest.mark.parametrize("way", WAYS)
def test_targets_travel_with_the_example(way, tmp_path):
    assert learnt(WAYS[way](infeed.load(PAIRS, tokenizer="bytes"), tmp_path)) == responses(range(24))


def test_a_transform_may_cut_tokens_and_targets_alike_or_leave_the_targets_alone(source):
    def cut(example, rng):
        return {name: example[name][:-1] for name in ("input_ids", "target_turns")}

    loader = Loader(source, Fixed(3), collate=CausalLM(), transform=cut)
    assert [(row != -100).sum() for row in loader.map(lambda item: item["labels"])] == [1] * 10 + [2] * 14
    assert learnt(source, transform=lambda example, rng: {"input_ids": example["input_ids"]}) == responses(range(24))
    assert "target_turns" not in next(iter(Loader(source, Fixed(3))))


def test_tokens_that_were_moved_without_their_targets_are_an_error_only_where_targets_matter():
    moved = [e | {"input_ids": np.append(1, e["input_ids"])} for e in infeed.load(PAIRS, tokenizer="bytes")]
    assert len(list(Loader(moved, Fixed(24)))) == 1
    with pytest.raises(ValueError, match=r"Example 0 has 4 tokens .* and 3 before"):
        learnt(moved)


def test_a_split_is_the_same_for_ever(source):
    train, held_out = source.split(0.25, seed=7)
    assert held_out.column("number").tolist() == HELD
    assert train.column("number").tolist() == sorted(set(range(24)) - set(HELD))
    assert learnt(held_out) == responses(HELD)
    assert source.split(6, seed=7)[1].fingerprint == held_out.fingerprint != source.split(6, seed=8)[1].fingerprint
    assert set(source.split(3, seed=7)[1].column("number")) < set(HELD)
    assert [len(side) for share in (0.001, 0.999) for side in source.split(share)] == [23, 1, 1, 23]


def test_a_large_split_is_the_same_for_ever_and_even():
    source = infeed.load(range(100_000), sizes=np.ones(100_000, int)).assign(number=np.arange(100_000))
    held = source.split(0.02)[1].column("number")
    assert (len(held), int(held.sum())) == (2000, 100_968_361)
    assert np.bincount(held // 10_000).min() > 160


def test_a_view_resumes_and_refuses_the_state_of_another(source):
    def view(seed):
        return infeed.concat([source.split(0.5, seed=seed)[0], source[:2]]).assign(weight=np.ones(14))

    loader, resumed = Loader(view(0), Fixed(2)), Loader(view(0), Pack(32))
    before = [number for item in itertools.islice(loader, 3) for number in item["number"]]
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    after = [number for item in resumed for number in item["number"][item["example_mask"]]]
    assert sorted(before + after) == sorted(view(0).column("number"))
    for other in (view(1), view(0).assign(weight=np.zeros(14))):
        with pytest.raises(ValueError, match="other data"):
            Loader(other, Fixed(2)).load_state_dict(loader.state_dict())


def test_views_read_no_example_until_a_batch_does():
    data = Counted([{"input_ids": [i], "number": i} for i in range(50)])
    source = infeed.load(data, sizes=np.ones(50, int))
    view = infeed.concat([source.split(10)[1], source[::2]]).assign(weight=np.arange(35.0))
    loader = Loader(view, Fixed(5), prefetch=0)
    assert (view.column("weight")[3], len(view.fingerprint), len(loader), data.reads) == (3, 32, 7, 0)
    ids, item = next(loader.with_ids())
    assert (data.reads, item["weight"].tolist()) == (5, ids.tolist())


def test_views_of_stored_data_copy_none():
    tokens = np.arange(12)
    source = infeed.load(pa.table({"input_ids": pa.ListArray.from_arrays([0, 4, 8, 12], tokens)}))
    view = infeed.concat([source[1:], source.select([0])]).assign(x=[1, 2, 3])
    list(Loader(view, Fixed(3)))
    tokens[:] = 7
    assert (next(iter(Loader(view, Fixed(3))))["input_ids"] == 7).all()


def test_assigned_lists_join_the_dimension_that_has_their_lengths(source):
    weights = [np.full(size, i, np.float32) for i, size in enumerate(source.sizes)]
    view = source.assign(weights=weights, box=np.ones((24, 2)), tag=[f"t{i}" for i in range(24)])
    assert view.dims == ("input_ids",)
    for ids, item in Loader(view, Pack(16)).with_ids():
        segments = item["input_ids_segment_ids"][0]
        assert item["weights"][0, segments > 0].tolist() == ids[0, segments[segments > 0] - 1].tolist()
        assert item["box"].shape == (*ids.shape, 2)
        assert item["tag"][ids >= 0].tolist() == [f"t{i}" for i in ids[ids >= 0]]


def test_each_part_keeps_its_own_targets_dtypes_and_fields(source):
    texts = infeed.load([{"text": "-plain", "number": 0.5, "name": ""}], tokenizer="bytes")
    narrow = infeed.load([{"input_ids": np.array([45, 200, 65], np.uint8)}, {"input_ids": np.zeros(0, np.uint8)}])
    assert learnt(infeed.concat([source[:2][::-1], texts.select([0, 0])])) == ["a1", "a0", "plain", "plain"]
    (item,) = Loader(infeed.concat([narrow, [{"input_ids": [-5, 70000]}]]), Fixed(3), shuffle=False)
    assert item["input_ids"].tolist() == [[45, 200, 65], [0, 0, 0], [-5, 70000, 0]]


def test_a_field_that_a_part_lacks_fails_where_a_batch_needs_it():
    items = iter(Loader(infeed.concat([[{"input_ids": [1], "y": 2}], [[3]]]), Fixed(1), shuffle=False))
    assert next(items)["y"].tolist() == [2]
    with pytest.raises(ValueError, match=r"Example 1 \(Example 0 of part 1\): field 'y' is null"):
        next(items)


def test_parts_keep_their_special_ids(bert):
    texts = infeed.load(["one two three four five six"], tokenizer=bert)
    joined = infeed.concat([[{"input_ids": [5, 6, 7, 8, 9]}], texts])[::-1]
    (item,) = Loader(joined, Fixed(2, max_length=4, oversize="truncate"), collate=CausalLM(), shuffle=False)
    assert item["input_ids"][:, -1].tolist() == [bert.sep_token_id, 8]
    assert item["labels"][:, -1].tolist() == [-100, 8]


def test_dimensions_are_matched_by_name():
    joined = infeed.concat([[{"a": [1], "b": [2, 2]}], [{"b": [3], "a": [4, 4, 4]}]])
    assert (joined.dims, joined.sizes.tolist()) == (("a", "b"), [[1, 2], [3, 1]])
    assert next(iter(Loader(joined, Fixed(2), shuffle=False)))["a"].tolist() == [[1, 0, 0], [4, 4, 4]]


def test_damage_to_a_part_is_found_through_its_views(tmp_path):
    folder = infeed.prepare(pa.table({"input_ids": [[123456789] * 9] * 9}), tmp_path)
    shard = folder / "shard-00000.arrow"
    shard.write_bytes(shard.read_bytes().replace((123456789).to_bytes(4, "little"), b"\1\0\0\0", 1))
    with pytest.raises(ValueError, match="damaged"):
        list(Loader(infeed.concat([[[1]], infeed.load(folder)[::2]]), Fixed(9)))


def test_prepare_takes_a_view(source, tmp_path, bert):
    view = infeed.concat([source.split(0.5)[0], source[:1]]).assign(box=np.ones((13, 2, 3), np.float32))
    prepared = infeed.load(infeed.prepare(view, tmp_path / "a"))
    np.testing.assert_equal(list(prepared), list(view))
    assert learnt(prepared) == responses(view.column("number"))
    assert len(infeed.load(infeed.prepare(view[1:], tmp_path / "a", columns=["input_ids"]))) == 12
    texts = infeed.load(infeed.prepare(infeed.load(["a", "b c"], tokenizer=bert)[1:], tmp_path / "b"))
    assert texts.schema.text == infeed.load(["a"], tokenizer=bert).schema.text


def test_a_prepared_view_keeps_its_dimensions(tmp_path):
    images = [{"image": np.full((h, w, 3), h, np.uint8)} for h, w in [(2, 5), (4, 1), (0, 0), (3, 3)]]
    view = infeed.load(images, dims={"h": ["image"], "w": ["image:1"]})[::-1]
    prepared = infeed.load(infeed.prepare(view, tmp_path))
    assert_same_items(list(Loader(prepared, Fixed(2))), list(Loader(view, Fixed(2))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.select([24]), "no example 24"),
        (lambda s: s.select([0.5]), "list of indices or a mask"),
        (lambda s: s.select([True]), "mask has 1 entries"),
        (lambda s: s.split(1.0), "one side empty"),
        (lambda s: s.split(24), "one side empty"),
        (lambda s: s.split("half"), "share such as"),
        (lambda s: s.column("nope"), "no field 'nope'"),
        (lambda s: s.column("input_ids"), "varies in size"),
        (lambda s: s.assign(x=[1]), "has 1 values"),
        (lambda s: s.assign(x=1), "for each example"),
        (lambda s: s.assign(x=[[0] * i for i in range(24)]), "lengths of any dimension"),
        (lambda s: s.assign(input_ids=[[0]] * 24), "same lengths"),
        (lambda s: Loader(s[:0], Fixed(1)), "no examples"),
        (lambda s: infeed.concat(s), "list of sources"),
        (lambda s: infeed.concat([]), "at least one"),
        (lambda s: infeed.concat([s, [{"audio": [1]}]]), r"dimensions of part 1 are \['audio'\]"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(infeed.load(PAIRS, tokenizer="bytes"))


def test_parts_with_other_tokenizers_are_refused(bert, tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "prepared_v1", tmp_path / "old")
    old = infeed.load(old, columns=["input_ids"])
    assert len(infeed.concat([old, infeed.load(["a"], tokenizer="bytes")])) == 3
    for other in (old, infeed.load(["a"], tokenizer="bytes")):
        with pytest.raises(ValueError, match="tokenizer of part 1 is bytes"):
            infeed.concat([infeed.load(["a"], tokenizer=bert), other])


@pytest.mark.parametrize("holder", HOLDERS)
def test_labels_of_their_own_length_load_for_seq2seq_and_for_nothing_that_takes_them_for_the_tokens(holder):
    examples = [{"input_ids": [5] * n, "labels": [7] * min(n, 70)} for n in range(1, 80)]
    source = infeed.load(HOLDERS[holder](examples))
    direct, loaded = (list(Loader(data, Fixed(9), collate=infeed.Seq2Seq())) for data in (examples, source[:]))
    assert_same_items(loaded, direct)
    with pytest.raises(ValueError, match="Example 70 has 70 entries in 'labels' but 71 in 'input_ids'"):
        Loader(source, Fixed(9), collate=CausalLM())


CHAINS = {
    "appended": lambda data, part, i: infeed.concat([data, part]),
    "prepended": lambda data, part, i: infeed.concat([part, data]),
    "assigned": lambda data, part, i: data.assign(turn=np.full(len(data), i))[::-1].group_by("turn"),
    "latest": lambda data, part, i: infeed.concat([data, part])[-7:],
    "mixed": lambda data, part, i: infeed.concat([data[::-1].assign(turn=np.full(len(data), i)), part])[:9],
    "rotated": lambda data, part, i: infeed.concat([data[1:], data[:1]]),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_of_views_and_concats_may_be_very_long(chain):
    def made(concat, data, part):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(infeed, "concat", concat)
            for i in range(400):
                data = CHAINS[chain](data, part, i)
        return data

    class Plain(list):
        def __getitem__(self, index):
            return Plain(list.__getitem__(self, index))

        assign = group_by = lambda self, *_, **__: self

    first, part = (infeed.load(rows, tokenizer="bytes") for rows in (PAIRS[:5], PAIRS[5:6]))
    data = made(infeed.concat, first, part)
    numbers = made(lambda parts: Plain(itertools.chain(*parts)), Plain(range(5)), Plain([5]))
    copy = pickle.loads(pickle.dumps(data))
    assert [example["number"] for example in copy] == data.column("number").tolist() == numbers
    assert (copy.fingerprint, copy.input_fingerprint) == (data.fingerprint, data.input_fingerprint)
    assert learnt(data) == responses(numbers)
    loader = Loader(data, Pack(64), collate=CausalLM(keep="number"), shuffle="blocks")
    assert sorted(index for ids, _ in loader.with_ids() for index in ids[ids >= 0]) == list(range(len(data)))
    json.dumps(loader.state_dict())


def test_a_concat_within_a_concat_keeps_each_parts_order_of_dimensions():
    inner = infeed.concat([[{"b": [3], "a": [4, 4, 4]}], [{"a": [1], "b": [2, 2]}]])
    joined = infeed.concat([[{"a": [5] * 4, "b": []}], inner[::-1].assign(x=[7, 8])])
    assert joined.sizes.tolist() == joined.fetch(np.arange(3)).sizes.tolist() == [[4, 0], [1, 2], [3, 1]]
    assert (joined.summary.totals.tolist(), joined[2]["x"]) == ([8, 3], 8)
    (batch,) = Loader(infeed.concat([inner[1:], inner[:1]]), Fixed(2), shuffle=False)
    assert (batch["a"].tolist(), batch["b"].tolist()) == ([[1, 0, 0], [4, 4, 4]], [[2, 2], [3, 0]])


@pytest.mark.parametrize(
    ("large", "other"),
    [(np.int64(2**53 + 1), 0.5), (np.uint64(2**63 + 1), -1), (np.uint64(2**53 + 1), np.float32(1)), (2**62 + 1, 1j)],
    ids=str,
)
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("how", ["concat", "mix", "one list", "on demand", "transformed", "stream", "assigned"])
def test_no_promotion_of_types_changes_a_number(large, other, listed, how):
    rows = [{"input_ids": [1], "key": np.array([key]) if listed else key} for key in (other, large)]
    options = {"transform": lambda example, rng: example} if how == "transformed" else {}
    make = {
        "concat": lambda: infeed.concat([rows[:1], rows[1:]]),
        "mix": lambda: infeed.mix({"a": rows[:1], "b": rows[1:]}),
        "on demand": lambda: infeed.load(OnDemand(rows), fixed=["key"] if listed else []),
        "stream": lambda: infeed.stream(rows, window=1),
        "assigned": lambda: infeed.load([[1], [1]]).assign(key=[row["key"] for row in rows]),
    }
    make |= {"one list": lambda: rows, "transformed": make["concat"]}
    with pytest.raises(ValueError, match=rf"Example \d+.*'key' holds {large}, which does not fit"):
        list(Loader(make[how](), Fixed(2), shuffle=False, **options))


def test_numbers_widen_where_nothing_is_lost():
    def keys(data):
        return next(iter(Loader(data, Fixed(2), shuffle=False)))["input_ids"][:, 0]

    unsigned = [[np.array([2**53 + 1], np.uint64)], [[-1]]]
    assert keys(infeed.concat(unsigned)).tolist() == keys([*unsigned[0], *unsigned[1]]).tolist() == [2**53 + 1, -1]
    assert keys([[2**64 - 1], [1]]).tolist() == [2**64 - 1, 1]
    assert keys(infeed.concat([[[2**53]], [[0.5]]])).tolist() == [2**53, 0.5]
    with pytest.raises(ValueError, match=f"Example 1: field 'input_ids' holds {2**53 + 1}"):
        infeed.load([[1.0], [2**53 + 1, 0.5]])
    assert infeed.load(OnDemand([{"x": [1], "key": key} for key in (2**53 + 1, 0.5)])).column("key")[0] == 2**53 + 1


def test_texts_with_and_without_end_tokens_are_not_joined():
    smol = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ended, open_ = (infeed.load(["a", "b"], tokenizer=smol, eos=eos) for eos in (True, False))
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    chats = infeed.load([{"messages": turns}], tokenizer=smol)
    for join in (infeed.concat, lambda parts: infeed.mix(dict(zip("ab", parts, strict=True)))):
        for parts in ([ended, open_], [infeed.concat([chats, open_])[:2], ended]):
            with pytest.raises(ValueError, match=r"end with the end token.*eos=False"):
                join(parts)
    assert [len(infeed.concat([chats, texts, [[1]]])) for texts in (ended, open_)] == [4, 4]


def test_an_empty_view_of_a_dataset_still_shows_its_fields():
    empty = infeed.concat([infeed.load(OnDemand([{"input_ids": [1], "y": 2}]), sizes=[1])] * 2)[:0]
    assert (empty.dims, list(empty.first_example())) == (("input_ids",), ["input_ids", "y"])
    texts = infeed.load(OnDemand(["ab"]), tokenizer="bytes", sizes=[2]).assign(y=[2]).fetch(np.arange(0))
    assert (texts.dims, list(texts.first_example())) == (("input_ids",), ["input_ids", "y"])


@pytest.mark.parametrize("holder", [list, OnDemand])
def test_the_input_fingerprint_follows_what_was_read_and_not_the_tokens(holder, monkeypatch):
    def view(rows=PAIRS, **options):
        return infeed.concat([infeed.load(holder(rows), tokenizer="bytes", **options)[::2]] * 2)

    before = view()
    others = [view(tokenize=["prompt"]), view([*PAIRS[:-1], PAIRS[-1] | {"response": "a32"}]), view()[::-1]]
    others += [view([*PAIRS[:-1], PAIRS[-1] | {"number": 0}])] * (holder is list)
    assert len({one.input_fingerprint for one in [before, *others]}) == 1 + len(others)
    tokenised = infeed.sources.sequences._tokenised

    def corrected(tokenising):
        table, *rest = tokenised(tokenising)
        longer = pa.array([[*ids, 0] for ids in table["input_ids"].to_pylist()])
        return table.set_column(table.column_names.index("input_ids"), "input_ids", longer), *rest

    monkeypatch.setattr("infeed.sources.sequences._tokenised", corrected)
    assert view().fingerprint != before.fingerprint
    assert view().input_fingerprint == before.input_fingerprint
    assert before.reloaded(infeed.sources.load.open_source).fingerprint == view().fingerprint
