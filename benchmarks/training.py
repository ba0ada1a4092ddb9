"""Training a small Llama on medquad with infeed's batches, random padded ones, and Transformers' length grouping.

    python benchmarks/training.py DATA_FOLDER [--plot docs/training.png]

Speed: real tokens a second through forward and backward passes, where no batch may have more cells than the peers'
largest. Learning: held-out loss over three seeds, with the same mean number of tokens in every optimiser step, since
that and not the batching would otherwise decide the loss per token. --seeds 0 leaves this out.

Uses a GPU if there is one, else one CPU thread. The default sizes are for the CPU; on a GPU try
--width 512 --layers 8 --vocabulary 32768 --steps 500.
"""

import argparse
import itertools
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, RandomSampler
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.trainer_pt_utils import LengthGroupedSampler

import infeed

LENGTH, ROWS = 1024, 16  # Examples are cut to LENGTH, and the peers' batches have ROWS of them.
GROUP = 50  # batches that LengthGroupedSampler sorts together. Runs cover whole groups, so they see all lengths.
PEERS = ("random padded", "length grouping")
WAYS = (*PEERS, "infeed Dynamic", "infeed Pack")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def now():
    if DEVICE == "cpu":
        return time.process_time()  # which counts the loader's thread, and not other programs
    torch.cuda.synchronize()
    return time.perf_counter()


def read(folder, vocabulary):
    """The examples, shuffled. Tokens are numbered by frequency, and the rarest share one number."""
    source = infeed.load(folder / "medquad.jsonl.gz", tokenizer="openai-community/gpt2")
    examples = [source[i]["input_ids"][:LENGTH] for i in np.random.default_rng(0).permutation(len(source))]
    ranks = np.argsort(np.argsort(-np.bincount(np.concatenate(examples)), kind="stable"))
    return [np.minimum(ranks[ids], vocabulary - 1) for ids in examples]


