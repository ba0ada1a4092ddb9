"""Fields as they come: unplanned, optional, nested, ragged at two levels, and sparse."""

import json
import pickle

import jax
import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from corpora import OnDemand, name_of
from hypothesis import given, settings
from hypothesis import strategies as st

import infeed
from infeed import Buckets, Dynamic, Fixed, Loader, Pack
from infeed.ops import Sparse

POLICIES = [Fixed(4), Dynamic(64), Buckets(96, shapes=3), Pack(32, rows=2)]
KINDS = ["list", "table", "file", "prepared", "demand", "stream", "view", "concat", "mix", "transform"]


def made(extra, count=40):
    rng = np.random.default_rng(0)
    return [{"id": i, "input_ids": [i + 1] * int(rng.integers(1, 25)), **extra(i, rng)} for i in range(count)]


def numbers(rng, *shape):
    return rng.integers(1, 100, shape).tolist()


@pytest.fixture
def loader_of(tmp_path):
    def make(kind, records, policy, options, **settings):
        if kind in ("file", "prepared"):
            (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
            data = infeed.load(infeed.prepare(path, tmp_path / "out") if kind == "prepared" else path, **options)
        elif kind == "stream":
            data = infeed.stream(records, window=16, **options)
        elif kind in ("concat", "mix"):
            parts = infeed.load(records[:15], **options), infeed.load(records[15:], **options)
            data = (
                infeed.concat(parts) if kind == "concat" else infeed.mix({"a": parts[0], "b": parts[1]}, by="examples")
            )
        elif kind == "transform":
            sizes = {"input_ids": [len(record["input_ids"]) for record in records]}
            data = infeed.load([{"id": record["id"]} for record in records], sizes=sizes, **options)
            settings["transform"] = lambda example, rng: records[example["id"]]
        else:
            held = {"table": pa.Table.from_pylist, "demand": OnDemand}.get(kind, list)(records)
            data = infeed.load(held, **options)[::-1] if kind == "view" else infeed.load(held, **options)
        return Loader(data, policy, **settings)

    return make


def places(batch):
    """Each example's id, and its index into arrays with a value for each example."""
    return [(int(batch["id"][at]), at) for at in map(tuple, np.argwhere(batch["example_mask"]))]


def own(batch, dim, at):
    """The index of an example's entries along `dim`."""
    if len(at) == 2:
        return at[0], batch[f"{dim}_segment_ids"][at[0]] == at[1] + 1
    return at[0], batch[f"{dim}_mask"][at[0]]


def check(loader, records, read):
    """`read(batch, at)` gives the fields that the records must have."""
    seen = []
    for batch in loader:
        for id, at in places(batch):
            found = read(batch, at)
            assert found == {name: records[id].get(name) for name in found}
            seen.append(id)
    assert sorted(seen) == list(range(len(records)))


# Unplanned

BOXES = made(
    lambda i, rng: {"boxes": numbers(rng, n := int(rng.integers(0, 20)) * (i > 0), 4), "classes": numbers(rng, n)}
)
OBJECTS = {"dims": {"objects": ["boxes", "classes"]}, "unplanned": ["objects"]}


@pytest.mark.parametrize("policy", POLICIES, ids=name_of)
@pytest.mark.parametrize("kind", KINDS)
def test_unplanned_fields_arrive_whole(kind, policy, loader_of):
    def read(batch, at):
        return {name: batch[name][own(batch, "objects", at)].tolist() for name in ("boxes", "classes")}

    side = "left" if kind == "list" else "right"
    check(loader_of(kind, BOXES, policy, OBJECTS, collate=infeed.Arrays(side=side), shards=2), BOXES, read)


@pytest.mark.parametrize("policy", POLICIES, ids=name_of)
def test_an_unplanned_field_does_not_change_the_plan(policy):
    data = infeed.load(BOXES, **OBJECTS)
    assert data.dims == ("input_ids",)
    alone = Loader(infeed.load(BOXES, columns="input_ids"), policy)
    assert Loader(data, policy).plan.fingerprint == alone.plan.fingerprint


@pytest.mark.parametrize("policy", POLICIES, ids=name_of)
def test_an_unplanned_length_is_the_longest_or_a_power_of_two_or_as_stated(policy):
    for batch in Loader(infeed.load(BOXES, **OBJECTS), policy):
        real = batch["objects_segment_ids"] > 0 if isinstance(policy, Pack) else batch["objects_mask"]
        longest = max(1, real.sum(axis=1).max())
        rounded = next(length for length in (8, 16, 32, 64, 128) if length >= longest)
        assert real.shape[1] == (rounded if isinstance(policy, Buckets | Pack) else longest)
    stated = Loader(infeed.load(BOXES, dims=OBJECTS["dims"], unplanned={"boxes": 90}), policy)
    assert {batch["boxes"].shape[1:] for batch in stated} == {(90, 4)}


def test_shapes_are_known_ahead_only_with_a_stated_length():
    policy = Buckets(96, shapes=3)
    with pytest.raises(ValueError, match=r"unplanned=\{'objects': "):
        Loader(infeed.load(BOXES, **OBJECTS), policy).specs()
    loader = Loader(infeed.load(BOXES, dims=OBJECTS["dims"], unplanned={"objects": 20}), policy, to="jax")
    assert {spec["boxes"].shape for spec in loader.specs()} == {batch["boxes"].shape for batch in loader}


def test_an_example_past_a_stated_length_is_named():
    records = [{"input_ids": [1], "tags": [1] * n} for n in (2, 5, 3)]
    with pytest.raises(ValueError, match=r"Example 1 has 5 entries along 'tags'.*at least 5"):
        infeed.load(records, unplanned={"tags": 4})
    with pytest.raises(ValueError, match=r"Example \d is in a row with 10 entries along 'tags'"):
        list(Loader(infeed.load(records, unplanned={"tags": 5}), Pack(3)))


@pytest.mark.parametrize("oversize", ["truncate", "split"])
def test_cutting_an_example_leaves_its_unplanned_fields_whole(oversize):
    for batch in Loader(infeed.load(BOXES, **OBJECTS), Pack(8, oversize=oversize)):
        for id, at in places(batch):
            assert batch["boxes"][own(batch, "objects", at)].tolist() == BOXES[id]["boxes"]


@pytest.mark.parametrize("kind", ["list", "file", "demand"])
def test_unplanned_labels_count_in_their_step(kind, loader_of):
    records = made(lambda i, rng: {"labels": numbers(rng, int(rng.integers(1, 12)))})
    collate = infeed.Seq2Seq(keep="id")
    loader = loader_of(kind, records, Dynamic(64), {"unplanned": "labels"}, collate=collate, shards=3)
    for step in loader.steps():
        ids = [id for batch in step for id, _ in places(batch)]
        assert {int(batch["num_items_in_batch"]) for batch in step} == {sum(len(records[id]["labels"]) for id in ids)}
        for batch in step:
            for id, at in places(batch):
                assert batch["labels"][at][batch["labels"][at] != -100].tolist() == records[id]["labels"]


def test_a_transcript_that_a_transform_makes_needs_no_size():
    def read(example, rng):
        return {"audio": np.ones(example["frames"], np.float32), "labels": list(example["text"].encode())}

    data = infeed.load([{"frames": 30, "text": "ab"}, {"frames": 40, "text": "c"}], sizes={"audio": "frames"})
    (batch,) = Loader(data, Fixed(2), collate=infeed.Seq2Seq(), transform=read, shuffle=False)
    assert batch["labels"].tolist() == [[97, 98], [99, -100]]
    with pytest.raises(ValueError, match=r"Seq2Seq\(count=False\)"):
        list(Loader(data, Fixed(1), collate=infeed.Seq2Seq(), transform=read, shards=2))


@pytest.mark.parametrize("flat", [False, True])
def test_a_kept_field_brings_its_mask(flat):
    data = infeed.load(BOXES, **OBJECTS)
    for batch in Loader(data, Fixed(4), collate=infeed.CausalLM(keep=["id", "boxes"], flat=flat)):
        for row, id in enumerate(batch["id"]):
            assert batch["boxes"][row][batch["objects_mask"][row]].tolist() == BOXES[id]["boxes"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unplanned": ["input_ids", "boxes", "classes"]}, "All the lists .* are unplanned"),
        ({"unplanned": "boxes", "sizes": {"boxes": [9] * 40}}, "need no sizes"),
        ({"unplanned": {"boxes": 0}}, "unplanned"),
        ({"optional": "labels"}, "never optional"),
        ({"unplanned": "boxs"}, r"unplanned names \['boxs'\]"),
        ({"optional": "boxs"}, r"optional names \['boxs'\]"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        list(Loader(infeed.load(BOXES, **options), Fixed(2)))


# Optional

SOME = made(
    lambda i, rng: (
        {"score": None if i % 3 == 0 else i / 2, "note": f"n{i}" if i % 5 else None}
        | {"tags": None if i % 4 == 0 else numbers(rng, i % 3), "point": None if i % 7 == 0 else numbers(rng, 2)}
        | ({"late": i} if i % 13 == 12 else {})
    )
)
OPTIONAL = {"optional": ["score", "note", "tags", "point", "late"], "fixed": ["point"], "unplanned": ["tags"]}


@pytest.mark.parametrize("policy", POLICIES[1::2], ids=name_of)
@pytest.mark.parametrize("kind", KINDS)
def test_optional_fields_have_a_mask(kind, policy, loader_of):
    def read(batch, at):
        found = {name: batch[name][at] if batch[f"{name}_mask"][at] else None for name in ("score", "note", "late")}
        found["point"] = batch["point"][at].tolist() if batch["point_mask"][at] else None
        assert batch["score_mask"][at] or batch["score"][at] == 0
        return found | {"tags": batch["tags"][own(batch, "tags", at)].tolist() if batch["tags_present"][at] else None}

    records = [{"late": None} | record for record in SOME] if kind == "table" else SOME
    check(loader_of(kind, records, policy, OPTIONAL), records, read)


@pytest.mark.parametrize("kind", ["list", "table", "file"])
def test_an_optional_list_may_share_the_dimension_of_the_tokens(kind, loader_of):
    records = [{"input_ids": [1, 2, 3], "tags": None}, {"input_ids": [4, 5], "tags": [7, 8]}]
    options = {"optional": "tags", "dims": {"input_ids": ["input_ids", "tags"]}, "columns": ["input_ids", "tags"]}
    (batch,) = loader_of(kind, records, Fixed(2), options, collate=infeed.Arrays({"tags": -1}), shuffle=False)
    assert batch["tags"].tolist() == [[-1, -1, -1], [7, 8, -1]]
    assert batch["tags_present"].tolist() == [False, True]


def test_a_field_that_only_one_part_has_may_be_optional():
    labelled = infeed.load([{"input_ids": [1], "y": 2, "tags": [3, 4]}], optional=["y", "tags"], unplanned="tags")
    (batch,) = Loader(infeed.concat([[[3]], labelled]), Fixed(2), shuffle=False)
    assert (batch["y"].tolist(), batch["y_mask"].tolist()) == ([0, 2], [False, True])
    assert (batch["tags"].tolist(), batch["tags_present"].tolist()) == ([[0, 0], [3, 4]], [False, True])
    with pytest.raises(ValueError, match=r"Example 1 .*field 'y'"):
        list(Loader(infeed.concat([labelled, [{"input_ids": [1], "y": "two"}]]), Fixed(2)))


def test_only_absence_is_masked():
    with pytest.raises(ValueError, match=r"Example 2: field 'y'"):
        infeed.load([{"input_ids": [1], "y": y} for y in (1, None, "n/a")], optional="y")
    with pytest.raises(ValueError, match=r"Example 1: field 'y' has a null.*optional=\['y'\]"):
        list(Loader([{"input_ids": [1], "y": y} for y in (1, None)], Fixed(2)))


# Dicts

NESTED = made(
    lambda i, rng: {"target": {"area": i / 4, "name": f"t{i}", "more": {"tags": numbers(rng, int(rng.integers(1, 6)))}}}
)


@pytest.mark.parametrize("policy", POLICIES[1::2], ids=name_of)
@pytest.mark.parametrize("kind", KINDS)
def test_a_dict_gives_a_field_for_each_entry(kind, policy, loader_of):
    def read(batch, at):
        tags = batch["target.more.tags"][own(batch, "target.more.tags", at)].tolist()
        return {"target": {"area": batch["target.area"][at], "name": batch["target.name"][at], "more": {"tags": tags}}}

    check(loader_of(kind, NESTED, policy, {"unplanned": "target"}), NESTED, read)


@pytest.mark.parametrize("kind", KINDS)
def test_a_list_of_dicts_gives_lists_that_share_a_dimension(kind, loader_of):
    def read(batch, at):
        boxes, kinds = (batch[f"found.{key}"][own(batch, "found", at)].tolist() for key in ("box", "kind"))
        return {"found": [{"box": box, "kind": kind} for box, kind in zip(boxes, kinds, strict=True)]}

    records = made(lambda i, rng: {"found": [{"box": numbers(rng, 4), "kind": n} for n in range(i % 4)]})
    check(loader_of(kind, records, Fixed(1), {"unplanned": "found"}), records, read)


def test_a_dict_beside_other_lists_passes_whole_unless_it_is_named():
    (batch,) = Loader(NESTED[:2], Fixed(2), shuffle=False)
    assert batch["target"].tolist() == [record["target"] for record in NESTED[:2]]


@pytest.mark.parametrize("kind", ["list", "table", "file", "prepared", "demand", "stream"])
def test_dicts_are_planned_by_their_lists_if_there_are_no_others(kind, loader_of):
    def text(length):
        return {"input_ids": [length] * length, "attention_mask": [1] * length}

    records = [{"id": i, "query": text(1 + i % 3), "passage": text(5 + i % 7)} for i in range(100)]
    loader = loader_of(kind, records, Dynamic(64), {})
    if kind != "stream":
        assert loader.source.dims == ("query.input_ids", "passage.input_ids")
        assert loader.source[4]["query"] == records[4]["query"]

    def read(batch, at):
        return {
            side: {name: batch[f"{side}.{name}"][own(batch, f"{side}.input_ids", at)].tolist() for name in text(0)}
            for side in ("query", "passage")
        }

    check(loader, records, read)


def test_a_transform_and_a_function_get_dicts_as_they_were():
    data, seen = infeed.load(pa.Table.from_pylist(NESTED), unplanned="target"), []

    def doubled(example, rng):
        example["target"]["area"] *= 2
        return example

    for _ in range(2):
        assert Loader(data, Fixed(8), transform=doubled).map(lambda batch: batch["target.area"])[:3] == [0, 0.5, 1]
    list(Loader(pickle.loads(pickle.dumps(data[3:5])), Fixed(2), collate=seen.extend, shuffle=False))
    assert [example["target"] for example in seen] == [record["target"] for record in NESTED[3:5]]


def test_an_entry_that_a_dict_lacks_is_named_or_masked():
    records = [{"input_ids": [1], "meta": meta} for meta in ({"a": 1, "b": 2}, {"a": 3}, None)]
    with pytest.raises(ValueError, match=r"Example 1: field 'meta.b'"):
        list(Loader(infeed.load(records[:2], unplanned="meta"), Fixed(3)))
    (batch,) = Loader(infeed.load(records, unplanned="meta", optional="meta"), Fixed(3), shuffle=False)
    assert [batch[f"meta.{key}_mask"].tolist() for key in "ab"] == [[True, True, False], [True, False, False]]


# Lists of lists

WORDS = made(lambda i, rng: {"words": [numbers(rng, int(n)) for n in rng.integers(0, 6, rng.integers(0, 5))]})


def lists_in(batch, name, index):
    return [
        row[real].tolist() for row, real in zip(batch[name][index], batch[f"{name}_inner_mask"][index], strict=True)
    ]


@pytest.mark.parametrize("policy", POLICIES[1::2], ids=name_of)
@pytest.mark.parametrize("kind", KINDS)
def test_lists_of_lists_are_padded_at_both_levels(kind, policy, loader_of):
    side = "left" if kind == "list" else "right"
    options, collate = {"unplanned": ["words", "words:1"]}, infeed.Arrays({"words": -1}, side)
    loader = loader_of(kind, WORDS, policy, options, collate=collate)
    check(loader, WORDS, lambda batch, at: {"words": lists_in(batch, "words", own(batch, "words", at))})
    assert all(((batch["words"] == -1) == ~batch["words_inner_mask"]).all() for batch in loader)


@settings(max_examples=40)
@given(st.lists(st.lists(st.lists(st.integers(1, 9), max_size=3), min_size=1, max_size=4), min_size=1, max_size=5))
def test_any_lists_of_lists_come_back(documents):
    records = [{"id": i, "doc": document} for i, document in enumerate(documents)]
    data = infeed.load(records, unplanned="doc:1")
    assert data.sizes.tolist() == list(map(len, documents))
    assert [list(map(list, example["doc"])) for example in data] == documents
    check(Loader(data, Pack(4)), records, lambda batch, at: {"doc": lists_in(batch, "doc", own(batch, "doc", at))})


@pytest.mark.parametrize("kind", ["list", "table", "file", "prepared", "demand", "stream"])
def test_lists_of_lists_need_no_option_where_most_examples_have_them(kind, loader_of):
    records = [{"id": i, "doc": [[[i, 1]] * (1 + (i + n) % 3) for n in range(1 + i % 4)]} for i in range(80)]
    loader = loader_of(kind, records, Dynamic(16), {})
    check(loader, records, lambda batch, at: {"doc": lists_in(batch, "doc", own(batch, "doc", at))})


@pytest.mark.parametrize("kind", ["list", "table", "file", "prepared", "demand", "stream"])
@pytest.mark.parametrize("options", [{}, {"unplanned": "input_ids:1"}, {"dims": {"tokens": "input_ids:1"}}])
def test_tokens_may_be_lists_of_lists(kind, options, loader_of):
    choices = [[[i + 1] * (1 + (i + n) % 5) for n in range(3)] for i in range(20)]
    records = [
        {"id": i, "attention_mask": [[1] * len(one) for one in ids], "input_ids": ids, "labels": i % 3}
        for i, ids in enumerate(choices)
    ]

    def read(batch, at):
        assert np.array_equal(batch["attention_mask"], batch["input_ids_inner_mask"])
        return {"input_ids": lists_in(batch, "input_ids", own(batch, "input_ids", at)), "labels": batch["labels"][at]}

    check(loader_of(kind, records, Fixed(3), options), records, read)


@pytest.mark.parametrize("kind", ["list", "file"])
def test_skipping_keeps_examples_that_are_irregular_as_stated(kind, loader_of):
    records = [a | b | c for a, b, c in zip(SOME, NESTED, WORDS, strict=True)]
    options = OPTIONAL | {"unplanned": ["tags", "target", "words", "words:1"], "on_error": "skip"}
    with pytest.warns(UserWarning, match="input_ids"):
        data = loader_of(kind, [*records, records[0] | {"input_ids": None}], Fixed(2), options).source
    assert (len(data), len(data.skipped)) == (40, 1)
    assert data.column("score").tolist() == [record["score"] for record in records]


def test_both_levels_can_be_planned():
    records = [{"doc": [[1, 2, 3], [4]]}, {"doc": [[5], [6], [7, 8]]}]
    data = infeed.load(records, dims={"sentences": ["doc"], "tokens": ["doc:1"]})
    assert data.sizes.tolist() == [[2, 3], [3, 2]]
    (batch,) = Loader(data, Buckets(None, [(2, 2, 2)], oversize="truncate"), shuffle=False)
    assert [lists_in(batch, "doc", row) for row in range(2)] == [[[1, 2], [4]], [[5], [6]]]


# Sparse

FORMS = {
    "scipy": scipy.sparse.csr_array,
    "scipy matrix": scipy.sparse.coo_matrix,
    "torch": lambda dense: torch.from_numpy(dense).to_sparse(),
    "ours": lambda dense: Sparse.from_scipy(scipy.sparse.coo_array(dense)),
}
DENSE = [
    np.random.default_rng(i).integers(-2, 9, (1 + i % 4, 3 + i % 2)).clip(0).astype("f4") * (i > 0) for i in range(40)
]


@pytest.mark.parametrize("policy", POLICIES, ids=name_of)
@pytest.mark.parametrize(
    ("kind", "form"), [*(("list", form) for form in FORMS), *((kind, "scipy") for kind in KINDS[4:])]
)
def test_sparse_fields_share_a_batch_and_convert_back(kind, form, policy, loader_of):
    records = made(lambda i, rng: {"x": FORMS[form](DENSE[i])})
    options, seen = {"unplanned": "x"} if "scipy" in form else {}, []
    for batch in loader_of(kind, records, policy, options, shards=2):
        dense, each = batch["x"].to_dense(), batch["x"].split(batch["x_shape"])
        assert np.array_equal(batch["x"].to_torch().to_dense(), dense)
        assert not dense[~batch["example_mask"]].any()
        for id, at in places(batch):
            assert np.array_equal(dense[at][tuple(map(slice, DENSE[id].shape))], DENSE[id])
            one = each[np.ravel_multi_index(at, batch["example_mask"].shape)]
            assert np.array_equal(one.to_scipy().toarray(), DENSE[id])
            assert id == 0 or len(one.values) == np.count_nonzero(DENSE[id])
            seen.append(id)
        if isinstance(policy, Buckets | Pack):
            assert len(batch["x"].values).bit_count() == 1
    assert sorted(seen) == list(range(40))


@pytest.mark.parametrize("to", ["torch", "jax"])
def test_sparse_fields_alone_are_planned_by_their_entries_and_reach_a_device(to):
    data = infeed.load([{"x": scipy.sparse.csr_array(dense)} for dense in DENSE[1:4]])
    assert data.sizes.tolist() == [np.count_nonzero(dense) for dense in DENSE[1:4]]
    assert np.array_equal(data[1]["x"].toarray(), DENSE[2])
    (batch,) = Loader(data, Fixed(3), shuffle=False, to=to, workers=1, processes=True)
    assert isinstance(batch["x"].values, torch.Tensor if to == "torch" else jax.Array)
    assert [one.to_dense().tolist() for one in batch["x"].split(batch["x_shape"])] == [d.tolist() for d in DENSE[1:4]]


def test_a_sparse_field_may_be_optional_and_kept():
    records = [{"input_ids": [1, 2], "x": x} for x in (None, FORMS["torch"](DENSE[1]))]
    (batch,) = Loader(infeed.load(records, optional="x"), Fixed(2), collate=infeed.CausalLM(keep="x"), shuffle=False)
    assert batch["x_mask"].tolist() == [False, True]
    assert np.array_equal(batch["x"].to_dense(), [0 * DENSE[1], DENSE[1]])


def test_what_a_sparse_field_cannot_do_is_refused():
    records = [{"input_ids": [1], "x": FORMS["ours"](dense)} for dense in DENSE[:4]]
    with pytest.raises(ValueError, match="'x' is sparse"):
        list(Loader(records, Fixed(1), shards=infeed.Shards(2, devices=2, stack=True)))
    with pytest.raises(ValueError, match=r"Example 4: field 'x' cannot be read"):
        infeed.load([*records, {"input_ids": [1], "x": "text"}])
    with pytest.raises(ValueError, match=r"Example 4: field 'x'.*Malformed"):
        infeed.load([*records, {"input_ids": [1], "x": Sparse([[5, 5]], [1.0], [2, 2])}])


# Resuming


@pytest.mark.parametrize("kind", ["file", "stream", "mix"])
def test_such_fields_resume(kind, loader_of):
    records = [a | b | c | d for a, b, c, d in zip(BOXES, SOME, NESTED, WORDS, strict=True)]
    options = OBJECTS | OPTIONAL | {"unplanned": ["objects", "tags", "target", "words", "words:1"]}
    first, second = (loader_of(kind, records, Dynamic(64), options) for _ in range(2))
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    np.testing.assert_equal(list(second), list(batches))
