"""Running a language model's head on the distinct tokens that a label needs, and on others only if they are read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.collate.marks import IGNORED
from infeed.integrations.transformers.compaction.flat_row import FlatRow, Index
from infeed.integrations.transformers.compaction.inputs import Call
from infeed.integrations.transformers.compaction.pending import PendingLogits, can_wait


def _distinct_cells(states: Any, row: FlatRow | None) -> Index:
    """Which cells of the head's input `[rows, length, features]` are the same token. All padding is one token."""
    rows, length = states.shape[:2]
    if row is not None and row.index.shape[0] == rows and row.index.shape[1] >= length:
        index = Index.of(row.index.places[:, -length:] + 1)  # `logits_to_keep` keeps the last cells.
        if index.is_reshape or index.loses_nothing(states):
            return index
    return Index(np.arange(rows * length).reshape(rows, length), np.arange(rows * length))


@dataclass
class Scored:
    """Asks for logits `[1, tokens, vocabulary]` of only the distinct tokens that have one of these targets."""

    targets: Any  # [rows, length], each at the cell that predicts it
    rows: Any = None  # filled in: the row of the logits for each target


def run_head(head: Any, states: Any, call: Call, scored: Scored | None) -> Any:
    """What `head(states)` gives, or what is `scored`, for the least work."""
    row, labels = call.row, call.reader.labels
    if states.ndim != 3 or (row is None and labels is None and scored is None):
        return head(states)
    if scored is not None:
        index = _distinct_cells(states, row)
        tokens = index.places_on(states.device)[:, -scored.targets.shape[1] :]
        tokens, scored.rows = tokens[scored.targets.to(tokens.device) != IGNORED].unique(return_inverse=True)
        return head(index.gather(states)[:, tokens])
    # The last cell of a row has no label in any case.
    waits = labels is not None and can_wait(head) and (row is not None or (labels == IGNORED).sum() > len(labels))
    if waits:
        return PendingLogits.of(head, states, _distinct_cells(states, row), lambda: call.is_running)
    if row is not None and (index := _distinct_cells(states, row)).is_worth_copies:
        return index.spread(head(index.gather(states)))
    return head(states)


class FusedHead:
    """Has TRL's fused head score each distinct pair of a token and a label once, where it would score each cell.

    That head takes the backbone's states and the labels in any one shape. The labels must be passed before the backbone
    has run, and so they are an empty tensor until `pick` fills them in.
    """

    def __init__(self, inputs: dict[str, Any]) -> None:
        shifted, count = inputs.get("shift_labels"), inputs.get("num_items_in_batch")
        self._targets = inputs["labels"][:, 1:] if shifted is None else shifted
        self._labelled, self._labels = self._targets != IGNORED, self._targets.new_empty(0)
        self._count = self._labelled.sum().clamp(min=1) if count is None else count
        self.inputs = inputs | {"shift_labels": self._labels, "num_items_in_batch": self._count}

    @staticmethod
    def takes(inputs: dict[str, Any]) -> bool:
        labels = inputs.get("labels") if inputs.get("shift_labels") is None else inputs["shift_labels"]
        has_candidates = inputs.get("support_ids") is not None or inputs.get("score_ids") is not None
        return labels is not None and not has_candidates and bool((labels[:, 1:] != IGNORED).any())

    def pick(self, output: Any, row: FlatRow | None) -> Any:
        """The backbone's `output` with only the states of the pairs."""
        states, labels = output.last_hidden_state, self._targets[self._labelled]
        index, span = _distinct_cells(states, row), labels.max() + 1
        tokens = index.places_on(labels.device)[:, : self._targets.shape[1]][self._labelled]
        pairs, self._pairs = (tokens * span + labels).unique(return_inverse=True)
        self._labels.set_((pairs % span)[None])
        cells = index.firsts_on(states.device)[(pairs // span).to(states.device)]
        output.last_hidden_state = states.flatten(0, 1).index_select(0, cells)[None]
        return output

    def in_cells(self, output: Any) -> Any:
        """The head's `output` in the shape of the labels. Its loss has counted each pair once."""
        once = output.log_probs.sum()
        for name, value in list(output.items()):
            if value.shape == self._labels.shape:
                labelled, pairs = self._labelled.to(value.device), self._pairs.to(value.device)
                output[name] = value.new_zeros(labelled.shape).masked_scatter(labelled, value[0, pairs])
        output["loss"] = output.loss + (once - output.log_probs.sum()) / self._count
        return output
