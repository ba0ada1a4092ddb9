"""All features together: a combination keeps every promise, or is refused by name before its first batch.

COMBINATIONS=1000:3000 tries other seeds.
"""

import itertools
import json
import os
import random
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from combinations import oracle
from combinations.cases import Data, Part, Run, attention_cost, drawn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SEEDS = range(*map(int, os.environ.get("COMBINATIONS", "0:400").split(":")))


@pytest.fixture
def loaders(monkeypatch):
    """Makes the Loaders of all ranks of a run, at its start or at a state, or None if they are rightly refused."""
    with ExitStack() as stack:

        def make(source, data, run, state=None):
            for name in ("_SIZED", "_SIZED_IN_LANES"):
                monkeypatch.setattr(f"infeed.feed.mixing.supplier.{name}", 0 if run.by_totals else 10**9)
            try:
                ranks = [stack.enter_context(run.loader(source, rank)) for rank in range(run.ranks)]
                for loader in ranks if state else ():
                    loader.load_state_dict(state)
                return ranks
            except (TypeError, ValueError) as error:
                if not oracle.may_refuse(error, data, run):
                    raise
                return None

        yield make


def state_of(ranks):
    states = {json.dumps(loader.state_dict(), sort_keys=True) for loader in ranks}
    assert len(states) == 1, "The ranks' states differ."
    return json.loads(states.pop())


def taken(ranks, steps=None):
    return [list(itertools.islice(loader.steps(), steps)) for loader in ranks]


def plain(steps):
    """In a form that `==` compares."""
    return json.dumps(steps, default=lambda array: [str(array.dtype), array.tolist()])


def types_of(state):
    return {key: type(value) for key, value in state.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_combination_keeps_every_promise(seed, loaders, tmp_path):
    data, run, other, how_far = drawn(seed)
    print(replace(data, parts=[replace(part, sizes=len(part.sizes)) for part in data.parts]), run, other, sep="\n")
    source = data.opened(tmp_path)
    if not (ranks := loaders(source, data, run)):
        return

    # An epoch, without a stop.
    first_state = state_of(ranks)
    lengths = None if data.has_stream else (len(ranks[0]), ranks[-1].step_count)
    assert state_of(ranks) == first_state
    by_rank = taken(ranks)
    steps = oracle.checked_steps(by_rank, data, run)
    assert lengths in (None, (sum(map(len, by_rank[0])), len(steps)))
    assert [loader.epoch for loader in ranks] == [1] * run.ranks
    oracle.check_epoch(steps, data, run)
    if run.per_step:
        oracle.check_step_sizes(steps, data, run)

    # The same epoch, as far as a checkpoint.
    stop, stopped = int(how_far * len(steps)), loaders(source, data, replace(run, workers=0, processes=False))
    assert plain(taken(stopped, stop)) == plain([own[:stop] for own in by_rank])
    state = state_of(stopped)
    if data.is_mixture:
        consumed = {name: amount.tokens for name, amount in stopped[0].consumed().items()}
        assert consumed == oracle.tokens_by_source(steps[:stop], data)

    # With the same settings it goes on bit for bit, also into the next epoch.
    (last,) = loaders(source, data, replace(run, processes=False))[-1:]
    last.load_state_dict(state)
    assert plain(taken([last])) == plain([by_rank[-1][stop:]])
    assert plain(taken([last], 2)) == plain(taken(ranks[-1:], 2))

    # With other settings, each token still comes once.
    if resumed := loaders(source, data, other, state):
        rest = oracle.checked_steps(taken(resumed), data, other) if resumed[0].epoch == 0 else []
        oracle.check_epoch(steps[:stop] + rest, data, other)

    assert types_of(first_state) == types_of(state) == types_of(state_of(ranks[-1:]))


@pytest.mark.parametrize(
    ("holders", "settings"),
    [
        (["list"], {}),
        (["list"], {"per_step": 400}),
        (["prepared"], {"shuffle": "blocks"}),
        (["remote"], {}),
        (["stream"], {}),
        (["list", "table"], {}),
        (["prepared", "stream"], {"shuffle": "blocks"}),
    ],
    ids=str,
)
def test_a_cost_evens_out_the_shards_of_any_data(holders, settings, loaders, tmp_path):
    rng = np.random.default_rng(0)
    sizes = tuple(np.minimum(1 + rng.lognormal(2.7, 1, 4000), 100).astype(int).tolist())
    parts = tuple(Part(number, holder, "none", sizes, 1) for number, holder in enumerate(holders))
    data = Data(parts, len(parts) > 1, "tokens", 100_000, None, False, (), 2000)
    packed = {"policy": "Pack", "oversize": "error", "keep": "start", "limit": 104, "rows": 4, "collate": "Arrays"}
    usual = {"per_step": None, "shuffle": True, "remainder": "pad", "ranks": 1, "accumulation": 4, "processes": False}
    usual |= {"multiple_of": 1}
    run, source = replace(Run.drawn(random.Random(0)), **packed | usual | settings), data.opened(tmp_path)

    def excess(cost):
        own = replace(run, cost=cost)
        steps = oracle.checked_steps(taken(loaders(source, data, own)), data, own)[:-1]
        if run.per_step:  # What counts is the sum over the passes of each place.
            steps = [
                [list(itertools.chain(*step[place :: run.shards])) for place in range(run.shards)] for step in steps
            ]
        return oracle.imbalance(steps, attention_cost) - 1

    assert excess(cost=True) < min(0.04, excess(cost=False) / 2)
