"""Batching speech: padding and sampler time beside Lhotse's DynamicBucketingSampler, and the gain in training.

    python benchmarks/speech.py DATA_FOLDER [--only padding time training] [--steps 12]

padding:  on real durations, with the same budget of padded seconds and the same number of buckets. Lhotse pads a batch
          to its longest clip, so its shapes are unbounded; Buckets pads to the bucket. Both are counted both ways.
time:     from the durations in memory to the last batch of an epoch's ids.
training: seconds of real audio a second, for a small wav2vec2 with a CTC loss. The steps are drawn from each way's
          whole epoch, evenly by length, and run in a random order. The time covers both passes and the optimiser,
          and not the reading of audio. Uses a GPU if there is one, else one CPU thread.
"""

import argparse
import time
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pyarrow.csv
import torch
import transformers
from common import compare_rates, data_folder
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler
from torch.nn.utils.rnn import pad_sequence

import infeed

RATE, SECONDS = 16_000, 200  # samples a second, and the padded seconds in a batch
CORPORA = ("librispeech_train100", "librispeech_eval", "ljspeech")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
warnings.filterwarnings("ignore", "You are using DynamicBucketingSampler with an eagerly read")


def samples_of(name):
    """Shuffled, as Lhotse asks: it estimates its buckets from the first cuts, and shuffles within a buffer."""
    options = pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False)
    table = pyarrow.csv.read_csv(data_folder() / f"{name}.tsv.gz", parse_options=options)
    samples = table["samples"].to_numpy() if "samples" in table.column_names else table["seconds"].to_numpy() * RATE
    return np.random.default_rng(0).permutation(np.round(samples).astype(np.int64))


def cuts_of(samples):
    return CutSet.from_cuts(MonoCut(str(i), 0, n / RATE, 0) for i, n in enumerate(samples.tolist()))


def lhotse_sampler(cuts, buckets, seconds=SECONDS):
    return DynamicBucketingSampler(cuts, max_duration=seconds, num_buckets=buckets, shuffle=True)


def lhotse_batches(sampler, epoch=0):
    sampler.set_epoch(epoch)
    return [np.array([int(cut.id) for cut in batch]) for batch in sampler]


def our_batches(samples, policy, epoch=0):
    return [shard.ids[shard.ids >= 0] for (shard,) in infeed.plan(samples, policy, epoch=epoch)]


def recurrence(first, second):
    """The share of batch-mates that meet again in the next epoch."""
    later = {id: number for number, ids in enumerate(second) for id in ids.tolist()}
    again = Counter((number, later[id]) for number, ids in enumerate(first) for id in ids.tolist())
    return sum(n * (n - 1) for n in again.values()) / sum(len(ids) * (len(ids) - 1) for ids in first)


def print_padding(name, samples, batches_of, bounds=None):
    """`bounds` are the longest clips that the buckets take."""
    batches = batches_of(0)
    assert sorted(np.concatenate(batches)) == list(range(len(samples)))
    rows, longest = np.array([(len(ids), samples[ids].max()) for ids in batches]).T
    to_longest = f"{1 - samples.sum() / (rows @ longest):.2%}"
    to_bucket = (
        f"{1 - samples.sum() / (rows @ bounds[np.searchsorted(bounds, longest)]):.2%}" if np.ndim(bounds) else ""
    )
    print(f"  {name:24}{to_longest:>12}{to_bucket:>12}{len(batches):>9,}{recurrence(batches, batches_of(1)):>13.2%}")


def padding():
    for corpus in CORPORA:
        samples = samples_of(corpus)
        cuts = cuts_of(samples)
        print(f"\n{corpus}: padding as a share of all samples, at {SECONDS} s a batch")
        print(f"  {'':24}{'to longest':>12}{'to bucket':>12}{'batches':>9}{'mates again':>13}")
        for count in (10, 30):
            sampler, policy = lhotse_sampler(cuts, count), infeed.Buckets(SECONDS * RATE, count)
            theirs = np.append(np.round(np.array(sampler.duration_bins) * RATE), samples.max())
            ours = np.unique([length for _, length in infeed.plan(samples, policy).shapes])
            print_padding(f"Lhotse, {count} buckets", samples, partial(lhotse_batches, sampler), theirs)
            print_padding(f"Buckets, {count} shapes", samples, partial(our_batches, samples, policy), ours)
        for spread in (infeed.Dynamic.spread, 0.01):
            policy = infeed.Dynamic(SECONDS * RATE, spread=spread)
            print_padding(f"Dynamic, spread={spread}", samples, partial(our_batches, samples, policy))


