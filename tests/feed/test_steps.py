import itertools

import pytest
from corpora import assert_same_items, examples, heavy_tailed, name_of, policies

import infeed
from infeed import Fixed, Loader, Shards

DATA = infeed.load(examples(heavy_tailed(150)))


def labels(step):
    return sorted(int(label) for batch in step for label in batch["label"][batch["example_mask"]])


def test_steps_are_the_batches_in_groups():
    steps = list(Loader(DATA, Fixed(4), shards=3).steps())
    assert {len(step) for step in steps} == {3}
    assert_same_items(list(itertools.chain(*steps)), list(Loader(DATA, Fixed(4), shards=3)))


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_per_step_gives_the_same_examples_under_any_policy_and_after_a_resume_on_other_ranks(policy):
    expected = list(map(labels, Loader(DATA, Fixed(40), per_step=40).steps()))
    assert list(map(len, expected)) == [40, 40, 40, 30]
    loader = Loader(DATA, policy, per_step=40)
    assert (loader.step_count, labels(next(loader.steps())), loader.steps_done) == (4, expected[0], 1)
    ranks = [Loader(DATA, policy, per_step=40, shards=Shards(rank=rank, world_size=3)) for rank in range(3)]
    for rank in ranks:
        rank.load_state_dict(loader.state_dict())
    length, steps = len(ranks[0]), list(zip(*(rank.steps() for rank in ranks), strict=True))
    assert [labels(itertools.chain(*step)) for step in steps] == expected[1:]
    assert all(len(set(map(len, step))) == 1 for step in steps)
    assert length == sum(len(step[0]) for step in steps)


@pytest.mark.parametrize("data", [DATA, infeed.stream(list(DATA), window=64)], ids=["source", "stream"])
def test_each_batch_knows_the_targets_of_its_whole_step(data):
    steps = list(Loader(data, infeed.Pack(200), collate=infeed.CausalLM(segment_ids=True), per_step=25).steps())
    assert len(steps) == 6
    assert min(map(len, steps)) > 1
    for step in steps:
        assert {batch["num_items_in_batch"] for batch in step} == {
            sum((batch["labels"] != -100).sum() for batch in step)
        }


def test_a_step_that_fails_half_way_comes_again_whole():
    failures = [OSError("flaky")]

    def flaky(example, rng):
        if example["label"] == 17 and failures:
            raise failures.pop()
        return example

    loader = Loader(DATA, Fixed(4), shards=3, shuffle=False, transform=flaky)
    steps = loader.steps()
    next(steps)
    with pytest.raises(OSError, match="flaky"):
        next(steps)
    assert loader.items_done == 3
    assert labels(next(steps)) == list(range(12, 24))


def test_accumulation_is_refused_where_it_varies():
    with pytest.raises(TypeError, match=r"loader\.steps"):
        _ = Loader(DATA, Fixed(4), per_step=9).accumulation
