"""`infeed step` names the documents that a run really had in a step."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import infeed

WEB = [f"page {i} " + "w" * (i % 23) for i in range(400)]
BOOKS = [f"book {i} " + "b" * 300 for i in range(20)]


@pytest.fixture
def files(write):
    write("web.jsonl", WEB)
    write("books.jsonl", BOOKS)


def run_of(data, policy=None, steps=12, **options):
    """Save the state after five steps, and return the ids of each step's shards."""
    options = {"collate": infeed.CausalLM(), "seed": 3, "shards": 2} | options
    loader, ids = infeed.Loader(data, policy or infeed.Pack(64, 2, oversize="split"), **options), []
    for some, _ in islice(loader.with_ids(), 2 * steps):
        ids.append(some[some >= 0].tolist())
        if len(ids) == 10:
            Path("state.json").write_text(json.dumps(loader.state_dict()))
    return list(zip(ids[::2], ids[1::2], strict=True))


def mixture(weights=None):
    sources = {name: infeed.load(f"{name}.jsonl", tokenizer="bytes") for name in ("web", "books")}
    return infeed.mix(sources, weights or {"web": 0.7, "books": 0.3}, total=8000)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": "blocks"},
        {"shuffle": False},
        {"policy": infeed.Buckets(256)},
        {"policy": infeed.Fixed(3), "collate": list},
    ],
    ids=str,
)
def test_the_state_has_the_settings_that_find_any_step(run, files, options):
    steps = run_of(infeed.load("web.jsonl", tokenizer="bytes"), **options)
    for step, flag in [(5, ""), (1, "--step 1"), (11, "--step 11")]:
        found = json.loads(run(f"step web.jsonl --tokenizer bytes --state state.json --json {flag}")[1])
        assert tuple([one["id"] for one in found if one["shard"] == shard] for shard in (0, 1)) == steps[step]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_step_of_a_mixture_is_printed_as_text_with_its_sources_and_cuts(run, files, shuffle):
    steps, line = (
        run_of(mixture(), shuffle=shuffle),
        "step books=books.jsonl web=web.jsonl --tokenizer bytes --state state.json",
    )
    step = next(n for n, (_, ids) in enumerate(steps) if max(ids) >= 10**12)
    found = json.loads(run(f"{line} --step {step} --shard 1 --json")[1])
    assert [one["id"] + 10**12 * (one["source"] == "books") for one in found] == steps[step][1]
    status, printed, _ = run(f"{line} --step {step} --shard 1")
    assert (status, "Shard 1, row 0" in printed, "Shard 0" in printed, "Cut: " in printed) == (0, True, False, True)
    for one in found:
        text = {"web": WEB, "books": BOOKS}[one["source"]][one["id"]][one["offset"][0] :][: one["size"][0]]
        assert f"Example {one['id']} of the source '{one['source']}': {one['size'][0]} token(s)" in printed
        assert f"| {text}" in printed


def test_token_files_without_a_tokenizer_give_ids_and_parts(run):
    np.save("a.npy", np.tile(np.append(np.arange(300, 399), 999), 50).astype("<u2"))
    assert run("prepare a.npy --separator 999 --no-copy -o index")[0] == run("plan a.npy --separator 999")[0] == 0
    assert not list(Path("index").glob("*.arrow"))
    steps = run_of(infeed.load("index"))
    Path("checkpoint").mkdir()
    Path("state.json").rename("checkpoint/infeed_state.json")
    assert f"Shard 0, row 0: Example {steps[5][0][0]}, " in run("step index --state checkpoint")[1]


def test_what_would_name_other_documents_is_refused(run, files):
    def error(line):
        status, printed, told = run(f"step {line} --tokenizer bytes --state state.json")
        assert (status, printed) == (1, "")
        return told

    run_of(mixture())
    assert "differ in ['books']" in error("web=web.jsonl")
    assert "for other data" in error("web=books.jsonl books=books.jsonl")
    assert "has no step 5,000" in error("web=web.jsonl books=books.jsonl --step 5000")
    assert "numbered from 0 to 1" in error("web=web.jsonl books=books.jsonl --shard 2")
    run_of(mixture(lambda tokens: {"web": 1, "books": 1 + tokens / 1000}))
    assert "loader.plan[step]" in error("web=web.jsonl books=books.jsonl")
    run_of(infeed.load("web.jsonl", tokenizer="bytes"), infeed.Dynamic(4000, cost=lambda n: n * n))
    assert "loader.plan[step]" in error("web.jsonl")
    Path("state.json").write_bytes(b"\x80\x02")
    assert "is not JSON" in error("web.jsonl")
