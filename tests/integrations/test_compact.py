"""A compacted model gives the outputs and gradients of the plain one, from each distinct token once."""

import copy
import io
import warnings
from functools import cache, partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from integrations.compactable import CAUSAL, DECODER, DISTINCT, ROWS, padded, pair
from launch import launch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.integrations.neftune import activate_neftune
from trl.trainer.utils import add_fused_lm_head

import infeed
from infeed.integrations.transformers import check_isolation, compact, step_loss, token_logps, uncompact
from infeed.integrations.transformers.compaction.model import abilities_of, compaction_of

pytestmark = pytest.mark.filterwarnings("error:compact leaves", "ignore::FutureWarning")


def without(batch, *keys):
    return {key: value for key, value in batch.items() if key not in keys}


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5)


def assert_alike(plain, compacted, batch, loss_of=lambda output: output.loss, real=None):
    outputs = []
    for model in (compacted, plain):
        torch.manual_seed(0)
        outputs.append(model(**batch))
    found, expected = outputs
    close(loss_of(found), loss_of(expected))
    if "logits" in expected:
        real = batch["attention_mask"] > 0 if real is None else real
        close(*(out.logits[real] if out.logits.shape[:2] == real.shape else out.logits for out in outputs))
    close(gradient(compacted, loss_of(found)), gradient(plain, loss_of(expected)))
    return found, expected


def tokens_through(module):
    """A list that grows by the number of tokens that `module` gets."""
    counts = []
    module.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[:-1].numel()))
    return counts


@pytest.mark.parametrize("kind", CAUSAL)
def test_a_decoder_gives_the_same_from_its_distinct_tokens_wherever_the_padding_is(kind):
    plain, model = pair(kind)
    counts = compaction_of(model)
    for side, positions in [("right", False), ("left", True), ("left", False), ("middle", True), ("middle", False)]:
        before, positions = counts.computed, positions and kind not in ("bloom", "mamba")
        batch = padded(side=side, positions=positions)
        batch["labels"][:, 1:][batch["attention_mask"][:, :-1] == 0] = -100
        assert_alike(plain, model, batch)
        assert counts.computed - before == (DISTINCT if side != "left" or positions else sum(map(len, ROWS)))
    assert (counts.cells, counts.tokens) == (5 * 5 * 13, 5 * sum(map(len, ROWS)))


ROW = st.lists(st.sampled_from([0, 8, 8, 9]), min_size=7, max_size=7)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(ROW, min_size=1, max_size=7), st.booleans(), st.booleans())
@pytest.mark.parametrize("kind", ["mistral", "lfm2"])
def test_any_pattern_of_padding_and_prefixes_gives_the_same(kind, rows, positions, labels_on_padding):
    plain, model = shared_pair(kind)
    ids = torch.tensor(rows)
    batch = {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.masked_fill(ids == 0, -100)}
    batch |= {"labels": ids} if labels_on_padding else {}
    batch |= {"position_ids": ((ids > 0).cumsum(1) - 1).clamp(min=0)} if positions else {}
    assert_alike(plain, model, batch | {"num_items_in_batch": 9})


shared_pair = cache(pair)


def test_only_distinct_tokens_reach_the_layers_and_only_labelled_ones_the_head():
    _, model = pair()
    mlp, head = tokens_through(model.model.layers[1].mlp), tokens_through(model.lm_head)
    state = torch.get_rng_state()
    output = model(**padded())
    assert (mlp, head) == ([DISTINCT], [6 + 3 + 3 + 1])
    assert torch.equal(state, torch.get_rng_state())
    assert output.logits.shape == (5, 13, 64)
    assert output.logits.float().detach().dtype == torch.float32
    output.loss.backward()
    assert len(head) == 1


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_logits_that_are_read_late_are_those_of_the_call(kind):
    plain, model = pair(kind)
    batch = padded()
    real = batch["attention_mask"] > 0
    assert_alike(plain, model, batch, lambda output: output.loss + output.logits[real].square().mean())

    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, tensor: 2 * tensor)

    assert_alike(plain, model, batch, lambda output: Doubled.apply(output.logits)[real].mean())
    output, expected = model(**batch), plain(**batch).logits.detach()
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    torch.save(output.logits.detach(), stored := io.BytesIO())
    close(torch.load(io.BytesIO(stored.getvalue()))[real], expected[real])
    close(torch.tensor(output.logits.detach().numpy())[real], expected[real])


