"""Attention by segment gives each example what it gets alone, or refuses."""

import copy
from functools import partial

import jax
import numpy as np
import pytest
import torch
import transformers
from integrations.tiny import model_of
from torch.utils._python_dispatch import TorchDispatchMode

import infeed
import infeed.integrations.jax
import infeed.integrations.transformers
from infeed.integrations.torch import segment_attention
from infeed.integrations.transformers.attention import attention

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no CUDA device")

SEGMENTS = torch.tensor([[1] * 7 + [2] + [3] * 4 + [4] * 7 + [0] * 3, [1] * 4 + [2] * 9 + [3] * 9])
EXAMPLES = [np.random.default_rng(length).integers(3, 60, length) for length in (13, 2, 7, 7, 9, 3)]


def close(found, expected, tolerance=3e-5):
    torch.testing.assert_close(found, expected, atol=tolerance * float(expected.detach().abs().max()), rtol=0)


def by_formula(query, key, value, ids, causal=True, window=None, scale=None, softcap=None, sinks=None):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    logits = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    behind = torch.arange(ids.shape[1])[:, None] - torch.arange(ids.shape[1])
    seen = (ids[:, :, None] == ids[:, None]) & (behind.abs() < (window or 1000)) & ((behind >= 0) | (not causal))
    weights = logits.exp() * (seen & ((ids != 0)[..., None] | (behind == 0)))[:, None]
    return weights / (weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])) @ value


def tensors(features=8):
    torch.manual_seed(0)
    return [torch.randn(2, heads, SEGMENTS.shape[1], features, requires_grad=True) for heads in (4, 2, 2)]


def assert_same_with_gradients(found, expected, inputs, tolerance=3e-5):
    close(found, expected, tolerance)
    mixture = torch.randn(found.shape)
    ours, theirs = (
        torch.autograd.grad(output, inputs, mixture, materialize_grads=True) for output in (found, expected)
    )
    close(*(torch.cat([gradient.ravel() for gradient in side]) for side in (ours, theirs)), tolerance)


SINKS = torch.linspace(-1, 2, 4).requires_grad_()
OPTIONS = [{}, {"causal": False}, {"window": 3, "scale": 0.7}, {"window": 2, "causal": False}]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "options", [*OPTIONS, {"softcap": 0.5, "causal": False}, {"sinks": SINKS, "window": 5}], ids=str
)
def test_the_function_equals_the_formula(options, compiled):
    torch.compiler.reset()
    function = torch.compile(segment_attention, backend="aot_eager", fullgraph=True) if compiled else segment_attention
    inputs = tensors()
    found, expected = function(*inputs, SEGMENTS, **options), by_formula(*inputs, SEGMENTS, **options)
    assert_same_with_gradients(found, expected, [*inputs, SINKS])


