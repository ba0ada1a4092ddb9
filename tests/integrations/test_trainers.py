"""Each trainer on two real processes, against plain training on one example at a time."""

import csv
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from integrations import runs
from integrations.tiny import (
    EXAMPLES,
    clips,
    ids_of,
    loader_of,
    mean_loss,
    model_of,
    recogniser,
    texts,
    trained_on_padded_batches,
    trained_plainly,
    watched,
    weights_of,
)
from launch import launch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import SingleDeviceStrategy

import infeed
from infeed.integrations.accelerate import attach
from infeed.integrations.lightning import DataModule
from infeed.integrations.torch import BatchSampler
from infeed.integrations.transformers import Trainer

EVERY = list(range(EXAMPLES))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def ranks(folder):
    return launch(runs.__file__, 2, folder)


@pytest.fixture(scope="module")
def reference():
    return trained_plainly()


def assert_same_weights(run, reference):
    np.testing.assert_allclose(run["weights"], weights_of(reference), atol=2e-4)


def left_after(steps):
    """The ids that two epochs have left after so many steps."""
    plans = [infeed.plan(infeed.load(texts()).sizes, infeed.Pack(40), shards=4, epoch=epoch) for epoch in (0, 1)]
    return Counter(i for step in [*plans[0], *plans[1]][steps:] for i in ids_of(step))


def test_the_last_step_of_these_runs_has_a_shard_of_filler():
    plan = loader_of().plan
    assert (len(plan), (plan[-1][-1].ids < 0).all()) == (3, True)


@pytest.mark.parametrize(
    "name", ["trainer", "accelerate", "lightning", "sampler", "sampler dealt by accelerate", "sampler in lightning"]
)
def test_two_ranks_see_the_data_once_an_epoch_and_epochs_differ(ranks, name):
    one, other = (rank[name]["seen"] for rank in ranks)
    cut = next(n for n in range(EXAMPLES) if sorted(one[:n] + other[: EXAMPLES - n]) == EVERY)
    assert sorted(one[cut:] + other[EXAMPLES - cut :]) == EVERY
    assert one[:cut] != one[cut:]


@pytest.mark.parametrize("name", ["trainer", "static graph", "accelerate", "lightning"])
def test_two_processes_by_two_accumulations_learn_what_separate_examples_teach(ranks, reference, name):
    for rank in ranks:
        assert_same_weights(rank[name], reference)


def test_one_process_by_four_accumulations_learns_the_same(reference, tmp_path):
    assert_same_weights(runs.through_trainer(tmp_path), reference)
    assert_same_weights(runs.through_accelerate(tmp_path), reference)
    assert_same_weights(runs.through_lightning(tmp_path, 1), reference)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("prepared twice", "sharded twice"),
        ("uneven", "sharded twice"),
        ("unsharded", "lost or repeated"),
        ("unsharded trainer", "lost or repeated"),
        ("other seeds", "seed is 0 on rank 0 but 1"),
        ("tensor-parallel group", "data-parallel group"),
        ("injected", "use_distributed_sampler=False"),
    ],
)
def test_sharding_twice_or_not_at_all_raises_at_set_up(ranks, case, message):
    assert all(message in rank["errors"][case] for rank in ranks)


def test_evaluation_is_the_mean_over_all_targets_and_predictions_are_in_source_order(ranks, reference):
    data = texts()
    with torch.no_grad():
        logits = [reference(torch.tensor(example["input_ids"])[None]).logits[0, 0, 0] for example in data]
        loss = mean_loss(reference, data).item()
    for rank in ranks:
        assert rank["trainer"]["loss"] == pytest.approx(loss, rel=1e-4)
        assert rank["trainer"]["labels"] == [example["labels"][example["labels"] >= 0].tolist() for example in data]
        np.testing.assert_allclose(rank["trainer"]["logits"], logits, atol=2e-3)


def test_lightning_validates_on_all_examples_after_its_sanity_check(ranks):
    assert sorted(i for rank in ranks for i in rank["lightning"]["validated"] if i >= 0) == EVERY


@pytest.mark.parametrize("steps", [1, 3, 4, 6])
def test_the_trainer_resumes_on_another_world_size(ranks, folder, reference, tmp_path, steps):
    run = runs.through_trainer(tmp_path, folder / "trainer" / f"checkpoint-{steps}")
    assert (Counter(run["seen"]), run["steps"]) == (left_after(steps), 6)
    assert_same_weights(run, reference)


def test_accelerate_resumes_on_another_world_size(ranks, folder, reference):
    run = runs.through_accelerate(folder / "accelerate", resume=True)
    assert Counter(run["seen"]) == left_after(1)
    assert_same_weights(run, reference)


