"""The Trainer and `step_loss` with models and batches that need more than their own loss."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from integrations.runs import arguments
from integrations.tiny import loader_of, mean_loss, model_of, texts

import infeed
from infeed.integrations.transformers import Trainer, check_isolation, step_loss

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "pad_token_id": 0}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
DECODER = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "dropout": 0.0}


def built(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def next_token_loss(model, examples):
    logits = torch.cat([model(input_ids=torch.tensor(one["input_ids"])[None]).logits[0, :-1] for one in examples])
    return torch.nn.functional.cross_entropy(
        logits, torch.tensor([n for one in examples for n in one["labels"][1:]])
    ).item()


def assert_losses(model, loader, expected, folder):
    """`loader` makes Loaders of one step."""
    assert sum(step_loss(model, batch).item() for batch in loader(to="torch")) == pytest.approx(expected, rel=1e-5)
    trainer = Trainer(model, arguments(folder, max_steps=1), train_dataset=loader())
    assert trainer.evaluate(loader())["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("kind", ["bart", "marian", "pegasus", "trocr", "llama"])
def test_a_model_is_scored_on_the_next_token_whether_or_not_it_shifts_its_labels(kind, shift, tmp_path):
    model = (
        model_of(kind)
        if kind == "llama"
        else built(kind, vocab_size=64, decoder_vocab_size=64, pad_token_id=0, init_std=0.3, **DECODER)
    )
    loader = partial(infeed.Loader, texts(7), infeed.Fixed(2), collate=infeed.CausalLM(shift=shift), shards=8)
    assert_losses(model, loader, next_token_loss(model, texts(7)), tmp_path)
    assert not model._forward_pre_hooks


@pytest.mark.parametrize("shards", [1, 4])
def test_an_auxiliary_loss_counts_once_in_a_step(shards, tmp_path):
    model = built("mixtral", **SIZES, **HEADS, output_router_logits=True, router_aux_loss_coef=1.0)
    loader = partial(infeed.Loader, texts(1) * 4, infeed.Fixed(4 // shards), collate=infeed.CausalLM(), shards=shards)
    assert_losses(model, loader, mean_loss(model, texts(1)).item(), tmp_path)


def test_a_pair_of_a_chosen_and_a_rejected_row_is_not_learnt_as_two_texts():
    rows = torch.ones(2, 3, dtype=int)
    batch = {"input_ids": rows, "labels": rows, "example_mask": torch.tensor([True]), "num_items_in_batch": 1}
    with pytest.raises(ValueError, match="would learn both sides"):
        step_loss(model_of("llama"), batch)


def padded(examples):
    rows = [torch.tensor(example["input_ids"]) for example in examples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return transformers.BatchEncoding({"input_ids": labels.clamp(min=0), "labels": labels})


def test_the_trainer_takes_the_batches_of_a_collate_function(tmp_path):
    model, data = model_of("llama"), [{"input_ids": one["input_ids"], "labels": one["input_ids"]} for one in texts(9)]
    loader = partial(infeed.Loader, data, infeed.Dynamic(40), collate=padded, per_step=9)
    trainer = Trainer(model, arguments(tmp_path, max_steps=1), train_dataset=loader())
    expected, predicted = next_token_loss(model, data), trainer.predict(loader())
    assert predicted.metrics["test_loss"] == pytest.approx(expected, rel=1e-5)
    assert predicted.label_ids[:, 0].tolist() == list(range(1, 10))
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
    with pytest.raises(TypeError, match="the collate gave list"):
        Trainer(model, arguments(tmp_path), train_dataset=loader(collate=list)).train()


def test_compute_metrics_gets_generated_tokens_labels_and_inputs_in_source_order(tmp_path):
    model, found = model_of("t5").eval(), []
    torch.nn.init.normal_(model.decoder.block[0].layer[1].EncDecAttention.o.weight, std=20)
    data = [{"input_ids": one["input_ids"], "labels": one["input_ids"][:2]} for one in texts(7)]
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "include_for_metrics": ["inputs"]}
    args = transformers.Seq2SeqTrainingArguments(tmp_path, predict_with_generate=True, generation_max_length=4, **quiet)
    trainer = Trainer(model, args, compute_metrics=lambda outputs: found.append(outputs) or {})
    trainer.evaluate(infeed.Loader(data, infeed.Fixed(3), collate=infeed.Seq2Seq(), shards=4))
    expected = [model.generate(torch.tensor(one["input_ids"])[None], max_length=4)[0].tolist() for one in data]
    assert len(set(map(tuple, expected))) > 1
    assert [row[: len(ids)].tolist() for row, ids in zip(found[0].predictions, expected, strict=True)] == expected
    assert found[0].label_ids[:, 0].tolist() == found[0].inputs[:, 0].tolist() == list(range(1, 8))
    with pytest.raises(ValueError, match="cannot generate"):
        trainer.evaluate(loader_of())


def test_the_trainer_attends_by_segment_where_it_packs_and_the_model_allows(tmp_path, segment_calls):
    for model, by_segment in [
        (model_of("llama"), True),
        (model_of("gpt2", "eager"), True),
        (built("doge", **SIZES, **HEADS), False),
    ]:
        expected, attention = mean_loss(model, texts()).item(), model.config._attn_implementation
        segment_calls.clear()
        found = Trainer(model, arguments(tmp_path)).evaluate(loader_of(1, infeed.Pack(40)))["eval_loss"]
        assert (found, bool(segment_calls)) == (pytest.approx(expected, rel=1e-5), by_segment)
        assert model.config._attn_implementation == attention
        if attention == "eager":
            weights = model(torch.tensor([[1, 2, 3]]), output_attentions=True).attentions[0].detach()
            np.testing.assert_allclose(weights.tril().sum(-1), 1, rtol=1e-5)


def test_llama_4_is_packed_only_in_rows_that_end_before_its_temperature_rises(tmp_path):
    layers = {"no_rope_layers": [0], "num_local_experts": 2, "intermediate_size_mlp": 8, "floor_scale": 41}
    model = built("llama4_text", **SIZES, **HEADS, **layers, initializer_range=0.3, attn_scale=1.0)
    check_isolation(model, length=40)
    with pytest.raises(ValueError, match="Llama4ForCausalLM scales attention by a token's place"):
        check_isolation(model)
    trainer, expected = Trainer(model, arguments(tmp_path)), next_token_loss(model, texts())
    assert trainer.evaluate(loader_of(1, infeed.Pack(40)))["eval_loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="from place 41 on"):
        trainer.evaluate(loader_of(1, infeed.Pack(41)))


def test_context_parallelism_gets_the_whole_loss_and_no_packed_rows(tmp_path):
    """Its attention needs GPUs. This is one of two processes, whose gradients would be averaged."""

    def half(rank, model, inputs):
        others = torch.arange(inputs["labels"].shape[1]) % 2 == rank
        return nullcontext, inputs | {"labels": inputs["labels"].masked_fill(others, -100)}

    losses = []
    for rank in (0, 1):
        trainer = Trainer(
            model_of("llama"), arguments(tmp_path, max_steps=1), train_dataset=loader_of(1, infeed.Fixed(40))
        )
        trainer.get_cp_size, trainer._prepare_context_parallel_inputs = lambda: 2, partial(half, rank)
        losses.append(trainer.train().training_loss)
    assert np.mean(losses) == pytest.approx(mean_loss(model_of("llama"), texts()).item(), rel=1e-5)
    with pytest.raises(ValueError, match="Context parallelism attends across"):
        trainer.evaluate(loader_of())


def test_a_shard_of_one_cell_of_filler_adds_nothing():
    model, options = model_of("llama"), {"collate": infeed.CausalLM(), "shards": 3, "per_step": 4, "to": "torch"}
    batches = list(infeed.Loader([[1, 2, 3]] * 4, infeed.Dynamic(3), **options))
    assert any(batch["input_ids"].shape == (1, 1) for batch in batches)
    (loss := sum(step_loss(model, batch) for batch in batches)).backward()
    assert loss.item() == pytest.approx(model(ids := torch.tensor([[1, 2, 3]]), labels=ids).loss.item())
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
