"""Tiny models of many kinds, and rows with common prefixes."""

import copy
from functools import cache

import torch
import transformers

from infeed.integrations.transformers import compact

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 8}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0}
DELTA = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
SEQ2SEQ = {"vocab_size": 64, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 0}
BART = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 9.0, "factor": 2.0}
CONFIGS = {
    "llama": DECODER,
    "gpt2": SIZES,
    "mistral": DECODER | {"sliding_window": 3},
    "gemma2": DECODER | {"sliding_window": 3, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gpt_oss": DECODER | EXPERTS | {"sliding_window": 3},
    "mixtral": DECODER | EXPERTS,
    "phi3": DECODER | {"rope_parameters": LONG, "original_max_position_embeddings": 12, "max_position_embeddings": 24},
    "qwen3_5_text": DECODER | DELTA | {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "mamba": SIZES | {"state_size": 2},
    "bloom": SIZES,
    "opt": SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16, "init_std": 0.2},
    "bert": SIZES,
    "roberta": SIZES,
    "modernbert": SIZES | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "deberta-v2": SIZES | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 16},
    "t5": SEQ2SEQ | {"d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2},
    "bart": SEQ2SEQ | BART | {"init_std": 0.2},
}
CAUSAL = list(CONFIGS)[: list(CONFIGS).index("bert")]
PROMPT = [5, 6, 7, 8, 9, 10]
ROWS = [[*PROMPT, 11, 12, 13], [20, 21, 22, 23], [*PROMPT, 11, 14, 15, 16, 17], [*PROMPT, 18], [5, 6, 19]]
DISTINCT = 9 + 4 + 4 + 1 + 1


@cache
def _built(kind, head, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | options)
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def pair(kind="llama", head="ForCausalLM", **options):
    """The same model, plain and compacted."""
    plain = copy.deepcopy(_built(kind, head, **options))
    return plain, compact(copy.deepcopy(plain))


def padded(rows=ROWS, side="right", positions=False):
    """In the middle, a row has padding after its first three tokens too."""
    rows = [[*row[:3], 0, 0, *row[3:]] if side == "middle" else row for row in rows]
    fills = [[0] * (13 - len(row)) for row in rows]
    ids = torch.tensor([fill + row if side == "left" else row + fill for row, fill in zip(rows, fills, strict=True)])
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids < 8, -100)}
    batch["labels"][ids == 20] = -100
    return batch | ({"position_ids": ((ids > 0).cumsum(1) - 1).clamp(min=0)} if positions else {})
