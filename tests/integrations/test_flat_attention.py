"""Attention on a flat row of distinct tokens gives each cell what it gets in its batch, on every kind of kernel."""

from collections import deque
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

from infeed.integrations.torch import segment_attention
from infeed.integrations.torch.attention import kernels, segments
from infeed.integrations.torch.attention.reach import Reach
from infeed.integrations.transformers import compact
from infeed.integrations.transformers.attention import NAME
from infeed.integrations.transformers.compaction.model import compaction_of

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="No CUDA device")),
]


@pytest.fixture
def flash(monkeypatch):
    """torch's `varlen_attn` on a CPU, with only its two kernels replaced. Gives the bounds of each call's queries.

    As in FlashAttention, windows lie around the diagonal that ends at the last key, and the backward kernel takes the
    weights from the sums that it is given.
    """
    calls = []

    def logits_of(query, key, value, bounds, key_bounds, longest, longest_key, _, causal, *, scale, **options):
        left, right = options["window_size_left"], 0 if causal else options["window_size_right"]
        assert all(tensor.stride(-1) == 1 for tensor in (query, key, value))
        assert bounds.dtype == key_bounds.dtype == torch.int32
        assert (bounds[-1], key_bounds[-1]) == (len(query), len(key))
        assert 0 < bounds.diff().min() <= bounds.diff().max() <= longest
        assert 0 < key_bounds.diff().min() <= key_bounds.diff().max() <= longest_key
        seen = torch.zeros(len(query), len(key), dtype=torch.bool)
        for rows, columns in zip(pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
            ahead = torch.arange(*columns) - torch.arange(*rows)[:, None] - (columns[1] - rows[1])
            seen[slice(*rows), slice(*columns)] = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        key, value = (one.repeat_interleave(query.shape[1] // key.shape[1], 1).transpose(0, 1) for one in (key, value))
        return (scale * query.transpose(0, 1) @ key.mT).masked_fill(~seen, -torch.inf), key, value

    def forward(*arguments, **options):
        calls.append(arguments[3].tolist())
        logits, _, value = logits_of(*arguments[:9], **options)
        return (logits.softmax(-1) @ value).transpose(0, 1), logits.logsumexp(-1), *torch.zeros(3, 2)

    def backward(gradient, query, key, value, output, sums, *arguments, **options):
        assert sums.is_contiguous()
        logits, keys, values = logits_of(query, key, value, *arguments[:6], **options)
        gradient, query, output = (tensor.transpose(0, 1) for tensor in (gradient, query, output))
        weights = (logits - sums[..., None]).exp()
        change = options["scale"] * weights * (gradient @ values.mT - (gradient * output).sum(-1, keepdim=True))
        shared = (one.unflatten(0, (key.shape[1], -1)).sum(1) for one in (change.mT @ query, weights.mT @ gradient))
        return tuple(found.transpose(0, 1) for found in (change @ keys, *shared))

    monkeypatch.setattr(kernels, "variable_length_kernel", lambda *_: varlen.varlen_attn)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def index_of(tokens, real, starts, shares=True, depth_first=True):
    """By brute force. A token is known by its example so far, with the holes in it."""
    paths = {}
    for row, place in np.argwhere(real).tolist():
        begin = max([real[row].argmax(), *np.flatnonzero(starts[row, : place + 1] & real[row, : place + 1])])
        path = tuple(np.where(real, tokens, -1)[row, begin : place + 1].tolist())
        paths[row, place] = path if shares else (row, place)
    distinct = list(dict.fromkeys(paths.values()))
    numbers = {path: number for number, path in enumerate(sorted(distinct) if depth_first else distinct)}
    return torch.tensor(
        [[numbers.get(paths.get((row, place)), -1) for place in range(len(one))] for row, one in enumerate(real)]
    )


def random_reach(seed, length=12):
    """Of any rule, with any padding, packed or not, and flat or not."""
    random, rows = np.random.default_rng(seed), 5
    places, (causal, packed, flat, holes) = np.arange(length), random.random(4) < [0.75, 0.3, 0.7, 0.2]
    real = (places >= random.choice([0, 0, 2], (rows, 1))) & (places < random.integers(2, length + 1, (rows, 1)))
    real &= random.random((rows, length)) >= 0.2 * holes
    real[0, 3] = True
    starts = (random.random((rows, length)) < 3 * packed / length) & real | (real & (real.cumsum(1) == 1))
    reach = Reach.whole(rows, length, causal, "cpu", random.choice([None, None, 1, 2, length // 3]))
    if not flat:
        reach = reach.cut_at(torch.tensor(starts)) if packed else reach
        return Reach(reach.first, reach.last, None if seed % 2 else torch.tensor(real))
    reach, tokens = reach.cut_at(torch.tensor(starts)), random.random((rows, length)) < 1.5 / length
    index, unseen = (
        index_of(tokens, real, starts, causal, seed % 3),
        ~real & (random.random((rows, length)) < seed % 2 / 2),
    )
    index[torch.tensor(unseen)] = index.max() + 1 + torch.arange(unseen.sum())  # padding whose output is wanted
    return Reach(reach.first, reach.last, torch.tensor(real), index)


def assert_equals_the_formula(reach, seed, attend=kernels.attend, device="cpu", dtype=torch.float64, **scoring):
    """The oracle gives every cell of the batch its own copy of its token."""
    torch.manual_seed(seed)
    (rows, length), places = reach.first.shape, torch.arange(reach.first.shape[1])
    cells = torch.arange(rows * length).view(rows, length)
    index = cells if reach.index is None else reach.index
    shapes = [*((int(index.max()) + 1, heads, 8) for heads in (4, 2, 2)), (4, 1, 1)]
    *tokens, sinks = inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    query = tokens[0][index].transpose(1, 2)
    key, value = (tensor[index].transpose(1, 2).repeat_interleave(2, 1) for tensor in tokens[1:])
    seen = (reach.first[..., None] <= places) & (places <= reach.last[..., None]) & (index >= 0)[:, None]
    logits, cap, has_sinks = query @ key.mT * 0.4, scoring.get("softcap"), seed % 4 == 0
    weights = (cap * torch.tanh(logits / cap) if cap else logits).exp()
    weights = weights * (seen if reach.keep is None else seen & reach.keep[:, None])[:, None]
    expected = weights / (weights.sum(-1, keepdim=True) + (sinks.exp() if has_sinks else 1e-100)) @ value
    given = [
        one.to(device, dtype).unflatten(0, (rows if reach.index is None else 1, -1)).transpose(1, 2) for one in tokens
    ]
    moved = Reach(
        *(None if one is None else one.to(device) for one in (reach.first, reach.last, reach.keep, reach.index))
    )
    found = attend(*given, moved, kernels.Scoring(0.4, sinks=sinks.to(device, dtype) if has_sinks else None, **scoring))
    found = found.to("cpu", torch.float64).transpose(1, 2).flatten(0, 1)[index[index >= 0]]
    mixture, results = torch.randn_like(found), []
    for output in (found, expected.transpose(1, 2)[index >= 0]):
        gradients = torch.autograd.grad(output, inputs, mixture, materialize_grads=True)
        results.append(torch.cat([one.ravel() for one in (output, *gradients)]))
    tolerance = {torch.float64: 1e-10, torch.float32: 1e-3, torch.bfloat16: 4e-2}[dtype]
    torch.testing.assert_close(*results, atol=tolerance * float(results[1].detach().abs().max()), rtol=0)


@pytest.mark.parametrize("kernel", ["fused", "variable length", "SDPA", "SDPA as on a GPU", "formula"])
def test_every_kernel_equals_the_formula_on_any_reach(kernel, request, monkeypatch):
    calls = request.getfixturevalue("flash") if kernel == "variable length" else []
    monkeypatch.setattr(kernels.hooks, "HAS_CPU_ATTENTION", kernel == "fused")
    monkeypatch.setattr(segments, "_LEAST_PIECE", 2)
    monkeypatch.setattr(segments, "_MOST_SEGMENTS", 4)
    monkeypatch.setattr(segments, "_RECENT", deque(maxlen=1))
    if kernel == "SDPA as on a GPU":
        monkeypatch.setattr(segments, "_size_classes", lambda counts, _: -(-counts // 3))
    for seed in range(100):
        assert_equals_the_formula(random_reach(seed), seed, softcap=0.7 if kernel == "formula" else None)
    assert kernel != "variable length" or (len(calls) > 80 and max(map(len, calls)) == 4 + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", DEVICES)
def test_long_rows_equal_the_formula_in_the_dtypes_of_training(device, dtype):
    for seed in range(40 if device == "cuda" else 4):
        assert_equals_the_formula(random_reach(seed, 200), seed, device=device, dtype=dtype)


def rollouts(prompt, replies):
    """The reach of a prompt and its replies, in a flat row."""
    index = torch.full((len(replies), prompt + max(replies)), -1)
    index[:, :prompt] = torch.arange(prompt)
    for row, reply in enumerate(replies):
        index[row, prompt : prompt + reply] = index.max() + 1 + torch.arange(reply)
    whole = Reach.whole(*index.shape, True, "cpu")
    return Reach(whole.first, whole.last, None, index)


def test_a_tree_takes_one_call_of_the_variable_length_kernel(flash):
    assert_equals_the_formula(rollouts(9, [3, 1, 5]), 1)
    assert flash == [[0, 12, 13, 18]]


def test_the_backward_pass_keeps_no_copy_of_a_prompt():
    kept, tensors = [], torch.randn(3, 1, 2, 100 + 16 * 3, 8, requires_grad=True).unbind()
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one):
        kernels.attend(*tensors, rollouts(100, 16 * [3]), kernels.Scoring())
    assert sum(one.numel() for one in kept if one.is_floating_point()) < 4.2 * tensors[0].numel()


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_attention_has_the_same_gradients_on_the_variable_length_kernel(device, request):
    torch.compiler.reset()
    calls, dtype = (request.getfixturevalue("flash"), torch.float64) if device == "cpu" else ([1], torch.bfloat16)
    attend = torch.compile(kernels.attend, backend="aot_eager" if device == "cpu" else "inductor", fullgraph=True)
    for seed, replies in ((0, [3, 1, 5]), (4, [2, 5, 2])):
        assert_equals_the_formula(rollouts(9, replies), seed, attend, device, dtype)
    assert calls


def test_compiled_layers_copy_the_lengths_to_the_host_once_and_find_the_segments_made(monkeypatch):
    torch.compiler.reset()
    found, find = [], segments.segments_of
    monkeypatch.setattr(kernels, "segments_of", lambda *given: found.append((given[0], find(*given))) or found[-1][1])

    @torch.compile(backend="aot_eager", fullgraph=True)
    def layers(states, ids):
        for _ in range(3):
            states = segment_attention(states, states, states, ids)
        return states

    layers(torch.randn(1, 2, 5, 8, requires_grad=True), torch.tensor([[1, 1, 2, 2, 2]])).sum().backward()
    assert len(found) == 6
    assert len({description.data_ptr() for description, _ in found}) == len({id(made) for _, made in found}) == 1


def test_padding_and_strided_features_do_not_reach_the_variable_length_kernel(flash):
    query, key, value = torch.randn(3, 2, 2, 8, 300).mT  # as from a convolution
    ids = torch.tensor([[1] * 4 + [2] + [0] * 295, [0] * 300])
    expected = value.clone()
    expected[0, :, :4] = torch.nn.functional.scaled_dot_product_attention(
        *(tensor[0, :, :4] for tensor in (query, key, value)), is_causal=True
    )
    torch.testing.assert_close(segment_attention(query, key, value, ids), expected)
    torch.testing.assert_close(segment_attention(query[1:], key[1:], value[1:], ids[1:]), value[1:])
    torch.testing.assert_close(
        segment_attention(*(one[:1, :, :4] for one in (query, key, value)), ids[:1, :4]), expected[:1, :, :4]
    )
    assert flash == [[0, 4]] * 2


@pytest.mark.parametrize("device", DEVICES)
def test_more_segments_than_a_gpu_launches_at_once(device):
    value = torch.randn(1, 1, 140_000, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    nothing, ids = torch.zeros_like(value), torch.arange(140_000)[None] // 2 + 1
    found = segment_attention(nothing, nothing, value, ids, causal=False)
    torch.testing.assert_close(found[0, 0, ::2], value.view(-1, 2, 8).mean(1), atol=0.02, rtol=0.02)
    assert (torch.autograd.grad(found.sum(), value)[0] == 1).all()


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_batch_without_a_key_gives_zeros_and_a_gradient(dropout):
    """Or its rank would leave the others waiting for gradients."""
    tensors, whole = torch.randn(3, 2, 2, 4, 8, requires_grad=True).unbind(), Reach.whole(2, 4, True, "cpu")
    reach = Reach(whole.first, whole.last, torch.zeros(2, 4, dtype=torch.bool))
    found = kernels.attend(*tensors, reach, kernels.Scoring(dropout=dropout))
    assert not torch.stack([found, *torch.autograd.grad(found.sum(), tensors)]).any()


def test_sdpa_is_called_without_cudnn_and_as_the_user_allows(monkeypatch):
    """Only its formula has second derivatives. The segments are made without autograd, as for a reference model."""
    allowed, sdpa = [], kernels.scaled_dot_product_attention
    monkeypatch.setattr(
        kernels,
        "scaled_dot_product_attention",
        lambda *given, **options: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()) or sdpa(*given, **options),
    )
    states, ids = torch.randn(1, 1, 7, 2, dtype=torch.float64, requires_grad=True), torch.tensor([[1] * 4 + [2] * 3])
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]):
        with torch.inference_mode():
            segment_attention(states, states, states, ids)
        assert torch.autograd.gradgradcheck(lambda one: segment_attention(one, one, one, ids), [states], fast_mode=True)
    assert set(allowed) == {False}


def test_a_kernel_without_a_switch_for_shared_heads_is_not_given_one(flash, monkeypatch):
    def older(*arguments, return_aux, scale, window_size):
        return varlen.varlen_attn(*arguments, return_aux=return_aux, scale=scale, window_size=window_size, **shares)

    shares = {"enable_gqa": True} if "enable_gqa" in kernels.fused.parameters_of(varlen.varlen_attn) else {}
    monkeypatch.setattr(kernels, "variable_length_kernel", lambda *_: older)
    assert_equals_the_formula(rollouts(4, [2, 3]), 1)
    assert len(flash) == 1


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_compiled_layers_take_flat_rows_of_any_batch_with_one_graph(kind):
    """Between a model's own mask builder and its own attention layer."""
    torch.compiler.reset()
    sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "sliding_window": 3}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, intermediate_size=8, vocab_size=8, **sizes)
    model, graphs, given = transformers.AutoModel.from_config(config, attn_implementation=NAME), [], {}
    layer = model.layers[0].self_attn
    layer.register_forward_hook(lambda _, __, inputs, output: given.update(inputs, output=output[0]), with_kwargs=True)
    compiled = torch.compile(
        layer.forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for rows, length in ((3, 9), (5, 12), (1, 7), (2, 6)):
        tokens = (torch.arange(length) > torch.arange(rows)[:, None] + 2).long()
        real = torch.arange(length) < length - torch.arange(rows)[:, None]
        model(tokens, attention_mask=real, use_cache=False)
        index = index_of(tokens.numpy(), real.numpy(), np.zeros((rows, length), bool))
        cells = real.flatten().nonzero()[np.unique(index[real], return_index=True)[1], 0]
        states, *rotations = (
            tensor.detach().expand(rows, -1, -1).flatten(0, 1)[cells[None]]
            for tensor in (given["hidden_states"], *given["position_embeddings"])
        )
        found = compiled(states, tuple(rotations), given["attention_mask"].flattened(index))[0]
        torch.testing.assert_close(found[0, index[real]], given["output"][real])
    assert len(graphs) == 1


@pytest.mark.parametrize("how", ["plainly", "checkpointed", "compiled"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_compacted_model_keeps_its_gradient_in_mixed_precision(device, how):
    if device == "cpu" and how == "compiled":
        pytest.skip("Compiling for a CPU takes a minute.")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(vocab_size=64, num_hidden_layers=2, head_dim=32, sliding_window=90, **sizes)
    model, tokens, gradients = transformers.MistralForCausalLM(config).to(device), torch.randint(64, (4, 150)), []
    tokens[:, :70] = tokens[0, :70]
    real = torch.arange(150) < torch.tensor([[150], [71], [100], [140]])
    batch = {"input_ids": tokens, "attention_mask": real, "labels": tokens.where(real, -100)}
    if how == "checkpointed":
        model.gradient_checkpointing_enable()
    for is_compacted in (False, True):
        run = compact(model) if is_compacted else model
        run = torch.compile(run) if is_compacted and how == "compiled" else run
        with torch.autocast(device, torch.bfloat16):
            run(**{name: tensor.to(device) for name, tensor in batch.items()}).loss.backward()
        gradients.append(torch.cat([weight.grad.ravel() for weight in model.parameters()]))
        model.zero_grad()
    assert (gradients[1] - gradients[0]).norm() < 0.03 * gradients[0].norm()
    assert compaction_of(model).computed < real.sum() - 3 * 69