@pytest.mark.parametrize("kind", ["llama", "mixtral", "mamba"])
def test_hidden_states_kept_logits_and_tuples_have_the_callers_shapes(kind):
    plain, model = pair(kind)
    batch = without(padded(side="left", positions=kind != "mamba"), "labels")
    real = batch["attention_mask"] > 0
    found, expected = (one(**batch, output_hidden_states=True).hidden_states for one in (model, plain))
    close([states[real] for states in found], [states[real] for states in expected])
    for keep in (2, torch.tensor([10, 12])):
        close(model(**batch, logits_to_keep=keep).logits, plain(**batch, logits_to_keep=keep).logits)
    found, expected = (one.base_model(**batch, return_dict=False) for one in (model, plain))
    assert len(found) == len(expected)
    close(found[0][real], expected[0][real])


def test_a_loss_of_the_callers_may_predict_the_first_token_from_the_padding_before_it():
    plain, model = pair()
    batch = without(padded(side="left"), "labels")
    targets = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)[:, 1:]
    assert_alike(plain, model, batch, lambda out: torch.nn.functional.cross_entropy(out.logits[:, :-1].mT, targets))
    assert not compaction_of(model).padding_was_read


@pytest.mark.parametrize("kind", ["bloom", "gemma2"])
def test_eager_attention_from_the_padding_before_a_row_is_left_to_the_plain_model(kind):
    """A cell that may see nothing then sees its whole row."""
    batch = padded(side="left")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    with pytest.warns(UserWarning, match="where the loss reads padded cells"):
        assert_alike(*pair(kind, attn_implementation="eager"), batch)


@pytest.mark.skipif("hy_v4" not in transformers.CONFIG_MAPPING, reason="Transformers has no such model yet")
def test_layers_may_hand_on_several_streams_for_each_token():
    ranks = dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8)
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model("hy_v4", **DECODER | ranks | experts, hc_mult=3, index_n_heads=2)
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    assert_alike(plain, model := compact(copy.deepcopy(plain)), padded())
    assert compaction_of(model).computed == DISTINCT


