"""Every architecture of text in Transformers, made tiny: do infeed's attention and `compact` give what they should?

    python benchmarks/architectures.py attention [MODEL_TYPE ...]
    python benchmarks/architectures.py causal|masked|seq2seq|images [MODEL_TYPE ...]

The first compares logits and gradients under attn_implementation="infeed", on packed rows and on a padded batch, with
those of each example alone under eager attention. The second compares the compacted models of one kind with the plain
ones, with padding on either side and in the middle, and on packed rows. Models of images are given text. The exit
status is 1 if any differ without an error, or if a compacted model fails. Nothing is downloaded.
"""

import copy
import sys
import textwrap
import warnings
from collections import defaultdict

import huggingface_hub.constants
import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import infeed
from infeed.integrations.transformers import compact, step_loss
from infeed.integrations.transformers.compaction.model import abilities_of, compaction_of

KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "images": (transformers.AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
MOST_WEIGHTS = 40_000_000
PACKED = infeed.Pack(24, rows=2)
TINY = {
    96: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size lru_width",
    32: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim moe_intermediate_size "
    "ffn_hidden_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size "
    "dense_intermediate_size prefix_dense_intermediate_size mamba_d_ssm",
    16: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input "
    "linear_key_head_dim linear_value_head_dim mamba_d_state mamba_chunk_size swa_head_dim kv_channels",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    5: "sliding_window attention_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts zero_expert_num num_hidden_layers n_layer n_layers num_layers "
    "decoder_layers swa_num_attention_heads encoder_layers encoder_attention_heads "
    "num_decoder_layers depth",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts "
    "swa_num_key_value_heads",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id bos_token_id eos_token_id decoder_start_token_id num_kv_shared_layers",
}
SIZES = {name: size for size, names in TINY.items() for name in names.split()}

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8}
SPECIAL = {name: {"use_cache": False} for name in ("dory", "kimi_linear", "rwkv", "xlstm")}  # Tiny caches fail.
SPECIAL |= {name: {"decoder_start_token_id": 0} for name in ("t5", "longt5", "switch_transformers")}
SPECIAL |= {
    "bamba": MAMBA | {"mamba_expand": 2, "mamba_d_head": 32, "attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}, "ffn_config": {"hidden_size": 64}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": MAMBA,
    "granitemoehybrid": MAMBA | {"mamba_d_head": 32, "layer_types": ["mamba", "attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "roc_bert": {"shape_vocab_size": 9, "pronunciation_vocab_size": 9},
    # It masks the token after each ignored label. A query that is left without any key would average its whole row.
    "t5_gemma_module": {"bos_token_id": 2, "sliding_window": 20},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "num_hidden_layers": 6},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny(kind, decoder=True):
    """A configuration of this class with its sizes replaced, so that it derives its lists of layers anew."""
    default = kind()
    fields = default.to_dict()
    options = {name: size for name, size in SIZES.items() if name in fields}
    options |= {name: None for name in ("sliding_window", "q_lora_rank") if name in fields and fields[name] is None}
    if "kv_lora_rank" in options:  # Latent attention has a key for each head, and rotates a part of it.
        options |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in options else {})
    options |= {name: True for name in ("is_decoder",) if name in fields and decoder}
    options |= {name: 0.1 for name in ("initializer_range", "init_std") if name in fields}
    parts = {name: getattr(default, name, None) for name in kind.sub_configs}
    options |= {name: tiny(type(part), decoder).to_dict() for name, part in parts.items() if part is not None}
    return kind(**options | SPECIAL.get(kind.model_type, {}))


def make(config, attention, kind="causal"):
    torch.manual_seed(0)
    options = {"attn_implementation": attention, "dtype": torch.float32}
    return KINDS[kind][0].from_config(copy.deepcopy(config), **options).eval()


def small(name, attention, kind="causal"):
    config = tiny(transformers.CONFIG_MAPPING[name], kind in ("causal", "images"))
    with torch.device("meta"):
        if sum(weight.numel() for weight in make(config, attention, kind).parameters()) > MOST_WEIGHTS:
            raise ValueError("too large")
    return config, make(config, attention, kind)


def outcome(model, logits, loss=0.0):
    """The logits, and the gradient of `loss` and a fixed mixture of them."""
    mixture = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad((logits * mixture).mean() + loss, weights, materialize_grads=True)
    return logits.detach(), torch.cat([gradient.ravel() for gradient in gradients])


def errors_of(found, expected):
    """A description of the differences, unless they are rounding."""
    errors = [
        float((ours - theirs).abs().max() / theirs.abs().max()) for ours, theirs in zip(found, expected, strict=True)
    ]
    return (
        None if all(error < 2e-4 for error in errors) else f"outputs by {errors[0]:.1e}, gradients by {errors[1]:.1e}"
    )


def verdict_on_attention(name):
    examples = [np.random.default_rng(length).integers(3, 90, length) for length in (13, 2, 7, 7, 9, 3)]
    try:
        config, plain = small(name, "eager")
        alone = [plain(input_ids=torch.tensor(ids)[None], use_cache=False).logits[0] for ids in examples]
        expected = outcome(plain, torch.cat(alone))
    except Exception as error:
        return "not made tiny", repr(error)
    passed = []
    for form, policy in {"padded": infeed.Fixed(6), "packed": PACKED, "packed, with a cache": PACKED}.items():
        loader = infeed.Loader(
            examples, policy, collate=infeed.CausalLM(pad=1, segment_ids=True), to="torch", prefetch=0
        )
        ids, batch = next(loader.with_ids())
        segments, ids = batch["segment_ids"], ids.reshape(len(batch["input_ids"]), -1)
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids") if key in batch}
        try:
            model = make(config, "infeed")
            logits = model(**inputs, use_cache="cache" in form).logits
        except Exception as error:
            if isinstance(error, ValueError) and any(word in str(error) for word in ('"infeed"', "Pad instead")):
                return "padded only" if passed else "refused", str(error)
            return "fails", f"{form}: {error!r}"
        places = [np.argwhere(ids == index)[0] for index in range(len(examples))]
        found = outcome(model, torch.cat([logits[row][segments[row] == slot + 1] for row, slot in places]))
        if errors := errors_of(found, expected):
            return "WRONG", f"{form}: {errors}"
        passed.append(form)
    return "equal", ""


def padded_batches():
    """Rows with common prefixes, longer than the windows, and other than those that `compact` tries."""
    common, own = list(range(3, 11)), np.random.default_rng(0).integers(11, 90, (5, 9)).tolist()
    rows = [common + own[0], common + own[1][:3], own[2][:6], common[:5] + own[3][:7], common + own[0][:2] + own[4][:4]]
    for form, left, holes in [("right", False, 0), ("left", True, 0), ("middle", False, 2)]:
        cells = [row[:4] + [0] * holes + row[4:] for row in rows]
        ids = torch.tensor([[0] * (20 - len(row)) * left + row + [0] * (20 - len(row)) * (not left) for row in cells])
        labels = ids.masked_fill((ids < 8) | (ids.roll(1, 1) == 0), -100)
        yield form, rows, {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def verdict_on_compact(name, kind):
    def run(model, batch):
        # In evaluation, T5Gemma masks other tokens if it makes a cache than if it does not.
        output = model(**batch | ({"use_cache": False} if name == "t5gemma" else {}))
        cells = batch["labels"] != -100 if model.config.is_encoder_decoder else batch["attention_mask"] > 0
        return outcome(model, torch.cat([output.logits[cells].ravel(), output.loss[None]]), output.loss)

    batches = list(padded_batches())
    try:
        config, plain = small(name, None, kind)
        expected = [run(plain, batch | {"use_cache": False}) for *_, batch in batches]
        if not all(part.isfinite().all() for values in expected for part in values):
            raise ValueError("not finite")
    except Exception as error:
        return "not made tiny", repr(error)
    model = compact(make(config, None, kind))
    try:
        for (form, _, batch), values in zip(batches, expected, strict=True):
            if errors := errors_of(run(model, batch), values):
                return "WRONG", f"{form}: {errors}"
        able, said, rows = abilities_of(model), "; ".join(compaction_of(model).said), batches[0][1]
        if able.padding and compaction_of(model).computed == compaction_of(model).cells:
            able = able._replace(padding=False, prefixes=False, packing=False)
        if able.packing and kind in ("causal", "images"):
            try:
                found = loss_of_step(model, rows, infeed.Pack(40, rows=2))
            except ValueError as refusal:
                able, said = able._replace(packing=False), str(refusal)
            else:
                if errors := errors_of(found, loss_of_step(plain, rows, infeed.Fixed(1))):
                    return "WRONG", f"packed: {errors}"
    except Exception as error:
        return "FAILS", repr(error)
    packs = able.packing and kind in ("causal", "images")
    gains = [gain for gain, has in [("padding", able.padding), ("prefixes", able.prefixes), ("packing", packs)] if has]
    return ", ".join(gains) or "left as it is", said


def loss_of_step(model, rows, policy):
    loader = infeed.Loader(rows, policy, collate=infeed.CausalLM(), per_step=len(rows), to="torch", prefetch=0)
    loss = sum(step_loss(model, batch) for batch in loader)
    return outcome(model, loss[None], loss)


def main(kind, *chosen):
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    names = defaultdict(list)
    for name in chosen or KINDS["causal" if kind == "attention" else kind][1]:
        result, reason = verdict_on_attention(name) if kind == "attention" else verdict_on_compact(name, kind)
        names[result].append(name)
        print(f"{name:28} {result:27} {reason:.150}", flush=True)
    for result, listed in names.items():
        print(f"\n{result} ({len(listed)}):\n{textwrap.fill(', '.join(listed), 120, break_on_hyphens=False)}")
    sys.exit("WRONG" in names or "FAILS" in names)


if __name__ == "__main__":
    main(*sys.argv[1:])
