import itertools

import numpy as np
import pytest
from corpora import OnDemand, examples, heavy_tailed, name_of, policies

import infeed
from infeed import Fixed, Loader

ROWS = [row | {"task": "xyz"[i % 3], "query": i // 4} for i, row in enumerate(examples(1 + heavy_tailed(240, most=60)))]


def checked_labels(items):
    labels = []
    for item in items:
        real = item["example_mask"]
        assert len(set(item["task"][real])) <= 1
        assert len(set(item["query"][real])) == real.sum()
        labels += item["label"][real].tolist()
    return labels


@pytest.mark.parametrize("form", ["list", "on demand", "per_step", "mixture"])
@pytest.mark.parametrize("policy", policies(64), ids=name_of)
def test_shards_hold_one_group_and_no_key_twice_also_after_a_resume(policy, form):
    source = infeed.load(OnDemand(ROWS) if form == "on demand" else ROWS).group_by("task").unique_by("query")
    data = infeed.mix({"a": source[:100], "b": source[100:]}) if form == "mixture" else source
    options = {"per_step": 48} if form == "per_step" else {}
    loader, resumed = (Loader(data, policy, shards=shards, **options) for shards in (2, 3))
    before = checked_labels(itertools.chain(*itertools.islice(loader.steps(), 3)))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(before + checked_labels(resumed)) == list(range(240))


def test_a_function_still_gets_the_datasets_own_examples():
    rows = [(row["input_ids"], row["task"]) for row in ROWS]
    for batch in Loader(infeed.load(OnDemand(rows)).group_by("field_1"), Fixed(4), collate=list):
        assert len({task for _, task in batch}) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.group_by("nope"), "no field 'nope'"),
        (lambda s: s.assign(point=np.zeros((len(s), 2))).unique_by("point"), "holds lists"),
        (lambda s: s.group_by("task").group_by("query"), "holds already"),
        (lambda s: infeed.concat([s, s.group_by("task")]), "differ in group_by"),
    ],
)
def test_bad_fields_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(infeed.load(ROWS))
