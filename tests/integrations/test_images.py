"""Training on chats with images: the loss and the gradient are those of the examples alone. As a script: one rank."""

import copy
import json
import sys
from functools import cache

import datasets
import pytest
import torch
import transformers
import trl
from integrations.attached import settings
from launch import launch
from vision import (
    ID,
    MODELS,
    assert_same,
    chats,
    losses_alone,
    model_of,
    outcome,
    picture,
    processed,
    processor_of,
    says,
)

import infeed
from infeed import CausalLM, Loader
from infeed.integrations.torch import answer_logps
from infeed.integrations.transformers import Trainer, attach, check_isolation, compact, step_loss, token_logps
from infeed.integrations.transformers.compaction.model import compaction_of

CASES = {
    "Fixed": (infeed.Fixed(3), CausalLM()),
    "Buckets": (infeed.Buckets(400, shapes=2), CausalLM()),
    "flat": (infeed.Dynamic(300), CausalLM(flat=True)),
    "Pack": (infeed.Pack(170, rows=2), CausalLM()),
    "Tree": (infeed.Tree(300), CausalLM()),
}


@cache
def alone(name):
    model = model_of(name)
    return outcome(model, losses_alone(model, processor_of(name), chats()))


def loader_of(name, case, **options):
    policy, collate = CASES[case]
    data = infeed.load(chats(), tokenizer=processor_of(name))
    return Loader(data, policy, collate=collate, per_step=len(data), to="torch", **options)


@pytest.mark.parametrize("way", ["plain", "compact", "by segment"])
@pytest.mark.parametrize("name", [*MODELS, "qwen3_5"])
def test_a_step_is_that_of_its_examples_alone(name, way):
    model = model_of(name, attn_implementation="infeed" if way == "by segment" else "sdpa")
    model = compact(model) if way == "compact" or (name, way) == ("qwen3_5", "by segment") else model
    for case in CASES:
        losses = (step_loss(model, batch) for batch in loader_of(name, case, shards=4))
        assert_same(outcome(model, losses), alone(name))
    if way == "compact":
        assert compaction_of(model).computed < compaction_of(model).cells
        assert not compaction_of(model).said


@pytest.mark.parametrize("name", MODELS)
def test_packed_rows_are_right_for_the_bare_model_also_in_a_mixture_with_text(name):
    model, processor = model_of(name, attn_implementation="infeed" if name == "gemma3" else "sdpa"), processor_of(name)
    texts = infeed.load([{"text": "la" * n} for n in range(3, 30)], tokenizer=processor)
    data = infeed.mix(
        {"chats": infeed.load(chats(), tokenizer=processor), "texts": texts}, {"chats": 1, "texts": 2}, total=1500
    )
    for ids, batch in Loader(data, infeed.Pack(170), collate=CausalLM(), to="torch").with_ids():
        expected = 0
        for source, index in zip(*data.origin(ids[ids >= 0]), strict=True):
            tokens = torch.tensor(texts[index]["input_ids"])[None].long()
            example = {"input_ids": tokens, "labels": tokens} if source else processed(processor, chats()[index])
            expected += model(**example).loss * (example["labels"][:, 1:] != -100).sum()
        assert_same(model(**batch).loss, expected / batch["num_items_in_batch"])


def test_a_model_that_would_misplace_packed_images_says_so_once_it_is_checked():
    check_isolation(model := model_of("gemma3"))
    (batch,) = Loader(
        infeed.load(chats(), tokenizer=processor_of("gemma3")), infeed.Pack(400), collate=CausalLM(), to="torch"
    )
    with pytest.raises(ValueError, match=r"where it has images. Use compact\(model\)"):
        model(**batch)
    assert_same(compact(model)(**batch).loss, alone("gemma3")[0])


def test_audio_too():
    model, processor = model_of("qwen2_audio").eval(), processor_of("qwen2_audio")
    chat = [{"role": "user", "content": [{"type": "audio"}, {"type": "text", "text": "?"}]}, says("assistant", "A.")]
    rows = [{"messages": chat, "audios": [torch.randn(4000 * n).numpy()]} for n in (1, 2, 3)]
    expected, data = outcome(model, losses_alone(model, processor, rows)), infeed.load(rows, tokenizer=processor)
    for policy in (infeed.Fixed(2), infeed.Pack(64)):
        loader = Loader(data, policy, collate=CausalLM(), per_step=3, to="torch")
        assert_same(outcome(model, (step_loss(model, batch) for batch in loader)), expected)


