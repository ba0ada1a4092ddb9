"""Training a small Llama on medquad with infeed's batches, random padded ones, and Transformers' length grouping.

    python benchmarks/training.py [DATA_FOLDER] [--plot docs/training.png] [--only steps batches attach]

steps:   plain padded batches, and the very same steps arranged by `per_step`. Their loss curves are plotted.
batches: real tokens a second at about 4,096 tokens a batch, wherever the examples come from.
attach:  Transformers' Trainer with and without the line `attach(trainer)`. sharing.py has the stronger peers.

Uses a GPU if there is one, else one CPU thread. The default sizes are for the CPU; on a GPU try
--width 512 --layers 8 --vocabulary 32768 --steps 200. Without a data folder the tokens are random, in like lengths.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import LengthGroupedSampler

import infeed
from infeed.integrations.transformers import attach

LENGTH, ROWS, CELLS = 2048, 16, 4096  # Examples are cut to LENGTH. ROWS of them hold a little over CELLS tokens.
GROUP = 50  # batches that LengthGroupedSampler sorts together. A run covers a whole group, so it sees all lengths.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def now():
    if DEVICE == "cpu":
        return time.process_time()  # which counts the loader's thread, and not other programs
    torch.cuda.synchronize()
    return time.perf_counter()


def read(folder, vocabulary):
    """The examples, shuffled. Tokens are numbered by frequency, and the rarest share one number."""
    if folder is None:
        random = np.random.default_rng(0)
        lengths = random.lognormal(5.3, 0.9, 16_000).clip(2, LENGTH).astype(int)
        return [np.minimum(random.zipf(1.2, length), vocabulary - 1) for length in lengths]
    source = infeed.load(folder / "medquad.jsonl.gz", tokenizer="openai-community/gpt2")
    examples = [source[i]["input_ids"][:LENGTH] for i in np.random.default_rng(0).permutation(len(source))]
    ranks = np.argsort(np.argsort(-np.bincount(np.concatenate(examples)), kind="stable"))
    return [np.minimum(ranks[ids], vocabulary - 1) for ids in examples]


def llama(options, attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"hidden_size": options.width, "intermediate_size": 4 * options.width, "num_hidden_layers": options.layers}
    heads = max(1, options.width // 64)
    config = transformers.LlamaConfig(vocab_size=options.vocabulary, num_attention_heads=heads, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(DEVICE)


def padded(examples):
    labels = pad_sequence(list(map(torch.from_numpy, examples)), batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def peer_steps(examples, **sampling):
    for batch in DataLoader(examples, collate_fn=padded, **sampling):
        yield [{key: tensor.to(DEVICE) for key, tensor in batch.items()}]


def our_steps(examples, policy, **options):
    return infeed.Loader(examples, policy, collate=infeed.CausalLM(), to=DEVICE, **options).steps()


class Run:
    """A model with its steps. `seconds` covers making batches, both passes and the optimiser."""

    def __init__(self, steps, options, attention="sdpa"):
        self.model, self.steps, self.curve = llama(options, attention), steps, []
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.2 / options.width, betas=(0.9, 0.95))
        self.targets = self.cells = self.seconds = 0

    def step(self):
        start, total = now(), 0
        for batch in (batches := next(self.steps)):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = self.model(**batch | {"use_cache": False}).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds += now() - start
        self.curve.append((self.seconds, float(total)))
        self.targets += sum(int((batch["labels"][:, 1:] >= 0).sum()) for batch in batches)
        self.cells += sum(batch["labels"].numel() for batch in batches)


def report(title, runs, peers):
    speeds = {name: run.targets / run.seconds for name, run in runs.items()}
    print(f"\n{title}, on {DEVICE}")
    for name, run in runs.items():
        ratios = ", ".join(f"{speeds[name] / speeds[peer]:.2f} times {peer}" for peer in peers)
        print(f"  {name:32} {speeds[name]:8,.0f} tokens/s, fill {run.targets / run.cells:.2f}: {ratios}", flush=True)


def same_steps(examples, options):
    plan = infeed.plan(list(map(len, examples)), infeed.Pack(CELLS), per_step=ROWS)
    drawn = [[int(i) for shard in step for i in shard.ids[shard.ids >= 0]] for step in plan[: options.steps]]
    runs = {"plain padded": Run(peer_steps(examples, batch_sampler=drawn), options)}
    for policy, attention in ((infeed.Dynamic(LENGTH), "sdpa"), (infeed.Pack(LENGTH), "infeed")):
        runs[f"per_step={ROWS}, {policy}"] = Run(our_steps(examples, policy, per_step=ROWS), options, attention)
    for _, run in itertools.product(drawn, runs.values()):  # in turns, so that a slow spell hits all alike
        run.step()
    report(f"The same {len(drawn)} steps of {ROWS} random examples", runs, ["plain padded"])
    curves = np.array([run.curve for run in runs.values()])
    print(f"  Losses differ by at most {np.abs(curves[1:, :, 1] - curves[0, :, 1]).max():.1e}.")
    figure, panel = plt.subplots(figsize=(7, 3.4), layout="constrained")
    for name, curve in zip(runs, curves, strict=True):
        panel.plot(*curve.T, marker=".", label=name)
    panel.set(xlabel=f"seconds on {DEVICE}", ylabel="training loss of each step", xlim=0)
    panel.legend()
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=100)


def same_tokens(examples, options):
    lengths, generator = list(map(len, examples)), torch.Generator().manual_seed(0)
    grouped = LengthGroupedSampler(ROWS, lengths=lengths, generator=generator)
    # Each run takes all of the examples that make the sampler's first group.
    group = [examples[i] for i in itertools.islice(grouped, GROUP * ROWS)]
    runs = {
        "length grouping": Run(peer_steps(group, batch_size=ROWS), options),
        f"Dynamic({CELLS})": Run(our_steps(group, infeed.Dynamic(CELLS)), options),
        f"Pack({CELLS}), dense": Run(our_steps(group, infeed.Pack(CELLS)), options),
        f"Pack({CELLS}), by segment": Run(our_steps(group, infeed.Pack(CELLS)), options, "infeed"),
    }
    # Dense rows all take equally long, so a quarter of them will do.
    goals = {run: (sum(map(len, group)) - len(group)) / (4 if "dense" in name else 1) for name, run in runs.items()}
    while (run := min(goals, key=lambda run: run.targets / goals[run])).targets < goals[run]:
        run.step()
    report(f"About {CELLS:,} tokens a batch", runs, list(runs)[:3])


def one_line(examples, options):
    steps, seconds, losses = max(1, options.steps // 4), [], []
    for attached in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "remove_unused_columns": False}
            batches = {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": 2, "max_steps": steps}
            device = {"bf16": True} if DEVICE == "cuda" else {"use_cpu": True}
            args = transformers.TrainingArguments(folder, learning_rate=1e-3, **batches, **quiet, **device)
            trainer = transformers.Trainer(llama(options), args, padded, examples)
            trainer.remove_callback(transformers.PrinterCallback)
            start = now()
            losses.append((attach(trainer) if attached else trainer).train().training_loss)
            seconds.append(now() - start)
    print(f"\nTransformers' Trainer, {steps} steps of 2 batches of {ROWS}, on {DEVICE}")
    print(f"  attach(trainer): {seconds[0] / seconds[1]:.2f} times as fast ({seconds[1]:.1f} s)")
    print(f"  Mean loss {losses[1]:.6f}, and {losses[0]:.6f} without it.")


PARTS = {"steps": same_steps, "batches": same_tokens, "attach": one_line}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--plot", type=Path, default=Path("build/training.png"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    for name, default in {"width": 64, "layers": 2, "vocabulary": 1024, "steps": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would spend most of the peers' time on their new shapes.
    examples = read(options.data, options.vocabulary)
    for policy, attention in ((infeed.Dynamic(LENGTH), "sdpa"), (infeed.Pack(LENGTH), "infeed")):
        for per_step in (None, ROWS):  # The first use of a kernel is slow.
            Run(our_steps(examples[: 2 * ROWS], policy, per_step=per_step), options, attention).step()
    for part in options.only:
        PARTS[part](examples, options)


if __name__ == "__main__":
    main()
