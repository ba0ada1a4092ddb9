"""A shuffle by blocks beside a full one, on a corpus sorted by topic: the mix within a step, and a model's loss.

The corpus is a scale model. It has 4,096 blocks, as 4 GB of prepared data has, but of 25 texts of 32 bytes each. A
window shuffles all that it holds, so windows are scaled down too, to the size of a group.
"""

import gzip
import json
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import torch
from common import data_folder, spread

import infeed

BLOCKS, LENGTH, CONTEXT, SHARDS, ROWS = 4096, 32, 3, 4, 32


def topics():
    for language in ("en", "ja"):
        yield gzip.decompress((data_folder() / f"kyoto.{language}.txt.gz").read_bytes()).splitlines()
    with gzip.open(data_folder() / "medquad.jsonl.gz") as lines:
        pairs = list(map(json.loads, lines))
    for field in ("prompt", "response"):
        yield [pair[field].encode() for pair in pairs]


def corpus():
    texts = [
        {"input_ids": list(text[:LENGTH].ljust(LENGTH)), "topic": topic}
        for topic, some in enumerate(topics())
        for text in some
    ]
    train, held_out = infeed.load(texts, dims={"input_ids": ["input_ids"]}).split(0.03)
    starts = np.linspace(0, len(train), BLOCKS + 1).astype(int)
    blocks = [train[first:end] for first, end in pairwise(starts)]
    return infeed.concat(blocks), torch.tensor(np.array([example["input_ids"] for example in held_out]))


def loss_of(model, ids):
    logits = model(ids.long().unfold(1, CONTEXT, 1)[:, :-1])
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, CONTEXT:].long().flatten())


def run(train, held_out, shuffle, seed):
    """The mean share of a step that is in the wrong topic, and the held-out loss after one epoch."""
    torch.manual_seed(seed)
    layers = torch.nn.Embedding(256, 16), torch.nn.Flatten(2), torch.nn.Linear(16 * CONTEXT, 64), torch.nn.ReLU()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 256))
    shards = infeed.Shards(devices=SHARDS)
    loader = infeed.Loader(train, infeed.Pack(LENGTH, ROWS), shuffle=shuffle, seed=seed, shards=shards, to="torch")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, len(loader))
    whole, distances = np.bincount(train.column("topic")) / len(train), []
    for item in loader:
        real = item["example_mask"][:, 0]
        loss_of(model, item["input_ids"][real]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        shares = np.bincount(item["topic"][real, 0], minlength=len(whole)) / int(real.sum())
        distances.append(np.abs(shares - whole).sum() / 2)
    with torch.no_grad():
        return 100 * np.mean(distances), loss_of(model, held_out).item()


def main():
    torch.set_num_threads(1)
    train, held_out = corpus()
    ways = {"A full shuffle": (True, 1), "No shuffle": (False, 1)}
    ways |= {f"Groups of {group} blocks": ("blocks", group) for group in (256, 64)}
    for name, (shuffle, group) in ways.items():
        with (
            patch.multiple("infeed.feed.mixing.supplier", _GROUP=group, _GROUP_FOR_A_LANE=1),
            patch.multiple("infeed.feed.mixing.draws", _MOST=group * len(train) // BLOCKS),
        ):
            distances, losses = zip(*(run(train, held_out, shuffle, seed) for seed in range(3)), strict=True)
        print(f"{name:<24}% in the wrong topic: {spread(distances):<24}loss: {np.round(sorted(losses), 3)}", flush=True)


if __name__ == "__main__":
    main()
