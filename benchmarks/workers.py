"""Datasets read on demand, beside torch's DataLoader with persistent workers and the same batches."""

import time
from functools import partial

import numpy as np
import torch
from common import compare_rates, drain, sizes_of, spread, tiled
from torch.nn.utils.rnn import pad_sequence

import infeed

STEP = 0.002  # seconds


class Cheap:
    """A slice of tokens that lie in memory."""

    def __init__(self, sizes):
        self.sizes, self.tokens = sizes.tolist(), np.arange(sizes.max())

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        return {"x": self.tokens[: self.sizes[index]]}


class PythonBound(Cheap):
    """A loop over each token, as a tokenizer or an augmentation in Python has."""

    def __getitem__(self, index):
        return {"x": np.array([hash((token, index, "word")) % 50_000 for token in range(self.sizes[index])])}


class Large(Cheap):
    """Frames of 80 float32 features."""

    def __getitem__(self, index):
        return {"x": np.full((self.sizes[index], 80), index, np.float32)}


def pad(examples):
    rows = [torch.from_numpy(example["x"]) for example in examples]
    lengths = torch.tensor([len(row) for row in rows])
    return {"x": pad_sequence(rows, batch_first=True), "x_mask": torch.arange(int(lengths.max())) < lengths[:, None]}


def first_batch_milliseconds(loader):
    times = []
    for _ in range(5):
        start, batches = time.perf_counter(), iter(loader)
        next(batches)
        times.append(1e3 * (time.perf_counter() - start))
        drain(batches)
    return spread(times)


def stepping(loader):
    """A consumer that waits for a device, as a training step does."""
    for _ in loader:
        time.sleep(STEP)


def compare(dataset, workers):
    source, policy = infeed.load(dataset, sizes={"x": dataset.sizes}), infeed.Dynamic(16_384)
    options = {"workers": workers, "processes": workers > 0, "to": "torch"}
    function, kernels = infeed.Loader(source, policy, collate=pad, **options), infeed.Loader(source, policy, **options)
    batches = [step[0].ids[step[0].ids >= 0].tolist() for step in function.plan]
    peer = torch.utils.data.DataLoader(
        dataset, batch_sampler=batches, collate_fn=pad, num_workers=workers, persistent_workers=workers > 0
    )
    loaders = {"DataLoader": peer, "infeed, the same collate function": function, "infeed, Arrays()": kernels}
    jobs = {name: (len(dataset) / 1e3, partial(drain, loader)) for name, loader in loaders.items()}
    compare_rates(f"{type(dataset).__name__}, {workers} workers: thousand examples a second", jobs, rounds=11)
    if workers:
        print(f"  Milliseconds to a later epoch's first batch: {first_batch_milliseconds(function)}")
    else:
        jobs = {name: (len(dataset) / 1e3, partial(stepping, loader)) for name, loader in loaders.items()}
        compare_rates(f"The same, with a step of {STEP * 1e3:.0f} ms for each batch", jobs, rounds=3)
    function.close()
    kernels.close()


def main():
    torch.set_num_threads(1)  # as in both loaders' workers
    medquad, frames = np.minimum(sizes_of("medquad:sum"), 4096), sizes_of("ljspeech:0")
    for dataset in (Cheap(tiled(medquad, 50_000)), PythonBound(medquad[::4]), Large(frames[::3])):
        for workers in (0, 2):
            compare(dataset, workers)


if __name__ == "__main__":
    main()
