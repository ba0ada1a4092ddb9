"""What becomes of the fields that a transform returns, and of its failures."""

import errno
import itertools

import numpy as np
import pyarrow as pa
import pytest
from corpora import assert_same_items, name_of

import infeed

CLIPS = [{"frames": 30 + 10 * n, "text": "abcd"[: n + 1]} for n in range(4)]
FRAMES = [clip["frames"] for clip in CLIPS]


def one_batch(source, transform):
    loader = infeed.Loader(source, infeed.Fixed(4), shuffle=False, collate=infeed.Seq2Seq(), transform=transform)
    return next(iter(loader))


def assert_speech(batch):
    assert batch["attention_mask"].sum(axis=1).tolist() == FRAMES
    assert [bytes(row[row >= 0].tolist()).decode() for row in batch["labels"]] == [clip["text"] for clip in CLIPS]


def reader(names):
    def read(example, rng):
        made = {"audio": np.ones(example["frames"], np.float32), "labels": list(example["text"].encode())}
        return {name: made[name] for name in names}

    return read


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist], ids=["list", "table"])
def test_sizes_go_by_name_in_any_order(form):
    sizes = {"audio": FRAMES, "labels": [1, 2, 3, 4]}
    for declared, returned in itertools.product(itertools.permutations(sizes), repeat=2):
        source = infeed.load(form(CLIPS), sizes={name: sizes[name] for name in declared})
        assert_speech(one_batch(source, reader(returned)))


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist], ids=["list", "table"])
def test_new_labels_need_no_sizes(form):
    assert_speech(one_batch(infeed.load(form(CLIPS), sizes={"audio": FRAMES}), reader(["audio", "labels"])))


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist], ids=["list", "table"])
def test_a_new_list_that_varies_is_padded(form):
    def read(example, rng):
        return {"audio": np.ones(example["frames"], np.float32), "letters": list(example["text"].encode())}

    source = infeed.load(form(CLIPS), sizes={"audio": FRAMES})
    assert_speech(one_batch(source, read))
    alone = infeed.Loader(source, infeed.Fixed(1), transform=read, shuffle=False)  # No batch shows that it varies.
    assert [bytes(batch["letters"][0].tolist()).decode() for batch in alone] == [clip["text"] for clip in CLIPS]


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist], ids=["list", "table"])
def test_tokens_that_become_labels_keep_their_sizes(form):
    def read(example, rng):
        return {"labels": example["input_ids"], "audio": np.ones(example["frames"], np.float32)}

    assert_speech(one_batch(infeed.load(form(CLIPS), tokenizer="bytes", sizes={"audio": FRAMES}), read))


def test_a_tables_sizes_serve_the_one_field_that_has_another_name():
    source = infeed.load(pa.Table.from_pylist(CLIPS), sizes={"length": FRAMES})
    batch = next(iter(infeed.Loader(source, infeed.Fixed(4), shuffle=False, transform=reader(["audio"]))))
    assert batch["audio_mask"].sum(axis=1).tolist() == FRAMES


def with_feature(odd_one=None, count=300, **options):
    """A source, and a transform that adds 5 numbers to each example but 11 to the odd one."""
    records = [{"input_ids": [i] * (1 + i % 9)} for i in range(count)]

    def add(example, rng):
        i = example["input_ids"][0]
        return example | {"feature": np.full(11 if i == odd_one else 5, i, np.float32)}

    return infeed.load(records, **options), add


PADDED = [infeed.Fixed(4), infeed.Dynamic(24), infeed.Buckets(24, 2)]


@pytest.mark.parametrize("policy", PADDED, ids=name_of)
@pytest.mark.parametrize("odd_one", [None, 3, 299])
def test_one_example_of_another_length_changes_only_its_own_batch(policy, odd_one):
    source, add = with_feature(odd_one)
    for ids, batch in infeed.Loader(source, policy, transform=add, shuffle=False, shards=7).with_ids():
        lengths = [0 if i < 0 else 11 if i == odd_one else 5 for i in ids]
        assert batch["feature_mask"].sum(axis=1).tolist() == lengths
        assert batch["feature"].sum(axis=1).tolist() == (ids * lengths).tolist()
        assert batch["feature"].shape[1] == 5 or 11 in lengths


