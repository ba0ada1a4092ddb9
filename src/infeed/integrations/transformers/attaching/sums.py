"""The losses that are known to be a sum over a batch's examples, so that the examples may go into other passes.

Everything here is a list of what is allowed. A trainer, an option, a model or an adapter that is not on it is unknown.
"""

import inspect
import re
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from transformers.loss import loss_utils
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.hooks import trl
from infeed.integrations.transformers.models import ctc_reduction, is_built_in, mixing_of_rows, unwrapped

Divisor = Literal["step", "examples", "labels", "completions"]

# Not `aot`, which sorts a batch's rewards, nor `sft`, which mixes a mean over tokens into a mean over pairs.
_PAIR_LOSSES = {
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "discopop", "udpo"),
    *("exo_pair", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"),
}
_GRPO_LOSSES: dict[str, Divisor] = {
    **dict.fromkeys(["dapo", "cispo", "vespo"], "step"),
    **dict.fromkeys(["grpo", "dr_grpo", "sapo", "luspo"], "examples"),
    "bnpo": "completions",
}
_ADAPTERS = {"LORA", "IA3", "LOHA", "LOKR", "OFT", "VERA"}  # Others add tokens, or a penalty to each pass's loss.

_HEADS = re.compile("LM|MT|Generation|SpeechToText|EncoderDecoder|Classification|Choice|CTC")
_BY_EXAMPLE = re.compile("(Sequence|Audio|Image)Classification|Choice")
# The names to do with a loss in the `forward` of a head that has just one. A router's is checked apart.
_CRITERIA = {"loss_function", "CrossEntropyLoss", "mlm_loss_fct"}
_HARMLESS = {
    *("loss", "loss_fct", "masked_lm_loss", "mlm_loss", "MSELoss", "BCEWithLogitsLoss", "ctc_loss_reduction"),
    *("aux_loss", "aux_loss_coef", "router_aux_loss_coef", "load_balancing_loss_func"),
}


class Sum(NamedTuple):
    """A batch's loss is the sum of a term for each example, divided by a number."""

    divisor: Divisor  # one that is the same for the whole step, or the batch's count of these
    sides: int = 1  # the rows of an example. A batch has all first sides, and then all second ones.
    labels: Literal["input", "output", "example"] = "example"  # what they run along, or that each example has its own
    shifts: bool = False  # A row's first label is no target.
    takes_count: bool = False  # Given `num_items_in_batch`, it divides by that.
    is_causal: bool = False  # Nothing depends on what follows a row's last label.
    logits: Literal["none", "labels", "all"] = "none"  # the cells whose logits it needs at once