LIGHTNING = [("step-1", 1), ("step-3", 3), ("step-5", 5), ("epoch-0", 3), ("validated-0", 3)]


@pytest.mark.parametrize(("name", "steps"), LIGHTNING)
def test_lightning_resumes_on_another_world_size(ranks, folder, reference, tmp_path, name, steps):
    run = runs.through_lightning(tmp_path, 1, folder / "lightning" / f"{name}.ckpt")
    assert Counter(run["seen"]) == left_after(steps)
    assert_same_weights(run, reference)


@pytest.mark.parametrize("loader", [partial(loader_of, 1, infeed.Pack(20)), partial(loader_of, 2, infeed.Pack(200))])
def test_a_resumed_run_with_other_steps_still_sees_the_rest_once(ranks, folder, tmp_path, loader):
    for name, steps in LIGHTNING:
        run = runs.through_lightning(tmp_path / name, 1, folder / "lightning" / f"{name}.ckpt", loader)
        assert Counter(run["seen"]) == left_after(steps), name
    for steps in (1, 3, 5):
        run = runs.through_trainer(tmp_path, folder / "trainer" / f"checkpoint-{steps}", loader)
        assert Counter(run["seen"]) == left_after(steps)
    assert runs.through_trainer(tmp_path, folder / "trainer" / "checkpoint-2", loader, max_steps=9)["steps"] == 9


@pytest.fixture(scope="module")
def padded():
    return trained_on_padded_batches(runs.PER_STEP)


def test_per_step_has_the_loss_curve_of_plain_padded_batches_on_one_and_two_processes(ranks, padded, tmp_path):
    assert len({len(step) for step in runs.by_examples().plan}) > 1
    dynamic = partial(loader_of, 2, infeed.Dynamic(40), per_step=runs.PER_STEP)
    alone = [runs.through_trainer(tmp_path, loader=runs.by_examples, gradient_accumulation_steps=n) for n in (1, 5)]
    for run in [*alone, runs.through_trainer(tmp_path, loader=dynamic), *(one["trainer by examples"] for one in ranks)]:
        assert run["curve"] == pytest.approx(padded[1], rel=1e-4)
        assert_same_weights(run, padded[0])


@pytest.mark.parametrize("name", ["accelerate", "lightning", "tensor parallelism", "FSDP2"])
def test_per_step_teaches_two_processes_what_plain_padded_batches_do(ranks, padded, name):
    for rank in ranks:
        assert_same_weights(rank[f"{name} by examples"], padded[0])


@pytest.mark.parametrize("shards", [1, 2])
def test_per_step_resumes_on_one_process_in_each_trainer(ranks, folder, padded, tmp_path, shards):
    loader = partial(loader_of, shards, per_step=runs.PER_STEP)
    for run in (
        runs.through_trainer(tmp_path, folder / "trainer by examples" / "checkpoint-2", loader),
        runs.through_accelerate(folder / "accelerate by examples", True, loader),
        runs.through_accelerate(tmp_path, False, loader, by_step=True),
        runs.through_lightning(tmp_path, 1, folder / "lightning by examples" / "step-2.ckpt", loader),
    ):
        assert_same_weights(run, padded[0])


def test_each_trainer_takes_a_mixture_whose_epochs_differ_in_length(tmp_path):
    def loader(**options):
        parts = {"some": infeed.load(texts()[:9]), "others": infeed.load(texts()[9:])}
        mixture = infeed.mix(parts, {"some": 0.5, "others": 0.5}, total=100, by="tokens")
        return infeed.Loader(mixture, infeed.Pack(20), collate=infeed.CausalLM(), seed=5, **options)

    model, plain, lengths = model_of("llama"), loader(to="torch"), []
    expected = watched(model)
    for _ in range(2):
        lengths.append(len(plain))
        for batch in plain:
            model(**batch)
    assert lengths[0] < lengths[1]
    assert runs.through_accelerate(tmp_path, loader=loader)["seen"] == expected
    assert runs.through_lightning(tmp_path, 1, loader=loader)["seen"] == expected
    assert runs.through_trainer(tmp_path, loader=loader, max_steps=sum(lengths))["seen"] == expected
    assert runs.through_trainer(tmp_path, loader=loader, save_strategy="steps", save_steps=2)["seen"] == expected
    for resume in (None, tmp_path / "checkpoint-2", tmp_path / f"checkpoint-{lengths[0] // 2 * 2 + 2}"):
        run = runs.through_trainer(tmp_path / "again", resume, loader, num_train_epochs=1.9)
        assert run["steps"] == lengths[0] + np.ceil(0.9 * lengths[1])


