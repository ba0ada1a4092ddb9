"""Trainers of many kinds, each run with and without `attach`. As a script: one rank of two."""

import gc
import json
import sys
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
from transformers.pytorch_utils import Conv1D

import infeed
from infeed.integrations.transformers import attach
from infeed.integrations.transformers.models import unwrapped

BUDGET = 72
SYSTEM = list(range(40, 52))  # what every text starts with
TIMES = ("runtime", "per_second", "_time")
COUNTS = ("tokens_computed", "tokens_saved")


def tokenizer(side="right"):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1", padding_side=side
    )


def table(**columns):
    """17 examples, which leave a last batch that is not full."""
    rows = [{name: make(example["input_ids"].tolist()) for name, make in columns.items()} for example in texts(17)]
    return datasets.Dataset.from_list(rows)


def words(ids):
    return "".join(f" w{3 + n % 60}" for n in ids) + " "


def prompt(ids):
    return words(SYSTEM + ids[:2])


def pairs():
    return table(prompt=prompt, chosen=lambda ids: words(ids[3:]), rejected=lambda ids: words(ids[::3]))


def settings(folder, kind=transformers.TrainingArguments, **options):
    steps = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    plain = {"optim": "sgd", "learning_rate": 0.1, "bf16": False, "logging_steps": 1}
    plain["activation_checkpointing" if hasattr(kind, "activation_checkpointing") else "gradient_checkpointing"] = False
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    return kind(str(folder), **steps | plain | quiet | options)


def other_model():
    model = model_of("llama")
    model.lm_head.weight.data.mul_(0.5)
    return model


def scorer(labels):
    config = model_of("llama").config
    config.num_labels = labels
    return transformers.LlamaForSequenceClassification(config)


def bert(head):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return head(transformers.BertConfig(vocab_size=64, initializer_range=0.5, **dropout, **sizes))


def causal(folder, kind=transformers.Trainer, stream=False, model=None, side="right", **options):
    # Some examples have no target, and a pass may hold only those.
    def labels(ids):
        return SYSTEM + ids if len(ids) < 17 else [-100] * len(SYSTEM + ids)

    data = table(input_ids=lambda ids: SYSTEM + ids, labels=labels, unused=len)
    args = settings(folder, include_num_input_tokens_seen="non_padding", **options)
    data = data.to_iterable_dataset() if stream else data
    return kind(model or model_of("llama"), args, transformers.DataCollatorForSeq2Seq(tokenizer(side)), data)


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
    data = table(prompt=prompt, completion=lambda ids: words(ids[2:]))
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM") if lora else None
    args = settings(folder, trl.SFTConfig, **options)
    return trl.SFTTrainer(model_of("llama"), args, train_dataset=data, processing_class=tokenizer(), peft_config=config)


def dpo(folder, **options):
    args = settings(folder, trl.DPOConfig, **options)
    return trl.DPOTrainer(model_of("llama"), other_model(), args, train_dataset=pairs(), processing_class=tokenizer())


def reward(folder, **options):
    args = settings(folder, trl.RewardConfig, **options)
    return trl.RewardTrainer(scorer(1), args, train_dataset=pairs(), processing_class=tokenizer())


def kto(folder, **options):
    data = table(prompt=prompt, completion=lambda ids: words(ids[2:]), label=lambda ids: len(ids) % 2 == 0)
    args = settings(folder, trl.KTOConfig, **options)
    return trl.KTOTrainer(model_of("llama"), other_model(), args, train_dataset=data, processing_class=tokenizer())


def talkative(model):
    """It ends its replies after a few tokens, so that they differ in length."""
    model.lm_head.weight.data[1] *= 3
    model.generation_config.eos_token_id = 1
    return model


def rollouts(folder, kind=trl.GRPOTrainer, config=trl.GRPOConfig, **options):
    """Each step has two prompts with four rollouts each, which the trainer shuffles over its batches."""
    steps = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 2}
    args = settings(folder, config, **steps | {"num_generations": 4, "max_completion_length": 6} | options)
    data, model = table(prompt=lambda ids: words(ids + SYSTEM)), talkative(model_of("llama"))
    return kind(model, scorer(1), args, data, None, tokenizer("left"), tokenizer())


def with_reference(make, folder, **options):
    """TRL loads the reference from where the model came from."""
    trainer = make(folder, beta=0.0, **options)
    trainer.beta, trainer.ref_model = 0.1, other_model().eval()
    trl.trainer.utils.add_fused_lm_head(trainer.ref_model)
    return trainer


def distillation(folder, **options):
    steps = {"per_device_train_batch_size": 4, "max_steps": 2}
    args = settings(folder, trl.DistillationConfig, max_completion_length=6, **steps | options)
    data, student = table(prompt=prompt), talkative(model_of("llama"))
    return trl.DistillationTrainer(student, other_model(), args, data, processing_class=tokenizer("left"))


