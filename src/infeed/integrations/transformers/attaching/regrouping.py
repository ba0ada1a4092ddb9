"""Dividing the examples of a step's batches into other passes, which give the same loss from fewer tokens."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from infeed.arrays.prefixes import Prefixes
from infeed.arrays.types import Ints
from infeed.collate.base import Batch
from infeed.integrations.transformers.attaching.rows import Rows
from infeed.integrations.transformers.attaching.sums import Sum, scoring_models, sees_width
from infeed.integrations.transformers.compaction.model import Abilities, abilities_of
from infeed.integrations.transformers.isolation import require_isolation
from infeed.integrations.transformers.loss import weigh
from infeed.integrations.transformers.models import ctc_reduction, is_packed, is_sharded, unwrapped
from infeed.integrations.transformers.passes import ForwardPass
from infeed.planning.dynamic import Dynamic
from infeed.planning.plan import plan
from infeed.planning.policy import Policy
from infeed.planning.tree.division import divide

_WORTH = 0.03  # the share of the tokens that a division must save over a simpler one


@dataclass(frozen=True, eq=False)
class _Pool:
    """Examples that may change places, since their batches have one form and divide their losses by one number."""

    rows: Rows
    batches: list[Ints]  # the examples of each of the trainer's batches
    cells: list[int]  # of each of those
    divisor: int | None  # unless it is the same for the whole step


class _Selection(NamedTuple):
    """The examples of one pass."""

    pool: _Pool
    examples: Ints

    @property
    def batch(self) -> Batch:
        return self.pool.rows.take(self.examples)


def _cells_a_token(trainer: Any) -> int:
    """Outputs keep the padded shape. So many of their cells take about the memory of one token's activations.

    A cell takes three hidden states. A token takes thirty in a layer whose activations are kept, and one in a layer
    that is checkpointed, as FSDP may do by itself.
    """
    model = unwrapped(trainer.model)
    layers = int(getattr(model.config.get_text_config(), "num_hidden_layers", None) or 1)
    is_checkpointed = trainer.is_fsdp_enabled or any(getattr(m, "gradient_checkpointing", 0) for m in model.modules())
    return (30 + layers) // 3 if is_checkpointed else min(10 * layers, 32)


class Regrouping:
    """For one run of a trainer whose loss is a known sum. All processes must make the same calls."""

    def __init__(self, trainer: Any, loss: Sum, policy: Policy | None) -> None:
        self._trainer, self._loss, self._ctc = trainer, loss, ctc_reduction(trainer.model)
        each = [abilities_of(model) for model in (trainer.model_wrapped, *scoring_models(trainer)[1:])]
        self._can = Abilities(*map(all, zip(*each, strict=True)))
        if getattr(unwrapped(trainer.model).config, "output_attentions", False):  # Its calls are then not compacted.
            self._can = Abilities()
        elif trainer.neftune_noise_alpha:  # Each row has its own noise.
            self._can = self._can._replace(prefixes=False)
        self._policy, self._packs = policy, policy is not None and policy.packs
        makes_logits = loss.logits == "all" or (loss.logits == "labels" and not self._can.sparse_head)
        self._memory_goes_by_cells = makes_logits or any(one.whole_sequences for one in each)
        self._cells_a_token = _cells_a_token(trainer)
        self._pad = getattr(unwrapped(trainer.model).config.get_text_config(), "pad_token_id", None) or 0
        # A pass without an image would leave out the layers of a sharded tower, which the other processes run.
        is_whole = not any(map(is_sharded, scoring_models(trainer)))
        self._image_token = getattr(unwrapped(trainer.model).config, "image_token_id", None) if is_whole else None
        may_cut = {"input", "output"} if loss.is_causal or self._can.padding else {"output"}
        self._may_cut = set() if sees_width(trainer) else may_cut

    def may_gain(self, batches: int) -> bool:
        """Whether there is a reason to look at a step of so many batches."""
        return self._policy is not None or (batches > 1 and self._can.prefixes)

    def passes(self, batches: list[Any], num_items: Any) -> tuple[list[ForwardPass], float] | None:
        """A step's passes, and how many times their cells its batches have. None means that the batches stay."""
        loss = self._loss._replace(divisor="step") if self._loss.takes_count and num_items is not None else self._loss
        if (groups := self._groups(self._pools(batches, loss, self._may_cut))) is None:
            return None
        passes = []
        for group in groups:
            inputs, count = self._counted(group.batch, loss)
            if self._packs and is_packed(inputs):
                require_isolation(self._trainer.model_wrapped, inputs, may_switch=True)
            weight = 1.0 if group.pool.divisor is None else count / max(group.pool.divisor, 1)
            # If the loss is divided by `num_items_in_batch` the weight cancels, and if it is a mean it is needed.
            passes.append(ForwardPass(inputs, weight, None if num_items is None else num_items * (weight or 1), count))
        cells = sum(sum(pool.cells) for pool in {group.pool for group in groups})
        return passes, cells / sum(pool.rows.cells(examples) for pool, examples in groups)

    def rows_to_score(self, batches: list[Any]) -> list[Ints] | None:
        """For batches of one width, which are only scored: the rows of each pass, counted through all batches."""
        groups = self._groups(self._pools(batches, Sum("step", is_causal=True), set()))
        return None if groups is None else [group.examples for group in groups]

    def _counted(self, batch: Batch, loss: Sum) -> tuple[Batch, int]:
        """The inputs of a pass, and how many it has of what its loss is a mean over."""
        if "labels" in batch:
            inputs, count, _ = weigh(batch, self._ctc, loss.shifts)
            return batch if loss.divisor == "step" else inputs, int(count)
        if loss.divisor == "completions":
            return batch, int((batch["completion_mask"] * batch.get("tool_mask", 1)).sum())
        return batch, len(next(value for value in batch.values() if getattr(value, "ndim", 0) > 1)) // loss.sides

    def _pools(self, batches: list[Any], loss: Sum, may_cut: set[str]) -> list[_Pool]:
        """There are none if a batch cannot be taken apart, or if its examples may run together."""
        alike = defaultdict(list)
        for batch in batches:
            rows = Rows.of(batch, loss, self._pad, may_cut, self._image_token)
            if rows is None or (is_packed(batch) and not (self._can.packing or self._packs)):
                return []
            alike[rows.form, None if loss.divisor == "step" else self._counted(batch, loss)[1]].append(rows)
        pools = []
        for (_, divisor), parts in alike.items():
            ends = np.cumsum([len(part) for part in parts])
            own = np.split(np.arange(ends[-1]), ends[:-1])
            pools.append(_Pool(Rows.joined(parts), own, [part.cells() for part in parts], divisor))
        return pools

    def _groups(self, pools: list[_Pool]) -> list[_Selection] | None:
        """Equally many in all processes, since passes communicate. If one process keeps its batches, all do."""
        room = max((cells for pool in pools for cells in pool.cells), default=0)
        divisions = [self._division(pool, room) for pool in pools]
        groups = [_Selection(pool, one) for pool, division in zip(pools, divisions, strict=True) for one in division]
        differs = any(division is not pool.batches for pool, division in zip(pools, divisions, strict=True))
        own = torch.tensor([[len(groups), sum(len(pool.rows) for pool in pools), differs]])
        passes, examples, changed = self._trainer.accelerator.gather(own.to(self._trainer.args.device)).T.tolist()
        if not any(changed) or max(passes) > min(examples):
            return None
        while len(groups) < max(passes):
            pool, fullest = groups.pop(max(range(len(groups)), key=lambda at: len(groups[at].examples)))
            groups += [_Selection(pool, half) for half in np.array_split(fullest, 2)]
        return groups

    def _division(self, pool: _Pool, room: int) -> list[Ints]:
        """The simplest of a few divisions, unless another has clearly fewer tokens. None has more than the batches."""
        rows, policy = pool.rows, self._policy
        everything, can_share = np.arange(len(rows)), self._can.prefixes and self._is_compacted(rows)
        shares = can_share and rows.distinct(everything) < (1 - _WORTH) * rows.tokens(everything)
        if policy is not None and policy.distinct_budget is not None and not can_share:
            policy = Dynamic(policy.distinct_budget, max_rows=getattr(policy, "max_rows", None))
        if policy is None:
            if not shares or not self._saves(rows, [everything], pool.batches):
                return pool.batches
            choices = [pool.batches, _with_few_images(rows, self._within_memory(rows, room), pool.batches)]
        elif policy.distinct_budget is not None:
            choices = [_divided(rows.prefixes(), policy.distinct_budget, getattr(policy, "max_rows", None))]
        else:
            sizes = rows.sizes
            if policy.packs and rows.bounds is None and not self._is_compacted(rows):  # It would count no padding.
                sizes = np.tile(sizes.max(0), (len(rows), 1))
            choices = [_planned(sizes, [everything], policy), _planned(sizes, pool.batches, policy)]
            if shares:
                most = max(1, int(1 / policy.load(sizes).max(initial=1 / len(rows))))
                choices.append(_planned(sizes, _divided(rows.prefixes(), rows.cells(everything), most), policy))
        best = choices[0]
        for choice in choices[1:]:
            if self._saves(rows, choice, best) or self._tokens(rows, best) > sum(pool.cells):
                best = choice
        return best

    def _within_memory(self, rows: Rows, room: int) -> list[Ints]:
        """Passes that need no more memory than a plain batch of `room` cells."""
        (order, shared, lengths), widest = rows.prefixes(), int(rows.sizes.max())
        with_outputs = Prefixes(order, shared, lengths + widest // self._cells_a_token)
        most = max(1, room // widest) if self._memory_goes_by_cells else None
        return _divided(with_outputs, room + room // self._cells_a_token, most)

    def _is_compacted(self, rows: Rows) -> bool:
        is_understood = rows.needs_no_padding and (self._can.media or rows.is_plain_text)
        return self._can.padding and is_understood and (self._can.gaps or not rows.has_gaps)

    def _saves(self, rows: Rows, division: list[Ints], other: list[Ints]) -> bool:
        return self._tokens(rows, division) < (1 - _WORTH) * self._tokens(rows, other)

    def _tokens(self, rows: Rows, division: list[Ints]) -> int:
        """How many the model would compute."""
        if not self._is_compacted(rows):
            return sum(map(rows.cells, division))
        return sum(map(rows.distinct if self._can.prefixes else rows.tokens, division))


def _divided(prefixes: Prefixes, budget: int, max_rows: int | None) -> list[Ints]:
    """Each pass in the order of the prefixes, so that halving it parts the examples that have least in common."""
    passes = divide(prefixes, budget, max_rows=max_rows, overhead=1.0).pass_of[prefixes.order]
    return [prefixes.order[passes == one] for one in np.unique(passes)]


def _with_few_images(rows: Rows, division: list[Ints], batches: list[Ints]) -> list[Ints]:
    """With no more distinct images in a pass than the trainer's batches have images, for the tower's memory."""
    if rows.media is None:
        return division
    keys = np.array([sides[0].key if sides[0].inputs else -1 for sides in rows.media])
    most, passes = max(1, *((keys[batch] >= 0).sum() for batch in batches)), []
    for one in division:
        is_new = (np.diff(keys[one], prepend=-1) != 0) & (keys[one] >= 0)
        passes += np.split(one, np.flatnonzero(is_new)[most::most])
    return passes


def _planned(sizes: Ints, groups: list[Ints], policy: Policy) -> list[Ints]:
    """Each group in the fewest passes that fit the policy. An example that is too large has one of its own."""
    fits, passes = (policy.clip(sizes) == sizes).all(axis=1), []
    for group in groups:
        if len(fitting := group[fits[group]]) > 1:
            step = plan(sizes[fitting], policy, shuffle=False, per_step=len(fitting))[0]
            passes += [fitting[shard.ids[shard.ids >= 0]] for shard in step]
            group = group[~fits[group]]
        passes += list(group[:, None])
    return [one for one in passes if len(one)]
