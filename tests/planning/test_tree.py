"""`Tree` in a Loader. `test_division` has the quality of its shards, and `combinations` the other features."""

from itertools import islice

import numpy as np
import pytest
from rollouts import STEPS, distinct, groups

import infeed
from infeed.integrations.torch import BatchSampler

ROLLOUTS = groups(np.random.default_rng(0), 256)
RECORDS = [{"input_ids": tokens, "prompt": at // 8} for at, tokens in enumerate(ROLLOUTS)]


def rows_of(batch):
    return [ids[mask != 0].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


def ids_by_step(loader):
    return [sorted(int(id) for shard in step for id in shard.ids.ravel() if id >= 0) for step in loader.plan]


class Watched:
    """A dataset that notes which examples are read."""

    def __init__(self):
        self.read = set()

    def __len__(self):
        return len(RECORDS)

    def __getitem__(self, at):
        self.read.add(at)
        return RECORDS[at]


@pytest.mark.parametrize("kind", STEPS)
def test_ranks_share_a_step_evenly_and_its_report_says_so(kind):
    sequences = STEPS[kind](np.random.default_rng(1), 512)
    ranks = [
        infeed.Loader(sequences, infeed.Tree(512), per_step=512, collate=infeed.CausalLM(), shards=shards)
        for shards in (infeed.Shards(rank=rank, world_size=4) for rank in range(4))
    ]
    passes = [[[row for row in rows_of(batch) if row] for batch in loader] for loader in ranks]
    loads = [sum(map(distinct, own)) for own in passes]
    assert sorted(row for own in passes for rows in own for row in rows) == sorted(sequences)
    assert {len(own) for own in passes} == {len(ranks[0])}
    assert max(distinct(rows) for own in passes for rows in own) <= 512
    assert sum(loads) <= 1.2 * distinct(sequences)
    ranks[0].set_epoch(0)
    assert ranks[0].plan.report().imbalance == pytest.approx(max(loads) / np.mean(loads))
    assert max(loads) <= 1.05 * np.mean(loads)


def test_its_steps_are_those_of_any_other_policy():
    tree, other = (
        infeed.Loader(RECORDS, policy, per_step=50, seed=3) for policy in (infeed.Tree(400), infeed.Fixed(4))
    )
    assert ids_by_step(tree) == ids_by_step(other)


def test_it_reads_only_the_steps_that_it_reaches():
    def loader(dataset):
        source = infeed.load(dataset, sizes=list(map(len, ROLLOUTS)))
        return infeed.Loader(source, infeed.Tree(400), per_step=32, shuffle=False, prefetch=0)

    first = loader(dataset := Watched())
    steps = list(islice(first.steps(), 3))
    state = first.state_dict()
    assert (first.step_count, first.steps_done, first.is_between_steps) == (8, 3, True)
    assert dataset.read == set(range(96))

    (resumed := loader(dataset := Watched())).load_state_dict(state)
    fourth = next(resumed.steps())
    resumed.seek(7)
    assert len(list(resumed.steps())) == 1
    assert dataset.read == {*range(32), *range(96, 128), *range(224, 256)}

    resumed.load_state_dict(state)
    assert resumed.items_done == first.items_done == sum(map(len, steps))
    rest = list(first)
    assert len(resumed) == resumed.items_done + len(rest)
    assert list(map(rows_of, fourth)) == list(map(rows_of, rest[: len(fourth)]))


def test_a_loop_that_breaks_off_inside_a_step_goes_on_there():
    whole, stopping = (infeed.Loader(RECORDS, infeed.Tree(200), per_step=64) for _ in range(2))
    wanted = list(map(rows_of, whole))
    assert [rows_of(next(iter(stopping))) for _ in wanted] == wanted
    assert stopping.epoch == 1


def test_ranks_with_other_tokens_of_the_same_sizes_have_other_plans():
    unlike = [[at, *tokens[1:]] for at, tokens in enumerate(ROLLOUTS)]
    plans = [infeed.Loader(data, infeed.Tree(400), per_step=64).plan for data in (ROLLOUTS, ROLLOUTS, unlike)]
    assert plans[0].fingerprint == plans[1].fingerprint != plans[2].fingerprint


def test_a_pair_stays_whole_and_its_prompt_counts_once():
    pairs = [
        {"chosen_ids": chosen, "rejected_ids": rejected, "prompt_length": 12}
        for chosen, rejected in zip(ROLLOUTS[::2], ROLLOUTS[1::2], strict=True)
    ]
    batches = list(map(rows_of, infeed.Loader(pairs, infeed.Tree(512), per_step=128, collate=infeed.Preference())))
    found = [(rows[at], rows[at + 1]) for rows in batches for at in range(0, len(rows), 2)]
    assert sorted(found) == sorted(zip(ROLLOUTS[::2], ROLLOUTS[1::2], strict=True))
    assert max(map(distinct, batches)) <= 512
    assert len(batches) <= 1.2 * distinct(ROLLOUTS) / 512


def test_other_lists_beside_the_tokens_take_none_of_the_budget():
    records = [{"old_logps": [0.5] * (300 + at % 7), "input_ids": tokens} for at, tokens in enumerate(ROLLOUTS)]
    lengths = [len(infeed.Loader(data, infeed.Tree(200), per_step=256)) for data in (records, ROLLOUTS)]
    assert lengths[0] == lengths[1]


def test_max_rows_map_and_heaviest():
    loader = infeed.Loader(RECORDS, infeed.Tree(400, max_rows=6), per_step=64, shuffle=False)
    assert max(rows for rows, _ in loader.plan.shapes) == 6
    assert loader.map(lambda batch: batch["attention_mask"].sum(axis=1)) == list(map(len, ROLLOUTS))
    assert distinct(rows_of(loader.heaviest()[0])) == max(distinct(rows_of(batch)) for batch in loader)


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (RECORDS, {"per_step": None}, "needs per_step"),
        (infeed.stream(RECORDS), {"per_step": None}, "needs per_step"),
        (RECORDS, {"transform": lambda example, rng: example}, "no transform"),
        (RECORDS, {"on_error": "filler"}, "on_error"),
        (RECORDS, {"collate": list, "shards": 2}, "collate function"),
        (infeed.load(RECORDS).group_by("prompt"), {}, "group_by"),
        ([{"frames": [0.5] * size} for size in (1, 2)], {}, "'input_ids'"),
        ([[0.5], [0.5, 1.5]], {}, "Tree"),
        ([[1] * 401], {}, "Example 0 has the size 401, too large for budget=400"),
    ],
)
def test_what_it_cannot_do_is_refused_when_the_loader_is_made(data, options, words):
    with pytest.raises(ValueError, match=words):
        infeed.Loader(data, infeed.Tree(400), **{"per_step": 8} | options)


@pytest.mark.parametrize("make", [infeed.plan, BatchSampler])
def test_sizes_alone_are_refused(make):
    with pytest.raises(ValueError, match=r"loader\.plan"):
        make([3, 4], infeed.Tree(400), per_step=2)
