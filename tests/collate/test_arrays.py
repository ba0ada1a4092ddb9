import numpy as np
import pyarrow as pa
import pytest
from corpora import examples, name_of, policies, size_lists
from hypothesis import given
from hypothesis import strategies as st

import infeed
from infeed import Arrays, Buckets, Fixed, Loader, Pack


def reference(shard, data, packed, pad, side):
    """The default collate for one dimension, in plain Python."""
    values, segments, positions = (np.full(shard.shape, fill) for fill in (pad, 0, 0))
    for row, ids in enumerate(shard.ids):
        at = shard.shape[1] - shard.sizes[row].sum() if side == "left" else 0
        for slot, i in enumerate(ids[ids >= 0]):
            size, offset = shard.sizes[row, slot, 0], shard.offsets[row, slot, 0]
            values[row, at : at + size] = data[i]["input_ids"][offset : offset + size]
            segments[row, at : at + size], positions[row, at : at + size] = slot + 1, range(size)
            at += size
    ids = shard.ids if packed else shard.ids[:, 0]
    batch = {"input_ids": values, "label": np.maximum(ids, 0), "example_mask": ids >= 0}
    if not packed:
        return batch | {"attention_mask": segments > 0}
    return batch | {
        "input_ids_segment_ids": segments.astype(np.int32),
        "input_ids_positions": positions.astype(np.int32),
    }


@pytest.mark.parametrize("policy", [*policies(24, oversize="split"), Pack(24, oversize="truncate")], ids=name_of)
@given(
    size_lists(),
    st.sampled_from([0, -100]),
    st.sampled_from(["left", "right"]),
    st.sampled_from(["arrow", "list", "lazy"]),
)
def test_batches_equal_a_plain_reference(policy, sizes, pad, side, kind):
    data = examples(sizes)
    source = pa.Table.from_batches(pa.Table.from_pylist(data).to_batches(7)) if kind == "arrow" else data
    source = infeed.load(source, sizes=sizes if kind == "lazy" else None)
    loader = Loader(source, policy, collate=Arrays(pad, side), shards=2, prefetch=0)
    shards = [shard for step in loader.plan for shard in step]
    assert len(loader) == len(shards)
    for shard, (ids, batch) in zip(shards, loader.with_ids(), strict=True):
        expected = reference(shard, data, isinstance(policy, Pack), pad, side)
        assert list(batch) == list(expected)
        assert (ids.ravel() == shard.ids.ravel()).all()
        for key, array in batch.items():
            np.testing.assert_array_equal(array, expected[key], strict=True)


def only_item(data, policy, **options):
    (batch,) = Loader(data, policy, shuffle=False, **options)
    return batch


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint64", "float16", "float32", "complex128"])
def test_features_keep_their_dtype_and_trailing_axes(dtype):
    data = [{"audio": np.ones((frames, 3), dtype), "name": f"clip {frames}"} for frames in (2, 0)]
    batch = only_item(data, Fixed(3))
    assert batch["audio"].dtype == dtype
    assert batch["audio"].shape == (3, 2, 3)
    assert (batch["audio"].all(axis=2) == batch["audio_mask"]).all()
    assert batch["name"].tolist() == ["clip 2", "clip 0", ""]


def test_masks_come_from_sizes_but_what_the_data_masks_stays_masked():
    data = [{"input_ids": [0, 0, 0], "attention_mask": [1, 1, 0]}, {"input_ids": [0], "attention_mask": [1]}]
    assert only_item(data, Fixed(2))["attention_mask"].tolist() == [[True, True, False], [True, False, False]]


def test_each_field_can_have_its_own_padding():
    data = [{"input_ids": np.ones(n, np.uint16), "labels": [5] * n} for n in (2, 1)]
    batch = only_item(data, Fixed(2), collate=Arrays(pad={"labels": -100}))
    assert (batch["input_ids"][1].tolist(), batch["labels"][1].tolist()) == ([1, 0], [5, -100])
    for pad, message in ((-100, "cannot be stored in 'input_ids'"), ({"label": 1}, "pad names")):
        with pytest.raises(ValueError, match=message):
            only_item(data, Fixed(2), collate=Arrays(pad))


def test_pairs_are_padded_and_packed_along_each_dimension():
    data = [{"source": [1] * a, "target": [2.0] * b} for a, b in ((3, 1), (1, 2))]
    batch = only_item(data, Fixed(2))
    assert batch["source_mask"].sum(axis=1).tolist() == [3, 1]
    assert batch["target"].tolist() == [[2, 0], [2, 2]]
    batch = only_item(data, Pack((5, 4)))
    lengths = [[(batch[f"{dim}_segment_ids"] == s).sum() for dim in ("source", "target")] for s in (1, 2)]
    assert sorted(lengths) == [[1, 2], [3, 1]]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("channels_first", [False, True])