def known_sum(trainer: Any) -> Sum | str:
    """The trainer's loss, or why it is not known to be a sum."""
    kind = trl.trl_class(trainer)
    if reason := own_loss(trainer):
        return reason
    if reason := next(filter(None, map(_mixing, scoring_models(trainer))), None):
        return reason
    if getattr(trainer, "aux_loss_enabled", _setting(trainer.model, "output_router_logits")):
        return "the router's auxiliary loss is taken over each batch"
    if kind is not None and not trl.has_known_names(trainer):
        return f"this version of {kind} is not known"
    found = _of_head(trainer) if kind is None else _of_trl(trainer, kind)
    if found is None:
        return f"the loss of {kind or type(unwrapped(trainer.model)).__name__}, as it is set, is no known sum"
    # The decoders that are made of an encoder's layers may look ahead, or choose their keys by the row's length.
    is_encoder = _setting(trainer.model, "model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return found._replace(is_causal=False) if is_encoder else found


def models_of(trainer: Any) -> list[Any]:
    """The model, and whatever others the trainer holds: a reference, teachers and reward models."""
    found = [trainer.model]
    for name, value in vars(trainer).items():
        if not name.endswith("dataset") and name != "model_wrapped":
            members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            found += [member for member in members if isinstance(member, torch.nn.Module)]
    return list(dict.fromkeys(found))


def scoring_models(trainer: Any) -> list[Any]:
    """The models that Transformers and TRL run on the training batches."""
    teachers = getattr(trainer, "teacher_models", {}) if trl.trl_class(trainer) == "DistillationTrainer" else {}
    others = [getattr(trainer, "ref_model", None), *teachers.values()]
    return [trainer.model, *(model for model in others if isinstance(model, torch.nn.Module))]


def sees_width(trainer: Any) -> bool:
    """Whether a token's values depend on the width of its batch: NEFTune's noise does, and so do some rotations."""
    ropes = [str(_setting(model, "rope_parameters")) for model in scoring_models(trainer)]
    return bool(trainer.neftune_noise_alpha) or any(kind in rope for rope in ropes for kind in ("dynamic", "longrope"))


def own_loss(trainer: Any) -> str | None:
    """What makes the loss one that is not Transformers' or TRL's, if anything does. It may then read anything."""
    for name in (*hooks.LOSS_METHODS, *trl.LOSS_METHODS):
        if hasattr(trainer, name) and not _is_a_librarys(getattr(trainer, name)):
            return f"{type(trainer).__name__} has its own {name}"
    if callable(trainer.compute_loss_func):
        return "the trainer has a compute_loss_func"
    for model in scoring_models(trainer):
        inner = unwrapped(model)
        is_wrapped_plainly = model is inner or _library_of(type(model)) in ("torch", "peft", "deepspeed")
        if not is_wrapped_plainly or not is_built_in(inner):
            return f"{type(inner if is_wrapped_plainly else model).__name__} is not one of Transformers' own models"
        if _library_of(inspect.unwrap(inner.forward)) not in ("transformers", "liger_kernel"):
            return f"the forward of {type(inner).__name__} has been replaced"
    return None


def _is_a_librarys(method: Any) -> bool:
    """A decorator shows in the globals of a method, and what it decorates in the module."""
    if isinstance(method, partial):
        return _library_of(method.func) == "infeed" and _is_a_librarys(method.args[0])
    decorator = getattr(method, "__globals__", {}).get("__name__", "").partition(".")[0]
    return _library_of(method) in ("transformers", "trl") and decorator in ("transformers", "trl", "torch")


def _library_of(function: Any) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _setting(model: Any, name: str) -> Any:
    return getattr(unwrapped(model).config.get_text_config(), name, None)


def _mixing(model: Any) -> str | None:
    """Why `model` may not give a sum over the rows of a batch, whatever its head."""
    inner = unwrapped(model)
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type not in _ADAPTERS:
            return f"{type(adapter).__name__} may change the loss of each batch"
    reason = mixing_of_rows(inner.config.get_text_config(), inner)
    return reason and f"{type(inner).__name__} mixes examples, since {reason}"


def _of_trl(trainer: Any, kind: str) -> Sum | None:
    logits: Literal["none", "all"] = "none" if trl.has_fused_head() else "all"
    if kind == "SFTTrainer" and trainer.args.loss_type in ("nll", "dft", "chunked_nll"):
        if logits == "all":
            return _of_head(trainer)
        logits = "none" if trainer.label_smoother is None else "all"
        return Sum("labels", labels="input", shifts=True, takes_count=logits == "none", is_causal=True, logits=logits)
    if kind == "DPOTrainer" and _PAIR_LOSSES.issuperset(getattr(trainer, "loss_types", ["unknown"])):
        return Sum("examples", sides=2, is_causal=True, logits=logits)
    if kind == "RewardTrainer":
        return Sum("examples", sides=2)
    if not trl.has_fused_head():  # Before it, a kernel could take a rollout's loss in a way of its own.
        return None
    if kind == "RLOOTrainer":
        return Sum("examples", is_causal=True)
    if kind == "DistillationTrainer":
        return Sum("step", is_causal=True)
    if kind == "GRPOTrainer" and trainer.args.loss_type in _GRPO_LOSSES:
        ranks_entropies = getattr(trainer.args, "top_entropy_quantile", 1.0) < 1
        if not ranks_entropies and not trl.rewards_entropy(trainer):
            return Sum(_GRPO_LOSSES[trainer.args.loss_type], is_causal=True)
    return None


def _of_head(trainer: Any) -> Sum | None:
    """The loss that the model computes itself, or that the label smoother does."""
    model = unwrapped(trainer.model)
    name, forward = type(model).__name__, inspect.unwrap(type(model).forward)
    code = forward.__code__
    names = {
        word for word in (*code.co_names, *code.co_varnames) if re.search("loss|entropy|shift(ed)?_l", word.lower())
    }
    if _library_of(forward) == "liger_kernel" and name.endswith("ForCausalLM"):
        names = {"loss_function"}  # which Liger's kernel stands in for
    if not _HEADS.search(name) or not names & _CRITERIA or names - _CRITERIA - _HARMLESS:
        return None
    criterion = model.loss_function if "loss_function" in names else None
    if criterion is not None and not criterion.__module__.startswith("transformers.loss."):
        return None
    if ctc := ctc_reduction(model):
        return Sum("step" if ctc == "sum" else "examples")
    if _BY_EXAMPLE.search(name):
        return Sum("labels")
    if criterion not in (
        None,
        loss_utils.ForCausalLMLoss,
        loss_utils.ForMaskedLMLoss,
        loss_utils.ForTokenClassification,
    ):
        return None
    predicts_next, smooths = criterion is loss_utils.ForCausalLMLoss, trainer.label_smoother is not None
    is_causal = predicts_next and not model.config.is_encoder_decoder
    return Sum(
        "labels",
        labels="output" if model.config.is_encoder_decoder else "input",
        shifts=name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() if smooths else predicts_next,
        takes_count=is_causal and not smooths and trainer.model_accepts_loss_kwargs,
        is_causal=is_causal,
        logits="labels" if is_causal and not smooths else "all",
    )