def padded(examples):
    labels = pad_sequence(list(map(torch.from_numpy, examples)), batch_first=True, padding_value=-100).to(DEVICE)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def steps_of(way, examples, seed, cells, shards):
    """Endless steps, each a list of batches with their real tokens. `cells` in `shards` make one of infeed's."""
    if way in PEERS:
        generator, lengths = torch.Generator().manual_seed(seed), list(map(len, examples))
        grouped = LengthGroupedSampler(ROWS, lengths=lengths, generator=generator)
        sampler = RandomSampler(examples, generator=generator) if way == PEERS[0] else grouped
        loader = DataLoader(
            examples, ROWS, sampler=sampler, collate_fn=lambda rows: (padded(rows), sum(map(len, rows)))
        )
        return ([batch] for _ in itertools.count() for batch in loader)
    policy = infeed.Pack(LENGTH, cells // shards // LENGTH) if "Pack" in way else infeed.Dynamic(cells // shards)
    source = infeed.load(examples)
    loader = infeed.Loader(source, policy, collate=infeed.CausalLM(), shards=shards, seed=seed, to=DEVICE)
    batches = ((item, source.sizes[ids[ids >= 0]].sum()) for _ in itertools.count() for ids, item in loader.with_ids())
    return (list(itertools.islice(batches, shards)) for _ in itertools.count())


class Run:
    """A model with its batches. `seconds` covers making batches, both passes and the optimiser."""

    def __init__(self, steps, seed, options):
        torch.manual_seed(seed)
        sizes = {
            "hidden_size": options.width,
            "intermediate_size": 4 * options.width,
            "num_hidden_layers": options.layers,
        }
        config = LlamaConfig(vocab_size=options.vocabulary, num_attention_heads=max(1, options.width // 64), **sizes)
        self.model, self.steps = LlamaForCausalLM(config).to(DEVICE), steps
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95))
        self.tokens = self.cells = self.seconds = self.memory = 0

    def loss(self, batch):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            return self.model(**batch | {"use_cache": False}).loss

    def step(self, rate):
        start, saved = now(), {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        for batch, tokens in next(self.steps):
            saved.clear()
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                loss = self.loss(batch)
            loss.backward()
            self.tokens, self.cells = self.tokens + tokens, self.cells + batch["input_ids"].numel()
            self.memory = max(self.memory, sum(saved.values()))
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds += now() - start


def in_turns(runs, tokens, rate=lambda run: 0.0):
    """Bring every run to so many tokens, the one that is behind first, so that a slow spell hits all alike."""
    while (run := min(runs.values(), key=lambda run: run.tokens)).tokens < tokens:
        run.step(rate(run))


def compare_speed(examples, tokens, options):
    for way in WAYS:  # The first use of a kernel is slow.
        Run(steps_of(way, examples[:8], 0, LENGTH, 1), 0, options).step(0.0)
    # The peers' memory is that of their longest batch. infeed may use all of it, or less where that is faster.
    ways = {way: (way, ROWS * LENGTH) for way in PEERS}
    for way, rows in [(WAYS[2], ROWS), (WAYS[2], ROWS // 4), (WAYS[2], 1), (WAYS[3], ROWS)]:
        ways[f"{way}, {rows * LENGTH}"] = way, rows * LENGTH
    runs = {name: Run(steps_of(way, examples, 0, cells, 1), 0, options) for name, (way, cells) in ways.items()}
    in_turns(runs, tokens)
    speeds = {name: run.tokens / run.seconds for name, run in runs.items()}
    print(f"Speed on {DEVICE}, by cells a batch. Memory is the most that is saved for one backward pass.")
    for name, run in runs.items():
        ratios = ", ".join(f"{speeds[name] / speeds[peer]:.2f} times {peer}" for peer in PEERS)
        usage = f"fill {run.tokens / run.cells:.2f}, {run.memory / 2**20:5,.0f} MiB"
        print(f"  {name:22} {speeds[name]:8,.0f} tokens/s, {usage}: {ratios}", flush=True)


def learn(examples, held_out, tokens, seed, options, points=5):
    """For each way, the tokens, seconds and held-out loss at some points of a run."""
    shards = round(tokens / options.steps / LENGTH)
    runs = {way: Run(steps_of(way, examples, seed, shards * LENGTH, shards), seed, options) for way in WAYS}
    tests = list(infeed.Loader(held_out, infeed.Pack(LENGTH), collate=infeed.CausalLM(), to=DEVICE))
    counts, curves = [int(batch["num_items_in_batch"]) for batch in tests], {way: [] for way in WAYS}

    def rate(run):
        return 0.6 / options.width * min(1, 0.2 + 10 * run.tokens / tokens) * (1 - run.tokens / tokens)

    for point in range(1, points + 1):
        in_turns(runs, tokens * point / points, rate)
        for way, run in runs.items():
            with torch.no_grad():
                loss = np.average([run.loss(batch).item() for batch in tests], weights=counts)
            curves[way].append((run.tokens, run.seconds, loss))
    return curves


def plot(curves, path):
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for column, (panel, label) in enumerate(zip(panels, ["real tokens", f"seconds on {DEVICE}"], strict=True)):
        for way, seeds in curves.items():
            along, losses = seeds[..., column].mean(axis=0), seeds[..., 2]
            panel.plot(along, losses.mean(axis=0), marker=".", label=way)
            panel.fill_between(along, losses.min(axis=0), losses.max(axis=0), alpha=0.2)
        panel.set_xlabel(label)
        panel.locator_params(axis="x", nbins=5)
    panels[0].set_ylabel("held-out loss (mean and range of seeds)")
    panels[1].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--plot", type=Path, default=Path("build/training.png"))
    for name, default in {"width": 64, "layers": 2, "vocabulary": 1024, "steps": GROUP, "seeds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.set_num_threads(1)
    examples = read(options.data, options.vocabulary)
    held_out, examples = examples[:64], examples[64:]
    tokens = options.steps * ROWS * np.mean(list(map(len, examples)))
    compare_speed(examples, tokens, options)
    if not options.seeds:
        return
    seeds = [learn(examples, held_out, tokens, seed, options) for seed in range(options.seeds)]
    curves = {way: np.array([curves[way] for curves in seeds]) for way in WAYS}
    ends = {way: seeds[:, -1].mean(axis=0) for way, seeds in curves.items()}
    print(f"Held-out loss after {tokens:,.0f} tokens in about {options.steps} steps")
    for way, (_, seconds, loss) in ends.items():
        each = ", ".join(f"{value:.3f}" for value in curves[way][:, -1, 2])
        ratios = "; ".join(
            f"{loss / ends[p][2]:.3f} of the loss of {p} in {seconds / ends[p][1]:.2f} of its time" for p in PEERS
        )
        print(f"  {way:16} {loss:.3f} ({each}): {ratios}")
    plot(curves, options.plot)


if __name__ == "__main__":
    main()
