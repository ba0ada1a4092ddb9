"""A trainer's own steps, arranged by a policy.

The trainer's DataLoader still draws the examples, so the order, the processes' shares and resuming are its own.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from infeed.collate.base import check_function_can
from infeed.collate.targets import ATTENTION
from infeed.integrations.hooks import Method, setting, wrap
from infeed.integrations.hooks import transformers as hooks
from infeed.integrations.hooks.trl import trl_class
from infeed.integrations.transformers.isolation import require_isolation
from infeed.integrations.transformers.loss import weigh
from infeed.integrations.transformers.models import own_loss_methods, unwrapped
from infeed.integrations.transformers.passes import ForwardPass, Passes
from infeed.planning.plan import plan
from infeed.planning.policy import Policy


@dataclass
class _Drawn:
    """One of the trainer's batches, not yet collated."""

    examples: list[Any]
    sizes: list[tuple[int, ...]]
    count: int  # what its loss would be the mean over


@dataclass(frozen=True)
class _Measure:
    """Takes the collator's place. Only the collator knows an example's size, so it is shown each one alone."""

    collator: Any
    main_input: str
    has_decoder: bool
    ctc: str | None
    shifts: bool

    def __call__(self, examples: list[Any]) -> _Drawn:
        alone = [self.collator([copy.copy(example)]) for example in examples]
        count = sum(int(weigh(batch, self.ctc, self.shifts).count) for batch in alone)
        return _Drawn(examples, list(map(self._size, alone)), count)

    def tokens(self, batch: Mapping[str, Any]) -> Any:
        """The tensor whose shape is the batch's size."""
        for name in (ATTENTION, self.main_input, *batch):
            if torch.is_tensor(batch.get(name)) and batch[name].ndim > 1:
                return batch[name]
        raise ValueError(f"The collator gives no tensor with a length, only {list(batch)}, so attach can save nothing.")

    def _size(self, batch: Mapping[str, Any]) -> tuple[int, ...]:
        rows, *lengths = self.tokens(batch).shape
        decoded = batch["labels"].shape[1:2] if self.has_decoder and "labels" in batch else ()
        return rows * max(lengths), *decoded


class FromPolicy(Passes):
    def __init__(self, trainer: Any, policy: Policy) -> None:
        check_function_can(policy, joins_shards=False)
        if policy.oversize != "error":
            raise ValueError(
                'oversize="drop" would change the steps. An example over the limit gets a pass of its own.'
            )
        if trainer.is_deepspeed_enabled:
            raise ValueError("DeepSpeed counts on equally many passes in every step. Use FSDP, or attach a Loader.")
        if trainer.accelerator.dispatch_batches:
            raise ValueError("dispatch_batches sends collated batches, which cannot be arranged anew. Turn it off.")
        is_standard = not own_loss_methods(trainer)
        super().__init__(trainer)
        self._policy, self._model = policy, unwrapped(trainer.model)
        # Such a loss is a sum over tokens, divided by a number that is the same for the whole step.
        is_sum = trainer.model_accepts_loss_kwargs and (self.shifts or trl_class(trainer) == "SFTTrainer")
        self._is_sum = self.ctc == "sum" or (is_standard and is_sum)
        wrap(trainer, get_train_dataloader=self._dataloader)

    def _dataloader(self, get_train_dataloader: Method) -> Any:
        trainer = self.trainer
        if not trainer.is_in_train:
            return get_train_dataloader()
        has_decoder = getattr(getattr(self._model, "config", None), "is_encoder_decoder", False)
        main_input = getattr(self._model, "main_input_name", "input_ids")
        self._measure = _Measure(trainer.data_collator, main_input, has_decoder, self.ctc, self.shifts)
        self._is_collator_checked = not self._policy.packs
        with (
            setting(trainer, data_collator=self._measure),
            setting(trainer.accelerator.dataloader_config, dispatch_batches=False),
        ):
            return get_train_dataloader()

    def next_step(self, batches: Iterator[Any], turns: int) -> tuple[list[ForwardPass], int]:
        trainer, drawn = self.trainer, list(islice(batches, turns))
        if not drawn:
            return [], 0
        if not isinstance(drawn[0], _Drawn):
            raise TypeError(
                f"{type(trainer).__name__} makes its batches without its data_collator, so they cannot be arranged "
                "anew. Train it without attach."
            )
        # Examples may change places if their losses would have been divided by the same number.
        alike = defaultdict(list)
        for batch in drawn:
            alike[0 if self._is_sum else batch.count].append(batch)
        groups = list(alike.values())
        shards = self._evened([(group, shard) for group in range(len(groups)) for shard in self._shards(groups[group])])
        collated = [self._collated(examples) for _, examples in shards]
        divisor = hooks.num_items_in(trainer, collated)
        weighed = list(map(self.weighed, collated))
        totals = np.bincount([group for group, _ in shards], [int(one.count) for one in weighed]).tolist()
        passes = []
        for (group, _), (inputs, count, _) in zip(shards, weighed, strict=True):
            weight = 1.0 if self.ctc == "sum" else int(count) * len(groups[group]) / max(totals[group], 1)
            # If the model divides by `num_items_in_batch` the weight cancels, and if it takes a mean it is needed.
            passes.append(ForwardPass(inputs, weight, None if divisor is None else divisor * (weight or 1.0), count))
        return passes, len(drawn)

    def _shards(self, batches: list[_Drawn]) -> list[list[Any]]:
        examples = [example for batch in batches for example in batch.examples]
        sizes = np.array([size for batch in batches for size in batch.sizes])
        fits = (self._policy.clip(sizes) == sizes).all(axis=1)
        if not fits.all():
            warnings.warn(f"Examples over {self._policy.limits()} each get a pass of their own.", stacklevel=2)
        places = np.flatnonzero(fits)
        step = plan(sizes[places], self._policy, shuffle=False, per_step=len(places))[0] if len(places) else ()
        shards = [places[shard.ids[shard.ids >= 0]] for shard in step] + list(np.flatnonzero(~fits)[:, None])
        return [[examples[place] for place in shard] for shard in shards if len(shard)]

    def _evened(self, shards: list[tuple[int, list[Any]]]) -> list[tuple[int, list[Any]]]:
        """As many as any process has, since passes communicate. The fullest are halved."""
        own = torch.tensor([[len(shards), sum(len(examples) for _, examples in shards)]])
        counts = self.trainer.accelerator.gather(own.to(self.trainer.args.device))
        if (most := int(counts[:, 0].max())) > counts[:, 1].min():
            raise ValueError(
                "A process has fewer examples in this step than another has passes. Leave even_batches on."
            )
        while len(shards) < most:
            group, examples = shards.pop(max(range(len(shards)), key=lambda at: len(shards[at][1])))
            shards += [(group, examples[: len(examples) // 2]), (group, examples[len(examples) // 2 :])]
        return shards

    def _collated(self, examples: list[Any]) -> Any:
        if not self._is_collator_checked:
            if len(self._measure.tokens(self._measure.collator([copy.copy(examples[0]) for _ in "12"]))) > 1:
                raise ValueError(
                    "Pack counts tokens without padding, but the trainer's collator pads. Use Dynamic, or a collator "
                    "that joins examples: DataCollatorWithFlattening, or TRL's with padding_free=True."
                )
            self._is_collator_checked = True
        batch = self._measure.collator(examples)
        if self._policy.packs:
            length = max(self._measure.tokens(batch).shape[1:])
            require_isolation(self.trainer.model_wrapped, rows=1, flat=True, length=length, may_switch=True)
        return batch
