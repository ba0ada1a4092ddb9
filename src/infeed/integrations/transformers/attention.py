"""`attn_implementation="infeed"`: a mask that stays a description, and the attention that reads it."""

import copy
from typing import Any, NoReturn

import torch
from transformers import masking_utils

from infeed.integrations.torch.attention.kernels import Scoring, attend, attend_whole, by_formula
from infeed.integrations.torch.attention.reach import Reach

NAME = "infeed"
TOLD = "infeed_inputs"  # the keyword under which a model's inputs reach layers that are not given them
_INSTEAD = 'Use attn_implementation="sdpa" or "eager".'


class _NoTensor(ValueError, AttributeError):
    """An AttributeError too, so that `hasattr` can ask."""

    def __init__(self, who: str) -> None:
        super().__init__(f'{who} works on its attention mask itself, and "{NAME}" makes none. {_INSTEAD}')


class Mask:
    """What a model hands from its mask builder to its layers. It is no tensor, so a model that reads it is noticed."""

    ndim = 4

    def __init__(self, request: dict[str, Any]) -> None:
        self.shape = torch.Size([request["batch_size"], 1, request["q_length"], request["kv_length"]])
        config = request.get("config")
        self.model_type = getattr(config, "model_type", "This model")
        offsets = request.get("q_offset", 0), request.get("kv_offset", 0)
        from_the_start = all(isinstance(offset, int) and offset == 0 for offset in offsets)
        square, self.reach, self.dense = request["q_length"] == request["kv_length"] and from_the_start, None, None
        # Under `use_vmap` the model has added a rule of its own, by which a query may see any keys at all.
        if square and not request.get("use_vmap"):
            self.reach = _reach_of(request)
        else:
            exact = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            self.dense = masking_utils.sdpa_mask(**request | exact)
            if square and not torch.compiler.is_compiling():
                self.reach = _reach_like(self.dense, _kept(request))
        self.padding = request.get("attention_mask")
        self.is_cut = False  # at the examples that the layers are told of
        self.is_flat = False
        chunk, window = (getattr(config, name, None) for name in ("attention_chunk_size", "sliding_window"))
        self.chunk = chunk if self.dense is None and request.get("local_size") == chunk != window else None
        if self.reach is not None:
            self.reach.describe()  # A compiled layer could not keep it for the next.

    def cut_at(self, starts: Any) -> Reach:
        """Its reach inside the examples that begin at the bool `starts`."""
        assert self.reach is not None
        if self.chunk is None:
            return self.reach.cut_at(starts)
        # Unless Transformers is recent and has seen the examples, it counts chunks from the start of the row.
        keep, whole = self.reach.keep, Reach.whole(self.shape[0], self.shape[2], True, self.reach.first.device)
        examples = whole.cut_at(starts) if keep is None else whole.cut_at(starts).cut_at(keep & (keep.cumsum(1) == 1))
        return Reach(examples.last - (examples.last - examples.first) % self.chunk, examples.last, keep)

    def flattened(self, index: Any, starts: Any = None) -> "Mask":
        """The mask for layers that get the cells of this one's batch as one flat row.

        Args:
            index: `[rows, length]`: where each cell lies in the flat row, or -1. Depth-first order is the fastest.
            starts: Bool `[rows, length]`: where examples begin, if the rows are packed.
        """
        if self.reach is None or self.reach.first.shape != index.shape:
            raise ValueError(f"{self.model_type} has a cache or a mask of its own, so it cannot take a flat row.")
        reach, flat = self.reach if starts is None else self.cut_at(starts), copy.copy(self)
        flat.reach, flat.is_flat = Reach(reach.first, reach.last, reach.keep, index), True
        flat.reach.describe()
        return flat

    def refuse(self, *_: Any) -> NoReturn:
        raise _NoTensor(vars(self).get("model_type", "This model"))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise _NoTensor("This model")

    __getattr__ = __getitem__ = __invert__ = __add__ = __radd__ = __rsub__ = __mul__ = __and__ = __lt__ = refuse


def _kept(request: dict[str, Any]) -> Any:
    rows, length = request["batch_size"], request["q_length"]
    keep = masking_utils.prepare_padding_mask(request.get("attention_mask"), length, 0)
    return None if keep is None else keep[:, :length].expand(rows, length)


def _reach_like(dense: Any, keep: Any) -> Reach | None:
    """The reach that has this mask, if each query sees one run of keys around it."""
    places = torch.arange(dense.shape[-1], device=dense.device)
    seen = (dense[:, 0] | (places[:, None] == places)).byte()
    reach = Reach(seen.argmax(-1), len(places) - 1 - seen.flip(-1).argmax(-1), keep)
    return reach if torch.equal(reach.dense(), dense) else None


