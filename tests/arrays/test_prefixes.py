"""Common prefixes, against Python's own sorting and a set of every prefix."""

from itertools import chain, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infeed.arrays.prefixes import sort_by_prefix, trie

SEQUENCES = st.lists(st.lists(st.sampled_from([-(2**63), 0, 0, 0, 2**63 - 1]), max_size=6).map(tuple), max_size=40)


def flat(sequences):
    return np.array(list(chain(*sequences)), np.int64), np.cumsum([0, *map(len, sequences)])


def prefixes_of(sequences):
    return [sequence[: end + 1] for sequence in sequences for end in range(len(sequence))]


@given(SEQUENCES)
def test_sequences_are_sorted_with_what_each_shares(sequences):
    found = sort_by_prefix(*flat(sequences))
    assert found.order.tolist() == sorted(range(len(sequences)), key=sequences.__getitem__)
    neighbours = pairwise([(), *sorted(sequences)])
    assert found.shared.tolist() == [len({*prefixes_of([a])} & {*prefixes_of([b])}) for a, b in neighbours]
    assert found.lengths.tolist() == [len(sequence) for sequence in sorted(sequences)]
    earlier, later = np.triu_indices(min(len(sequences), 9), 1)
    every = [{*prefixes_of([sequence])} for sequence in sorted(sequences)]
    assert found.in_common(earlier, later).tolist() == [
        len(every[a] & every[b]) for a, b in zip(earlier, later, strict=True)
    ]
    assert found.distinct == len(set(prefixes_of(sequences)))


@given(SEQUENCES)
def test_a_trie_has_a_node_for_each_distinct_prefix_depth_first(sequences):
    found, tokens = trie(*flat(sequences)), prefixes_of(sequences)
    nodes = sorted(set(tokens))
    assert [nodes[node] for node in found.index] == tokens
    assert [tokens[token] for token in found.firsts] == nodes
    assert found.parents.tolist() == [nodes.index(node[:-1]) if node[:-1] else -1 for node in nodes]


@pytest.mark.parametrize("bounds", [[], [1, 3], [0, 2], [0, 4], [0, 5, 3], [[0, 3]]])
def test_bounds_that_do_not_fit_the_keys_are_refused(bounds):
    with pytest.raises(ValueError, match="bound"):
        sort_by_prefix(np.arange(3), np.array(bounds, np.int64))