@pytest.mark.parametrize("name", MODELS)
def test_data_that_a_processor_has_been_over_keeps_its_pixels(name):
    def unbatched(key, value):
        return (value[0] if name == "smolvlm" or not key.startswith(("pixel", "image")) else value).numpy()

    rows = [row for row in chats() if row["images"]]
    examples = [{key: unbatched(key, one) for key, one in processed(processor_of(name), row).items()} for row in rows]
    media = [key for key in examples[0] if key.startswith(("pixel", "image"))]
    data = infeed.load(examples, dims={"input_ids": [key for key in examples[0] if key not in media]}, unplanned=media)
    model = model_of(name)
    loader = Loader(data, infeed.Pack(170, rows=2), collate=CausalLM(), per_step=len(data), to="torch")
    expected = outcome(model, losses_alone(model, processor_of(name), rows))
    assert_same(outcome(model, (step_loss(model, batch) for batch in loader)), expected)


def test_a_model_with_another_rule_for_positions_is_refused(monkeypatch):
    model = model_of("qwen2_vl")
    rule = model.model.get_rope_index
    monkeypatch.setattr(model.model, "get_rope_index", lambda *args, **named: (rule(*args, **named)[0].flip(0), None))
    with pytest.raises(ValueError, match=r"by row and column.*Pad instead"):
        [step_loss(model, batch) for batch in loader_of("qwen2_vl", "Pack")]


def tower_inputs(model):
    """A list that gains the number of values in each input of the tower, in passes with a gradient."""
    found, tower = [], next(one for name, one in model.model.named_children() if name.startswith("vis"))
    first = next(module for module in tower.modules() if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d))
    first.register_forward_pre_hook(lambda _, args: found.append(args[0].numel() * torch.is_grad_enabled()))
    return found


@pytest.mark.parametrize("name", [*MODELS, "qwen3_5"])
def test_rollouts_share_their_image_and_no_other(name):
    """The two images have the same tokens. A projector of zeros gives them the same embeddings too."""
    question, images = says("user", "Look", None, "What?"), [picture(n, 16, 12) for n in (0, 1)]
    rows = [{"messages": [question, says("assistant", "abcd"[: n + 1])], "images": [images[n % 2]]} for n in range(4)]
    data = infeed.load(rows, tokenizer=processor_of(name))
    (batch,) = Loader(data, infeed.Fixed(4), collate=CausalLM(), to="torch")
    plain = model_of(name)
    if name == "llava":
        torch.nn.init.zeros_(plain.model.multi_modal_projector.linear_2.weight)
    model = compact(copy.deepcopy(plain))
    model.gradient_checkpointing_enable()
    seen, usual = tower_inputs(model), tower_inputs(plain)
    assert_same(outcome(model, [model(**batch).loss]), outcome(plain, [plain(**batch).loss]))
    assert 2 * sum(seen) == sum(usual)
    prefixes = {
        (tuple(ids[:end]), n % 2 * (end > start))
        for n, example in enumerate(data)
        for ids in [example["input_ids"].tolist()]
        for start in [next(i for i, one in enumerate(ids) if one in (ID["<image>"], ID["<|image_pad|>"]))]
        for end in range(1, len(ids) + 1)
    }
    assert compaction_of(model).computed == len(prefixes)


@pytest.mark.parametrize("policy", [infeed.Fixed(3), infeed.Pack(300)], ids=repr)
@pytest.mark.parametrize("name", MODELS)
def test_the_sides_of_pairs_are_scored_as_alone(name, policy):
    model, processor, rows = model_of(name), processor_of(name), pairs()[:3]
    model = compact(model) if name == "gemma3" else model
    loader = Loader(infeed.load(rows, tokenizer=processor), policy, collate=infeed.Preference(), to="torch")
    for ids, batch in loader.with_ids():
        inputs = {key: value for key, value in batch.items() if key not in ("labels", "segment_ids", "example_mask")}
        found = torch.stack(answer_logps(model(**inputs).logits, batch), -1)[batch["example_mask"]]
        sides = [
            processed(processor, {"messages": rows[i]["prompt"] + rows[i][side], "images": rows[i]["images"]})
            for i in ids[ids >= 0]
            for side in ("chosen", "rejected")
        ]
        assert_same(found.ravel(), torch.stack([token_logps(model_of(name), side).sum() for side in sides]))
        assert_same(token_logps(model_of(name), batch).sum(), found.sum())


def pairs():
    sides = {"chosen": [says("assistant", "yes")], "rejected": [says("assistant", "not at all")]}
    return [{"prompt": row["messages"][:1], **sides, "images": row["images"][:1]} for row in chats(8)]


def weights_of(model):
    return torch.cat([getattr(one, "full_tensor", one.detach)().detach().ravel() for one in model.parameters()])


