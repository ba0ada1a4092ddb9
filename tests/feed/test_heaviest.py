import numpy as np
import pytest
from corpora import assert_same_items, examples, heavy_tailed, name_of, policies

import infeed
from infeed import Dynamic, Loader, Shards

DATA = infeed.load(examples(heavy_tailed(300)))


def extremes(batches):
    sizes = [np.bincount(batch["input_ids"][batch["input_ids"] > 0] // 1000) for batch in batches]
    most_rows = max(
        batch["example_mask"].sum() if batch["example_mask"].ndim > 1 else len(batch["label"]) for batch in batches
    )
    return max(batch["input_ids"].size for batch in batches), most_rows, max(some.max(initial=0) for some in sizes)


@pytest.mark.parametrize("policy", policies(), ids=name_of)
def test_every_rank_gets_the_epochs_worst_and_keeps_its_place(policy):
    whole = list(Loader(DATA, policy, shards=2))
    for rank in range(2):
        loader = Loader(DATA, policy, shards=Shards(rank=rank, world_size=2))
        assert extremes(loader.heaviest()) == extremes(whole)
        assert_same_items(list(loader), whole[rank::2])


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")])
def test_the_largest_budget_is_found_without_going_far_beyond_it(error):
    tried = []

    def step(batch):
        tried.append(batch["input_ids"].size)
        if batch["input_ids"].size > 1000:
            raise error

    def make(rows):
        return Loader(DATA, infeed.Pack(200, rows))

    assert infeed.largest_budget(step, make, 1, 10_000) == 5
    assert max(tried) <= 2000
    assert infeed.largest_budget(step, make, 1, 3) == 3
    assert infeed.largest_budget(step, make, 1, 99, multiple_of=2) == 4
    with pytest.raises(MemoryError, match="even at 6"):
        infeed.largest_budget(step, make, 6, 99)


def test_another_error_of_the_step_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(KeyError, match="labels"):
        infeed.largest_budget(lambda batch: batch["labels"], lambda budget: Loader(DATA, Dynamic(budget)), 200, 999)


def test_the_packed_batches_with_the_most_attention_and_the_most_segments_are_among_them():
    def extremes(batches):
        starts = [np.flatnonzero(np.append(batch["position_ids"], 0) == 0) for batch in batches]
        squares = [(np.bincount(batch["segment_ids"].ravel())[1:] ** 2).sum() for batch in batches]
        return max(map(len, starts)), max(squares)

    data = [[1] * size for size in (1100, 300, 320, 327, 1020, 1021, 9)]
    loader = Loader(data, infeed.Pack(2048), collate=infeed.CausalLM(segment_ids=True), shards=2)
    assert extremes(loader.heaviest()) == extremes(list(loader))
