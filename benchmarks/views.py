"""Views of prepared data, beside the data itself: real tokens a second over whole epochs."""

import tempfile
from pathlib import Path

import numpy as np
from common import compare_rates, drain, sizes_of, tiled, token_table

import infeed

EXAMPLES = 400_000


def compare(name, folder, policy, collate):
    table = token_table(tiled(sizes_of(name), EXAMPLES))
    for part, rows in {
        "whole": table,
        **{str(i): table.slice(i * EXAMPLES // 8, EXAMPLES // 8) for i in range(8)},
    }.items():
        infeed.prepare(rows, folder / part)
    source = infeed.load(folder / "whole")
    views = {
        "the source": source,
        "split": source.split(0.05)[0],
        "select, in a random order": source.select(np.random.default_rng(0).permutation(EXAMPLES)),
        "concat of 8 folders": infeed.concat([infeed.load(folder / str(i)) for i in range(8)]),
    }
    loaders = {name: infeed.Loader(view, policy, collate=collate) for name, view in views.items()}
    jobs = {name: (view.sizes.sum() / 1e6, lambda name=name: drain(loaders[name])) for name, view in views.items()}
    compare_rates(f"{name}, {policy}: million tokens a second", jobs, rounds=21)


if __name__ == "__main__":
    for name, policy, collate in [
        ("kyoto:1", infeed.Buckets(16_384), None),
        ("medquad:sum", infeed.Pack(16_384), infeed.CausalLM()),
    ]:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch), policy, collate)
