"""Dividing a step's sequences into passes of distinct tokens, which are counted here with a trie of dicts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rollouts import STEPS, distinct

from infeed.arrays.prefixes import sort_by_prefix
from infeed.planning.tree.division import divide


def passes_of(sequences, *args, **options):
    keys = np.array([token for sequence in sequences for token in sequence], np.int32)
    division = divide(sort_by_prefix(keys, np.cumsum([0, *map(len, sequences)])), *args, **options)
    assert division.pass_of.min() >= 0
    passes = [[] for _ in division.tokens]
    for sequence, number in zip(sequences, division.pass_of, strict=True):
        passes[number].append(sequence)
    return passes, division.tokens.tolist()


def in_sorted_runs(sequences, budget):
    """The passes that it takes to cut the sorted sequences wherever the next does not fit."""
    passes = [[]]
    for sequence in sorted(sequences):
        if distinct([*passes[-1], sequence]) > budget:
            passes.append([])
        passes[-1].append(sequence)
    return passes


@given(
    st.lists(st.lists(st.sampled_from([0, 0, 0, 1, 2]), max_size=9), min_size=1, max_size=60),
    st.integers(9, 40),
    st.integers(1, 5),
    st.none() | st.integers(1, 5),
)
def test_passes_keep_to_their_limits(sequences, budget, shards, max_rows):
    passes, tokens = passes_of(sequences, budget, shards, max_rows=max_rows)
    assert tokens == list(map(distinct, passes))
    assert max(tokens) <= budget
    assert max(map(len, passes)) <= (max_rows or 60)
    assert len(passes) % shards == 0
    assert any(passes[-shards:])
    if distinct(sequences) <= budget and not max_rows:
        assert len(passes) == shards


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize("shards", [1, 8])
def test_passes_are_few_and_even_and_repeat_little(kind, shards):
    sequences = STEPS[kind](np.random.default_rng(0), 512)
    passes, tokens = passes_of(sequences, 512, shards)
    loads = np.reshape(tokens, (-1, shards)).sum(axis=0)
    assert tokens == list(map(distinct, passes))
    assert max(tokens) <= 512
    assert sum(tokens) <= 1.2 * distinct(sequences)
    assert loads.max() <= 1.05 * loads.mean()
    assert len(passes) // shards <= -(-len(in_sorted_runs(sequences, 512)) // shards)


def test_deep_trees_take_no_more_passes_and_tokens_than_sorted_runs():
    sequences = STEPS["agents"](np.random.default_rng(0), 512)
    tokens, runs = passes_of(sequences, 300)[1], in_sorted_runs(sequences, 300)
    assert len(tokens) <= len(runs)
    assert sum(tokens) <= max(1.2 * distinct(sequences), sum(map(distinct, runs)))


def test_groups_stay_whole_if_tokens_count_for_more_than_passes():
    sequences = [[group] * 18 + [reply] * 2 for group in range(30) for reply in range(100, 106)]
    whole, parted = (passes_of(sequences, 82, overhead=overhead)[1] for overhead in (1.0, 1.5))
    assert whole == [60] * 15
    assert len(parted) < 15


def test_a_sequence_over_the_budget_has_a_pass_of_its_own():
    sequences = [[0] * 9 + [1], [0] * 9 + [2], [0] * 3 + [3], [4] * 4, [5] * 8, [5] * 8]
    assert sorted(map(len, passes_of(sequences, 8)[0])) == [1, 1, 2, 2]
