"""Users' own collates: functions, and subclasses of Collate."""

import itertools
from collections import namedtuple
from dataclasses import dataclass

import datasets
import jax
import numpy as np
import pytest
import torch
import transformers
from corpora import OnDemand, assert_same_items, examples, heavy_tailed, name_of, policies
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data

import infeed
from infeed import Dynamic, Fixed, Loader, Pack, Shards

SIZES = 2 + heavy_tailed(40, most=30)
TEXTS = [{"input_ids": [101, *range(1000 + i, 998 + i + n), 102]} for i, n in enumerate(SIZES)]
TAGGED = [text | {"labels": [i % 3] * len(text["input_ids"])} for i, text in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def bert():
    return transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


def assert_as_a_dataloader_gives(loader, dataset, collate):
    seen = []
    for ids, batch in loader.with_ids():
        expected = collate([dataset[i] for i in ids.tolist()])
        assert type(batch) is type(expected)
        torch.testing.assert_close(dict(batch), dict(expected))
        seen += ids.tolist()
    assert sorted(seen) == list(range(len(dataset)))


@pytest.mark.parametrize("holder", [list, OnDemand, datasets.Dataset.from_list])
@pytest.mark.parametrize(
    ("make", "rows", "policy"),
    [
        (transformers.DataCollatorWithPadding, TEXTS, Dynamic(64)),
        (transformers.DataCollatorForTokenClassification, TAGGED, Fixed(3)),
        (lambda _: transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True), TEXTS, Pack(64)),
    ],
    ids=["padding", "tagging", "flattening"],
)
def test_the_collators_of_transformers_give_what_they_give_a_dataloader(make, rows, policy, holder, bert):
    dataset, collate = holder(rows), make(bert)
    assert_as_a_dataloader_gives(Loader(dataset, policy, collate=collate, to="torch", workers=2), dataset, collate)


def test_masking_repeats_in_worker_processes_and_is_fresh_in_each_epoch(bert):
    collate = transformers.DataCollatorForLanguageModeling(bert, mlm_probability=0.5)
    with Loader(TEXTS, Fixed(8), collate=collate, shuffle=False, workers=1, processes=True) as loader:
        first, second = list(loader), list(loader)
        loader.set_epoch(0)
        torch.testing.assert_close(list(map(dict, loader)), list(map(dict, first)))
    assert not torch.equal(first[0]["labels"], second[0]["labels"])
    assert (first[0]["input_ids"] == bert.mask_token_id).any()


@pytest.mark.parametrize("sized", [False, True])
def test_graphs_of_pytorch_geometric_are_batched_by_its_own_function(sized):
    graphs = [Data(x=torch.full((n, 2), i), edge_index=torch.zeros(2, n - 1).long()) for i, n in enumerate(SIZES)]
    data, policy = (infeed.load(graphs, sizes=SIZES), Pack(64)) if sized else (graphs, Fixed(4))
    assert_as_a_dataloader_gives(Loader(data, policy, collate=Batch.from_data_list), graphs, Batch.from_data_list)
    assert next(iter(Loader(data, policy, collate=Batch.from_data_list, to="meta"))).x.is_meta


def test_examples_come_as_the_dataset_returned_them_also_through_views():
    rows = [(torch.ones(n), {"deep": {"number": i}}) for i, n in enumerate(SIZES)]
    for source in (infeed.load(rows), infeed.load(OnDemand(rows))):
        view = infeed.concat([source[20:], source[:20]])
        for ids, batch in Loader(view, Dynamic(64), collate=list).with_ids():
            assert all(example is rows[(i + 20) % 40] for i, example in zip(ids, batch, strict=True))


class Batched(OnDemand):
    def __init__(self, examples):
        super().__init__(examples)
        self.calls = []

    def __getitems__(self, ids):
        self.calls.append(ids)
        return [self.examples[i] for i in ids]


class Reversed(Batched):
    def __getitem__(self, index):
        return self.examples[-1 - index]


@pytest.mark.parametrize("collate", [None, list])
def test_getitems_is_used_unless_a_subclass_has_made_it_stale(collate):
    dataset = Batched(TEXTS)
    loader = Loader(infeed.load(dataset, sizes=SIZES), Fixed(8), collate=collate)
    assert [ids.tolist() for ids, _ in loader.with_ids()] == dataset.calls
    assert next(iter(Loader(Reversed(TEXTS), Fixed(2), collate=list, shuffle=False))) == TEXTS[:-3:-1]


def test_a_datasets_transform_that_pads_still_sees_one_example_at_a_time():
    def padded(batch):
        longest = max(map(len, batch["input_ids"]))
        return {"input_ids": [ids + [0] * (longest - len(ids)) for ids in batch["input_ids"]]}

    loader = Loader(datasets.Dataset.from_list(TEXTS).with_transform(padded), Fixed(8))
    assert loader.map(lambda batch: batch["attention_mask"].sum(axis=1)) == SIZES.tolist()


