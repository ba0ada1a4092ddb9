import io
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from corpora import all_tokens, assert_same_items, examples, heavy_tailed, name_of, policies, tokens_of
from hypothesis import given
from hypothesis import strategies as st

import infeed
from infeed import Buckets, Fixed, Loader, Pack, Shards

SIZES = heavy_tailed(90)
DATA = examples(SIZES)
SOURCE = infeed.load(DATA)


def rest_of(loader, epochs):
    return [batch for _ in range(epochs - loader.epoch) for batch in loader]


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_k_steps_and_a_restore_equal_an_uninterrupted_run(policy, prefetch):
    def make():
        return Loader(SOURCE, policy, shards=2, prefetch=prefetch, transform=lambda e, rng: e | {"x": rng.random()})

    loader, batches = make(), []
    states = [loader.state_dict()]
    for batch in itertools.chain(loader, loader):
        batches.append(batch)
        states.append(json.loads(json.dumps(loader.state_dict())))
    for count, state in enumerate(states):
        resumed = make()
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert_same_items(rest_of(resumed, 2), batches[count - count % 2 :])  # an unfinished step is taken again


@given(
    st.lists(
        st.tuples(
            st.integers(0, 3), st.integers(1, 4), st.integers(0, 9), st.integers(0, 1), st.sampled_from([7, 24, 50])
        ),
        min_size=2,
        max_size=5,
    )
)
def test_any_chain_of_settings_gives_each_token_once(legs):
    batches, state = [], None
    for leg, (which, shards, steps, seed, length) in enumerate(legs):
        loader = Loader(SOURCE, policies(length, oversize="split")[which], shards=shards, seed=seed)
        if state:
            loader.load_state_dict(state)
        if loader.epoch == 0:
            batches += itertools.islice(loader, None if leg == len(legs) - 1 else steps * shards)
        state = loader.state_dict()
    assert sorted(tokens_of(batches)) == all_tokens(DATA)


@pytest.mark.parametrize("policy", [Buckets(400, 3), Pack(200)], ids=name_of)
def test_a_new_plan_keeps_the_shapes_has_an_exact_length_and_resumes_bit_for_bit(policy):
    old, new, again, fresh = Loader(SOURCE, Fixed(5)), *(Loader(SOURCE, policy) for _ in range(3))
    list(itertools.islice(old, 6))
    new.load_state_dict(old.state_dict())
    assert all(specs in fresh.specs() for specs in new.specs())
    length, first = len(new), next(iter(new))
    again.load_state_dict(new.state_dict())
    rest = list(new)
    assert length == len([first, *rest])
    assert_same_items(list(again), rest)
    fresh.set_epoch(1)
    assert_same_items(list(new), list(fresh))


def test_a_rest_too_small_for_a_step_ends_the_epoch_with_a_warning():
    old, new = Loader(SOURCE, Fixed(8)), Loader(SOURCE, Fixed(8), remainder="drop")
    old.seek(11)
    with pytest.warns(UserWarning, match="makes no step"):
        new.load_state_dict(old.state_dict())
    assert new.epoch == 1


def test_each_rank_reads_only_its_own_examples_and_none_from_before_the_restore():
    class Watched(Sequence):
        def __init__(self):
            self.read = []

        def __len__(self):
            return len(DATA)

        def __getitem__(self, index):
            self.read.append(index)
            return DATA[index]

    states = []
    for rank in range(3):
        data = Watched()
        old, new = (
            Loader(infeed.load(data, sizes=SIZES), Fixed(4), shards=Shards(rank=rank, world_size=3)) for _ in "ab"
        )
        old.seek(3)
        states.append(old.state_dict())
        new.load_state_dict(states[-1])
        own = [i for step in new.plan[3:] for i in step[rank].ids.ravel() if i >= 0]
        list(new)
        assert data.read == own
    assert states[0] == states[1] == states[2]


def saved_state(policy=None, data=SOURCE):
    loader = Loader(data, policy or Fixed(4))
    loader.seek(2)
    return loader.state_dict()


def test_a_state_survives_torch_load_and_a_change_of_container():
    file = io.BytesIO()
    torch.save(saved_state(), file)
    loader = Loader(pa.Table.from_pylist(DATA), Fixed(4))
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_items(list(loader), list(Loader(SOURCE, Fixed(4)))[2:])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: saved_state(data=DATA[1:]), "other data"),
        (lambda: saved_state(data=[example | {"label": 0} for example in DATA]), "other data"),
        (lambda: saved_state(Pack(16, oversize="split")), 'Keep oversize="split"'),
        (lambda: saved_state() | {"step": 3}, "damaged"),
        (lambda: saved_state() | {"position": "AAAA"}, "damaged"),
        (lambda: saved_state() | {"position": b"AAAA"}, "damaged"),
        (lambda: {key: value for key, value in saved_state().items() if key != "epoch"}, "damaged"),
        (lambda: saved_state() | {"version": 3}, "version 3.*Upgrade"),
        (lambda: Loader(infeed.stream(DATA), Fixed(4)).state_dict(), "over a stream"),
        (dict, "not a loader state"),
        (lambda: None, "not a loader state"),
    ],
)
def test_a_wrong_state_is_refused_and_changes_nothing(make, message):
    iterator = iter(loader := Loader(SOURCE, Fixed(4)))
    first = next(iterator)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(make())
    assert_same_items([first, *iterator], list(Loader(SOURCE, Fixed(4))))


@pytest.mark.parametrize("policy", policies(16, oversize="split"), ids=name_of)
def test_a_version_1_state_opens(policy):
    fixture = json.loads((Path(__file__).parents[1] / "fixtures" / "state_v1.json").read_text())
    data = [example | {"name": f"né {example['label']}"} for example in examples(fixture["sizes"])]
    loader = Loader(data, policy)
    loader.load_state_dict(fixture["state"])
    assert loader.epoch == 1
    assert sorted(fixture["tokens_before"] + tokens_of(loader)) == all_tokens(data)
