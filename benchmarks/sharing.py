"""One training step with `attach(trainer)`, against the fastest of the trainer's own settings.

    python benchmarks/sharing.py [DATA_FOLDER] [--only CASE ...] [--layers N]

It trains the pretrained SmolLM2-135M-Instruct on oasst1 and medquad. Without a data folder it needs no network: the
model is made from a config, and the tokens are random, in like lengths and trees. Without TRL, Transformers' Trainer
stands in for SFTTrainer, and with a policy-gradient loss for GRPOTrainer.

Every setting takes the same step, with SGD and without checkpointing, after a short one to warm up. A step is small, so
its examples are taken at even ranks of length. Memory is the process's peak on a CPU, and torch's on a GPU.

On a CPU, TRL's head scores prompts and padding too, which it does not on a GPU. So a gain there can be larger than the
distinct tokens allow. `--without-trl` gives the gains over a peer that has no such handicap in GRPO's update.
"""

import argparse
import gc
import gzip
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

# Otherwise a third of the time on a CPU goes into page faults, and more for those with the larger tensors.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import numpy as np
import tokenizers
import torch
import transformers
from common import memory_figure
from transformers import trainer_pt_utils

from infeed.arrays.prefixes import sort_by_prefix
from infeed.arrays.runs import starts_of
from infeed.integrations.transformers import attach

try:
    import datasets
    from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
except ImportError:
    datasets = None

MODEL, GROUP = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
CHECKPOINTING = (
    "activation" if hasattr(transformers.TrainingArguments, "activation_checkpointing") else "gradient"
) + "_checkpointing"
LONGEST = 512  # Replies are cut to this.
ON_GPU, HAS_TRL = torch.cuda.is_available(), datasets is not None and "--without-trl" not in sys.argv


class Row(NamedTuple):
    prompt: tuple
    reply: tuple


class Corpus(NamedTuple):
    tokenizer: object
    trees: list  # of chats: a row for each reply, whose prompt is the thread that leads to it
    questions: list


def real_corpus(folder):
    def records(name):
        with gzip.open(folder / f"{name}.jsonl.gz", "rt") as file:
            return list(map(json.loads, file))

    def row(prompt, reply):
        prompt, reply = (tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in (prompt, reply))
        return Row(tuple(prompt), (*reply[: LONGEST - 1], tokenizer.eos_token_id))

    tokenizer, trees = transformers.AutoTokenizer.from_pretrained(MODEL), defaultdict(list)
    for *thread, reply in (record["messages"] for record in records("oasst1")):
        prompt = tokenizer.apply_chat_template(thread, tokenize=False, add_generation_prompt=True)
        trees[thread[0]["content"]].append(row(prompt, reply["content"]))
    questions = [row(record["prompt"] + "\n", record["response"]) for record in records("medquad")[::16]]
    return Corpus(tokenizer, list(trees.values()), questions)


def random_corpus(vocabulary):
    def text(median):
        return (*random.integers(2, vocabulary, min(LONGEST - 1, int(random.lognormal(np.log(median), 1)))).tolist(), 1)

    def tree(prompt, turns):
        rows = [Row(prompt, text(125)) for _ in range(2)]
        return rows + (tree(prompt + rows[0].reply + text(20), turns - 1) if turns > 1 else [])

    random, letters = np.random.default_rng(0), {chr(0x20000 + token): token for token in range(vocabulary)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="\U00020000", eos_token="\U00020001"
    )
    trees = [tree(text(40), random.integers(1, 6)) for _ in range(400)]
    return Corpus(tokenizer, trees, [Row(text(12), text(194)) for _ in range(400)])


