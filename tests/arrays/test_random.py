from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from scipy.stats import chisquare

from infeed.arrays.random import below, derive, permutation, shuffle_runs


def test_draws_are_those_of_splitmix64():
    state, mask = 1234567, 2**64 - 1
    for counter in range(5):
        z = state = (state + 0x9E3779B97F4A7C15) & mask
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & mask
        z = (z ^ z >> 27) * 0x94D049BB133111EB & mask
        assert below(1234567, counter, 1_000_003) == (z ^ z >> 31) * 1_000_003 >> 64


def test_all_permutations_are_equally_likely():
    counts = Counter(tuple(permutation(4, derive(i))) for i in range(6000))
    assert len(counts) == 24
    assert chisquare(list(counts.values())).pvalue > 0.001


@pytest.mark.parametrize("count", [40, 300_000, 3_000_000, 6_000_000])
def test_a_long_shuffle_mixes_every_part_with_every_other(count):
    orders = [permutation(count, derive(i)) for i in range(1 + 4000 // count)]
    assert (np.sort(orders[0]) == np.arange(count)).all()
    pairs = np.concatenate([order // (count // 10) * 10 + np.arange(count) // (count // 10) for order in orders])
    assert chisquare(np.bincount(pairs)).pvalue > 0.001


def test_runs_that_are_dealt_into_piles_stay_apart_keep_their_companions_and_part_all_neighbours():
    starts = np.array([0, 10, 4_500_010, 4_500_020, 9_700_000])
    values = np.arange(starts[-1], dtype=np.int32)
    companions = (values % 65_521).astype(np.uint16)
    shuffle_runs(values, starts, 1, companions)
    assert (companions == values % 65_521).all()
    for first, end in pairwise(starts):
        assert (np.sort(values[first:end]) == np.arange(first, end)).all()
    # Of every 2,000 neighbours, such as those at the end of a pile, as many stay near as chance has it.
    run = values[10:4_500_010] - 10
    stayed = np.bincount(run[abs(run - np.arange(len(run))) < 250_000] // 2000, minlength=2250)[125:-125]
    assert abs(stayed - 2000 / 9).max() < 5 * (2000 / 9) ** 0.5


def test_runs_are_shuffled_apart():
    values, starts = np.arange(100, dtype=np.int32), np.array([0, 0, 1, 30, 100])
    shuffle_runs(values, starts, 1)
    assert [sorted(run) for run in np.split(values, starts[1:-1])] == [[], [0], [*range(1, 30)], [*range(30, 100)]]
    assert (values != np.arange(100)).sum() > 80


def test_a_seed_does_not_replay_another_seeds_epoch():
    assert len({derive(seed, epoch) for seed in range(30) for epoch in range(30)}) == 900