def test_a_bias_in_a_recurrent_layer_reaches_the_padding_in_the_middle_of_a_row():
    """It is too small for the probe to notice."""
    plain, rows = pair("mamba", use_bias=True)[0], [[*range(3, 12), last] for last in range(20, 26)]
    for layer in plain.backbone.layers:
        torch.nn.init.constant_(layer.mixer.in_proj.bias, 0.01)
    batch, model = without(padded(rows, "middle"), "labels"), compact(copy.deepcopy(plain))
    found, expected = (one(**batch).logits[batch["attention_mask"] > 0] for one in (model, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-6)


def test_padding_is_computed_again_once_a_loss_has_read_it():
    plain, model = pair()
    batch = without(padded(), "labels")
    model(**batch).logits.square().mean().backward()
    assert compaction_of(model).padding_was_read
    with pytest.warns(UserWarning, match="a loss has read its outputs on padding"):
        assert_alike(plain, model, batch, lambda output: output.logits.mean())


def test_embeddings_are_shared_only_where_no_cell_needs_a_gradient_of_its_own():
    plain, model = pair()
    batch = padded()
    embeddings = plain.get_input_embeddings()(batch.pop("input_ids")).detach()
    assert_alike(plain, model, batch | {"inputs_embeds": embeddings})
    assert compaction_of(model).computed == DISTINCT
    embeddings.requires_grad_()
    close(*(torch.autograd.grad(one(**batch, inputs_embeds=embeddings).loss, embeddings) for one in (model, plain)))


def test_token_types_tell_equal_tokens_apart():
    batch = padded()
    batch["token_type_ids"] = (torch.arange(5)[:, None] == 2) * (torch.arange(13) >= 4) * 1
    plain, model = pair("gpt2")
    assert_alike(plain, model, batch)
    assert compaction_of(model).computed == DISTINCT + 3


def test_neftune_adds_the_same_noise_and_dropout_is_shared():
    plain, model = (one.train() for one in pair())
    for one in (plain, model):
        activate_neftune(one, 5.0)
    assert_alike(plain, model, padded())
    assert compaction_of(model).computed == sum(map(len, ROWS))
    logits = pair("gpt2")[1].train()(**padded()).logits
    assert torch.equal(logits[0, :7], logits[2, :7])


@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "wrapped"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "bloom"])
def test_checkpointed_layers_run_again_as_they_did_after_other_calls(kind, how):
    plain, model = (one.train() for one in pair(kind))
    if how == "wrapped":
        layers = model.transformer.h if kind == "bloom" else model.model.layers
        layers[0], layers[1] = map(checkpoint_wrapper, layers)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    batches = padded(), padded(ROWS[::-1]), {"input_ids": torch.tensor([[9] * DISTINCT]), "use_cache": False}
    batches[2]["labels"] = batches[2]["input_ids"]
    found, expected = (gradient(one, sum(one(**batch).loss for batch in batches)) for one in (model, plain))
    close(found, expected)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False),
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["lm_head"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["lora", "head", "prompt"],
)
def test_peft_is_compacted_before_or_after(config, first):
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, copy.deepcopy(config))

    plain, model = pair()
    plain, model = adapted(plain), adapted(model) if first else compact(adapted(uncompact(model)))
    batch, virtual = padded(), 2 * config.is_prompt_learning
    assert_alike(plain, model, batch, real=torch.nn.functional.pad(batch["attention_mask"], (virtual, 0), value=1) > 0)
    assert compaction_of(model).computed == (sum(map(len, ROWS)) + 5 * virtual if virtual else DISTINCT)
    close(-token_logps(model, batch).sum() / (batch["labels"] != -100).sum(), plain(**batch).loss)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_trls_fused_head_gives_the_same_from_each_pair_of_token_and_label(kind):
    plain, model = pair(kind)
    for one in (plain, model):
        add_fused_lm_head(one, temperature=0.7, outputs=("log_probs", "entropy"))
    found, expected = assert_alike(plain, compact(model), padded(side="left") | {"fused_lm_head": True})
    close(dict(found), dict(expected))
    found, expected = assert_alike(plain, model, padded() | {"fused_lm_head": True, "num_items_in_batch": 50})
    close(dict(found), dict(expected))
    assert_alike(plain, uncompact(model), padded())


def test_autocast_and_half_precision_are_compacted():
    plain, model = pair("qwen3_5_text")
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = model(**padded()), plain(**padded())
    assert found.logits.dtype == expected.logits.dtype
    assert found.loss.item() == pytest.approx(expected.loss.item(), rel=1e-2)
    assert compaction_of(model).computed == DISTINCT
    assert abilities_of(pair("mixtral")[1].bfloat16())[:3] == (True, True, True)
    assert abilities_of(pair("deberta-v2", "")[1].bfloat16())[:3] == (True, False, False)


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "deberta-v2"])
def test_an_encoder_loses_its_padding_and_shares_nothing(kind):
    for head, labels in [("ForMaskedLM", {}), ("ForSequenceClassification", {"labels": torch.tensor([0, 1, 1, 0, 1])})]:
        plain, model = pair(kind, head)
        assert_alike(plain, model, padded() | labels)
        assert compaction_of(model).computed == sum(map(len, ROWS))


