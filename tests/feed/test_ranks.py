import time
from pathlib import Path

import pytest
import torch
from corpora import all_tokens, assert_same_items, examples, heavy_tailed, planned_ids, policies
from launch import launch, started

import infeed
from infeed import Fixed, Loader, Shards

PROGRAM = Path(__file__).with_name("rank_program.py")
DATA = examples(heavy_tailed(150))


def assert_steps_are_those_of_the_plan(ranks):
    plans = [infeed.plan(infeed.load(d).sizes, p, shards=4) for d in (DATA, DATA[:3]) for p in policies()]
    for plan, by_rank in zip(plans, zip(*(rank["steps"] for rank in ranks), strict=True), strict=True):
        for step, *parts in zip(plan, *by_rank, strict=True):
            assert sorted(i for part in parts for i in part) == sorted(planned_ids([step]))


def assert_disagreements_are_named(ranks):
    for rank in ranks:
        seed, data, owner = rank["disagreements"]
        assert "seed is 0 on rank 0 but 1 on rank 1" in seed
        assert "examples is 150 on rank 0 but 149 on rank 1" in data
        assert "no rank takes shard 1" in owner


REFUSED_UNASKED = {
    "seed": "seed is 4",
    "order": "the data's fingerprint is",
    "unmeasured": "the data has other values in",
    "stream": "the data's fingerprint is",
    "mixture": "the plan's fingerprint is",
    "explicit": "seed is",
    "made apart": "seed is 1 on rank 0 but 2",
    "iterated apart": "seed is",
    "epoch": "epoch is",
    "state": "handed out is 0 on rank 0",
}


def assert_iterating_compares_the_ranks(ranks):
    found = [rank["unasked"] for rank in ranks]
    for one in found:
        for case, words in REFUSED_UNASKED.items():
            assert words in str(one[case]), case
        assert not any([*one["same epochs"], *one["tasks in turns"], *one["retried"], *one["alone"]])
        assert not one["peeked before a state"]
        assert (one["seed without a shuffle"], one["own data"], one.get("groups")) == (None, None, None)
    assert "handed out is 1 on rank 0 but 0" in found[0]["peeked"]
    (told,) = found[0]["told"]
    assert "pass shards=Shards(world_size=1)" in told
    assert (found[0]["late"], "seed is 0 on rank 0 but 1 on rank 1" in found[1]["late"]) == (None, True)


@pytest.mark.parametrize("processes", [1, 2, 4])
def test_torch_ranks_share_the_same_steps(processes):
    ranks = launch(PROGRAM, processes, "with_torch")
    assert_steps_are_those_of_the_plan(ranks)
    assert all(rank["total"] == sum(all_tokens(DATA)) for rank in ranks)
    assert all(rank["mapped"] == list(range(150)) for rank in ranks)
    if processes == 1:
        assert len(set(ranks[0]["prefixes"])) == 2
    if processes > 1:
        assert_disagreements_are_named(ranks)
        assert_iterating_compares_the_ranks(ranks)
        assert all("seed is" in rank["unasked"]["sampler"] for rank in ranks)
        assert all("every process would get all the data" in rank["unstarted"] for rank in ranks)
    if processes == 4:
        assert ranks[0]["group"] == ranks[1]["group"] != ranks[2]["group"] == ranks[3]["group"]
        assert sorted(i for rank in (0, 2) for step in ranks[rank]["group"] for i in step) == list(range(150))


@pytest.mark.filterwarnings("ignore")
def test_jax_ranks_share_the_same_steps_and_build_global_arrays_on_any_mesh():
    ranks = launch(PROGRAM, 2, "with_jax")
    assert_steps_are_those_of_the_plan(ranks)
    assert_disagreements_are_named(ranks)
    assert_iterating_compares_the_ranks(ranks)
    assert sum(rank["meshes"]["rows"] for rank in ranks) == 150
    assert [(rank["meshes"]["spanning"], rank["pmapped"]) for rank in ranks] == [(150, 150)] * 2


def test_a_killed_job_resumes_on_other_processes_with_other_policies(tmp_path):
    checkpoint = tmp_path / "checkpoint.json"
    for processes, budget in ((2, 96), (3, 64)):
        policy = f"Buckets({budget}, max_length=32, oversize='split')"
        with started(PROGRAM, processes, "train", checkpoint, policy, 5) as running:  # SIGKILL on leaving
            while not all("ready" in process.output()[0] for process in running):
                assert all(process.poll() is None for process in running), [p.output() for p in running]
                time.sleep(0.1)
    (tokens,) = launch(PROGRAM, 1, "train", checkpoint, "Pack(32, oversize='split')", 999)
    assert sorted(tokens) == all_tokens(DATA)


def test_devices_join_the_shards_that_accumulation_would_give_one_by_one():
    joined, stacked = (Loader(DATA, Fixed(3), shards=Shards(8, devices=4, stack=stack)) for stack in (False, True))
    single = list(Loader(DATA, Fixed(3), shards=8))
    assert (joined.accumulation, len(joined)) == (2, len(single) // 4)
    batches = [{key: array[3 * d : 3 * d + 3] for key, array in batch.items()} for batch in joined for d in range(4)]
    assert_same_items(batches, single)
    assert_same_items([{key: array[d] for key, array in batch.items()} for batch in stacked for d in range(4)], single)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ({"count": 3, "rank": 0, "world_size": 2}, "multiple of 2"),
        ({"rank": 2, "world_size": 2}, "Ranks count from 0"),
        ({"world_size": 2}, "needs rank="),
        ({"group": object()}, "not initialised"),
        ({"devices": 0}, "devices must be at least 1"),
    ],
)
def test_impossible_shards_are_refused(shards, message):
    with pytest.raises(ValueError, match=message):
        Loader(DATA, Fixed(4), shards=Shards(**shards))


@pytest.mark.parametrize(
    "name", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"]
)
def test_a_launcher_without_a_job_never_gives_every_process_all_the_data(name, monkeypatch):
    early = Loader(DATA, Fixed(4))
    monkeypatch.setenv(name, "2")
    for call in (lambda: Loader(DATA, Fixed(4), shards=2), lambda: iter(early)):
        with pytest.raises(RuntimeError, match=name):
            call()
    assert len(Loader(DATA, Fixed(5), shards=Shards(rank=1, world_size=2))) == 15


class InWorkers(torch.utils.data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        for batch in self.make(torch.utils.data.get_worker_info()):
            yield from batch["label"][batch["example_mask"]].tolist()


@pytest.mark.filterwarnings("ignore")
def test_a_data_loaders_workers_may_only_run_loaders_that_divide_the_data_among_them():
    def labels(make, workers=2):
        return sorted(torch.utils.data.DataLoader(InWorkers(make), batch_size=None, num_workers=workers))

    def own(rank, size):
        return Loader(DATA[:9], Fixed(4), shards=Shards(rank=rank, world_size=size))

    outside = own(0, 1)
    begun = iter(outside)
    for make, workers in [
        (lambda _: outside, 1),
        (lambda _: begun, 1),
        (lambda _: own(0, 1), 2),
        (lambda _: own(0, 2), 2),
    ]:
        with pytest.raises(RuntimeError, match="cannot run in a DataLoader's workers"):
            labels(make, workers)
    assert labels(lambda worker: own(worker.id, worker.num_workers)) == list(range(9))
    assert labels(lambda _: outside, 0) == list(range(9))