def trainer_of(kind, name, folder, **options):
    model, processor = model_of(name), processor_of(name)
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 1} | options
    if kind == "SFT":
        args = settings(folder, trl.SFTConfig, max_length=None, **options)
        return trl.SFTTrainer(
            model, args, train_dataset=datasets.Dataset.from_list(chats(8)), processing_class=processor
        )
    if kind == "DPO":
        args, data = settings(folder, trl.DPOConfig, max_length=None, **options), datasets.Dataset.from_list(pairs())
        return trl.DPOTrainer(model, model_of(name), args, train_dataset=data, processing_class=processor)
    rows = [{"prompt": [says("user", None, "What?")], "images": [picture(n, 16, 12)]} for n in range(2)]
    generation = {
        "num_generations": 4,
        "max_completion_length": 3,
        "generation_kwargs": {"suppress_tokens": [*ID.values()]},
    }
    args, data = settings(folder, trl.GRPOConfig, **generation, **options), datasets.Dataset.from_list(rows)
    reward = lambda completion_ids, **_: [sum(ids) % 7 / 7 for ids in completion_ids]  # noqa: E731
    return trl.GRPOTrainer(model, reward, args, data, processing_class=processor)


@pytest.mark.parametrize(
    ("kind", "name", "policy"),
    [(kind, name, None) for kind in ("SFT", "DPO", "GRPO") for name in MODELS]
    + [(kind, name, infeed.Dynamic(300)) for kind in ("SFT", "DPO") for name in ("llava", "qwen2_vl", "smolvlm")],
    ids=str,
)
def test_attach_gives_the_same_update_for_less(kind, name, policy, tmp_path, monkeypatch):
    images, calls = type(processor_of(name).image_processor), []
    plain = images.preprocess
    monkeypatch.setattr(images, "preprocess", lambda *args, **named: calls.append(1) or plain(*args, **named))
    runs = []
    for attached in (False, True):
        trainer = trainer_of(kind, name, tmp_path)
        seen, calls[:] = tower_inputs(trainer.model), []
        metrics = (attach(trainer, policy) if attached else trainer).train().metrics
        runs.append((weights_of(trainer.model), sum(seen), len(calls)))
    (expected, pixels, processings), found = runs
    assert_same(found[0], expected)
    assert not torch.equal(expected, weights_of(model_of(name)))
    assert found[2] <= processings
    assert (trainer.infeed.reason, metrics["tokens_saved"] > 0) == (None, True)
    assert found[1] * {"SFT": 1, "DPO": 2, "GRPO": 4}[kind] == pixels > 0


def on_two_processes(folder):
    """Only one shard of a step has an image. Prints how far the weights are from those of one process."""
    from torch.distributed.fsdp import fully_shard

    args = settings(
        folder, ddp_backend="gloo", ddp_find_unused_parameters=False, gradient_accumulation_steps=1, max_grad_norm=0
    )
    assert args.world_size == 2
    rows, errors = [chats()[0], chats()[2]], {}
    for name in ("llava", "qwen3_vl", "smolvlm"):
        data = infeed.load(rows, tokenizer=processor_of(name))
        for way in ("DDP", "FSDP", "Trainer"):
            plain, model = model_of(name), model_of(name)
            if name == "llava":  # No pass uses this.
                for one in (plain, model):
                    one.model.vision_tower.post_layernorm.requires_grad_(False)
            loader = Loader(data, infeed.Pack(170, max_segments=1), collate=CausalLM(), to="torch")
            optimizer = torch.optim.SGD(plain.parameters(), 0.1)
            for _ in range(2):
                sum(losses_alone(plain, processor_of(name), rows)).backward()
                optimizer.step()
                optimizer.zero_grad()
            if way == "Trainer":
                args.num_train_epochs, args.lr_scheduler_type = 2, "constant"
                Trainer(model, args, train_dataset=loader).train()
            else:
                for module in model.modules() if way == "FSDP" else ():
                    if isinstance(module, transformers.GradientCheckpointingLayer):
                        fully_shard(module)
                wrapped = fully_shard(model) if way == "FSDP" else torch.nn.parallel.DistributedDataParallel(model)
                optimizer = torch.optim.SGD(model.parameters(), 0.1)
                for batch in (*loader, *loader):
                    (2 * step_loss(wrapped, batch)).backward()
                    optimizer.step()
                    optimizer.zero_grad()
            errors[f"{name} {way}"] = float((weights_of(model) - weights_of(plain)).abs().max())
    found = []
    for policy in (None, infeed.Fixed(1)):
        options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "ddp_backend": "gloo"}
        trainer = trainer_of("SFT", "qwen2_vl", folder, ddp_find_unused_parameters=False, **options | {"max_steps": 2})
        (attach(trainer, policy) if policy else trainer).train()
        found.append(weights_of(trainer.model))
    print(json.dumps(errors | {"attach": float((found[0] - found[1]).abs().max())}))


def test_a_pass_without_an_image_neither_hangs_nor_skews(tmp_path):
    for errors in launch(__file__, 2, tmp_path):
        assert len(errors) == 10
        assert max(errors.values()) < 1e-4, errors


if __name__ == "__main__":
    on_two_processes(sys.argv[1])
    torch.distributed.destroy_process_group()