def test_heads_that_read_padding_get_it():
    spans = dict.fromkeys(["start_positions", "end_positions"], torch.ones(5, dtype=int))
    assert_alike(*pair("bert", "ForQuestionAnswering"), without(padded(), "labels") | spans)
    for pad, computed in [(0, DISTINCT), (1, DISTINCT + 5)]:  # This head takes the last token that is not `pad`.
        plain, model = pair("llama", "ForSequenceClassification", pad_token_id=pad)
        assert_alike(plain, model, padded() | {"labels": torch.tensor([0, 1, 1, 0, 1])})
        assert compaction_of(model).computed == computed
    plain, model = pair("bert", "")
    masks = without(padded(), "labels")
    masks["input_ids"][masks["attention_mask"] == 0] = 4
    close(model(**masks)[0], plain(**masks)[0])


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder_loses_the_padding_of_both_sides(kind):
    plain, model = pair(kind, "ForSeq2SeqLM")
    labels = padded(ROWS[::-1])["input_ids"]
    batch = padded() | {"labels": labels.masked_fill(labels == 0, -100)}
    assert_alike(plain, model, batch, real=labels > 0)
    assert compaction_of(model).computed == 2 * sum(map(len, ROWS)) + 5
    close(-token_logps(model, batch).sum() / (labels > 0).sum(), plain(**batch).loss)


def with_images(kind):
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 4, "patch_size": 2}
    if kind == "gemma3":
        text = DECODER | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
        config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    else:
        config = transformers.LlavaConfig(text_config=DECODER, vision_config=transformers.CLIPVisionConfig(**vision))
    config.image_token_id = 60
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize("kind", ["llava", "gemma3"])
def test_a_model_of_images_shares_text_and_is_right_on_images(kind):
    plain, batch = with_images(kind), padded()
    model = compact(copy.deepcopy(plain))
    assert_alike(plain, model, batch | ({"token_type_ids": 0 * batch["input_ids"]} if kind == "gemma3" else {}))
    assert compaction_of(model).computed == DISTINCT
    batch = padded([[5, 60, 60, 60, 60, *ends] for ends in ([8, 9], [8, 10, 11])])
    batch |= {"pixel_values": torch.randn(2, 3, 4, 4)}
    batch |= {"token_type_ids": (batch["input_ids"] == 60).long()} if kind == "gemma3" else {}
    assert_alike(plain, model, batch)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_generating_and_a_cache_that_was_not_asked_for_are_unaffected(kind):
    plain, model = pair(kind)
    batch = without(padded(side="left"), "labels")
    assert torch.equal(*(one.generate(**batch, max_new_tokens=3, do_sample=False) for one in (model, plain)))
    assert compaction_of(model).cells == 0
    step = {"input_ids": torch.full((5, 1), 9), "attention_mask": torch.ones(5, 14)}
    step["attention_mask"][:, :13] = batch["attention_mask"]
    close(*(one(**step, past_key_values=one(**batch).past_key_values).logits for one in (model, plain)))
    assert 0 < compaction_of(model).computed < 5 * 13


def test_a_compacted_model_is_saved_copied_and_undone(tmp_path):
    plain, model = pair()
    model(**padded())
    assert compact(model) is model
    assert list(model.state_dict()) == list(plain.state_dict())
    model.save_pretrained(tmp_path)
    assert_alike(plain, transformers.AutoModelForCausalLM.from_pretrained(tmp_path), padded())
    torch.save(model, tmp_path / "whole")
    copies = copy.deepcopy(model), torch.load(tmp_path / "whole", weights_only=False)
    torch.nn.init.zeros_(model.model.layers[0].mlp.up_proj.weight)
    for one in copies:
        assert_alike(plain, one, padded())
        assert compaction_of(one).computed == 2 * DISTINCT
    assert compaction_of(uncompact(model)) is None
    assert [vars(module).keys() for module in model.modules()] == [vars(module).keys() for module in plain.modules()]
    assert model.config._attn_implementation == plain.config._attn_implementation


def test_what_cannot_be_done_exactly_is_left_and_said_once():
    class Smoothing(torch.nn.Module):
        def forward(self, states):
            return states + states.roll(1, 1)

    plain, model = pair()
    for one in (plain, model):
        one.model.layers[1].mlp = Smoothing()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert_alike(plain, model, padded())
        assert_alike(plain, model, padded(side="left"))
    assert [str(one.message)[:34] for one in said] == ["compact leaves LlamaModel as it is"]
    assert compaction_of(model).computed == compaction_of(model).cells