@pytest.mark.parametrize("shards", [2, 4])
def test_ranks_that_do_not_count_each_others_targets_get_the_same_gradient(ranks, shards):
    counted, reduced = np.split(np.array(ranks[0][f"uncounted {shards}"]), 2)
    assert np.abs(counted).max() > 1e-3
    np.testing.assert_allclose(reduced, counted, atol=1e-6)


def test_the_trainers_log_the_loaders_stats_with_each_sources_share(tmp_path):
    def loader():
        mixture = infeed.mix({"some": infeed.load(texts()[:9]), "others": infeed.load(texts()[9:])})
        return infeed.Loader(mixture, infeed.Pack(40), collate=infeed.CausalLM(), shards=2)

    trainer = Trainer(model_of("llama"), runs.arguments(tmp_path, num_train_epochs=1), train_dataset=loader())
    trainer.train()
    logs, logger = [log for log in trainer.state.log_history if "loss" in log], CSVLogger(tmp_path)
    runs.lightning_trainer(1, logger=logger, log_every_n_steps=1, max_epochs=1).fit(runs.Module(), DataModule(loader))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]
    tokens = infeed.load(texts()).sizes
    assert [row["step"] + 1 for row in rows] == [log["step"] for log in logs]
    for last in (logs[-1], rows[-1]):
        assert last["infeed/tokens"] == tokens.sum()
        assert last["infeed/share/some"] == pytest.approx(tokens[:9].sum() / tokens.sum())
        assert last.keys() >= {"infeed/fill", "infeed/seconds_waited", "infeed/bytes_fetched"}


class RestoresLate(SingleDeviceStrategy):
    restore_checkpoint_after_setup = True  # as the strategies that shard a model do


def test_lightning_resumes_when_the_state_arrives_after_the_loader_is_made(ranks, folder, reference):
    module = runs.Module()
    seen, trainer = watched(module.model), runs.lightning_trainer(1, strategy=RestoresLate(), limit_val_batches=0)
    trainer.fit(module, DataModule(loader_of), ckpt_path=folder / "lightning" / "step-1.ckpt")
    assert Counter(seen) == left_after(1)
    assert_same_weights({"weights": weights_of(module)}, reference)


def test_deepspeed_must_be_set_to_accumulate_as_the_loader_does(tmp_path, monkeypatch):
    """It is not installed, so each framework gets only the sign by which it knows that DeepSpeed is on."""

    class AccumulatesItself(SingleDeviceStrategy):
        handles_gradient_accumulation = True

    def with_trainer(loader, steps):
        trainer = transformers.Trainer(model_of("llama"), runs.arguments(tmp_path, gradient_accumulation_steps=steps))
        trainer.is_deepspeed_enabled = True
        infeed.integrations.transformers.attach(trainer, loader())

    def with_accelerate(loader, steps):
        accelerator = runs.accelerate.Accelerator(cpu=True)
        with monkeypatch.context() as patch:
            patch.setattr(type(accelerator.state), "deepspeed_plugin", SimpleNamespace(get_value=lambda name: steps))
            attach(accelerator, loader())

    def with_lightning(loader, steps):
        options = {"strategy": AccumulatesItself(), "accumulate_grad_batches": steps, "limit_val_batches": 0}
        runs.lightning_trainer(1, max_steps=1, **options).fit(runs.Module(), DataModule(loader))

    for start in (with_trainer, with_accelerate, with_lightning):
        start(loader_of, 4)
        with pytest.raises(ValueError, match=r"DeepSpeed is set to accumulate 1 .* to 4"):
            start(loader_of, 1)
        with pytest.raises(ValueError, match="per_step varies"):
            start(runs.by_examples, 1)


def test_the_trainer_takes_a_stream_and_resumes_it(tmp_path):
    def loader():
        source = infeed.stream(lambda: iter(texts()), window=16)
        return infeed.Loader(source, infeed.Pack(40), collate=infeed.CausalLM(), shards=2)

    whole = runs.through_trainer(tmp_path, None, loader, max_steps=9, save_strategy="steps", save_steps=3)
    rest = runs.through_trainer(tmp_path, tmp_path / "checkpoint-3", loader, max_steps=9)
    assert sorted(whole["seen"][:EXAMPLES]) == EVERY
    assert (rest["steps"], rest["weights"]) == (9, whole["weights"])


def classifier():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=64, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    return transformers.BertForSequenceClassification(config)