def test_images_are_padded_and_cropped_along_both_axes(side, channels_first):
    rng = np.random.default_rng(0)
    images = [rng.integers(1, 255, (*rng.integers(1, 12, 2), 3), np.uint8) for _ in range(30)]
    if channels_first:
        data = [{"image": image.transpose(2, 0, 1)} for image in images]
        source = infeed.load(data, dims={"height": "image:1", "width": "image:2"}, fixed=["image"])
    else:
        source = infeed.load([{"image": image} for image in images], dims={"height": "image:0", "width": "image:1"})
    policy = Buckets(300, 3, 2, max_length=(10, 8), cost=lambda h, w: h * w, oversize="truncate")
    for ids, batch in Loader(source, policy, collate=Arrays(side=side)).with_ids():
        for row, i in enumerate(ids[ids >= 0]):
            padded = batch["image"][row].transpose(1, 2, 0) if channels_first else batch["image"][row]
            assert (padded[batch["height_mask"][row]][:, batch["width_mask"][row]] == images[i][:10, :8]).all()
            assert np.count_nonzero(padded) == images[i][:10, :8].size


def test_adjacency_matrices_pack_along_the_diagonal():
    source = infeed.load([{"links": np.ones((n, n))} for n in (2, 2)], dims={"nodes": ["links:0", "links:1"]})
    assert (only_item(source, Pack(5))["links"][0] == np.pad(np.kron(np.eye(2), np.ones((2, 2))), (0, 1))).all()


@pytest.mark.parametrize("policy", policies(8, oversize="split"), ids=name_of)
def test_declared_sizes_are_upper_bounds_and_masks_follow_actual_lengths(policy):
    batches = list(Loader(infeed.load(examples([3, 0, 9]), sizes=[20, 4, 9]), policy))
    masks = [batch.get("attention_mask", batch.get("input_ids_segment_ids")) > 0 for batch in batches]
    assert all((mask == (batch["input_ids"] > 0)).all() for mask, batch in zip(masks, batches, strict=True))
    assert sum(mask.sum() for mask in masks) == 12


def test_an_example_beyond_its_declared_size_is_named():
    with pytest.raises(ValueError, match=r"Example 1 has the size 5 .* more than the 4.*sizes="):
        list(Loader(infeed.load(examples([3, 5]), sizes=[9, 4]), Fixed(2)))


def test_a_field_is_never_overwritten_by_a_mask():
    with pytest.raises(ValueError, match="'example_mask' has the name"):
        only_item([{"x": [1], "example_mask": True}], Fixed(1))


def test_a_batch_past_the_limit_is_refused_before_it_is_allocated():
    with pytest.raises(ValueError, match="limit"):
        only_item([{"x": np.ones((1, 4096))}], Pack(2**20))


@pytest.mark.parametrize("dtype", [np.int64, np.int8, np.uint16, np.uint32])
@pytest.mark.parametrize("name", ["labels", "label", "shift_labels", "mlm_labels", "label_ids", "ner_tags"])
@pytest.mark.parametrize(
    "collate", [infeed.Arrays(), infeed.Arrays(pad=9), infeed.Arrays(pad={"input_ids": 9})], ids=repr
)
def test_the_padding_of_labels_is_no_target(dtype, name, collate):
    data = [{"input_ids": ids, name: np.array(ids, dtype)} for ids in ([5, 0], [7])]
    (batch,) = infeed.Loader(data, infeed.Fixed(3), collate=collate, shuffle=False)
    assert batch[name].tolist() == [[5, 0], [7, -100], [-100, -100]]


def test_labels_are_padded_so_wherever_they_lie():
    def batch_of(examples, collate=None, **options):
        (batch,) = infeed.Loader(infeed.load(examples, **options), infeed.Fixed(2), collate=collate, shuffle=False)
        return {key: value.tolist() for key, value in batch.items()}

    assert batch_of([{"input_ids": [1], "labels": 2}])["labels"] == [2, -100]
    assert batch_of([{"x": [1], "y": {"class_labels": [2]}}], unplanned="y")["y.class_labels"] == [[2], [-100]]
    lists = [{"x": [1], "labels": [np.array(row, np.uint8) for row in ([1, 2], [3])]}]
    assert batch_of(lists, unplanned="labels:1")["labels"] == [[[1, 2], [3, -100]], [[-100] * 2] * 2]
    left = batch_of([{"labels": np.arange(n, dtype=np.uint8)} for n in (1, 2)], infeed.Arrays(side="left"))
    assert left["labels"] == [[-100, 0], [0, 1]]
    kept = batch_of([{"input_ids": [1, 2], "aux_labels": [3, 4]}], infeed.CausalLM(keep="aux_labels"))
    assert kept["aux_labels"] == [[3, 4], [-100, -100]]


def test_scores_marks_of_classes_and_a_chosen_value_are_padded_as_before():
    example = {"labels": [1], "frame_labels": [0.5], "hot_labels": [1, 1], "target": [4]}
    data = infeed.load([example], fixed=["hot_labels"])
    for pad, expected in [({"labels": 7}, 7), (None, -100)]:
        (batch,) = infeed.Loader(data, infeed.Fixed(2), collate=infeed.Arrays(pad=pad))
        assert [batch[name][1].tolist() for name in example] == [[expected], [0], [0, 0], [0]]
    (batch,) = infeed.Loader(data, infeed.Fixed(2), collate=infeed.Arrays(pad=-1))
    assert batch["labels"][1].tolist() == [-1]
