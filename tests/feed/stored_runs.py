"""The runs whose states are in `fixtures/loader_states_v*.json`. Run as a script, this writes such a file."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np

import infeed
from infeed import Buckets, Fixed, Loader, Pack


def rows(number, count):
    """A token tells its source, its example and its place there."""
    return [{"input_ids": number * 10**6 + i * 100 + 1 + np.arange(1 + (7 * i + number) % 37)} for i in range(count)]


ROWS = {"a": rows(0, 120), "b": rows(1, 30), "c": rows(2, 50)}
SPLIT = Pack(16, rows=2, oversize="split")


class Resumable:
    def __init__(self, examples):
        self.examples, self.position, self.read = examples, 0, []

    def __iter__(self):
        while self.position < len(self.examples):
            self.read.append(self.position)
            self.position += 1
            yield self.examples[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def in_blocks(name):
    return infeed.concat([ROWS[name][first : first + 10] for first in range(0, len(ROWS[name]), 10)])


def mixed(names, streamed="", **options):
    sources = {n: infeed.stream(Resumable(ROWS[n]), window=25) if n in streamed else in_blocks(n) for n in names}
    return infeed.mix(sources, dict.fromkeys(names, 1), total=3000, **options)


# Each run is some legs: a function that makes a loader, and the steps taken with it. The last leg is left to take.
RUNS = {
    "source": [
        (lambda: Loader(ROWS["a"], Fixed(4, max_length=16, oversize="split")), 9),
        (lambda: Loader(ROWS["a"], SPLIT, shards=2), 11),
        (lambda: Loader(ROWS["a"], SPLIT, shards=2), None),
    ],
    "blocks": [
        (lambda: Loader(in_blocks("a"), SPLIT, shards=3, shuffle="blocks"), 10),
        (lambda: Loader(in_blocks("a"), SPLIT, shards=3, shuffle="blocks"), None),
    ],
    "stream": [
        (lambda: Loader(infeed.stream(Resumable(ROWS["a"]), window=25), SPLIT, shards=2), 19),
        (lambda: Loader(infeed.stream(Resumable(ROWS["a"]), window=25), SPLIT, shards=2), None),
    ],
    "generator": [
        (lambda: Loader(infeed.stream(iter(ROWS["a"]), window=25), Buckets(80, 3, max_length=40)), 25),
        (lambda: Loader(infeed.stream(iter(ROWS["a"]), window=25), Buckets(80, 3, max_length=40)), None),
    ],
    "mixture in lanes": [
        (lambda: Loader(mixed("ab"), SPLIT, shards=2, shuffle="blocks"), 27),
        (lambda: Loader(mixed("ab"), SPLIT, shards=2, shuffle="blocks"), None),
    ],
    "mixture with a stream": [
        (lambda: Loader(mixed("ab", streamed="b"), SPLIT), 55),
        (lambda: Loader(mixed("ab", streamed="b"), SPLIT), None),
    ],
    "mixture with a retired source": [
        (lambda: Loader(mixed("abc"), Pack(40)), 13),
        (lambda: Loader(mixed("ab"), Pack(40), shards=2), 9),
        (lambda: Loader(mixed("abc"), Pack(40)), None),
    ],
}


def tokens_in(steps):
    return [int(token) for step in steps for batch in step for token in batch["input_ids"].ravel() if token]


if __name__ == "__main__":
    stored = {}
    for name, legs in RUNS.items():
        state, tokens = None, []
        for make, steps in legs[:-1]:
            loader = make()
            if state:
                loader.load_state_dict(state)
            tokens += tokens_in(itertools.islice(loader.steps(), steps))
            state = loader.state_dict()
        runs = np.split(tokens, np.flatnonzero(np.diff(tokens) != 1) + 1)
        stored[name] = {"state": state, "handed_out": [[int(run[0]), len(run)] for run in runs]}
    Path(sys.argv[1]).write_text(json.dumps(stored, separators=(",", ":")) + "\n")