def test_new_batches_need_no_new_compilation():
    plain, model = (one.train() for one in pair("lfm2"))
    graphs, counts = [], []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for number in range(5):
        batch = padded([row + [30] * (number % 3) for row in ROWS[: 5 - number // 2]])
        batch |= {"output_hidden_states": True}
        assert_alike(plain, compiled, batch, lambda output: output.loss + output.hidden_states[1][:, 0].mean())
        counts.append(len(graphs))
    assert 0 < counts[1] == counts[-1]


def test_a_model_that_must_be_one_graph_runs_as_it_is():
    plain, model = pair()
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="saves nothing under fullgraph"):
        assert_alike(plain, torch.compile(model, backend="eager", fullgraph=True), padded() | {"use_cache": False})


def test_rows_may_have_adapters_of_their_own():
    torch.manual_seed(0)
    plain = peft.get_peft_model(pair()[0], peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    model, names = compact(copy.deepcopy(plain)), {"adapter_names": ["default", "__base__"] * 2 + ["__base__"]}
    for batch in (padded() | names, padded(), padded() | names):
        assert_alike(plain, model, batch)
    assert compaction_of(model).computed == 2 * 5 * 13 + DISTINCT


def examples():
    return [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in ROWS]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "mamba"])
def test_step_loss_compacts_a_hybrid_model_to_pack_it(kind, flat):
    plain, model = pair(kind)
    loader = partial(infeed.Loader, examples(), per_step=5, to="torch")
    with pytest.raises(ValueError, match="or try compact"):
        check_isolation(uncompact(model))
    packed = loader(infeed.Pack(24), collate=infeed.CausalLM(flat=flat))
    alone = loader(infeed.Fixed(1), collate=infeed.CausalLM())
    found, expected = (
        gradient(one, sum(step_loss(one, batch) for batch in batches))
        for one, batches in ((model, packed), (plain, alone))
    )
    close(found, expected)
    with pytest.raises(ValueError, match="only where it is compacted"):
        model(**next(iter(packed)) | {"use_cache": True})


def test_step_loss_refuses_packed_rows_that_nothing_keeps_apart_and_leaves_a_sound_model_alone():
    (batch,) = infeed.Loader(examples(), infeed.Pack(40), collate=infeed.CausalLM(), to="torch")
    with pytest.raises(ValueError, match=r"attends across the examples of a packed row.*Dynamic or Buckets\.$"):
        step_loss(model := uncompact(pair("bloom")[1]), batch)
    assert "forward" not in vars(model)
    step_loss(model := pair()[0], batch)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("policy", [infeed.Fixed(5), infeed.Pack(40)], ids=["padded", "packed"])
@pytest.mark.parametrize("kind", ["gemma2", "lfm2"])
def test_token_logps_are_those_of_each_example_alone(kind, policy):
    plain, model = (pair(kind, attn_implementation="eager" if kind == "gemma2" else "sdpa")[0] for _ in range(2))
    ids, batch = next(infeed.Loader(examples(), policy, collate=infeed.CausalLM(), to="torch").with_ids())
    head, found = tokens_through(model.lm_head), token_logps(model, batch | {"advantage": 1})
    rows = [torch.tensor(ROWS[i]) for i in ids.ravel() if i >= 0]
    expected = torch.cat([plain(row[None]).logits[0, 1:-1].log_softmax(-1).gather(1, row[2:, None]) for row in rows])
    close(found[batch["labels"] != -100], expected[:, 0])
    assert not found[batch["labels"] == -100].any()
    assert head[-1] == 7 + 2 + 3
    close(gradient(model, found.sum()), gradient(plain, expected.sum()))
    assert (compaction_of(model) is not None) == (kind == "lfm2" and isinstance(policy, infeed.Pack))


def test_two_processes_get_the_gradient_of_one_under_ddp_and_fsdp():
    for found in launch(Path(__file__).with_name("compacted.py"), 2):
        assert len(found) == 8
        assert not {name: both for name, both in found.items() if both[0] > 1e-5 or both[1] > 0.9}