def test_a_new_list_that_varies_has_few_lengths_under_buckets():
    def add(example, rng):
        return example | {"boxes": np.ones(rng.integers(30))}

    loader = infeed.Loader(with_feature()[0], infeed.Buckets(16, 2), transform=add)
    assert len({batch["boxes"].shape[1] for batch in loader} - {8, 16, 32}) <= 1
    with pytest.raises(ValueError, match=r"unplanned=\{'boxes': 64\}"):
        loader.specs()


@pytest.mark.parametrize("policy", [infeed.Buckets(24, 2), infeed.Pack(24, rows=2)], ids=name_of)
@pytest.mark.parametrize("options", [{}, {"fixed": ["feature"]}], ids=["unplanned", "fixed"])
def test_specs_hold_for_a_new_list_of_one_length(policy, options):
    source, add = with_feature(count=40, **options)
    loader = infeed.Loader(source, policy, transform=add, shards=3)
    specs = [{key: (spec.shape, spec.dtype) for key, spec in one.items()} for one in loader.specs()]
    for ids, batch in loader.with_ids():
        assert {key: (array.shape, array.dtype) for key, array in batch.items()} in specs
        assert batch["feature"].reshape(*ids.shape, 5)[..., 0].tolist() == np.maximum(ids, 0).tolist()
        assert any(key.startswith("feature_") for key in batch) != bool(options)


def test_a_fixed_list_of_another_length_is_refused_by_name():
    source, add = with_feature(odd_one=9, fixed=["feature"])
    with pytest.raises(ValueError, match=r"Example 9 has 11 entries.*'feature'.*unplanned="):
        list(infeed.Loader(source, infeed.Fixed(4), transform=add, shuffle=False))


@pytest.mark.parametrize("policy", [*PADDED, infeed.Pack(24)], ids=name_of)
def test_any_rank_and_any_resume_give_the_batches_of_one_run(policy):
    def add(example, rng):
        return example | {"boxes": np.ones(example["input_ids"][0] % 3 * 3, np.float32)}

    def loader(**shards):
        mixture = infeed.mix({"a": with_feature(count=17)[0], "b": with_feature(count=9)[0]})
        return infeed.Loader(mixture, policy, transform=add, shards=infeed.Shards(3, **shards))

    whole, states, steps = loader(), [], []
    states.append(whole.state_dict())
    for step in whole.steps():
        steps.append(step)
        states.append(whole.state_dict())
    for at, rank in itertools.product(range(len(steps)), range(3)):
        resumed = loader(rank=rank, world_size=3)
        resumed.load_state_dict(states[at])
        assert_same_items([next(iter(resumed))], [steps[at][rank]])


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.EMFILE])
def test_a_failing_disk_makes_no_filler(code):
    failures = [OSError(code, "failed")]

    def read(example, rng):
        if example["input_ids"][0] == 4:
            raise FileNotFoundError(errno.ENOENT, "no such file")
        if example["input_ids"][0] == 7 and failures:
            raise failures.pop()
        return example

    source, seen = with_feature(count=12)[0], []
    loader = infeed.Loader(source, infeed.Fixed(3), transform=read, on_error="filler", shuffle=False)
    with pytest.warns(UserWarning, match="Example 4"), pytest.raises(OSError, match=r"example 7 failed.*the disk"):
        seen.extend(i for ids, _ in loader.with_ids() for i in ids.tolist())
    seen.extend(i for ids, _ in loader.with_ids() for i in ids.tolist())
    assert seen == [-1 if i == 4 else i for i in range(12)]
    assert [error.id for error in loader.errors] == [4]