@pytest.mark.parametrize("options", [{}, {"softcap": 50.0}], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_drops_its_share_of_the_weights_in_both_passes(options, compiled):
    function = torch.compile(segment_attention, backend="aot_eager") if compiled else segment_attention
    ids, nothing = torch.arange(64)[None] // 32 + 1, torch.zeros(1, 8, 64, 64)
    identity = torch.eye(64).expand(1, 8, 64, 64).clone().requires_grad_()
    weights = function(nothing, nothing, identity, ids, causal=False, dropout=0.25, **options)
    assert not weights[..., :32, 32:].any()
    assert weights[..., :32, :32].unique().tolist() == pytest.approx([0, 1 / 32 / 0.75])
    assert (weights[..., :32, :32] == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    close(torch.autograd.grad(weights.sum(), identity)[0][..., 0], weights.sum(2))


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_function_equals_the_formula_on_cuda(options, dtype):
    inputs = tensors(64)
    found = segment_attention(*(tensor.to("cuda", dtype) for tensor in inputs), SEGMENTS, **options).float().cpu()
    tolerance = 1e-3 if dtype == torch.float32 else 5e-2
    assert_same_with_gradients(found, by_formula(*inputs, SEGMENTS, **options), inputs, tolerance)


def test_the_function_refuses_other_shapes():
    query, key, value = tensors()
    with pytest.raises(ValueError, match=r"\[rows, heads, length, features\]"):
        segment_attention(query.transpose(1, 2), key, value, SEGMENTS)
    with pytest.raises(ValueError, match="3 heads of queries"):
        segment_attention(query[:, :3], key, value, SEGMENTS)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_jax_function_equals_the_formula_and_marks_an_example_over_its_limit(options):
    inputs, real = tensors(), SEGMENTS.numpy() > 0
    expected = by_formula(*inputs, SEGMENTS, **options).transpose(1, 2).detach().numpy()
    arrays = [tensor.detach().transpose(1, 2).numpy() for tensor in inputs]
    for max_length in (None, 9, 7):
        function = jax.jit(partial(infeed.integrations.jax.segment_attention, max_length=max_length, **options))
        found = np.asarray(function(*arrays, SEGMENTS.numpy()))
        expected[1] = np.nan if max_length == 7 else expected[1]
        np.testing.assert_allclose(found[real], expected[real], atol=1e-5)


SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
LLAMA = SIZES | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
WINDOWED, EXPERTS = LLAMA | {"sliding_window": 4}, {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
CONFIGS = {
    "llama": LLAMA,
    "qwen3": LLAMA,
    "mistral": WINDOWED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.1},
    "gemma3_text": WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": WINDOWED | EXPERTS,
    "mixtral": LLAMA | EXPERTS,
    "llama4_text": LLAMA | EXPERTS | {"attention_chunk_size": 5, "intermediate_size_mlp": 8},
    "deepseek_v3": LLAMA | LATENT | {"num_key_value_heads": 4},
    "gpt2": SIZES,
    "gpt_bigcode": SIZES,
    "opt": SIZES | {"ffn_dim": 8},
}


def pair_of(kind, options, head=transformers.AutoModelForCausalLM):
    """The same model with eager attention and with ours."""
    config, models = transformers.AutoConfig.for_model(kind, **options), []
    for name in ("eager", "infeed"):
        torch.manual_seed(0)
        models.append(head.from_config(copy.deepcopy(config), attn_implementation=name).eval())
    return models


def alone(model):
    return torch.cat([model(torch.tensor(ids)[None])[0][0] for ids in EXAMPLES])


PACKED, FLAT, PADDED = (infeed.Pack(24, rows=2), False), (infeed.Fixed(6), True), (infeed.Fixed(6), False)


def together(model, form, seed=0, **changes):
    collate = infeed.CausalLM(flat=form[1], segment_ids=True, count=False)
    ids, batch = next(infeed.Loader(EXAMPLES, form[0], collate=collate, to="torch", seed=seed).with_ids())
    segments, _ = batch.pop("segment_ids"), batch.pop("labels")
    output = model(**{key: value for key, value in (batch | changes).items() if value is not None})[0]
    places = [np.argwhere(ids.reshape(len(segments), -1) == index)[0] for index in range(len(EXAMPLES))]
    return torch.cat([output[row][segments[row] == slot + 1] for row, slot in places])


def assert_same_logits_and_gradients(model, found, plain):
    mixture = torch.randn(found.shape)
    for side, logits in ((model, found), (plain, expected := alone(plain))):
        side.zero_grad()
        logits.backward(mixture)
    close(found, expected)
    ours, theirs = ([one.grad.ravel() for one in side.parameters() if one.grad is not None] for side in (model, plain))
    close(torch.cat(ours), torch.cat(theirs))


@pytest.mark.parametrize("kind", CONFIGS)
def test_packed_flat_and_padded_batches_give_the_logits_and_gradients_of_separate_examples(kind):
    plain, model = pair_of(kind, CONFIGS[kind])
    for form in (PACKED, FLAT, PADDED):
        assert_same_logits_and_gradients(model, together(model, form), plain)
    for mask in (torch.ones(2, 24), torch.arange(24) < torch.tensor([[24], [23]])):
        close(together(model, PACKED, use_cache=None, attention_mask=mask), alone(plain))


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_encoders_see_their_whole_example_and_no_other(kind):
    options = SIZES | {"intermediate_size": 8, "initializer_range": 0.2, "local_attention": 6}
    plain, model = pair_of(kind, options, transformers.AutoModel)
    for form in (PACKED, FLAT, PADDED):
        close(together(model, form, use_cache=None), alone(plain))


def test_an_encoder_decoder_with_a_position_bias_takes_padded_batches():
    plain, model = model_of("t5").eval(), model_of("t5").eval()
    model.set_attn_implementation("infeed")
    for labels in (slice(None), slice(0, 3)):  # With equal lengths, cross-attention has the shape of self-attention.
        data = [
            {"input_ids": ids, "labels": other[labels]} for ids, other in zip(EXAMPLES, EXAMPLES[::-1], strict=True)
        ]
        (batch,) = infeed.Loader(data, infeed.Fixed(6), collate=infeed.Seq2Seq(), to="torch")
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "labels")}
        close(model(**inputs).logits, plain(**inputs).logits)