def sampler_time():
    samples = samples_of(CORPORA[0])
    cuts = cuts_of(samples)
    jobs = {
        "Dynamic": partial(our_batches, samples, infeed.Dynamic(SECONDS * RATE)),
        "Buckets, 30 shapes": partial(our_batches, samples, infeed.Buckets(SECONDS * RATE, 30)),
        "Lhotse, 30 buckets": lambda: lhotse_batches(lhotse_sampler(cuts, 30)),
    }
    compare_rates(f"{CORPORA[0]}: thousand clips a second", {n: (len(samples) / 1e3, j) for n, j in jobs.items()}, 3)


def small_wav2vec2():
    """With the 50 frames a second of the real one."""
    torch.manual_seed(0)
    body = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 1}
    front = {"conv_dim": (32, 64), "conv_kernel": (160, 8), "conv_stride": (80, 4), "num_conv_pos_embeddings": 16}
    config = transformers.Wav2Vec2Config(feat_extract_norm="layer", layerdrop=0, attention_dropout=0, **body, **front)
    return transformers.Wav2Vec2ForCTC(config).to(DEVICE)


def seconds_to_step(model, optimizer, lengths):
    audio = pad_sequence([torch.randn(n) for n in lengths], batch_first=True)
    labels = pad_sequence([torch.randint(1, 32, (n // 1100,)) for n in lengths], batch_first=True, padding_value=-100)
    mask = (torch.arange(audio.shape[1]) < torch.tensor(lengths)[:, None]).long()
    start = (clock := time.process_time if DEVICE == "cpu" else time.perf_counter)()
    (loss := model(audio.to(DEVICE), mask.to(DEVICE), labels=labels.to(DEVICE)).loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    return clock() - start


def training(corpus, steps, rows=8):
    """The budget is the real audio in a random batch of `rows`, so that all ways take about as many steps."""
    samples, model = samples_of(corpus), small_wav2vec2()
    budget, optimizer = int(rows * samples.mean()), torch.optim.AdamW(model.parameters(), 1e-4)
    epochs = {
        "Dynamic": our_batches(samples, infeed.Dynamic(budget)),
        "Lhotse, 30 buckets": lhotse_batches(lhotse_sampler(cuts_of(samples), 30, budget / RATE)),
        f"random batches of {rows}": our_batches(samples, infeed.Fixed(rows)),
    }
    for batches in epochs.values():
        batches.sort(key=lambda ids: samples[ids].max())
    seconds_to_step(model, optimizer, [samples.max()] * rows)
    audio, seconds = Counter(), Counter()
    for turn in np.random.default_rng(0).permutation(steps * len(epochs)):
        name, batches = list(epochs.items())[turn // steps]
        lengths = samples[batches[int((turn % steps + 0.5) / steps * len(batches))]].tolist()
        audio[name] += sum(lengths) / RATE
        seconds[name] += seconds_to_step(model, optimizer, lengths)
    rates = {name: audio[name] / seconds[name] for name in epochs}
    print(f"\n{corpus}, on {DEVICE}: seconds of audio trained on in a second")
    for name, rate in rates.items():
        print(f"  {name:24}{rate:>9,.0f}   first / this: {rates['Dynamic'] / rate:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--only", nargs="+", choices=(parts := ["padding", "time", "training"]), default=parts)
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Tiny gradients would slow some steps on a CPU severalfold.
    if "padding" in options.only:
        padding()
    if "time" in options.only:
        sampler_time()
    for corpus in CORPORA if "training" in options.only else ():
        training(corpus, options.steps)


if __name__ == "__main__":
    main()
