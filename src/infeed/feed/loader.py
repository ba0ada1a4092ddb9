"""The Loader: a source and a policy in, items on devices out."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, Self

from infeed.arrays.types import Ints, whole
from infeed.collate.arrays import Arrays
from infeed.collate.base import Collate, Item
from infeed.feed.agreement import check_agreement
from infeed.feed.course import Course, Epochs
from infeed.feed.items import ItemMaker
from infeed.feed.iterator import Pass
from infeed.feed.jobs import TorchJob, running_job
from infeed.feed.outputs import per_example
from infeed.feed.placement import placement_for
from infeed.feed.reading import Transform, Unreadable
from infeed.feed.shards import Shards, resolve
from infeed.feed.windows import Windows
from infeed.feed.workers import Workers
from infeed.planning.dynamic import Dynamic
from infeed.planning.plan import Plan, Planner, Settings
from infeed.planning.policy import Policy, Remainder
from infeed.sources.load import load_apart
from infeed.sources.stream import Stream


def _no_pass() -> None:
    """Like a weak reference that has died."""


class Loader:
    """Iterating gives the rest of the current epoch, as dicts of arrays that are the caller's to keep.

    Args:
        source: Anything that `load` takes, or a `stream`.
        policy: `Fixed`, `Dynamic`, `Buckets` or `Pack`.
        collate: What arrays an item has. By default `Arrays()`.
        transform: `transform(example, rng)` returns the example to use. `rng` depends on `(seed, epoch, id)` alone.
        seed, shuffle, remainder: As for `plan`.
        shards: Shards in a step, or a `Shards`. By default one for each process of the running job.
        to: None for NumPy, `"torch"`, a torch device, `"jax"`, a JAX device or a `jax.sharding.Sharding`.
        prefetch: How far a background thread works ahead, in items or small runs of them. 0 uses no thread.
        workers: Threads that read and transform examples. The output is the same for any number.
        processes: Give each worker a process, for code that holds the GIL.
        on_error: `"filler"` makes filler of an example whose reading or transform raises, and lists it in `errors`.
    """

    def __init__(
        self,
        source: Any,
        policy: Policy,
        *,
        collate: Collate | None = None,
        transform: Transform | None = None,
        seed: int = 0,
        shuffle: bool = True,
        remainder: Remainder = "pad",
        shards: int | Shards | None = None,
        to: Any = None,
        prefetch: int = 2,
        workers: int = 0,
        processes: bool = False,
        on_error: Literal["raise", "filler"] = "raise",
    ) -> None:
        collate = Arrays() if collate is None else collate
        if not isinstance(collate, Collate):
            raise TypeError(f"collate must be Arrays(), CausalLM(), Seq2Seq() or Graphs(); got {collate!r}.")
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function of (example, rng), got {transform!r}.")
        if on_error not in ("raise", "filler"):
            raise ValueError(f'on_error must be "raise" or "filler", got {on_error!r}.')
        self._prefetch, self._worker_count = whole("prefetch", prefetch, 0), whole("workers", workers, 0)
        if processes and not workers:
            raise ValueError("processes=True needs workers= to say how many.")
        self._processes = processes
        self._shards = shards if isinstance(shards, Shards) else Shards(shards)
        placement = placement_for(to, stacked=self._shards.devices if self._shards.stack else 0)
        self._share = resolve(self._shards, placement)
        if self._share.same_shape and isinstance(policy, Dynamic):
            raise ValueError(
                "Dynamic gives each shard its own shape, so it cannot join the shards of several devices in one "
                "array. Use Buckets, which has one shape a step."
            )
        self._maker = ItemMaker(
            self._share, self._shards.stack, collate, placement, transform, seed, on_error == "filler"
        )
        self._settings = Settings(policy, self._share.count, seed, shuffle, remainder)
        self._course: Course
        if isinstance(source, Stream):
            self._course = Windows(source, self._settings, collate, self._share)
        else:
            source = load_apart(source, collate._apart)
            settings = replace(self._settings, policy=collate._planning(policy, source))
            self._course = Epochs(source, Planner.create(source._sizes, settings), self._share)
        self._pass: Callable[[], Pass | None] = _no_pass
        self.errors: list[Unreadable] = []
        """The `(epoch, id, error)` of each example of this process that `on_error="filler"` has replaced."""

    @property
    def plan(self) -> Plan:
        """The plan in use: the epoch's, its rest's after a restore with other settings, or a stream's window's."""
        return self._course.current().plan

    @property
    def epoch(self) -> int:
        """The epoch of the next item."""
        return self._course.epoch

    @property
    def accumulation(self) -> int:
        """Items in a step."""
        return self._share.accumulation

    def __len__(self) -> int:
        """Items in `plan`, counting those already handed out."""
        return self._epochs("len()").current().end

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Item]:
        return self._new_pass(self._course, with_ids=False)

    def with_ids(self) -> Iterator[tuple[Ints, Item]]:
        """Iterate over `(ids, item)`. The ids are on the host, in the shape of `example_mask`; -1 is filler."""
        return self._new_pass(self._course, with_ids=True)

    def map(self, function: Callable[[Item], Any]) -> list[Any]:
        """Call `function` on a whole epoch's items, and return its output for each example, in source order.

        It must return an array or list whose leading axes are those of `example_mask` or `graph_mask`, or a dict or
        tuple of such. Under `torch.distributed` every rank must call this, and all get all outputs. The loader keeps
        its place.
        """
        epochs, job = self._epochs("map()"), running_job(self._shards.group)
        course = Epochs(epochs.source, epochs.planner, self._share)
        layout, shared = course.current().plan._layout, len(self._share.own) < self._share.width
        if len(layout.pieces.further) or (layout.ends - layout.firsts).sum() < len(epochs.source):
            raise ValueError(
                "map needs each example once and whole, but this plan drops or splits some. Use "
                'remainder="pad" and oversize="truncate", or collect the outputs yourself with with_ids().'
            )
        if shared and not isinstance(job, TorchJob):
            raise ValueError("map gathers across processes only under torch.distributed. Use with_ids() instead.")
        outputs: dict[int, Any] = {}
        with closing(self._new_pass(course, with_ids=True)) as items:
            for places, item in items:
                ids = self._maker.collate._output_ids(places, len(self._share.own), self._shards.stack)
                outputs.update(zip(ids[ids >= 0].tolist(), per_example(function(item), ids), strict=True))
        for part in job.gather_objects(outputs) if shared and isinstance(job, TorchJob) else ():
            outputs.update(part)
        return [outputs.get(index) for index in range(len(epochs.source))]

    def specs(self) -> list[dict[str, Any]]:
        """For each of `plan.shapes`, the `.shape` and `.dtype` of every array in an item, to compile ahead.

        For JAX these are `jax.ShapeDtypeStruct`s, with their sharding.
        """
        stretch, maker = self._course.current(), self._maker
        with closing(self._workers(0, background=False)) as workers:
            items = (maker.blank(stretch, shape, workers) for shape in self._course.shapes())
            return [{key: maker.placement.spec(key, value) for key, value in item.items()} for item in items]

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. If that is the current one, keep the place in it."""
        if whole("epoch", epoch, 0) != self.epoch:
            self._interrupt("the epoch was changed")
            self._course.start(int(epoch))

    def seek(self, step: int) -> None:
        """Go to a step of `plan`, without reading anything. `len(plan)` is the start of the next epoch."""
        stretch = self._epochs("seek()").current()
        if whole("step", step, 0) > len(stretch.plan):
            raise ValueError(f"There is no step {step}: the plan has {len(stretch.plan)}. Use set_epoch() to go on.")
        self._interrupt("seek() was called")
        self._course.handed_out(stretch, int(step) * self.accumulation)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last whole step handed out, as JSON values. The same on every rank."""
        return self._course.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`: bit for bit with the same plan, and else with a new plan for the examples not seen."""
        if running := self._pass():
            running.pause()
        self._course.restore(state)
        self._interrupt("a state was loaded")

    def check_ranks(self) -> None:
        """Raise, naming the difference, unless all ranks have the same plan and position. Call it on every rank."""
        if job := running_job(self._shards.group):
            stretch = self._course.current()
            position = {"epoch": stretch.epoch, "step": stretch.first // self.accumulation}
            digests = {
                "the data's fingerprint": stretch.source.fingerprint,
                "the plan's fingerprint": stretch.plan.fingerprint,
            }
            check_agreement(
                job, {**vars(self._settings), "examples": len(stretch.source), **position, **digests}, self._share
            )
        elif len(self._share.own) < self._share.width:
            raise RuntimeError("No torch.distributed or jax.distributed job is running, so there are no ranks to ask.")

    def close(self) -> None:
        """Stop any threads and processes. The loader keeps its place, and can be iterated again."""
        self._interrupt("the loader was closed")

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the position, and no running pass."""
        return vars(self) | {"_pass": _no_pass}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _epochs(self, what: str) -> Epochs:
        if not isinstance(self._course, Epochs):
            raise TypeError(f"{what} needs the whole data, and a stream has no known length. Use infeed.load for that.")
        return self._course

    def _workers(self, count: int, background: bool) -> Workers:
        source = self._course.source if isinstance(self._course, Epochs) else None
        return self._maker.workers(source, count, self._processes, background)

    def _interrupt(self, reason: str) -> None:
        if running := self._pass():
            running.close(reason)

    def _new_pass(self, course: Course, with_ids: bool) -> Pass:
        if resolve(self._shards, self._maker.placement) != self._share:
            raise RuntimeError("A distributed job started or ended after this Loader was made. Make the Loader anew.")
        return Pass(course, self._maker, self._prefetch, with_ids, self.errors, self._begin)

    def _begin(self, new: Pass) -> Workers:
        """There is one position, so one pass runs at a time."""
        if self._pass() is not new:
            self._interrupt("another iteration over its loader has begun")
            self._pass = weakref.ref(new)
        return self._workers(self._worker_count, background=self._prefetch > 0)
