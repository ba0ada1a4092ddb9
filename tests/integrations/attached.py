"""Trainers of many kinds, each run with and without `attach`. As a script: one rank of two."""

import json
import sys
import warnings
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import peft
import tokenizers
import torch
import transformers
import trl
from integrations.tiny import model_of, texts, weights_of

import infeed
from infeed.integrations.transformers import UnvouchedLoss, attach

BUDGET = 40
TIMES = ("runtime", "per_second", "flos", "preparation_time")


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def table(**columns):
    """21 examples, which leave a last step and a last batch that are not full."""
    rows = [{name: make(example["input_ids"].tolist()) for name, make in columns.items()} for example in texts(21)]
    return datasets.Dataset.from_list(rows)


def words(ids):
    return "".join(f" w{3 + n % 60}" for n in ids) + " "


def pairs():
    return table(
        prompt=lambda ids: words(ids[:2]), chosen=lambda ids: words(ids[3:]), rejected=lambda ids: words(ids[::3])
    )


def settings(folder, kind=transformers.TrainingArguments, **options):
    steps = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    plain = {"optim": "sgd", "learning_rate": 0.1, "bf16": False, "activation_checkpointing": False, "logging_steps": 1}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    return kind(str(folder), **steps | plain | quiet | options)


def scorer(labels):
    config = model_of("llama").config
    config.num_labels = labels
    return transformers.LlamaForSequenceClassification(config)


def bert(head):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return head(transformers.BertConfig(vocab_size=64, initializer_range=0.5, **dropout, **sizes))


def causal(folder, kind=transformers.Trainer, stream=False, **options):
    # Some examples have no target, and a pass may hold only those.
    data = table(input_ids=list, labels=lambda ids: ids if len(ids) < 17 else [-100] * len(ids), unused=len)
    args = settings(folder, include_num_input_tokens_seen="non_padding", **options)
    data = data.to_iterable_dataset() if stream else data
    return kind(model_of("llama"), args, transformers.DataCollatorForSeq2Seq(tokenizer()), data)


def classifier(folder, **options):
    data, model = (
        table(input_ids=list, label=lambda ids: len(ids) % 2),
        bert(transformers.BertForSequenceClassification),
    )
    return transformers.Trainer(model, settings(folder, **options), None, data.to_list(), processing_class=tokenizer())


def tagger(folder, **options):
    data, model = (
        table(input_ids=list, labels=lambda ids: [n % 2 for n in ids]),
        bert(transformers.BertForTokenClassification),
    )
    collator = transformers.DataCollatorForTokenClassification(tokenizer())
    return transformers.Trainer(model, settings(folder, **options), collator, data)


def translator(folder, **options):
    generating = {"predict_with_generate": True, "generation_max_length": 5, "eval_strategy": "epoch"}
    args = settings(folder, transformers.Seq2SeqTrainingArguments, **generating | options)
    data, collator = (
        table(input_ids=list, labels=lambda ids: ids[::2]),
        transformers.DataCollatorForSeq2Seq(tokenizer()),
    )
    metrics = {"compute_metrics": lambda found: {"generated": int(found.predictions.sum())}}
    return transformers.Seq2SeqTrainer(model_of("t5"), args, collator, data, data, **metrics)


def sft(folder, lora=False, **options):
    data = table(prompt=lambda ids: words(ids[:2]), completion=lambda ids: words(ids[2:]))
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM") if lora else None
    args = settings(folder, trl.SFTConfig, **options)
    return trl.SFTTrainer(model_of("llama"), args, train_dataset=data, processing_class=tokenizer(), peft_config=config)


def dpo(folder, **options):
    args = settings(folder, trl.DPOConfig, **options)
    return trl.DPOTrainer(
        model_of("llama"), model_of("gpt2"), args, train_dataset=pairs(), processing_class=tokenizer()
    )


def reward(folder, **options):
    args = settings(folder, trl.RewardConfig, **options)
    return trl.RewardTrainer(scorer(1), args, train_dataset=pairs(), processing_class=tokenizer())


ONE_BATCH = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
CASES = {
    "causal": causal,
    "causal, each process by its own count": partial(causal, average_tokens_across_devices=False),
    "causal, smoothed": partial(causal, label_smoothing_factor=0.1),
    "causal, streamed": partial(causal, stream=True, max_steps=3, accelerator_config={"dispatch_batches": False}),
    "classifier": classifier,
    "tagger": tagger,
    "translator": translator,
    "sft": partial(sft, **ONE_BATCH),
    "sft, accumulating, lora": partial(sft, lora=True),
    "dpo": partial(dpo, **ONE_BATCH),
    "dpo, accumulating": dpo,
    "reward": partial(reward, **ONE_BATCH),
    "reward, accumulating": reward,
}
RESUMED = ["classifier", "sft", "dpo, accumulating"]


def outcome(trainer, resume=None):
    shapes = []

    def note(model, args, inputs):
        if torch.is_grad_enabled():
            shapes.append(inputs["input_ids"].shape)

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(resume and str(resume))
    logs = [{key: value for key, value in log.items() if not key.endswith(TIMES)} for log in trainer.state.log_history]
    return {"weights": weights_of(trainer.model), "logs": logs, "shapes": np.array(shapes).tolist()}


def compared(name, folder):
    def attached(**options):
        with warnings.catch_warnings(action="error", category=UnvouchedLoss):
            return attach(CASES[name](folder, **options), infeed.Dynamic(BUDGET))

    saving = {"save_strategy": "steps", "save_steps": 1} if name in RESUMED else {}
    found = {"plain": outcome(CASES[name](folder, **saving)), "attached": outcome(attached())}
    return found | ({"resumed": outcome(attached(), folder / "checkpoint-1")} if saving else {})


if __name__ == "__main__":
    print(json.dumps({name: compared(name, Path(sys.argv[1], name)) for name in CASES}))
