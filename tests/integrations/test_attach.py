"""`attach` changes what a trainer computes, and nothing that it learns or logs."""

import gc
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from integrations import attached
from integrations.attached import ALONE, BUDGET, CASES, ON_TWO, SHARING, causal, outcome, rollouts, settings
from integrations.tiny import RATE, clips, loader_of, model_of, recogniser, trained_plainly, weights_of
from launch import launch

import infeed
from infeed.integrations.transformers import attach
from infeed.integrations.transformers.attaching.sums import Sum, known_sum

# TRL takes these over each of a step's batches, whose examples `attach` mixes.
BY_BATCH = {"entropy", "kl", "mean_token_accuracy", "logits/chosen", "logits/rejected", "min_reward", "max_reward"}
BY_BATCH |= {f"clip_ratio/{name}" for name in ("low_mean", "high_mean", "region_mean", "low_min", "high_max")}


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each `train` collects garbage, which would go through all that has been imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(attached.__file__, 2, tmp_path_factory.mktemp("checkpoints"))


def assert_same_training(found, expected, but=()):
    np.testing.assert_allclose(found["weights"], expected["weights"], atol=1e-5)
    for ours, theirs in zip(found["logs"], expected["logs"], strict=True):
        assert ours.keys() == theirs.keys()
        assert ours == pytest.approx(theirs | {key: ours[key] for key in but if key in ours}, rel=1e-4, abs=1e-5)


def assert_only_the_work_differs(name, runs):
    plain, but = runs["plain"], BY_BATCH if name in SHARING else ()
    for way in runs.keys() - {"plain", "resumed"}:
        assert_same_training(runs[way], plain, but)
        assert sum(runs[way]["tokens"]) < sum(plain["tokens"]) or name == "unmasked"
    if "attached" in runs:
        assert max(runs["attached"]["tokens"]) <= max(plain["tokens"])
        assert (runs["attached"]["shapes"][-len(plain["shapes"]) :] == plain["shapes"]) == (name in ALONE)
    if "bounded" in runs:
        assert max(map(np.prod, runs["bounded"]["shapes"])) <= BUDGET < max(map(np.prod, plain["shapes"]))
    if "resumed" in runs:
        assert_same_training(runs["resumed"], plain, {*but, "num_tokens", "train_loss"})


def assert_same_with(make, policy=None, but=()):
    plain, found = outcome(make()), outcome(trainer := attach(make(), policy))
    assert_same_training(found, plain, but)
    return plain, found, trainer


@pytest.mark.parametrize("name", CASES)
def test_one_process_has_the_same_weights_losses_and_metrics_from_fewer_tokens(name, tmp_path):
    assert_only_the_work_differs(name, attached.compared(name, tmp_path))


@pytest.mark.parametrize("name", ON_TWO)
def test_so_have_two_processes(name, ranks):
    for rank in ranks:
        assert_only_the_work_differs(name, rank[name])


def test_the_logs_count_what_all_processes_computed_and_saved(ranks):
    for way in ("attached", "bounded"):
        computed, cells = (sum(sum(rank["causal"][run]["tokens"]) for rank in ranks) for run in (way, "plain"))
        assert ranks[0]["causal"][way]["counts"][-1] == [computed, cells - computed]


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 2},
        {"loss_type": "dr_grpo", "steps_per_generation": 4, "mask_truncated_completions": True},
        {"loss_type": "cispo", "steps_per_generation": 1},
        {"loss_type": "bnpo"},
        {"loss_type": "sapo", "steps_per_generation": 3, "max_steps": 3},
        {"loss_type": "luspo"},
        {"loss_type": "vespo"},
    ],
    ids=lambda options: options["loss_type"],
)
def test_each_loss_of_grpo_keeps_its_updates_however_often_it_generates(options, tmp_path):
    but = {*BY_BATCH, "cispo_clip_ratio"}
    _, found, _ = assert_same_with(partial(rollouts, tmp_path, **options), infeed.Dynamic(BUDGET), but)
    assert max(map(np.prod, found["shapes"])) <= BUDGET


