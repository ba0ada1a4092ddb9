"""The Loader: a source and a policy in, batches on devices out."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Literal, Self

from infeed.arrays.types import Ints, whole
from infeed.collate.arrays import Arrays
from infeed.collate.base import Collate, CollateFunction, check_function_can
from infeed.collate.causal_lm import CausalLM
from infeed.feed.agreement import Agreement, Intent
from infeed.feed.builder import BatchBuilder, Tracking
from infeed.feed.device import TorchHost, device_for
from infeed.feed.epoch_plan import EpochPlan
from infeed.feed.heaviest import heaviest_shards
from infeed.feed.iterator import BatchIterator, FinishStep, StepIterator
from infeed.feed.mixing.supplier import MixtureSupplier, OneSourceSupplier, goes_by_blocks
from infeed.feed.outputs import per_example
from infeed.feed.position import Position
from infeed.feed.progress import Consumed
from infeed.feed.ranks import Shards, TorchJob
from infeed.feed.reading import ExampleReader, FailedExample, Transform
from infeed.feed.state import described
from infeed.feed.stats import Stats
from infeed.feed.supplier import WholeSupplier
from infeed.feed.tokens import with_tokens_of
from infeed.feed.uncounted import with_targets
from infeed.feed.window import BatchRange
from infeed.feed.workers import Workers
from infeed.parallel.threads import Threads
from infeed.planning.plan import Plan, Settings, Stretch
from infeed.planning.policy import Policy, Remainder
from infeed.sources.load import open_source
from infeed.sources.mixture import Mixture
from infeed.sources.options import Options
from infeed.sources.source import Source, fetched_bytes
from infeed.sources.stream import Stream
from infeed.store.credentials import hide_credentials
from infeed.store.dimensions import as_list

MAX_WORKERS = 4096


def _no_iterator() -> None:
    """Like a weak reference that has died."""


def _shown(argument: object) -> str:
    return hide_credentials(repr(argument))[:200]


def _check_collate(collate: Any, policy: Policy, same_shape: bool, stack: bool) -> None:
    if not isinstance(collate, Collate):
        if not callable(collate) or (isinstance(collate, type) and issubclass(collate, Collate)):
            raise TypeError(
                "collate must be a Collate such as CausalLM(), or a function of a list of examples; "
                f"got {_shown(collate)}."
            )
        check_function_can(policy, same_shape or stack)
    if same_shape and not policy.same_shape:
        raise ValueError(
            f"{type(policy).__name__} gives each shard its own shape, so it cannot join the shards of several devices "
            "in one array. Use Buckets, which has one shape a step."
        )


def _opened(data: Any, collate: Collate | CollateFunction, policy: Policy) -> Source | Stream | Mixture:
    """As by `load` with its defaults, but for what the collate asks."""
    if isinstance(data, Stream | Mixture):
        return data
    if isinstance(collate, Collate):
        return open_source(data, Options().apart(collate.apart))
    return open_source(data, Options(), measured=policy.needs_sizes)


def _is_only_copied(data: Source | Stream) -> bool:
    """Whether its batches come straight from columns, with no example to read and no image to decode."""
    if isinstance(data, Stream):
        return not data.options.read.has_processor
    return data.schema.complete and not data.schema.text.media


def _policy_for(collate: Collate | CollateFunction, policy: Policy, source: Source) -> Policy:
    if policy.distinct_budget:
        policy = with_tokens_of(source, policy)
    if not isinstance(collate, Collate):
        return policy
    if source.schema.objection and "labels" not in collate.apart:
        raise ValueError(source.schema.objection)
    return collate.policy_for(policy, source)


def _intent(settings: Settings, position: Position) -> Intent:
    current = position.current()
    source = current.window.source
    place = {
        "epoch": position.epoch,
        "the number of steps handed out": position.steps_done(),
        "the next batch": current.first,
    }
    facts = {
        "examples": len(source),
        "the data's fingerprint": source.fingerprint,
        "the plan's fingerprint": current.window.fingerprint,
    }
    return Intent(settings, place, facts, source)


class Loader:
    """Iterating gives the rest of the current epoch, as dicts of arrays that are the caller's to keep.

    Args:
        source: Anything that `load` takes, a `stream` or a `mix`.
        policy: `Fixed`, `Dynamic`, `Buckets`, `Pack` or `Tree`.
        collate: What a batch is: a `Collate`, by default `Arrays()`, or a function of a list of examples.
        transform: `transform(example, rng)` returns the example to use. `rng` depends on `(seed, epoch, id)` alone.
        per_step, seed, shuffle, remainder: As for `plan`. `shuffle="blocks"` is for data that is remote or larger
            than the memory: it shuffles runs of neighbouring examples, and then the examples of many runs.
        shards: Shards in a step, or a `Shards`. By default one for each process of the running job.
        to: None for NumPy, `"torch"`, a torch device, `"jax"`, a JAX device or a `jax.sharding.Sharding`.
        prefetch: How far a background thread works ahead, in batches or small runs of them. 0 uses no thread.
        workers: Threads that read, transform and collate examples. The output is the same for any number.
        processes: Give each worker a process, for code that holds the GIL. They last until `close`.
        on_error: `"filler"` makes filler of an example whose reading or transform raises, and lists it in `errors`.
        same_data: Fingerprints in states of an earlier release, which you vouch are of this data. The error gives them.
    """

    def __init__(
        self,
        source: Any,
        policy: Policy,
        *,
        collate: Collate | CollateFunction | None = None,
        transform: Transform | None = None,
        per_step: int | None = None,
        seed: int = 0,
        shuffle: bool | Literal["blocks"] = True,
        remainder: Remainder = "pad",
        shards: int | Shards | None = None,
        to: Any = None,
        prefetch: int = 2,
        workers: int = 0,
        processes: bool = False,
        on_error: Literal["raise", "filler"] = "raise",
        same_data: str | Iterable[str] = (),
    ) -> None:
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function of (example, rng), got {_shown(transform)}.")
        if isinstance(shuffle, str) and shuffle != "blocks":
            raise ValueError(f'shuffle must be True, False or "blocks", got {_shown(shuffle)}.')
        if on_error not in ("raise", "filler"):
            raise ValueError(f'on_error must be "raise" or "filler", got {_shown(on_error)}.')
        self._prefetch, workers = whole("prefetch", prefetch, 0), whole("workers", workers, 0, MAX_WORKERS)
        if processes and not workers:
            raise ValueError("processes=True needs workers= to say how many.")
        self._same_data = frozenset(as_list(same_data))
        self.collate = collate = Arrays() if collate is None else collate
        self._shards = shards = shards if isinstance(shards, Shards) else Shards(shards)
        self._device = device_for(to, stacked=shards.devices if shards.stack else 0)
        self._agreement = Agreement(shards, self._device)
        self.rank_slice = self._agreement.rank_slice
        is_function = not isinstance(collate, Collate)
        self.settings = Settings(
            policy, self.rank_slice.count, seed, bool(shuffle), remainder, not is_function, per_step
        )
        _check_collate(collate, policy, self.rank_slice.same_shape, shards.stack)
        if policy.distinct_budget and (transform or on_error == "filler"):
            raise ValueError(
                f"{type(policy).__name__} goes by the tokens as the data has them, so it takes no transform, which "
                'could change them, and no on_error="filler". Change or remove the examples before you load them.'
            )
        reader = ExampleReader(transform, seed, on_error == "filler", raw=is_function)
        builder = BatchBuilder(
            self.rank_slice, shards.stack, collate, reader, policy.fixed_shapes, policy.pads_to_longest
        )
        self._workers = Workers(builder, workers, processes, background=self._prefetch > 0)
        self.source = _opened(source, collate, policy)
        for one in self._sources if transform is None else ():  # A transform may make a field that `fixed` names.
            if isinstance(one, Source):
                one.schema.check_fixed()
        self._policy_for = partial(_policy_for, collate, policy)
        self._position = self._first_position(shuffle, reader)
        for name, one in self.source.sources.items() if isinstance(self.source, Mixture) else [("", self.source)]:
            if isinstance(one, Source):
                builder.check(one, name)
        self._iterator: Callable[[], BatchIterator | None] = _no_iterator
        self._stats = Stats()
        self._jumps = 0  # how often the position has been set
        self.errors: list[FailedExample] = []
        """The `(epoch, id, error)` of each example of this process that `on_error="filler"` has replaced."""

    @property
    def _sources(self) -> list[Source | Stream]:
        return list(self.source.sources.values()) if isinstance(self.source, Mixture) else [self.source]

    def _first_position(self, shuffle: object, reader: ExampleReader) -> Position:
        data, arguments = self.source, (self.settings, self._policy_for)
        sees_steps = isinstance(self.collate, Collate) and self.collate.counts_steps
        position = partial(Position, rank_slice=self.rank_slice, sees_steps=sees_steps)
        if isinstance(data, Mixture):
            return position(MixtureSupplier(data, *arguments, shuffle, reader))
        by_windows = partial(OneSourceSupplier, data, *arguments, "blocks", reader)
        if isinstance(data, Stream):
            return position(by_windows())
        at_once = partial(WholeSupplier, data, *arguments)
        if len(data) > len(data.left_out) and goes_by_blocks(data, shuffle):
            return position(by_windows(), other=at_once)
        return position(at_once(), other=by_windows)

    @property
    def plan(self) -> Plan | EpochPlan:
        """The epoch's steps, by the numbers that `steps_done` and `seek` use. Of a stream, the current window's."""
        window = self._position.window()[0]
        is_one_plan = self._position.supplier.is_whole and not window.start.count.steps
        return window.plan_around(0)[1] if is_one_plan else EpochPlan(self._position)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.epoch

    @property
    def accumulation(self) -> int:
        """Batches in a step, unless that varies."""
        if self.settings.per_step:
            raise TypeError("With per_step, the number of batches in a step varies. Iterate over loader.steps().")
        return self.rank_slice.accumulation

    @property
    def has_length(self) -> bool:
        """False for a stream, and for a mixture that has one."""
        return self._position.supplier.has_length

    @property
    def is_between_steps(self) -> bool:
        """Whether the latest batch that was handed out is the last of its step."""
        return self._position.is_between_steps

    @property
    def step_count(self) -> int:
        """The steps of the epoch, with those that came before any restore."""
        return self._sized("step_count").step_count()

    def step_counts(self) -> Iterator[int]:
        """The `step_count` of this epoch, and of each after it, as the loader would come to them."""
        return self._sized("step_counts()").step_counts(is_constant=self.settings.filler or not self.settings.per_step)

    @property
    def steps_done(self) -> int:
        """Those of them that have been handed out whole."""
        return self._position.steps_done()

    @property
    def items_done(self) -> int:
        """The batches that `len` counts and that have been handed out."""
        return self._position.shards_done() // self.rank_slice.width

    def __len__(self) -> int:
        """Batches in the epoch, or in its rest after a restore with other settings, counting those handed out."""
        return self._sized("len()").length().shards // self.rank_slice.width

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self._new_iterator(self._position, None)

    def steps(self) -> Iterator[list[Any]]:
        """Iterate over optimiser steps, each a list of this process's batches."""
        return StepIterator(self._new_iterator(self._position, None), self._position, self._finish_step)

    def with_ids(self) -> Iterator[tuple[Ints, Any]]:
        """Iterate over `(ids, batch)`. The ids are on the host, in the shape of `example_mask`; -1 is filler."""
        return self._new_iterator(self._position, "ids")

    def map(self, function: Callable[[Any], Any], *, per_token: bool | None = None) -> list[Any]:
        """Call `function` on a whole epoch's batches, and return its output for each example, in source order.

        It must return an array or list whose leading axes are those of `example_mask` or `graph_mask`, or a dict or
        tuple of such. An array with an entry for each token of packed or flat rows is cut into each example's own.
        With `per_token`, every array is, and loses its padding. Under `torch.distributed` every rank must call this,
        and all get all outputs. The loader keeps its place.
        """
        source, job = self._source_for("map()"), self._agreement.job()
        count, supplier = len(source), self._position.supplier
        supplier = supplier if supplier.is_whole else WholeSupplier(source, self.settings, self._policy_for)
        position = Position(supplier, self.rank_slice)
        layout, own = position.window()[0].plan_around(0)[1].layout, len(self.rank_slice.own)
        shared = own < self.rank_slice.width
        if len(layout.pieces.further) or (layout.ends - layout.firsts).sum() < count - len(source.left_out):
            raise ValueError(
                "map needs each example once and whole, but this plan drops or splits some. Use "
                'remainder="pad" and oversize="truncate", or collect the outputs yourself with with_ids().'
            )
        if shared and not isinstance(job, TorchJob):
            raise ValueError("map gathers across processes only under torch.distributed. Use with_ids() instead.")
        if per_token and not isinstance(self.collate, Collate):
            raise ValueError("per_token needs to know where the tokens lie, which a collate function does not tell.")
        outputs: dict[int, Any] = {}
        with closing(self._new_iterator(position, "cells", Stats())) as batches:
            for (ids, cells), batch in batches:
                if isinstance(self.collate, Collate):
                    ids = self.collate.output_ids(ids, own, self._shards.stack)
                outputs.update(
                    zip(ids[ids >= 0].tolist(), per_example(function(batch), ids, cells, per_token), strict=True)
                )
        for part in job.gather(outputs) if shared and job else ():
            outputs.update(part)
        return [outputs.get(index) for index in range(count)]

    def heaviest(self) -> list[Any]:
        """The epoch's batches that may need the most memory, to try a step on beforehand.

        Every rank gets the same number, of one to five. The loader keeps its place. Of data that is planned a window
        at a time, these are the current window's.
        """
        (window, step), device = self._position.window(), self._device
        data, plan = window.plan_around(step)
        current = BatchRange(window, data, Stretch(plan.layout, 0), self.rank_slice, 0, 0)
        shards = heaviest_shards(plan.layout, self.settings.policy)
        return [device.receive(device.send(self._workers.one(current, shard))) for shard in shards]

    def specs(self) -> list[dict[str, Any]]:
        """For each of `plan.shapes`, the `.shape` and `.dtype` of every array in a batch, to compile ahead.

        For JAX these are `jax.ShapeDtypeStruct`s, with their sharding.
        """
        if not isinstance(self.collate, Collate):
            raise TypeError("specs() cannot know the shapes that a collate function gives. Use an infeed.Collate.")
        current = self._position.current()
        batches = self._workers.blanks(current, current.window.shapes())
        return [self._device.specs(batch) for batch in batches]

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. If that is the current one, keep the place in it."""
        if whole("epoch", epoch, 0) != self.epoch:
            self._jumping("the epoch was changed")
            self._position.start(int(epoch))

    def seek(self, step: int) -> None:
        """Go to a step of the epoch, without reading any example. `step_count` is the start of the next epoch."""
        point = self._sized("seek()").at_step(whole("step", step, 0))
        self._jumping("seek() was called")
        self._position.point = point

    def consumed(self) -> dict[str, Consumed]:
        """For each source of a mixture, the `.examples` and `.tokens` of all whole steps so far, on all ranks."""
        if not isinstance(self.source, Mixture):
            raise TypeError("consumed() is for a Loader over infeed.mix. See steps_done and epoch.")
        return self._position.supplier.consumed(self._position.progress())

    def stats(self) -> dict[str, float]:
        """Numbers to log, of what this process has been handed since the Loader was made.

        They are `seconds_waited`, `fill`, `tokens`, `bytes_fetched`, and for a mixture each source's `share/NAME`.
        """
        names = self.source.names if isinstance(self.source, Mixture) else ()
        return self._stats.as_dict(fetched_bytes(one for one in self._sources if isinstance(one, Source)), names)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last whole step handed out, as JSON values. The same on every rank."""
        return self._position.state(described(self.settings, self.source))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`: bit for bit with the same plan, and else with a new plan for the examples not seen."""
        if running := self._iterator():
            running.pause()
        self._position.restore(state, self._same_data)
        self._jumping("a state was loaded")

    def check_ranks(self) -> None:
        """Raise, naming the difference, unless all ranks have the same plan and position. Call it on every rank.

        Iterating compares the ranks by itself. This is a collective, which waits for all and raises on all.
        """
        self._agreement.check_all(partial(_intent, self.settings, self._position))

    def close(self) -> None:
        """Stop any threads and processes. The loader keeps its place, and can be iterated again."""
        self._interrupt("the loader was closed")
        self._workers.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the position, and no running iterator."""
        return vars(self) | {"_iterator": _no_iterator}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sized(self, what: str) -> Position:
        if not self.has_length:
            raise TypeError(f"{what} needs the whole data, and a stream has no known length. Use infeed.load for that.")
        return self._position

    def _source_for(self, what: str) -> Source:
        self._sized(what)
        if not isinstance(self.source, Source):
            raise TypeError(f"{what} takes a Loader over one source, not a mixture. Use infeed.concat.")
        return self.source

    def _interrupt(self, reason: str) -> None:
        if running := self._iterator():
            running.close(reason)

    def _jumping(self, reason: str) -> None:
        self._jumps += 1
        self._interrupt(reason)

    def _new_iterator(self, position: Position, tracking: Tracking, stats: Stats | None = None) -> BatchIterator:
        self._agreement.check_process("Loader")
        begin = partial(self._begin, position)
        is_one = self.rank_slice.accumulation == 1 and not self.settings.per_step
        more = self.errors, stats or self._stats, begin, self._finish_step if is_one else None
        return BatchIterator(position, self._workers, self._device, self._prefetch, tracking, *more)

    @property
    def _finish_step(self) -> FinishStep:
        if not (isinstance(self.collate, CausalLM) and not self.collate.count and isinstance(self._device, TorchHost)):
            return None
        return partial(with_targets, self._agreement.job if len(self.rank_slice.own) < self.rank_slice.width else None)

    def _begin(self, position: Position, new: BatchIterator) -> Threads:
        """There is one position, so one iterator runs at a time."""
        self._agreement.check_process("Loader")  # The iterator may have been made before a fork.
        if self._iterator() is not new:
            self._interrupt("another iteration over its loader has begun")
            self._iterator = weakref.ref(new)
        self._agreement.meet((position.epoch, self._jumps), partial(_intent, self.settings, position))
        return self._workers.threads(all(map(_is_only_copied, self._sources)))
