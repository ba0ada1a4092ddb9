"""The toolkit against what a user would write by hand: `python benchmarks/toolkit.py`."""

import statistics
from functools import partial

import numpy as np
from common import in_turns, repeat, spread

from infeed import ops
from infeed.integrations.torch import BucketSampler, TokenDataset


def compare(title, ours, peer_name, peer, calls, rounds=15):
    """Print each side's milliseconds, and the ratio of the medians."""
    jobs = {"infeed": ours, peer_name: peer}
    seconds = in_turns({name: partial(repeat, job, calls) for name, job in jobs.items()}, rounds)
    print(title)
    for name, times in seconds.items():
        print(f"  {name:<20}{spread(np.array(times) / calls * 1e3)} ms")
    ours, theirs = map(statistics.median, seconds.values())
    print(f"  {ours / theirs:.2f} of the peer's time, {theirs / ours:.1f} times its speed")


def padding(rng):
    sequences = [rng.integers(1, 32_000, length, np.int32) for length in rng.integers(5, 65, 128)]

    def by_hand():
        longest = max(map(len, sequences))
        return np.stack([np.pad(sequence, (0, longest - len(sequence))) for sequence in sequences])

    np.testing.assert_array_equal(ops.pad_to_max_dims(sequences), by_hand(), strict=True)
    title = "pad_to_max_dims, 128 sequences of 5 to 64 tokens"
    compare(title, lambda: ops.pad_to_max_dims(sequences), "np.pad and np.stack", by_hand, calls=20)


def sampling(rng, count=1_000_000, budget=4096):
    sizes = np.clip(rng.lognormal(3, 0.6, (count, 2)), 1, 256).astype(np.int64)
    texts = ["7 " * length for length in range(257)]
    dataset = TokenDataset({"inputs": texts[a], "targets": texts[b]} for a, b in sizes.tolist())
    lengths = sizes.max(axis=1)
    for title, ours in [
        ("built", lambda: BucketSampler(dataset, budget)),
        ("built and shuffled for an epoch", lambda: next(iter(BucketSampler(dataset, budget)))),
    ]:
        compare(f"BucketSampler over {count:,} pairs, {title}", ours, "np.argsort", lengths.argsort, calls=1)


def main():
    rng = np.random.default_rng(0)
    padding(rng)
    sampling(rng)


if __name__ == "__main__":
    main()
