"""Real models give the same numbers for batches as for separate examples."""

import jax
import numpy as np
import pytest
import torch
import transformers
from integrations.tiny import clips, ids_of, mean_loss, model_of, recogniser, texts
from torch.nn.attention.flex_attention import flex_attention

import infeed
from infeed import CausalLM, Loader, Seq2Seq
from infeed.integrations.jax import attention_mask
from infeed.integrations.torch import flex_mask
from infeed.integrations.transformers import check_isolation, step_loss

FORMS = {
    "packed": (infeed.Pack(40, rows=2), CausalLM()),
    "padded": (infeed.Buckets(48, shapes=2, max_length=18), CausalLM()),
    "flat": (infeed.Fixed(3), CausalLM(flat=True)),
}


def gradients(model):
    found = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
    model.zero_grad()
    return torch.cat([gradient.ravel() for gradient in found])


def assert_steps_equal_separate_examples(model, loader, data, loss_of, separately=mean_loss):
    plan, batches = loader.plan, iter(loader)
    assert any((shard.ids < 0).any() for step in plan for shard in step)
    for step in plan:
        losses = [loss_of(next(batches)) for _ in step]
        sum(losses).backward()
        found = gradients(model)
        (expected := separately(model, [data[i] for i in ids_of(step)])).backward()
        torch.testing.assert_close(sum(losses), expected)
        torch.testing.assert_close(found, gradients(model), atol=2e-5, rtol=1e-4)
        assert all(loss == 0 for loss, shard in zip(losses, step, strict=True) if (shard.ids < 0).all())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_logits_loss_and_gradients_are_those_of_separate_examples(kind, attention, form):
    model, data, (policy, collate) = model_of(kind, attention), texts(13), FORMS[form]
    loader = Loader(data, policy, collate=collate, shards=4, to="torch")
    assert_steps_equal_separate_examples(model, loader, data, lambda batch: model(**batch).loss)
    for ids, batch in loader.with_ids():
        for row, logits in zip(ids.reshape(len(batch["input_ids"]), -1), model(**batch).logits, strict=True):
            alone = [model(torch.tensor(data[i]["input_ids"])[None]).logits[0] for i in row[row >= 0]]
            expected = torch.cat([logits[:0], *alone])
            torch.testing.assert_close(logits[: len(expected)], expected, atol=2e-5, rtol=1e-4)


def test_the_flat_form_is_that_of_transformers_flattening_collator():
    data = texts(5)
    (batch,) = Loader(data, infeed.Fixed(5), collate=CausalLM(flat=True), shuffle=False, to="torch")
    plain = [{key: value.tolist() for key, value in example.items()} for example in data]
    expected = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(plain)
    torch.testing.assert_close({key: batch[key] for key in expected}, dict(expected))


def test_t5_gets_the_steps_mean_from_step_loss_or_from_loss_weight():
    data = [{"input_ids": example["input_ids"], "labels": example["input_ids"][::2]} for example in texts(13)]
    model, source = model_of("t5"), infeed.load(data, dims={"labels": ["labels"]})
    loader = Loader(source, infeed.Fixed(3), collate=Seq2Seq(), shards=4, to="torch")
    assert_steps_equal_separate_examples(model, loader, data, lambda batch: step_loss(model, batch))
    loader = Loader(source, infeed.Fixed(4), collate=Seq2Seq(), shards=2, to="torch")
    assert_steps_equal_separate_examples(
        model, loader, data, lambda batch: model(**batch).loss * batch["loss_weight"][0]
    )


