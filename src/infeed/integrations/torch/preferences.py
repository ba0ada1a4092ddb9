"""What preference losses are made of."""

from collections.abc import Mapping
from typing import Any

import torch

from infeed.collate.targets import IGNORED


def answer_logps(logits: torch.Tensor, batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed log-probabilities of the chosen answers and of the rejected ones, in float32 or wider.

    Args:
        logits: The model's, for an item of `Preference`.
        batch: That item. Both results have the shape of its `example_mask`, and 0 for filler.
    """
    labels, segments, pairs = (
        torch.as_tensor(batch[key], device=logits.device) for key in ("labels", "segment_ids", "example_mask")
    )
    if logits.shape[:-1] != labels.shape:
        raise ValueError(f"The logits are {list(logits.shape)}, but must be those of all {list(labels.shape)} tokens.")
    labels, segments = labels.flatten(0, -2), segments.flatten(0, -2)
    rows, places = torch.nonzero(labels != IGNORED, as_tuple=True)
    predictions = logits.flatten(0, -3)[rows, places - 1].to(torch.promote_types(logits.dtype, torch.float32))
    each = -torch.nn.functional.cross_entropy(predictions, labels[rows, places], reduction="none")
    sums = each.new_zeros(len(labels), 2 * pairs.numel() // len(labels))
    sums = sums.index_put((rows, segments[rows, places].long() - 1), each, accumulate=True)
    return sums[0::2].reshape(pairs.shape), sums[1::2].reshape(pairs.shape)
