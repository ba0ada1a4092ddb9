"""The same training through each trainer. As a script: one rank of two, which prints what it saw."""

import json
import sys
from functools import partial
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from integrations.tiny import RATE, loader_of, model_of, texts, watched, weights_of
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import infeed
from infeed.integrations.accelerate import attach
from infeed.integrations.lightning import DataModule
from infeed.integrations.torch import BatchSampler
from infeed.integrations.transformers import Trainer, step_loss

PER_STEP = 10
by_examples = partial(loader_of, None, per_step=PER_STEP)


def arguments(folder, **options):
    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    return transformers.TrainingArguments(folder, **plain | quiet | {"num_train_epochs": 2} | options)


def through_trainer(folder, resume=None, loader=loader_of, **options):
    model, args = model_of("llama"), arguments(folder, **options)
    seen = watched(model)
    trainer = Trainer(model, args, train_dataset=loader(), eval_dataset=loader_of(None, infeed.Dynamic(40)))
    trainer.train(resume and str(resume))
    loss, predicted = trainer.evaluate()["eval_loss"], trainer.predict(loader_of(16, infeed.Fixed(2)))
    result = {"seen": seen, "weights": weights_of(model), "loss": loss, "steps": trainer.state.global_step}
    result["curve"] = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    labels = [row[row != -100].tolist() for row in predicted.label_ids]
    return result | {"labels": labels, "logits": predicted.predictions[:, 0, 0].tolist()}


def through_accelerate(folder, resume=False, loader=loader_of, by_step=False):
    accelerator, model = accelerate.Accelerator(cpu=True), model_of("llama")
    seen, loader = watched(model), attach(accelerator, loader(to=accelerator.device))
    wrapped, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE), loader)
    if resume:
        accelerator.load_state(folder)
    steps = 0
    while loader.epoch < 2:
        for batch in (batch for step in loader.steps() for batch in step) if by_step else loader:
            with accelerator.accumulate(wrapped):
                accelerator.backward(step_loss(wrapped, batch) * loader.settings.shards)
                optimizer.step()
                optimizer.zero_grad()
            steps += accelerator.sync_gradients
            if steps == 1 and accelerator.sync_gradients and not resume:
                accelerator.save_state(folder)
    return {"seen": seen, "weights": weights_of(model)}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.validated = model_of("llama"), []

    def training_step(self, batch):
        return self.model(**batch).loss * self.trainer.world_size * self.trainer.accumulate_grad_batches

    def on_validation_epoch_start(self):
        self.validated = []

    def validation_step(self, batch):
        self.validated += (batch["input_ids"][:, 0] - 1).tolist()

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0  # which makes the loaders before the loops are restored
        return torch.optim.SGD(self.parameters(), RATE)


def lightning_trainer(processes, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet["strategy"] = "ddp" if processes > 1 else "auto"
    return lightning.Trainer(
        accelerator="cpu",
        devices=processes,
        plugins=[LightningEnvironment()],
        **quiet | {"max_epochs": 2, "enable_checkpointing": "callbacks" in options} | options,
    )


class AfterValidation(ModelCheckpoint):
    """Lightning tells checkpoint callbacks apart by their class and period."""


def through_lightning(folder, processes, resume=None, loader=loader_of):
    module, saving = Module(), {"save_top_k": -1, "auto_insert_metric_name": False}
    callbacks = [
        ModelCheckpoint(folder, "step-{step}", every_n_train_steps=1, **saving),
        ModelCheckpoint(folder, "epoch-{epoch}", save_on_train_epoch_end=True, **saving),
        AfterValidation(folder, "validated-{epoch}", save_on_train_epoch_end=False, **saving),
    ]
    seen, data = watched(module.model), DataModule(loader, val=lambda: loader_of(None, infeed.Fixed(4)))
    lightning_trainer(processes, callbacks=callbacks).fit(module, data, ckpt_path=resume)
    return {"seen": seen, "weights": weights_of(module), "validated": module.validated}


def uncounted(shards):
    """The gradient of each step, added up over the processes, when none knows another's targets."""
    model, gradients = model_of("llama"), []
    for collate in (infeed.CausalLM(), infeed.CausalLM(count=False)):
        loader = infeed.Loader(texts(), infeed.Pack(40), collate=collate, shards=shards, to="torch")
        for step in loader.steps():
            model.zero_grad()
            for batch in step:
                step_loss(model, batch).backward()
            torch.distributed.all_reduce(gradient := model.lm_head.weight.grad)
            gradients.append(gradient[:8].ravel().tolist())
    return gradients


def sampled(**options):
    sampler = BatchSampler(infeed.load(texts()), infeed.Fixed(3), **options)
    return DataLoader(range(len(texts())), batch_sampler=sampler, collate_fn=list)


def error_of(function):
    try:
        function()
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)


