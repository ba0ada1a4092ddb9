"""What a long run tells of itself, and its data gaining parts or losing examples."""

import gc
import json
import logging
import time
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stores import watching

import infeed
from infeed.feed.window import Window


def numbered(first, end):
    """Each token tells its example and its place there."""
    return infeed.load([{"input_ids": 100 * i + 1 + np.arange(2 + i * 7 % 40)} for i in range(first, end)])


def tokens_in(batches):
    return Counter(id for batch in batches for id in batch["input_ids"].ravel().tolist() if id)


def test_without_keeps_the_ids_and_places_of_the_others():
    source, gone = numbered(0, 60), [3, 4, 59]
    rest = source.without(gone)
    assert (len(rest), rest[5]["input_ids"][0], len(list(rest)), len(rest[:])) == (60, 501, 57, 57)
    with pytest.raises(IndexError, match="left out"):
        rest[3]
    for shuffle in (True, False, "blocks"):
        ids = [id for some, _ in infeed.Loader(rest, infeed.Fixed(4), shuffle=shuffle).with_ids() for id in some]
        assert sorted(id for id in ids if id >= 0) == sorted(set(range(60)) - set(gone))


@given(
    st.sampled_from([True, False, "blocks"]),
    st.integers(0, 20),
    st.sets(st.integers(0, 79), max_size=6),
    st.sampled_from([60, 80]),
    st.sampled_from([16, 24, 64]),
)
def test_a_run_goes_on_with_more_parts_fewer_examples_and_another_length(shuffle, steps, gone, end, length):
    def loader(source, length):
        return infeed.Loader(source, infeed.Pack(length, 2, oversize="split"), shuffle=shuffle, prefetch=0)

    before = tokens_in(islice(first := loader(numbered(0, 60), 16), steps))
    grown = infeed.concat([numbered(0, 60), numbered(60, end)]) if end > 60 else numbered(0, 60)
    gone &= set(range(end))
    (second := loader(grown.without(sorted(gone)), length)).load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.steps_done == steps
    wanted = {id for id in tokens_in(grown) if id not in before and id // 100 not in gone}
    assert tokens_in(second) == Counter(wanted)


def test_stats_count_what_this_process_was_handed(tmp_path):
    watch, folder = watching(), infeed.prepare(numbered(0, 300), tmp_path / "out")
    sources = {"near": numbered(300, 400), "far": infeed.load(f"watched://{folder}")}
    mixture, shards = infeed.mix(sources, {"near": 1, "far": 3}), infeed.Shards(rank=1, world_size=2)
    loader, watch.delay = infeed.Loader(mixture, infeed.Pack(64, 2), shards=shards, prefetch=0), 0.05
    assert loader.stats()["tokens"] == 0
    tokens, stats = tokens_in(islice(loader, 9)), loader.stats()
    far = sum(count for id, count in tokens.items() if id < 30_000) / tokens.total()
    assert stats.pop("seconds_waited") >= 0.05
    assert stats == pytest.approx(
        {
            "fill": tokens.total() / (9 * 128),
            "tokens": tokens.total(),
            "bytes_fetched": watch.bytes,
            "share/near": 1 - far,
            "share/far": far,
        }
    )


def test_a_fetch_that_stalls_is_reported_with_its_url_and_waited_for(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("infeed.store.meter.STALL", 0.1)
    watch, folder = watching(), infeed.prepare(numbered(0, 30), tmp_path / "out")
    source = infeed.load(f"watched://me:hunter2@{folder}")

    def stall(name, content):
        deadline = time.monotonic() + 60
        while name.endswith(".arrow") and name not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        return content

    watch.spoil = stall
    with caplog.at_level(logging.WARNING, "infeed"):
        assert len(list(infeed.Loader(source, infeed.Fixed(10)))) == 3
    assert f"Fetching watched://{folder}/shard-00000.arrow has stalled" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("kind", ["stream", "mixture"])
def test_the_windows_that_are_over_are_let_go_during_an_epoch(kind, prefetch, monkeypatch):
    def windows():
        gc.collect()
        return sum(Window in type(one).__mro__ for one in gc.get_objects())

    monkeypatch.setattr("infeed.feed.mixing.draws._MOST", 40)
    before, source = windows(), numbered(0, 2000)
    data = infeed.stream(list(source), window=40) if kind == "stream" else infeed.mix({"a": source})
    batches = iter(infeed.Loader(data, infeed.Fixed(4), prefetch=prefetch))
    assert sum(1 for _ in islice(batches, 400)) == 400
    assert windows() - before < 8