def typical(items, count, size):
    ordered = sorted(items, key=size)
    return [ordered[(2 * rank + 1) * len(ordered) // (2 * count)] for rank in range(count)]


def tokens_of(rows):
    return sum(len(row.prompt) + len(row.reply) for row in rows)


def chats(corpus):
    return [row for tree in corpus.trees for row in tree]


def groups(corpus, prompts, longest):
    """Real replies, though to other prompts, stand for the rollouts."""
    replies = typical([row.reply for row in chats(corpus)], GROUP * len(prompts), len)
    return [Row(prompt, reply[:longest]) for i, prompt in enumerate(prompts) for reply in replies[i :: len(prompts)]]


def long_prompts(corpus, count, length):
    longest = (max((row.prompt for row in tree), key=len) for tree in corpus.trees)
    return [prompt[:length] for prompt in longest if len(prompt) >= length][:count]


def long_groups(corpus, scale):
    return groups(corpus, long_prompts(corpus, scale, 1024), 128)


def chat_groups(corpus, scale):
    return groups(corpus, typical([row.prompt for row in chats(corpus)], 2 * scale, len), LONGEST)


def siblings(corpus, scale):
    """The two sides of each pair follow one another."""
    by_prompt = defaultdict(list)
    for row in chats(corpus):
        by_prompt[row.prompt].append(row)
    pairs = [rows[:2] for rows in by_prompt.values() if len(rows) > 1]
    return [row for pair in typical(pairs, 4 * scale, tokens_of) for row in pair]


def whole_trees(corpus, scale):
    return [
        row for tree in typical([tree for tree in corpus.trees if len(tree) == 8], scale, tokens_of) for row in tree
    ]


def questions(corpus, scale, system=0):
    (prefix,) = long_prompts(corpus, 1, system)
    return [
        Row(prefix + prompt, reply)
        for prompt, reply in typical(corpus.questions, 8 * scale, lambda row: len(row.reply))
    ]


def labelled(rows):
    return [{"input_ids": [*prompt, *reply], "labels": [-100] * len(prompt) + [*reply]} for prompt, reply in rows]


def reward(reply):
    return sum(reply) % 101 / 101


def sft(model, tokenizer, rows, settings, padding_free=False):
    if not HAS_TRL:
        collator = (
            transformers.DataCollatorWithFlattening()
            if padding_free
            else transformers.DataCollatorForSeq2Seq(tokenizer)
        )
        return transformers.Trainer(model, transformers.TrainingArguments(**settings), collator, labelled(rows))
    args = SFTConfig(**settings, max_length=None, padding_free=padding_free)
    return SFTTrainer(model, args, train_dataset=datasets.Dataset.from_list(labelled(rows)), processing_class=tokenizer)


def dpo(model, tokenizer, rows, settings):
    texts = [[tokenizer.decode(part) for part in row] for row in rows]
    pairs = [
        {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        for (prompt, chosen), (_, rejected) in zip(texts[::2], texts[1::2], strict=True)
    ]
    reference = type(model)(model.config)
    reference.load_state_dict(model.state_dict())
    args, data = DPOConfig(**settings, max_length=None), datasets.Dataset.from_list(pairs)
    return DPOTrainer(model, reference, args, train_dataset=data, processing_class=tokenizer)


class PolicyGradient(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs["labels"]
        kept = labels.shape[1] - int((labels >= 0).any(0).nonzero()[0]) + 1
        logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"], logits_to_keep=kept).logits
        each = torch.nn.functional.cross_entropy(
            logits[:, :-1].flatten(0, 1).float(), labels[:, 1 - kept :].flatten(), reduction="none"
        )
        return (each.view(len(labels), -1).sum(1) * inputs["reward"]).sum() / num_items_in_batch


def grpo(model, tokenizer, rows, settings, generates=False):
    if not HAS_TRL:
        data = [example | {"reward": reward(row.reply)} for example, row in zip(labelled(rows), rows, strict=True)]
        args = transformers.TrainingArguments(**settings, remove_unused_columns=False)
        return PolicyGradient(model, args, transformers.DataCollatorForSeq2Seq(tokenizer), data)

    def recorded(prompts, trainer):
        found = [row for prompt in prompts[::GROUP] for row in rollouts[prompt]]
        return {
            "prompt_ids": [[*row.prompt] for row in found],
            "completion_ids": [[*row.reply] for row in found],
            "logprobs": None,
        }

    def rewards(completion_ids, **_):
        return list(map(reward, completion_ids))

    rollouts = {tokenizer.decode(rows[i].prompt): rows[i : i + GROUP] for i in range(0, len(rows), GROUP)}
    args = GRPOConfig(**settings, num_generations=GROUP, max_completion_length=max(len(row.reply) for row in rows))
    data = datasets.Dataset.from_dict({"prompt": list(rollouts)})
    return GRPOTrainer(
        model, rewards, args, data, processing_class=tokenizer, rollout_func=None if generates else recorded
    )


class Case(NamedTuple):
    title: str
    rows: object
    trainer: object
    rows_in_example: int = 1


CASES = {
    "grpo": Case("GRPO's update, prompts of 1,024, replies of up to 128", long_groups, grpo),
    "grpo-chats": Case("GRPO's update, oasst1's prompts", chat_groups, grpo),
    "dpo": Case("DPO, oasst1's sibling replies", siblings, dpo, 2),
    "trees": Case("SFT, oasst1's whole trees", whole_trees, sft),
    "system": Case("SFT, medquad after a common prompt of 1,000", partial(questions, system=1000), sft),
    "medquad": Case("SFT, medquad", questions, sft),
    "generating": Case(
        "GRPO's whole step with generation, prompts of 1,024", long_groups, partial(grpo, generates=True)
    ),
}


def model_of(options):
    torch.manual_seed(0)
    if options.data:
        layers = {"num_hidden_layers": options.layers} if options.layers else {}
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **layers)
    heads = {"num_attention_heads": options.width // 32, "num_key_value_heads": options.width // 64, "head_dim": 64}
    sizes = {
        "hidden_size": options.width,
        "intermediate_size": 4 * options.width,
        "num_hidden_layers": options.layers or 16,
    }
    config = transformers.LlamaConfig(vocab_size=options.vocabulary, tie_word_embeddings=True, **heads, **sizes)
    with torch.device("cuda" if ON_GPU else "cpu"):
        return transformers.LlamaForCausalLM(config)


class Clock(transformers.TrainerCallback):
    """Times each step from the end of the one before it, so making its batches counts too."""

    def __init__(self):
        self.moments = []

    def on_step_end(self, *_, **__):
        if ON_GPU:
            torch.cuda.synchronize()
        self.moments.append(time.perf_counter() if ON_GPU or torch.get_num_threads() > 1 else time.process_time())

    on_train_begin = on_step_end


class Result(NamedTuple):
    seconds: float
    gigabytes: float
    loss: float
    gradient: float


def measure(options, case, tokenizer, rows, batch, attached, switches):
    """The trainer gets the short examples and then the real ones, and trains on each half in turn."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if HAS_TRL:
        datasets.disable_progress_bars()
    torch.set_num_threads(options.threads)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would spend most of the peers' time on their new shapes.
    short = [Row((2 + i // GROUP, *row.prompt[-3:]), row.reply[-4:]) for i, row in enumerate(rows)]
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            **{"output_dir": folder, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"},
            **{"optim": "sgd", "learning_rate": 1e-4, "logging_steps": 1, "max_steps": 1},
            **{"bf16": ON_GPU, "use_cpu": not ON_GPU, CHECKPOINTING: False},
            "per_device_train_batch_size": batch,
            "gradient_accumulation_steps": len(rows) // case.rows_in_example // batch,
        }
        settings |= {"train_sampling_strategy": "batch_rebalance"} if switches == "batch_rebalance" else {}
        flags = {switches: True} if switches == "padding_free" else {}
        trainer = case.trainer(model_of(options), tokenizer, short + rows, settings, **flags)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer, data, half = (
            attach(trainer) if attached else trainer,
            trainer.train_dataset,
            len(trainer.train_dataset) // 2,
        )
        for first, steps in ((0, 1), (half, options.steps)):
            trainer.train_dataset = (
                data[first : first + half] if not HAS_TRL else data.select(range(first, first + half))
            )
            trainer.args.max_steps = steps
            trainer.pop_callback(Clock)
            trainer.add_callback(clock := Clock())
            trainer.train()
    peak = torch.cuda.max_memory_allocated() if ON_GPU else memory_figure("/proc/self/status", "VmHWM")
    log = trainer.state.log_history[0]
    return Result(min(np.diff(clock.moments)), peak / 1e9, log["loss"], log["grad_norm"])


def measure_alone(*arguments):
    """So that the peak of memory is its own."""
    if ON_GPU:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        return measure(*arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(measure, *arguments).result()


def settings_of(name, options, examples):
    """The batch size, whether infeed is attached, and the trainer's switch."""
    sizes, switches = [size for size in options.batches if examples % size == 0], [None]
    if CASES[name].trainer is sft:  # On the same step, these are at least as fast as plain batches.
        switches = ["batch_rebalance" if hasattr(trainer_pt_utils, "BatchRebalanceSampler") else None, "padding_free"]
    if name == "generating":  # Only with the batches that suit the device, as "grpo" tries them all.
        sizes = sizes[-1:] if ON_GPU else sizes[:1]
    peers = [(size, False, switch) for size in sizes for switch in (switches if size > 1 else [None])]
    # A pass with infeed takes no more memory than the trainer's batch, so the batch must hold what is to be shared.
    ours = {min(examples, max(GROUP, *sizes)), *(sizes[:1] if name == "medquad" else [])}
    return peers + [(size, True, None) for size in sorted(ours)]


def compare(name, options, corpus):
    """Prints the settings' figures. Returns a row of the table, and whether all took the same step."""
    case = CASES[name]
    rows = case.rows(corpus, options.scale)
    sequences = [row.prompt + row.reply for row in rows]
    distinct = sort_by_prefix(np.concatenate(sequences), starts_of(np.array(list(map(len, sequences))))).distinct
    print(f"\n{case.title}: {len(rows)} sequences, {tokens_of(rows):,} tokens, {distinct:,} distinct", flush=True)
    results = {False: {}, True: {}}
    for batch, attached, switch in settings_of(name, options, len(rows) // case.rows_in_example):
        label = ", ".join(filter(None, [f"batches of {batch}", switch, attached and "attach"]))
        found = results[attached][label] = measure_alone(options, case, corpus.tokenizer, rows, batch, attached, switch)
        print(
            "  {:32}{:8.2f} s{:6.1f} GB  loss {:9.6f}, gradient {:.6f}".format(label, *found),
            flush=True,
        )
    (label, peer), (_, ours) = (min(side.items(), key=lambda item: item[1].seconds) for side in results.values())
    gain, allowed, tolerance = peer.seconds / ours.seconds, tokens_of(rows) / distinct, 3e-2 if ON_GPU else 1e-3
    same = name == "generating" or all(
        np.allclose(one[2:], peer[2:], tolerance, tolerance / 10) for one in results[True].values()
    )
    figures = f"{gain:.2f} | {allowed:.2f} | {gain / allowed:.2f} | {peer.gigabytes:.1f} | {ours.gigabytes:.1f}"
    return f"| {case.title} | {label} | {peer.seconds:.2f} | {ours.seconds:.2f} | {figures} |", same


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    possible = [name for name in CASES if HAS_TRL or name not in ("dpo", "generating")]
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", choices=possible, default=possible)
    parser.add_argument("--layers", type=int, help="to keep of the model")
    parser.add_argument("--width", type=int, default=1024, help="of a model that is made from a config")
    parser.add_argument("--vocabulary", type=int, default=49_152, help="of that model")
    parser.add_argument("--without-trl", action="store_true", help="as if it were not installed")
    parser.add_argument("--scale", type=int, default=4 if ON_GPU else 1, help="multiplies the examples of a step")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16] if ON_GPU else [1, 2], help="of the peers")
    parser.add_argument("--steps", type=int, default=3 if ON_GPU else 1, help="of which the fastest counts")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="with 1, CPU time is measured")
    options = parser.parse_args()
    os.environ.update(TRL_EXPERIMENTAL_SILENCE="1", TOKENIZERS_PARALLELISM="false")
    corpus = real_corpus(options.data) if options.data else random_corpus(options.vocabulary)
    lines = {name: compare(name, options, corpus) for name in options.only}
    print("\n| Work | Fastest peer | Its seconds | Ours | Gain | Tokens allow | Share of that | Its GB | Ours |")
    print("|-" * 9 + "|", *(line for line, _ in lines.values()), sep="\n")
    if differing := [name for name, (_, same) in lines.items() if not same]:
        sys.exit(f"The loss or the gradient differs in: {', '.join(differing)}")


if __name__ == "__main__":
    main()
