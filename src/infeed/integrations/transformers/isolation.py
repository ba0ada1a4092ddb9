"""Finding out whether a model keeps packed examples apart."""

from typing import Any

import torch
from transformers import PreTrainedModel

from infeed.collate.causal_lm import CausalLM
from infeed.feed.loader import Loader
from infeed.feed.shards import Shards
from infeed.integrations.transformers.attention import NAME
from infeed.integrations.transformers.models import evaluating, is_built_in, place_dependence, unwrapped
from infeed.planning.pack.policy import Pack

_LENGTH = 8  # of each example


def check_isolation(model: Any, *, rows: int = 2, flat: bool = False, length: int | None = None) -> None:
    """Raise ValueError unless `model` gives each example of a packed item the logits that it has alone.

    Some models, such as Bloom, attend across examples without any error. It also depends on the attention
    implementation, so check the model as you will train it. This takes four forward passes over a few tokens.

    Args:
        rows: As in `Pack`. FlashAttention finds the examples by itself only if there is one row.
        flat: As in `CausalLM`.
        length: Of the longest row, if there is a limit. Llama 4 treats the late tokens of long rows differently.
    """
    inner = unwrapped(model)
    check_length(inner, length)
    config = getattr(inner, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(f"{type(inner).__name__} has an encoder, which leaks between packed examples. Use Seq2Seq.")
    vocabulary = getattr(getattr(config, "text_config", config), "vocab_size", 8)
    generator, device = torch.Generator().manual_seed(0), next(model.parameters()).device
    tokens = torch.randint(vocabulary // 2, vocabulary, (2 * rows, _LENGTH), generator=generator, device="cpu")
    policy, alone = Pack(2 * _LENGTH, rows), Shards(rank=0, world_size=1)
    loader = Loader(tokens.numpy(), policy, collate=CausalLM(flat=flat), shards=alone, to=device, prefetch=0)
    item = {key: value for key, value in next(iter(loader)).items() if key not in ("labels", "num_items_in_batch")}
    examples = item["input_ids"].view(2 * rows, _LENGTH)

    def logits(**inputs: Any) -> Any:
        output = model(**inputs)
        output = output if torch.is_tensor(output) else output["logits"] if "logits" in output else output[0]
        return output.reshape(2 * rows, _LENGTH, -1)

    def with_changed(which: slice) -> Any:
        changed = examples.clone()
        changed[which] = (examples[which] + 1) % vocabulary
        return logits(**item | {"input_ids": changed.view_as(item["input_ids"])})

    with evaluating(model), torch.no_grad():
        packed, separate = logits(**item), logits(input_ids=examples, use_cache=False)
        leak = (with_changed(slice(0, None, 2)) - packed)[1::2]
        noise = (with_changed(slice(1, None)) - packed)[0]
    # Later tokens reach the first example only through rounding, as when they change how full the experts are. Running
    # alone changes shapes, which in mixed precision or TF32 rounds more than the dtype of the logits shows.
    scale = float(separate.abs().max())
    rounding = min(4 * float(noise.abs().max()), 8 * torch.finfo(packed.dtype).eps * scale) + 1e-4 * scale
    for cause, difference, tolerance in (
        ("attends across the examples of a packed row", leak, rounding),
        ("does not restart its positions at each example of a packed row", packed - separate, 0.1 * scale),
    ):
        if not (found := float(difference.abs().max())) <= tolerance:
            raise ValueError(
                f"{type(inner).__name__} {cause}: logits of up to {scale:.3g} change by {found:.3g}. Pad instead, with "
                f'Dynamic or Buckets, or try attn_implementation="{NAME}". FlashAttention needs CausalLM(flat=True).'
            )


def check_length(model: Any, length: int | None) -> None:
    """Raise if the unwrapped `model` is known to misplace the tokens of packed rows this long, or of any length."""
    if isinstance(model, PreTrainedModel) and (reason := place_dependence(model, length)):
        raise ValueError(f"{type(model).__name__} {reason}. Pad instead, with Dynamic or Buckets.")


def isolate(model: Any, rows: int, flat: bool) -> None:
    """Give `model` attention by segment in place of a dense one, if it takes that, and check its isolation."""
    inner = unwrapped(model)
    if is_built_in(inner) and (dense := inner.config._attn_implementation) in ("sdpa", "eager"):
        try:
            inner.set_attn_implementation(NAME)
            return check_isolation(model, rows=rows, flat=flat, length=2 * _LENGTH)
        except ValueError:
            inner.set_attn_implementation(dense)
    check_isolation(model, rows=rows, flat=flat, length=2 * _LENGTH)
