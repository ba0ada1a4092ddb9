"""Every causal architecture in Transformers, made tiny: does attn_implementation="infeed" give what it should?

    python benchmarks/architectures.py [MODEL_TYPE ...]

Logits and gradients of packed rows and of a padded batch are compared with those of each example alone under eager
attention. The exit status is 1 if any differ without an error. Nothing is downloaded.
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
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import infeed
import infeed.integrations.transformers

MOST_WEIGHTS = 40_000_000
PACKED = infeed.Pack(24, rows=2)
TINY = {
    96: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size lru_width",
    32: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim moe_intermediate_size ffn_hidden_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size "
    "dense_intermediate_size prefix_dense_intermediate_size mamba_d_ssm",
    16: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input "
    "linear_key_head_dim linear_value_head_dim mamba_d_state mamba_chunk_size swa_head_dim kv_channels",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    5: "sliding_window attention_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts zero_expert_num num_hidden_layers n_layer n_layers num_layers "
    "decoder_layers swa_num_attention_heads",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts "
    "swa_num_key_value_heads",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id bos_token_id eos_token_id num_kv_shared_layers",
}
SIZES = {name: size for size, names in TINY.items() for name in names.split()}

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8}
SPECIAL = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}, "ffn_config": {"hidden_size": 64}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": MAMBA,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "roc_bert": {"shape_vocab_size": 9, "pronunciation_vocab_size": 9},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "num_hidden_layers": 6},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny(kind):
    """A configuration of this class with its sizes replaced, so that it derives its lists of layers anew."""
    default = kind()
    fields = default.to_dict()
    options = {name: size for name, size in SIZES.items() if name in fields}
    options |= {name: None for name in ("sliding_window", "q_lora_rank") if name in fields and fields[name] is None}
    if "kv_lora_rank" in options:  # Latent attention has a key for each head, and rotates a part of it.
        options |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in options else {})
    options |= {name: True for name in ("is_decoder",) if name in fields}
    options |= {name: 0.1 for name in ("initializer_range", "init_std") if name in fields}
    parts = {name: getattr(default, name, None) for name in kind.sub_configs}
    options |= {name: tiny(type(part)).to_dict() for name, part in parts.items() if part is not None}
    return kind(**options | SPECIAL.get(kind.model_type, {}))


def make(config, attention):
    torch.manual_seed(0)
    options = {"attn_implementation": attention, "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), **options).eval()


def outcome(model, logits):
    """The logits, and the gradient of a fixed mixture of them."""
    mixture = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad((logits * mixture).sum(), weights, materialize_grads=True)
    return logits.detach(), torch.cat([gradient.ravel() for gradient in gradients])


def verdict(name):
    examples = [np.random.default_rng(length).integers(3, 90, length) for length in (13, 2, 7, 7, 9, 3)]
    try:
        config = tiny(transformers.CONFIG_MAPPING[name])
        with torch.device("meta"):
            if sum(weight.numel() for weight in make(config, "eager").parameters()) > MOST_WEIGHTS:
                return "not made tiny", "too large"
        plain = make(config, "eager")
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
        errors = [
            float((ours - theirs).abs().max() / theirs.abs().max())
            for ours, theirs in zip(found, expected, strict=True)
        ]
        if not all(error < 2e-4 for error in errors):
            return "WRONG", f"{form}: logits by {errors[0]:.1e}, gradients by {errors[1]:.1e}"
        passed.append(form)
    return "equal", ""


def main():
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    names = defaultdict(list)
    for name in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        result, reason = verdict(name)
        names[result].append(name)
        print(f"{name:28} {result:14} {reason:.150}", flush=True)
    for result, listed in names.items():
        print(f"\n{result} ({len(listed)}):\n{textwrap.fill(', '.join(listed), 120, break_on_hyphens=False)}")
    sys.exit("WRONG" in names)


if __name__ == "__main__":
    main()
