"""`attach` changes the passes of a trainer's steps, and nothing that it learns or logs."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from integrations import attached
from integrations.attached import BUDGET, CASES, causal, outcome, settings
from integrations.tiny import RATE, clips, loader_of, model_of, recogniser, trained_plainly, weights_of
from launch import launch

import infeed
from infeed.integrations.transformers import UnvouchedLoss, attach

# TRL takes these over each of a step's batches, whose examples `attach` mixes.
BY_BATCH = {"entropy", "mean_token_accuracy", "logits/chosen", "logits/rejected", "min_reward", "max_reward"}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(attached.__file__, 2, tmp_path_factory.mktemp("checkpoints"))


def assert_same_training(found, expected, but=()):
    np.testing.assert_allclose(found["weights"], expected["weights"], atol=1e-5)
    for ours, theirs in zip(found["logs"], expected["logs"], strict=True):
        assert ours.keys() == theirs.keys()
        assert ours == pytest.approx(theirs | {key: ours[key] for key in but if key in ours}, rel=1e-4, abs=1e-5)


def assert_only_passes_differ(name, runs):
    plain, found = runs["plain"], runs["attached"]
    assert_same_training(found, plain, BY_BATCH if "accumulating" in name else ())
    assert max(map(np.prod, found["shapes"])) <= BUDGET < max(map(np.prod, plain["shapes"]))
    assert sum(map(np.prod, found["shapes"])) < sum(map(np.prod, plain["shapes"]))
    if "resumed" in runs:
        assert_same_training(runs["resumed"], plain, {*BY_BATCH, "num_tokens", "train_loss"})


@pytest.mark.parametrize("name", CASES)
def test_one_process_has_the_same_weights_losses_and_metrics_from_fewer_cells(name, tmp_path):
    assert_only_passes_differ(name, attached.compared(name, tmp_path))


@pytest.mark.parametrize("name", CASES)
def test_so_have_two_processes(name, ranks):
    for rank in ranks:
        assert_only_passes_differ(name, rank[name])


def test_the_trainer_keeps_its_class_and_arguments(tmp_path):
    trainer = causal(tmp_path)
    before = trainer.args.to_dict()
    assert type(attach(trainer, infeed.Dynamic(BUDGET))) is transformers.Trainer
    trainer.train()
    assert trainer.args.to_dict() == before
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].shape[0] == 3


def test_an_example_over_the_budget_is_trained_on_alone(tmp_path):
    with pytest.warns(UserWarning, match="pass of their own"):
        found = outcome(attach(causal(tmp_path), infeed.Dynamic(12)))
    assert_same_training(found, outcome(causal(tmp_path)))
    assert {rows for rows, length in found["shapes"] if rows * length > 12} == {1}


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_ctc_keeps_its_loss(reduction, tmp_path):
    def collate(examples):
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_value=-100)
        batch = {key: pad([torch.tensor(example[key]) for example in examples]) for key in examples[0]}
        return batch | {"attention_mask": (batch["input_values"] != -100).long()}

    kinds = ("hidden", "activation", "attention", "final")
    steady = {f"{kind}_dropout": 0.0 for kind in kinds} | {"layerdrop": 0.0, "apply_spec_augment": False}
    plain, trainer = (
        transformers.Trainer(recogniser(ctc_loss_reduction=reduction, **steady), settings(tmp_path), collate, clips())
        for _ in range(2)
    )
    assert attach(trainer, infeed.Dynamic(400)).train().training_loss == pytest.approx(
        plain.train().training_loss, 1e-4
    )


def test_pack_takes_a_collator_that_joins_examples_and_attends_by_segment(tmp_path):
    trainer = attach(attached.sft(tmp_path, padding_free=True, max_length=None), infeed.Pack(BUDGET))
    found = outcome(trainer)
    assert_same_training(found, outcome(attached.sft(tmp_path)), BY_BATCH)
    assert all(rows == 1 and length <= BUDGET for rows, length in found["shapes"])
    assert trainer.model.config._attn_implementation == "infeed"
    with pytest.raises(ValueError, match="collator pads"):
        attach(causal(tmp_path), infeed.Pack(BUDGET)).train()


@pytest.mark.parametrize("make", [causal, attached.sft])
def test_an_attached_loader_teaches_what_separate_examples_do_and_resumes(make, tmp_path):
    plain = {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0, "save_strategy": "steps"}
    for resume in (None, tmp_path / "checkpoint-2"):
        trainer = make(tmp_path, **plain, gradient_accumulation_steps=1, save_steps=2)
        found = outcome(attach(trainer, loader_of()), resume)
        np.testing.assert_allclose(found["weights"], weights_of(trained_plainly()), atol=2e-4)


class Logging(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return 2 * super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)


def test_a_loss_of_ones_own_is_kept_with_a_warning(tmp_path):
    with pytest.warns(UnvouchedLoss, match="Logging has its own compute_loss"):
        trainer = attach(causal(tmp_path, Logging), infeed.Dynamic(BUDGET))
    assert_same_training(outcome(trainer), outcome(causal(tmp_path, Logging)))


def test_what_depends_on_batch_mates_is_refused_or_warned_of(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=sizes, vision_config=sizes))
    experts = transformers.MixtralConfig(**sizes, num_key_value_heads=1, vocab_size=8, output_router_logits=True)
    kto = attached.dpo(tmp_path)
    kto.__class__ = attached.trl.KTOTrainer  # whose loss has a baseline from the rest of the batch
    normalising = model_of("llama")
    normalising.model.norm = torch.nn.BatchNorm1d(16)
    for expectation, trainer in [
        (pytest.raises(ValueError, match='"aot" depends on which'), attached.dpo(tmp_path, loss_type=["aot"])),
        (pytest.raises(ValueError, match="KTOTrainer makes its own batches, or has a loss"), kto),
        (pytest.raises(ValueError, match="contrastive loss of CLIPModel"), clip),
        (pytest.warns(UnvouchedLoss, match="auxiliary loss"), transformers.MixtralForCausalLM(experts)),
        (pytest.warns(UnvouchedLoss, match="normalises over each batch"), normalising),
        (pytest.warns(UnvouchedLoss, match="Linear is not one of"), torch.nn.Linear(1, 1)),
    ]:
        if isinstance(trainer, torch.nn.Module):
            trainer = transformers.Trainer(trainer, settings(tmp_path))
        with expectation:
            attach(trainer, infeed.Dynamic(BUDGET))


def test_requests_that_cannot_be_met_are_refused(tmp_path):
    class OwnBatches(transformers.Trainer):
        def get_train_dataloader(self):
            return [{"input_ids": torch.ones(1, 2, dtype=int)}]

    for error, message, batches in [
        (TypeError, "a policy such as", 8192),
        (ValueError, "Use Dynamic", infeed.Buckets(BUDGET)),
        (ValueError, "cuts examples", infeed.Dynamic(BUDGET, oversize="truncate")),
        (ValueError, "would change the steps", infeed.Dynamic(BUDGET, oversize="drop")),
        (ValueError, "Give the Loader shards=2", loader_of()),
    ]:
        with pytest.raises(error, match=message):
            attach(causal(tmp_path), batches)
    with pytest.raises(ValueError, match="already"):
        attach(attach(causal(tmp_path), infeed.Dynamic(BUDGET)), infeed.Fixed(2))
    for batches in (infeed.Dynamic(BUDGET), loader_of(2)):
        with pytest.raises(TypeError, match="OwnBatches makes its"):
            attach(causal(tmp_path, OwnBatches), batches).train()