@pytest.mark.parametrize(
    ("rule", "has_reach"), [(lambda query, key: query // 4 == key // 4, True), (lambda query, key: key == 8, False)]
)
def test_a_rule_of_the_models_own_is_attended_by_segment_if_it_leaves_no_gaps(rule, has_reach):
    config, (query, key, value) = pair_of("llama", LLAMA)[1].config, tensors()
    real = torch.stack([SEGMENTS[0] > 0, SEGMENTS[1] > 1])
    mask = transformers.masking_utils.create_causal_mask(
        config, query[:, 0], real, None, or_mask_function=lambda row, head, query, key: rule(query, key)
    )
    places = torch.arange(real.shape[1])
    seen = (rule(places[:, None], places) | (places <= places[:, None])) & real[:, None]
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, seen[:, None], enable_gqa=True)
    close(attention(None, query, key, value, mask)[0], expected.transpose(1, 2))
    assert (mask.reach is not None) == has_reach


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_give_the_same_gradients(reentrant):
    plain, model = pair_of("gemma2", CONFIGS["gemma2"])
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(
        {"use_reentrant": reentrant}
    )
    assert_same_logits_and_gradients(model, together(model.train(), PACKED), plain)


def test_a_model_compiles_to_one_graph_for_all_packed_batches():
    torch.compiler.reset()
    (plain, model), graphs = pair_of("gpt_oss", CONFIGS["gpt_oss"] | {"experts_implementation": "batched_mm"}), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for seed in range(3):
        assert_same_logits_and_gradients(model, together(compiled, PACKED, seed), plain)
    assert len(graphs) == 1


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generating_from_left_padded_prompts_gives_the_same_scores(kind, cache):
    (batch,) = infeed.Loader(EXAMPLES, infeed.Fixed(6), collate=infeed.Arrays(side="left"), to="torch")
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].long()}
    plain, model = pair_of(kind, CONFIGS[kind])
    found = model.generate(**inputs, **options, cache_implementation=cache)
    close(torch.stack(found.logits), torch.stack(plain.generate(**inputs, **options).logits))


def test_nothing_of_the_size_of_a_dense_mask_is_made():
    class Largest(TorchDispatchMode):
        cells = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            found = function(*args, **kwargs or {})
            self.cells = max(self.cells, found.numel() if torch.is_tensor(found) else 0)
            return found

    batch = next(iter(infeed.Loader(EXAMPLES * 60, infeed.Pack(2048), collate=infeed.CausalLM(), to="torch")))
    with Largest() as largest:
        pair_of("gemma2", CONFIGS["gemma2"])[1](**batch).loss.backward()
    assert largest.cells <= 2048 * 64  # the logits


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("bloom", SIZES, "would have no effect"),
        ("mamba", SIZES, "would have no effect"),
        ("doge", LLAMA, "works on its attention mask itself"),
        ("lfm2", LLAMA | {"full_attn_idxs": [1]}, "convolutional layers"),
        ("roberta", LLAMA | {"is_decoder": True}, "counts positions from its padding id"),
        ("bart", {"vocab_size": 64, "d_model": 16, "decoder_layers": 1}, "takes no position_ids"),
        ("llama4_text", CONFIGS["llama4_text"] | {"floor_scale": 16}, "place in the row"),
    ],
)
def test_what_would_be_inexact_is_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        together(pair_of(kind, options)[1], PACKED)