def _reach_of(request: dict[str, Any]) -> Reach:
    """Each of Transformers' own rules lets a query see one run of keys around it. Bisection finds the run's ends."""
    rows, length, device = request["batch_size"], request["q_length"], request["device"]
    sees, keep = request["mask_function"], _kept(request)
    if sees is masking_utils.causal_mask_function or sees is masking_utils.bidirectional_mask_function:
        whole = Reach.whole(rows, length, sees is masking_utils.causal_mask_function, device)
        return Reach(whole.first, whole.last, keep)
    row, queries = torch.arange(rows, device=device)[:, None], torch.arange(length, device=device)
    ends, sides = queries.expand(2, rows, length), torch.arange(-1, 2, 2, device=device)[:, None, None]
    stride = 1
    while 2 * stride < length:
        stride *= 2
    while stride:
        further = (ends + stride * sides).clamp(0, length - 1)
        ends, stride = torch.where(sees(row, row.new_zeros(()), queries, further), further, ends), stride // 2
    return Reach(ends[0], ends[1], keep)


def make_mask(**request: Any) -> Mask:
    made = request.get("attention_mask")  # by `generate`, or by a model around this one
    return made if isinstance(made, Mask) else Mask(request)


def _starts(query: Any, mask: Mask | None, inputs: dict[str, Any]) -> Any:
    """Where examples begin by what the layer is given, which is how FlashAttention knows.

    The mask builder is not told if there is a cache or a padding mask, and by some models never.
    """
    (rows, _, length, _), padding = query.shape, None if mask is None else mask.padding
    if (bounds := inputs.get("cu_seq_lens_q")) is not None:
        starts = torch.zeros(rows * length + 1, dtype=torch.bool, device=query.device)
        return starts.index_fill(0, bounds.long().to(query.device), True)[:-1].view(rows, length)
    positions = inputs.get("position_ids")
    if positions is None or positions.ndim != 2 or positions.shape[1] != length or len(positions) not in (1, rows):
        return None
    starts = (positions.to(query.device) == 0).expand(rows, length)
    if mask is not None and mask.chunk and padding is None:  # `cut_at` then replaces the mask builder's own cuts.
        return starts | (positions.diff(prepend=positions[:, :1]) != 1).to(query.device)
    return starts if padding is None or padding.shape[1] < length else starts & padding[:, -length:].to(query.device)


def attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **inputs: Any,
) -> tuple[Any, Any]:
    """The output, and the weights if they are asked for."""
    inputs = inputs.get(TOLD, {}) | {name: given for name, given in inputs.items() if given is not None}
    if "indices" in inputs or "block_indices" in inputs:
        raise ValueError(f'{type(module).__name__} picks keys by index, which "{NAME}" cannot do. {_INSTEAD}')
    shown = inputs.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False))
    length = query.shape[2]
    causal = length > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    # `s_aux` has a sink for each head, and `sinks` one for each query.
    sinks = inputs["s_aux"].reshape(-1, 1, 1) if "s_aux" in inputs else inputs.get("sinks")
    scoring, bias = Scoring(scaling, dropout, inputs.get("softcap"), sinks), inputs.get("position_bias")
    reach, mask = _pattern(attention_mask, query, key, causal, inputs)
    if reach is not None and bias is None and "sinks" not in inputs and not shown:
        return attend(query, key, value, reach, scoring).transpose(1, 2).contiguous(), None
    if reach is not None:
        if reach.index is not None:
            raise ValueError(f"{type(module).__name__} needs all its attention weights, so it cannot take a flat row.")
        mask = reach.dense().to(query.device)
    elif mask is None and causal and bias is not None:
        mask = torch.ones(length, key.shape[2], dtype=torch.bool, device=query.device).tril()
    if bias is not None and mask is not None:
        least = max(torch.finfo(bias.dtype).min, torch.finfo(key.dtype).min)
        bias = torch.where(mask, bias, least) if mask.dtype == torch.bool else bias + mask
    arguments = query, key, value, mask if bias is None else bias, causal and mask is None, scoring
    output, weights = by_formula(*arguments) if shown else (attend_whole(*arguments), None)
    return output.transpose(1, 2).contiguous(), weights


def _pattern(mask: Any, query: Any, key: Any, causal: bool, inputs: dict[str, Any]) -> tuple[Reach | None, Any]:
    """The layer's reach, or else its dense mask, if it has either."""
    if torch.is_tensor(mask):  # the caller's own
        return None, mask
    if mask is not None and mask.is_flat:
        return mask.reach, None
    (rows, _, length, _), device, compiling = query.shape, query.device, torch.compiler.is_compiling()
    square = (rows, length) == (len(key), key.shape[2])
    if square and mask is not None and mask.reach is not None and mask.shape == (rows, 1, length, length):
        reach = mask.reach
        if not mask.is_cut and (starts := _starts(query, mask, inputs)) is not None:
            reach = mask.cut_at(starts)
        if not compiling:  # The next layers then find it cut and described.
            mask.reach, mask.is_cut = reach, True
        return reach, None
    starts = _starts(query, mask, inputs)
    dense = None if mask is None else (mask.dense if mask.reach is None else mask.reach.dense()).to(device)
    if square and starts is not None:
        reach = Reach.whole(rows, length, causal and mask is None, device).cut_at(starts)
        return (reach, None) if dense is None else (None, dense & reach.dense())
    if starts is not None and length > 1 and not compiling and (starts.sum(1) > 1).any():
        raise ValueError(
            "These rows are packed, and attend to a cache or to another sequence, whose examples are not known. Pad "
            "instead, with Dynamic or Buckets."
        )
    return None, dense