@pytest.mark.parametrize(
    ("make", "collate", "labels"),
    [(partial(model_of, "t5"), infeed.Seq2Seq(), lambda ids: ids[::2]), (classifier, None, lambda ids: ids[0] % 2)],
)
def test_models_that_ignore_the_count_learn_the_steps_mean_without_filler(tmp_path, make, collate, labels):
    data = [{"input_ids": example["input_ids"], "labels": labels(example["input_ids"])} for example in texts(5)]
    source = infeed.load(data, dims={"labels": ["labels"]} if collate else None)
    model, plain = make(), make()
    for shards in (2, 8):
        loader = infeed.Loader(source, infeed.Fixed(4), collate=collate, shards=shards)
        trainer = Trainer(model, runs.arguments(tmp_path, num_train_epochs=1), train_dataset=loader)
        plain.zero_grad()
        (loss := mean_loss(plain, data)).backward()
        torch.optim.SGD(plain.parameters(), runs.RATE).step()
        assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-4)
        assert_same_weights({"weights": weights_of(model)}, plain)


def test_a_loss_function_of_ones_own_is_weighed_too(reference, tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch

    def metrics(found):
        return {"targets": (found.label_ids != -100).sum()}

    model, args = model_of("llama"), runs.arguments(tmp_path)
    trainer = Trainer(model, args, train_dataset=loader_of(), compute_loss_func=loss, compute_metrics=metrics)
    trainer.train()
    assert_same_weights({"weights": weights_of(model)}, reference)
    assert trainer.evaluate(loader_of())["eval_targets"] == sum((example["labels"] >= 0).sum() for example in texts())


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_the_trainer_gives_ctc_its_loss_without_filler(tmp_path, reduction):
    model, data = recogniser(ctc_loss_reduction=reduction), clips()
    losses = [model(**{key: torch.tensor(value)[None] for key, value in one.items()}).loss.item() for one in data]
    expected = np.mean(losses) if reduction == "mean" else sum(losses) / sum(len(one["labels"]) for one in data)
    for shards in (2, 8):
        loader = infeed.Loader(data, infeed.Fixed(3), collate=infeed.Seq2Seq(), shards=shards)
        found = Trainer(model, runs.arguments(tmp_path)).evaluate(loader)["eval_loss"]
        assert found == pytest.approx(expected, rel=1e-4)


def test_the_trainer_refuses_what_would_train_wrongly(tmp_path):
    def train(kind, loader, resume=None, **options):
        Trainer(model_of(kind), runs.arguments(tmp_path, **options), train_dataset=loader).train(resume)

    with pytest.raises(ValueError, match="BloomForCausalLM attends across"):
        train("bloom", loader_of())
    with pytest.raises(ValueError, match="packed Arrays would leak"):
        train("llama", infeed.Loader(texts(), infeed.Pack(40)))
    with pytest.raises(ValueError, match="Give the Loader shards=3"):
        train("llama", loader_of(), gradient_accumulation_steps=3)
    with pytest.raises(TypeError, match=r"must be an infeed\.Loader"):
        train("llama", texts())
    train("llama", loader_of(), max_steps=1, save_strategy="steps", save_steps=1)
    (tmp_path / "checkpoint-1" / "infeed_state.json").unlink()
    with pytest.raises(FileNotFoundError, match="ignore_data_skip=True"):
        train("llama", loader_of(), True)
    train("llama", loader_of(), True, ignore_data_skip=True)


def test_accelerate_does_not_save_inside_a_step(tmp_path):
    accelerator = runs.accelerate.Accelerator(cpu=True)
    next(iter(attach(accelerator, loader_of())))
    with pytest.raises(RuntimeError, match="inside a step"):
        accelerator.save_state(tmp_path)


def test_lightning_takes_functions_since_its_processes_start_later():
    with pytest.raises(TypeError, match="lambda"):
        DataModule(loader_of())


@pytest.mark.parametrize("policy", [infeed.Fixed(9), infeed.Buckets(24, shapes=3), infeed.Pack(40)], ids=repr)
def test_a_batch_sampler_has_no_empty_batch_and_follows_set_epoch(policy):
    sizes = infeed.load(texts()).sizes
    samplers = [BatchSampler(sizes, policy, shards=infeed.Shards(rank=rank, world_size=4)) for rank in range(4)]
    epoch = [list(sampler) for sampler in samplers]
    assert {len(batches) for batches in epoch} == {len(samplers[0])}
    assert all(batch for batches in epoch for batch in batches)
    assert sorted(i for batches in epoch for batch in batches for i in batch) == EVERY
    assert list(samplers[0]) != epoch[0]
    samplers[0].set_epoch(0)
    assert list(samplers[0]) == epoch[0]


def test_a_batch_sampler_refuses_what_indices_cannot_express():
    with pytest.raises(ValueError, match="3 examples cannot fill 4 batches"):
        BatchSampler([1, 2, 3], infeed.Fixed(2), shards=4)
    with pytest.raises(ValueError, match="split"):
        BatchSampler([1, 2, 3], infeed.Pack(2, oversize="split"))