@given(st.sampled_from([Fixed(4), Dynamic(100), Pack(100), Pack(50, rows=2)]), st.integers(1, 5), st.integers(20, 40))
def test_no_rank_gets_an_empty_list_and_a_resume_gives_each_example_once(policy, ranks, count):
    def make(rank):
        source = infeed.load(range(count), sizes=SIZES[:count])
        return Loader(source, policy, collate=list, shards=Shards(rank=rank, world_size=ranks), prefetch=0)

    seen = []
    for rank in range(ranks):
        loader, resumed = make(rank), make(rank)
        planned = [sorted(step[rank].ids[step[rank].ids >= 0]) for step in loader.plan]
        batches = [next(iter(loader))]
        resumed.load_state_dict(loader.state_dict())
        batches += resumed if resumed.epoch == 0 else []
        assert all(batches)
        assert list(map(sorted, batches)) == planned
        seen += itertools.chain(*batches)
    assert sorted(seen) == list(range(count))


@pytest.mark.parametrize("count", [17, 33, 40])
@pytest.mark.parametrize("policy", [Fixed(4), Dynamic(100), Pack(100)], ids=name_of)
def test_the_end_of_a_stream_leaves_no_shard_empty(policy, count):
    batches = list(Loader(infeed.stream(TEXTS[:count], window=16), policy, collate=list, shards=4))
    assert all(batches)
    assert sorted(itertools.chain(*batches), key=str) == sorted(TEXTS[:count], key=str)


def test_a_dataset_that_was_not_measured_resumes_under_a_policy_that_needs_sizes():
    fixed, dynamic = (Loader(TEXTS, policy, collate=list) for policy in (Fixed(8), Dynamic(64)))
    before = next(iter(fixed))
    dynamic.load_state_dict(fixed.state_dict())
    with pytest.raises(ValueError, match="other data"):
        Loader(TEXTS[::-1], Dynamic(64), collate=list).load_state_dict(fixed.state_dict())
    assert sorted(itertools.chain(before, *dynamic), key=str) == sorted(TEXTS, key=str)


Pair = namedtuple("Pair", "ids name")


@dataclass(frozen=True)
class Box:
    values: object


@pytest.mark.parametrize(("to", "kind"), [("meta", torch.Tensor), ("jax", jax.Array)])
def test_arrays_are_moved_wherever_they_lie(to, kind):
    def collate(examples):
        return Pair(np.arange(3)[::-1], "a"), {"deep": [Box(torch.ones(2)), None], "count": len(examples)}

    pair, rest = next(iter(Loader(TEXTS, Fixed(2), collate=collate, to=to)))
    for array in (pair.ids, rest["deep"][0].values):
        assert isinstance(array, kind)
        assert to == "jax" or array.is_meta
    assert (pair.name, rest["deep"][1], rest["count"]) == ("a", None, 2)


def test_map_transforms_and_filler_work_with_a_function():
    def halve(number, rng):
        return 1 // (number - 5) * 0 + number / 2

    loader = Loader(range(12), Fixed(4), collate=np.array, transform=halve, on_error="filler")
    with pytest.warns(UserWarning, match="Example 5 became filler"):
        assert loader.map(lambda batch: batch) == [None if n == 5 else n / 2 for n in range(12)]
    with pytest.raises(ValueError, match="Example 5 cannot be read"):
        list(Loader(range(12), Fixed(1), collate=np.array, transform=halve, on_error="filler"))


@pytest.mark.parametrize(("error", "raised"), [(KeyError("x"), KeyError), (StopIteration(), RuntimeError)])
def test_an_error_in_the_function_names_its_examples_and_comes_in_its_turn(error, raised):
    def collate(numbers):
        if 9 in numbers:
            raise error
        return numbers

    batches = iter(Loader(range(12), Fixed(2), collate=collate, shuffle=False))
    assert len(list(itertools.islice(batches, 4))) == 4
    with pytest.raises(raised, match=r"examples \[8, 9\]"):
        next(batches)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (infeed.Buckets(64), {}, "fixed shapes"),
        (Pack(8, oversize="split"), {}, "gets them whole"),
        (Fixed(2, max_length=8, oversize="truncate"), {}, "gets them whole"),
        (Fixed(2), {"shards": Shards(devices=2)}, "cannot be joined"),
        (Fixed(1), {"shards": 3}, "40 examples cannot fill 42 batches"),
    ],
)
def test_what_a_function_cannot_honour_is_refused_with_the_reason(policy, options, message):
    with pytest.raises(ValueError, match=message):
        Loader(TEXTS, policy, collate=list, **options)


class Own(infeed.Collate):
    def collate(self, bundle):
        tokens = bundle.field("input_ids", fill=-1)
        return {"input_ids": bundle.split(tokens, "input_ids"), "label": bundle.split(bundle.field("label"))}


@pytest.mark.parametrize("policy", policies(16, oversize="split"), ids=name_of)
def test_a_subclass_gets_all_that_the_built_in_ones_do(policy):
    shards, data = None if isinstance(policy, Dynamic) else Shards(devices=2, stack=True), examples(SIZES)
    expected = Loader(data, policy, collate=infeed.Arrays(pad=-1), shards=shards)
    found = Loader(data, policy, collate=Own(), shards=shards)
    assert found.specs() == [{key: specs[key] for key in data[0]} for specs in expected.specs()]
    assert_same_items(list(found), [{key: batch[key] for key in data[0]} for batch in expected])


def test_a_subclass_that_does_not_split_its_arrays_is_told():
    class Flat(infeed.Collate):
        def collate(self, bundle):
            return {"ids": bundle.field("input_ids")}

    with pytest.raises(ValueError, match=r"values of 'ids' for 1 batches. Use bundle.split"):
        list(Loader(TEXTS, Fixed(2), collate=Flat()))