def test_a_prompt_is_computed_once_for_all_its_rollouts_also_by_the_reference(tmp_path):
    trainer, scored = attach(attached.with_reference(rollouts, tmp_path, max_steps=1)), []
    trainer.ref_model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: scored.append(args[0].shape[1]))
    found, prefixes = outcome(trainer), set()
    for batch in trainer.infeed.batches:
        ids, real = (torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask"))
        rows = [row[mask.bool()].tolist() for row, mask in zip(ids, real, strict=True)]
        prefixes |= {tuple(row[: n + 1]) for row in rows for n in range(len(row))}
    assert sum(found["tokens"]) == sum(scored) == len(prefixes)


def test_a_tree_bounds_the_distinct_tokens_of_a_pass(tmp_path):
    _, found, _ = assert_same_with(partial(attached.dpo, tmp_path), infeed.Tree(60), BY_BATCH)
    assert max(found["tokens"]) <= 60 < max(map(np.prod, found["shapes"]))


@pytest.mark.parametrize("policy", [None, infeed.Dynamic(BUDGET)])
@pytest.mark.parametrize("kind", ["gpt2", "bloom"])
def test_padding_on_the_left_keeps_its_effect_on_positions_and_labels(kind, policy, tmp_path):
    def make():
        model = model_of(kind)
        if kind == "gpt2":
            model.transformer.wpe = torch.nn.Embedding(40, 16)
        return causal(tmp_path, model=model, side="left")

    plain, found, _ = assert_same_with(make, policy)
    assert sum(found["tokens"]) <= sum(plain["tokens"])


def test_a_model_that_is_not_compacted_gets_no_more_padding_and_has_it_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("infeed.integrations.transformers.attaching.trainer_models.compact", lambda model: model)
    make = partial(causal, tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=8)
    plain, found, _ = assert_same_with(make, infeed.Dynamic(4096))
    assert sum(found["tokens"]) == sum(plain["tokens"])
    for policy in (infeed.Pack(BUDGET), infeed.Tree(BUDGET)):
        assert max(outcome(attach(causal(tmp_path), policy))["tokens"]) <= BUDGET


def test_the_trainer_keeps_its_class_arguments_and_data_and_shows_each_steps_batches(tmp_path):
    drawn, seen = [], []

    class Watching(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, train_dataloader, **_):
            drawn.extend(batch["input_ids"].tolist() for batch in train_dataloader)

        def on_step_end(self, args, state, control, **_):
            seen.extend(batch["input_ids"].tolist() for batch in trainer.infeed.batches)

    trainer = causal(tmp_path, train_sampling_strategy="sequential")
    trainer.add_callback(Watching)
    before = trainer.args.to_dict()
    assert type(attach(trainer, infeed.Dynamic(BUDGET))) is transformers.Trainer
    trainer.train()
    assert trainer.args.to_dict() == before
    assert seen == drawn != []


def test_a_model_from_model_init_is_compacted_and_so_is_evaluation(tmp_path):
    plain, trainer = causal(tmp_path), attach(causal(tmp_path))
    trainer.model_init = partial(model_of, "llama")
    loss = trainer.train().metrics
    assert loss["train_loss"] == pytest.approx(plain.train().training_loss, 1e-5)
    assert loss["tokens_saved"] > loss["tokens_computed"] / 2
    rows = []
    trainer.model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    expected = plain.evaluate(plain.train_dataset)["eval_loss"]
    assert trainer.evaluate(plain.train_dataset)["eval_loss"] == pytest.approx(expected, 1e-5)
    assert set(rows) == {1}


def test_an_example_over_the_budget_is_trained_on_alone(tmp_path):
    _, found, _ = assert_same_with(partial(causal, tmp_path), infeed.Dynamic(24))
    assert {rows for rows, length in found["shapes"] if rows * length > 24} == {1}


def test_the_budget_counts_every_choice(tmp_path):
    data = [{"input_ids": [[3 + n, 5 + choice] * 4 for choice in range(4)], "labels": n % 4} for n in range(12)]

    def make():
        return transformers.Trainer(attached.bert(transformers.BertForMultipleChoice), settings(tmp_path), None, data)

    _, found, _ = assert_same_with(make, infeed.Dynamic(64))
    assert max(map(np.prod, found["shapes"])) == 64


def test_neftune_adds_as_much_noise(tmp_path):
    def noise(trainer):
        seen = []
        trainer.model.get_input_embeddings().weight.data.zero_()
        trainer.model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        trainer.train()
        return max(float(states.detach().abs().max()) for states in seen)

    make = partial(causal, tmp_path, neftune_noise_alpha=5, max_steps=1, **attached.ONE_BATCH)
    assert noise(attach(make(), infeed.Dynamic(40))) == pytest.approx(noise(make()), rel=0.02)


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


def test_pack_takes_a_collator_that_joins_examples_or_one_that_pads(tmp_path):
    joining = partial(attached.sft, tmp_path, padding_free=True, max_length=None)
    _, found, _ = assert_same_with(joining, infeed.Pack(BUDGET), BY_BATCH)
    assert all(rows == 1 and length <= BUDGET for rows, length in found["shapes"])
    _, found, _ = assert_same_with(partial(causal, tmp_path), infeed.Pack(BUDGET))
    assert max(found["tokens"]) <= BUDGET


@pytest.mark.parametrize("make", [causal, attached.sft])
def test_an_attached_loader_teaches_what_separate_examples_do_and_resumes(make, tmp_path):
    plain = {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0, "save_strategy": "steps"}
    for resume in (None, tmp_path / "checkpoint-2"):
        trainer = make(tmp_path, **plain, gradient_accumulation_steps=1, num_train_epochs=2, save_steps=2)
        found = outcome(attach(trainer, loader_of()), resume)
        np.testing.assert_allclose(found["weights"], weights_of(trained_plainly()), atol=2e-4)


def test_a_loss_that_reads_padding_is_also_the_same_in_an_evaluation_before_training(tmp_path):
    plain, trainer = attached.unmasked(tmp_path), attach(attached.unmasked(tmp_path))
    expected = plain.evaluate(plain.train_dataset)["eval_loss"]
    assert trainer.evaluate(plain.train_dataset)["eval_loss"] == pytest.approx(expected, 1e-5)


def test_an_optimiser_that_steps_in_backward_keeps_its_batches(tmp_path, caplog):
    def step(weight):
        weight.data -= 0.01 * weight.grad.tanh()
        weight.grad = None

    def make(kind=transformers.Trainer):
        trainer = causal(tmp_path, kind, **attached.ONE_BATCH, max_grad_norm=0)
        for weight in trainer.model.parameters():
            weight.register_post_accumulate_grad_hook(step)
        return trainer

    plain, found, _ = assert_same_with(make, infeed.Dynamic(BUDGET))
    assert found["shapes"] == plain["shapes"]
    assert caplog.text.count("Dynamic(72) does not apply") == 1
    assert_same_with(partial(make, attached.ReadsPadding))
    trainer = make()
    trainer.args.gradient_accumulation_steps = 1
    with pytest.raises(ValueError, match="steps in each backward pass"):
        attach(trainer, loader_of(1, infeed.Dynamic(40), per_step=16)).train()


def test_a_batch_with_a_field_of_unknown_meaning_stays_as_it_is(tmp_path):
    def make():
        trainer = causal(tmp_path)
        collate = trainer.data_collator
        trainer.data_collator = lambda examples: collate(examples) | {"weights": torch.ones(len(examples))}
        return trainer

    plain, found, trainer = assert_same_with(make, infeed.Dynamic(BUDGET))
    assert found["shapes"] == plain["shapes"]
    assert "fields" in trainer.infeed.reason


def test_only_losses_that_are_known_to_be_sums_are_regrouped(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    text = sizes | {"num_key_value_heads": 1, "vocab_size": 8}
    audio = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 8}
    normalising, replaced, scoring, lacking = (
        model_of("llama"),
        model_of("llama"),
        model_of("llama"),
        rollouts(tmp_path),
    )
    normalising.model.norm = torch.nn.BatchNorm1d(16)
    replaced.forward = lambda **inputs: None
    scoring.loss_function = lambda **inputs: None
    del lacking._step
    penalising = peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9)

    class Logging(transformers.Trainer):
        def log(self, logs, *args):
            super().log(logs | {"more": 1}, *args)

        def evaluate(self, *args, **kwargs):
            return super().evaluate(*args, **kwargs) | {"more": 1}

    class Own(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            return super().forward(**inputs)

    for reason, trainer in [
        ("DPOTrainer, as it is set", attached.dpo(tmp_path, loss_type=["sigmoid", "aot"])),
        ("GRPOTrainer, as it is set", rollouts(tmp_path, top_entropy_quantile=0.5)),
        ("GRPOTrainer, as it is set", rollouts(tmp_path, entropy_coef=0.1)),
        ("this version of GRPOTrainer", lacking),
        ("CLIPModel", transformers.CLIPModel(transformers.CLIPConfig(text_config=sizes, vision_config=sizes))),
        ("BertForQuestionAnswering", attached.bert(transformers.BertForQuestionAnswering)),
        ("auxiliary", transformers.MixtralForCausalLM(transformers.MixtralConfig(**text, output_router_logits=True))),
        (
            "Qwen2Audio",  # It shifts its labels itself.
            transformers.Qwen2AudioForConditionalGeneration(
                transformers.Qwen2AudioConfig(audio_config=audio, text_config=text | {"model_type": "qwen2"})
            ),
        ),
        ("normalise over the batch", normalising),
        ("has been replaced", replaced),
        ("LlamaForCausalLM, as it is set", scoring),
        ("AdaLoraConfig", peft.get_peft_model(model_of("llama"), penalising)),
        ("Own is not one of", Own(replaced.config)),
        ("Linear is not one of", torch.nn.Linear(1, 1)),
    ]:
        if isinstance(trainer, torch.nn.Module):
            trainer = transformers.Trainer(trainer, settings(tmp_path))
        assert reason in known_sum(attach(trainer))
    later = attach(causal(tmp_path, Logging))
    assert isinstance(known_sum(later), Sum)
    later.compute_loss = partial(later.compute_loss)
    assert "own compute_loss" in known_sum(later)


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
        attach(attach(causal(tmp_path)), infeed.Fixed(2))
    with pytest.raises(TypeError, match="OwnBatches makes its"):
        attach(causal(tmp_path, OwnBatches), loader_of(2)).train()
    with pytest.raises(ValueError, match="DPOTrainer needs batches of its own"):
        attach(attached.dpo(tmp_path), loader_of(2))