class Divided(Module):
    """By tensor parallelism or by FSDP2, as the strategy's mesh says."""

    def configure_model(self):
        tensor, data = self.device_mesh["tensor_parallel"], self.device_mesh["data_parallel"]
        halves = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        if data.size() > 1:
            fully_shard(self.model, mesh=data)
        for layer in self.model.model.layers if tensor.size() > 1 else ():
            parallelize_module(layer.mlp, tensor, halves)

    def training_step(self, batch):
        return self.model(**batch).loss * self.device_mesh["data_parallel"].size()

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        return torch.optim.SGD(self.parameters(), RATE, foreach=False)


def divided(tensor, group="data_parallel"):
    strategy, module = ModelParallelStrategy(2 // tensor, tensor), Divided()
    data = DataModule(
        lambda: loader_of(infeed.Shards(group=strategy.device_mesh[group].get_group()), per_step=PER_STEP)
    )
    lightning_trainer(2, strategy=strategy, limit_val_batches=0).fit(module, data)
    return {"weights": weights_of(module)}


class Collector(Module):
    def training_step(self, ids):
        self.validated += ids
        return sum(weight.sum() for weight in self.parameters()) * 0


def main(folder):
    found = {"trainer": through_trainer(folder / "trainer", save_strategy="steps", save_steps=1)}
    found["static graph"] = through_trainer(folder, ddp_static_graph=True)
    found["accelerate"] = through_accelerate(folder / "accelerate")
    saving = {"save_strategy": "steps", "save_steps": 1}
    found["trainer by examples"] = through_trainer(folder / "trainer by examples", loader=by_examples, **saving)
    found["accelerate by examples"] = through_accelerate(folder / "accelerate by examples", loader=by_examples)
    accelerator, everything = accelerate.Accelerator(cpu=True), infeed.Shards(2, rank=0, world_size=1)
    plain, dealt, module = sampled(), accelerator.prepare(sampled(shards=everything)), Collector()
    errors = {
        "prepared twice": error_of(lambda: accelerator.prepare(sampled())),
        "uneven": error_of(lambda: accelerator.prepare(sampled(shards=infeed.Shards(3, rank=0, world_size=1)))),
        "unsharded": error_of(lambda: attach(accelerator, loader_of(everything))),
        "other seeds": error_of(lambda: attach(accelerator, loader_of(seed=accelerator.process_index))),
        "unsharded trainer": error_of(lambda: through_trainer(folder, loader=lambda: loader_of(everything))),
    }
    found |= {f"uncounted {shards}": uncounted(shards) for shards in (2, 4)}
    found["lightning"] = through_lightning(folder / "lightning", 2)
    found["lightning by examples"] = through_lightning(folder / "lightning by examples", 2, loader=by_examples)
    found |= {"tensor parallelism by examples": divided(2), "FSDP2 by examples": divided(1)}
    errors["tensor-parallel group"] = error_of(lambda: divided(2, "tensor_parallel"))
    lightning_trainer(2, use_distributed_sampler=False).fit(module, sampled())
    errors["injected"] = error_of(lambda: lightning_trainer(2).fit(Collector(), sampled()))
    for name, batches in [("sampler", plain), ("sampler dealt by accelerate", dealt)]:
        found[name] = {"seen": [i for _ in range(2) for batch in batches for i in batch]}
    found["sampler in lightning"] = {"seen": module.validated}
    print(json.dumps(found | {"errors": errors}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    torch.distributed.destroy_process_group()
