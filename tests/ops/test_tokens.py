"""Token-budget sampling for PyTorch, and the batch cache."""

import itertools
import multiprocessing
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from infeed.integrations.torch import BucketSampler, PadBatch, TokenDataset, get_batches, produce_batches
from infeed.integrations.torch.token_pairs import _create_min_max_boundaries

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def records(*lengths):
    return [{"inputs": f"{i + 1} " * length, "targets": f"{i + 1}"} for i, length in enumerate(lengths)]


def lists(batches):
    return [[side.tolist() for side in batch] for batch in batches]


DATA = records(*[1 + 7 * i % 20 for i in range(40)])


def test_text_becomes_int64_pairs_even_when_empty():
    dataset = TokenDataset(iter([{"inputs": " 1\t-2\n", "targets": ""}, SimpleNamespace(inputs=b"3", targets="4 5")]))
    assert lists(dataset) == [[[1, -2], []], [[3], [4, 5]]]
    assert (len(dataset), lists([dataset[-1]])) == (2, [[[3], [4, 5]]])
    assert {side.dtype for side in dataset[0]} == {torch.int64}


@pytest.mark.parametrize("text", ["1 two", "1.5", "1_2", str(2**63), None, [1]])
def test_anything_but_integers_is_refused_and_named(text):
    with pytest.raises(ValueError, match=r"Record 1 has .* as 'targets'"):
        TokenDataset([*records(1), {"inputs": "1", "targets": text}])


def test_boundaries_grow_by_a_tenth():
    uppers = [*range(8, 21), 22, 24, 26, 28, 30, 32]
    assert _create_min_max_boundaries(32) == ([0, *uppers[:-1]], uppers)
    assert _create_min_max_boundaries(5) == ([0], [5])


def test_buckets_are_cut_by_the_budget_and_skips_are_counted():
    with pytest.warns(UserWarning, match="Skipped 1 of 8"):
        sampler = BucketSampler(TokenDataset(records(3, 8, 5, 9, 9, 12, 25, 2)), 24)
    batches = list(map(set, sampler))
    short = sorted((batch for batch in batches if batch <= {0, 1, 2, 7}), key=len)
    assert (list(map(len, short)), short[0] | short[1]) == ([1, 3], {0, 1, 2, 7})
    assert sorted((batch for batch in batches if batch not in short), key=len) == [{5}, {3, 4}]
    assert (len(sampler), sampler.skipped) == (4, 1)