@pytest.mark.parametrize("shards", [2, 8])
def test_ctc_runs_on_filler_and_learns_nothing_from_it(shards):
    model, data = recogniser(), clips()

    def separately(model, examples):
        losses = [model(**{key: torch.tensor(value)[None] for key, value in one.items()}).loss for one in examples]
        return sum(losses) / sum(len(example["labels"]) for example in examples)

    loader = Loader(data, infeed.Fixed(3), collate=Seq2Seq(), shards=shards, to="torch")
    assert all(model(**batch).loss.isfinite() for batch in loader)
    assert_steps_equal_separate_examples(model, loader, data, lambda batch: step_loss(model, batch), separately)
    model.config.ctc_loss_reduction = "mean"
    with pytest.raises(ValueError, match='Set it to "sum"'):
        step_loss(model, next(iter(loader)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"rows": 1}, {"flat": True}])
def test_check_isolation_passes_sound_models_and_catches_bloom(dtype, options):
    for kind in ("gpt2", "llama"):
        check_isolation(model := model_of(kind).to(dtype), **options)
        assert model.training
    with pytest.raises(ValueError, match="BloomForCausalLM attends across"):
        check_isolation(model_of("bloom").to(dtype), **options)


def test_check_isolation_refuses_an_encoder():
    with pytest.raises(ValueError, match="has an encoder"):
        check_isolation(model_of("t5"))


def flex(queries, keys, *segments, **options):
    queries, keys = (torch.tensor(array)[:, None] for array in (queries, keys))
    return flex_attention(queries, keys, keys, block_mask=flex_mask(*segments, **options))[:, 0].numpy()


def xla(queries, keys, *segments, **options):
    queries, keys = queries[:, :, None], keys[:, :, None]
    return np.asarray(jax.nn.dot_product_attention(queries, keys, keys, mask=attention_mask(*segments, **options)))[
        :, :, 0
    ]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("attend", [flex, xla])
@pytest.mark.parametrize("kind", ["causal", "both ways", "cross"])
def test_masks_from_segment_ids_give_the_attention_of_separate_examples(attend, kind):
    rng = np.random.default_rng(0)
    data = [{name: rng.normal(size=(rng.integers(1, 7), 16)).astype(np.float32) for name in "ab"} for _ in range(6)]
    ids, batch = next(Loader(data, infeed.Pack((16, 20), rows=2)).with_ids())
    keys = "b" if kind == "cross" else "a"
    segments = [batch[f"{name}_segment_ids"] for name in dict.fromkeys("a" + keys)]
    found = attend(batch["a"], batch[keys], *segments, causal=kind != "both ways")
    assert np.isfinite(found).all()
    for row, slot in np.argwhere(ids >= 0):
        query, key = (torch.tensor(data[ids[row, slot]][name]) for name in ("a", keys))
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, key, is_causal=kind == "causal")
        np.testing.assert_allclose(found[row][segments[0][row] == slot + 1], expected, atol=1e-5)


def test_map_embeds_truncated_texts_as_the_tokenizer_would_in_source_order():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    sentences = ["Rivers run to the sea. " * repeats for repeats in (9, 1, 0, 2, 30, 1)]
    policy = infeed.Dynamic(32, max_length=16, oversize="truncate")
    with torch.no_grad():
        found = Loader(infeed.load(sentences, tokenizer=name), policy, to="torch").map(
            lambda batch: model(batch["input_ids"], batch["attention_mask"]).last_hidden_state[:, 0]
        )
        inputs = tokenizer(sentences, padding=True, truncation=True, max_length=16, return_tensors="pt")
        np.testing.assert_allclose(found, model(**inputs).last_hidden_state[:, 0], atol=1e-5)


def test_a_real_chat_template_teaches_each_reply_and_its_end_token():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    turns = [("user", "Hello"), ("assistant", "Hi there."), ("user", "Bye"), ("assistant", "Goodbye.")]
    source = infeed.load([{"messages": [{"role": role, "content": text} for role, text in turns]}], tokenizer=name)
    (batch,) = Loader(source, infeed.Pack(128), collate=CausalLM())
    learnt = transformers.AutoTokenizer.from_pretrained(name).decode(batch["labels"][batch["labels"] != -100])
    assert learnt.replace("\n", "") == "Hi there.<|im_end|>Goodbye.<|im_end|>"