class WeighsClasses(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:]
        logits = model(**inputs).logits[:, :-1]
        return torch.nn.functional.cross_entropy(logits.mT, labels, torch.arange(1.0, 65))


class ReadsPadding(transformers.Trainer):
    """It learns from a teacher in every cell, as those do who forget the mask."""

    def __init__(self, *args):
        super().__init__(*args)
        self.teacher = other_model()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        inputs.pop("labels")
        with torch.no_grad():
            wanted = self.teacher(**inputs).logits
        loss = (model(**inputs).logits - wanted).square().mean()
        return (loss, {}) if return_outputs else loss


unmasked = partial(causal, kind=ReadsPadding)
ONE_BATCH = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
# The trainers whose steps are regrouped for their prefixes, those that only a policy divides, and those left alone.
SHARING = {
    "causal": causal,
    "causal, each process by its own count": partial(causal, average_tokens_across_devices=False),
    "causal, streamed": partial(causal, stream=True, max_steps=2, accelerator_config={"dispatch_batches": False}),
    "sft, lora": partial(sft, lora=True),
    "sft, padding-free": partial(sft, padding_free=True, max_length=None, gradient_accumulation_steps=6),
    "dpo": dpo,
    "reward": reward,
    "grpo": partial(with_reference, rollouts),
    "rloo": partial(with_reference, partial(rollouts, kind=trl.RLOOTrainer, config=trl.RLOOConfig)),
    "distillation": distillation,
}
DIVIDED = {
    "causal, smoothed": partial(causal, label_smoothing_factor=0.1),
    "classifier": partial(classifier, **ONE_BATCH),
    "tagger": partial(tagger, **ONE_BATCH),
    "translator": partial(translator, **ONE_BATCH),
    "sft, one batch": partial(sft, **ONE_BATCH),
    "dpo, one batch": partial(dpo, **ONE_BATCH),
    "reward, one batch": partial(reward, **ONE_BATCH),
    "grpo, one batch": partial(rollouts, per_device_train_batch_size=8, gradient_accumulation_steps=1),
}
ALONE = {"kto": kto, "class weights": partial(causal, kind=WeighsClasses), "unmasked": unmasked}
CASES = SHARING | DIVIDED | ALONE
DISPATCHING = {"accelerator_config": {"dispatch_batches": True, "split_batches": True}, "dataloader_drop_last": True}
WRAPPED = {
    "dispatched": partial(causal, per_device_train_batch_size=8, **DISPATCHING),
    "static graph": partial(causal, ddp_static_graph=True, **ONE_BATCH),
}
ON_TWO = [*SHARING, *ALONE, "translator", "grpo, one batch", *WRAPPED]
RESUMED = ["sft, lora", "dpo", "reward", "kto", "grpo", "rloo", "distillation"]


def outcome(trainer, resume=None):
    """`shapes` are those of the batches that the model is trained on, and `tokens` those that its first layer gets."""
    shapes, tokens, inner = [], [], unwrapped(trainer.model).base_model

    def note_batch(model, args, inputs):
        if torch.is_grad_enabled():
            shapes.append(inputs["input_ids"].shape)

    def note_tokens(layer, args):
        if torch.is_grad_enabled():
            tokens.append(args[0].shape[:-1].numel())

    called = inner if isinstance(trainer, trl.DistillationTrainer) else trainer.model
    called.register_forward_pre_hook(note_batch, with_kwargs=True, prepend=True)
    next(one for one in inner.modules() if isinstance(one, torch.nn.Linear | Conv1D)).register_forward_pre_hook(
        note_tokens
    )
    trainer.train(resume and str(resume))
    logs = [{key: value for key, value in log.items() if not key.endswith(TIMES)} for log in trainer.state.log_history]
    counts = [[log.pop(name) for name in COUNTS] for log in logs if COUNTS[0] in log]
    found = {"weights": weights_of(trainer.model), "logs": logs, "counts": counts, "tokens": tokens}
    return found | {"shapes": np.array(shapes).tolist()}


def compared(name, folder, bounds=True):
    make = (CASES | WRAPPED)[name]
    saving = {"save_strategy": "steps", "save_steps": 1} if name in RESUMED else {}
    found = {"plain": outcome(make(folder, **saving))}
    if name == "static graph":
        found["left alone"] = outcome(attach(make(folder), infeed.Dynamic(BUDGET)))
    elif name not in DIVIDED:
        found["attached"] = outcome(attach(make(folder)))
    if name in DIVIDED or (bounds and name in SHARING):
        found["bounded"] = outcome(attach(make(folder), infeed.Dynamic(BUDGET)))
    if saving:
        found["resumed"] = outcome(attach(make(folder)), folder / "checkpoint-1")
    return found


if __name__ == "__main__":
    gc.freeze()  # Each `train` collects garbage, which would go through all that has been imported.
    print(json.dumps({name: compared(name, Path(sys.argv[1], name), bounds=name == "causal") for name in ON_TWO}))
    torch.distributed.destroy_process_group()