@pytest.mark.filterwarnings("ignore:Skipped")
@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50))), st.integers(1, 45), st.integers(0, 60))
def test_every_pair_that_fits_comes_once_within_the_budget(sizes, longest, spare):
    sampler = BucketSampler([([0] * a, [0] * b) for a, b in sizes], longest + spare, longest)
    batches, uppers = list(sampler), _create_min_max_boundaries(longest)[1]
    kept = {i: next(u for u in uppers if u >= max(size)) for i, size in enumerate(sizes) if max(size) <= longest}
    assert sorted(itertools.chain(*batches)) == list(kept)
    assert (len(sampler), sampler.skipped) == (len(batches), len(sizes) - len(kept))
    for upper in set(kept.values()):
        full, rest = divmod(list(kept.values()).count(upper), rows := (longest + spare) // upper)
        own = [len(batch) for batch in batches if {kept[i] for i in batch} == {upper}]
        assert sorted(own) == [rest] * bool(rest) + [rows] * full


def test_the_order_follows_from_seed_and_epoch():
    sampler = BucketSampler(TokenDataset(DATA), 24, seed=1)
    first, second = list(sampler), list(sampler)
    assert sorted(map(sorted, first)) != sorted(map(sorted, second))
    sampler.set_epoch(1)
    assert list(sampler) == second != list(BucketSampler(TokenDataset(DATA), 24, seed=2))


def test_a_sampler_that_could_not_work_is_refused_up_front():
    with pytest.raises(ValueError, match="above the token budget"):
        BucketSampler(TokenDataset([]), 8, maximum_length=9)
    with pytest.raises(ValueError, match="must be pairs"):
        BucketSampler(DATA, 24)


@pytest.mark.parametrize("dim", [1, -1])
def test_each_side_is_padded_along_dim_to_its_own_maximum(dim):
    batch = PadBatch(dim)([(torch.ones(2, 1).int(), torch.ones(1, 1)), (torch.ones(2, 3).int(), torch.ones(1, 2))])
    assert lists([batch]) == [[[[[1, 0, 0]] * 2, [[1, 1, 1]] * 2], [[[1, 0]], [[1, 1]]]]]
    assert (type(batch), [side.dtype for side in batch]) == (list, [torch.int32, torch.float32])


def test_only_dim_is_padded():
    with pytest.raises(ValueError, match="'inputs' of pair 1"):
        PadBatch(0)([(np.ones((1, 2)), [1]), (np.ones((1, 3)), [1])])
    with pytest.raises(ValueError, match="no dim 1"):
        PadBatch(1)([([1], [1])])


def test_workers_change_no_batch_in_any_epoch_and_the_global_generator_is_left_alone():
    before = torch.get_rng_state()
    alone, helped = produce_batches(iter(DATA), 24), produce_batches(DATA, 24, num_workers=2)
    epochs = [lists(alone), lists(alone)]
    assert [lists(helped), lists(helped)] == epochs
    assert epochs[0] != epochs[1]
    assert sorted(row[0] for _, targets in epochs[1] for row in targets) == list(range(1, 41))
    assert torch.equal(torch.get_rng_state(), before)


def stored(folder):
    """The identity of each stored array, which a rebuild changes."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*.npy")}


@pytest.mark.parametrize("data", [DATA, [], [{"inputs": "", "targets": ""}]])
def test_batches_are_stored_once_as_plain_arrays(tmp_path, data):
    folder, expected = tmp_path / "not" / "there", lists(produce_batches(data, 24))
    assert lists(get_batches(folder, iter(data), 24)) == expected
    files = stored(folder)
    assert lists(get_batches(str(folder), iter(data), 24)) == expected
    assert stored(folder) == files
    assert [np.load(path, allow_pickle=False).dtype for path in files] == [np.int64] * 2


def test_other_content_or_options_never_get_old_batches(tmp_path):
    moved = [[{"inputs": "1 2", "targets": "3"}], [{"inputs": "1 ", "targets": "23"}]]
    calls = [(DATA, 24), (DATA[::-1], 24), (DATA, 40), (DATA, 24, 21), (DATA, 24, None, 1)]
    for call in calls + [(data, 24) for data in moved]:
        assert lists(get_batches(tmp_path, *call)) == lists(produce_batches(*call))
    loader = produce_batches(DATA, 24)
    assert [lists(get_batches(tmp_path, DATA, 24, epoch=epoch)) for epoch in (0, 1)] == [lists(loader), lists(loader)]


def test_skips_are_reported_on_reuse_too(tmp_path):
    for _ in range(2):
        with pytest.warns(UserWarning, match="Skipped 1 of 2") as caught:
            get_batches(tmp_path, records(3, 30), 24)
        assert len(caught) == 1


@pytest.mark.parametrize("name", ["tokens.npy", "shapes.npy", "infeed.json"])
@pytest.mark.parametrize("damage", [lambda old: old[:-9], lambda old: old[:-1] + b"\xff", lambda old: b"", None])
def test_a_damaged_cache_is_rebuilt(tmp_path, name, damage):
    expected = lists(get_batches(tmp_path, DATA, 24))
    (path,) = tmp_path.rglob(name)
    sound = path.read_bytes()
    path.write_bytes(damage(sound)) if damage else path.unlink()
    assert lists(get_batches(tmp_path, DATA, 24)) == expected
    assert path.read_bytes() == sound


def race(folder, barrier, results):
    def data():
        yield from DATA
        barrier.wait(30)

    results.put((lists(get_batches(folder, data(), 24)), stored(folder)))


def test_two_processes_share_one_build(tmp_path):
    expected, context = lists(produce_batches(DATA, 24)), multiprocessing.get_context("fork")
    barrier, results = context.Barrier(2), context.Queue()
    racers = [context.Process(target=race, args=(tmp_path, barrier, results), daemon=True) for _ in range(2)]
    for racer in racers:
        racer.start()
    assert [results.get(timeout=60) for _ in racers] == [(expected, stored(tmp_path))] * 2
    for racer in racers:
        racer.join()


def test_a_build_that_dies_leaves_nothing_to_be_served(tmp_path):
    def die_while_writing():
        save = np.save
        np.save = lambda *arguments, **options: (save(*arguments, **options), os._exit(3))
        get_batches(tmp_path, DATA, 24)

    builder = multiprocessing.get_context("fork").Process(target=die_while_writing, daemon=True)
    builder.start()
    builder.join(60)
    assert builder.exitcode == 3
    assert lists(get_batches(tmp_path, DATA, 24)) == lists(produce_batches(DATA, 24))


def test_a_version_1_cache_still_opens(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "batch_cache_v1", tmp_path, dirs_exist_ok=True)
    files = stored(tmp_path)
    assert sorted(lists(get_batches(tmp_path, records(2, 9, 1), 16))) == [
        [[[1, 1], [3, 0]], [[1], [3]]],
        [[[2] * 9], [[2]]],
    ]
    assert stored(tmp_path) == files
