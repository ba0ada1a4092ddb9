"""Making sure that the processes which divide some data among them agree on it, so that each example comes once.

Ranks compare themselves when they begin to iterate. They do so through their job's key-value store and not in a
collective, so that the order of the program's collectives is left alone, and a rank that comes alone does not hang.

At such a *meeting*, each process posts its report under its shards, and reads those of the shards on either side and of
shard 0. That is the same work for any number of ranks. Nor need any rank wait: of two neighbours, the one that comes
later finds the other's report.

Some ranks may have Loaders of their own, so meetings cannot simply be counted. A meeting has two addresses instead: the
place in the program where its Loader was made, and the place where it is iterated. Ranks find each other if either is
the same on both.
"""

import inspect
import json
import os
import re
import sys
import time
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from infeed.feed.device import Device
from infeed.feed.ranks import Job, RankSlice, Shards, rank_slice_of, running_job
from infeed.planning.plan import Settings
from infeed.sources.source import Source
from infeed.sources.witnesses import Witnesses
from infeed.store.fingerprint import derived

PATIENCE = 20.0  # seconds that a rank waits at a meeting, so that all can raise before any has had a batch
_LONGEST_PAUSE = 0.1  # seconds between two looks into the store
_SETTING_LENGTH = 200  # characters
_DIVIDING_AGAIN = ("DataLoaderDispatcher.", "IterableDatasetShard.")  # what `accelerator.prepare` reads a dataset with


def describe(setting: object) -> str:
    """Its `repr`, less the addresses of functions, which differ between processes."""
    return re.sub(r" at 0x\w+", "", ascii(setting))


class Intent(NamedTuple):
    """What one process is about to do, which must be the same on all."""

    settings: Settings
    position: Mapping[str, object]  # These two go by the names that a message gives them.
    facts: Mapping[str, object]  # of the data and the plan at that position
    source: Source | None = None


class _Report(NamedTuple):
    """An intent as other processes get it, in JSON."""

    rank: int
    own: list[int]  # its shards of a round
    settings: dict[str, str]
    position: dict[str, str]
    facts: dict[str, str]
    witnesses: Witnesses
    loader: str  # where it was made, and how many were made there before
    visit: str = ""  # where it is iterated, and how often it has begun there before

    def differences(self, other: "_Report", source: Source | None) -> list[str]:
        """`source` is this process's."""
        first, second = sorted((self, other), key=lambda report: report.rank)

        def between(one: dict[str, str], two: dict[str, str]) -> list[str]:
            names = [name for name in one | two if one.get(name) != two.get(name)]
            return [f"{n} is {one.get(n)} on rank {first.rank} but {two.get(n)} on rank {second.rank}" for n in names]

        found = between(first.settings, second.settings)
        if self.position != other.position:  # Elsewhere, one may be looking at a batch before all load a state.
            return found + (between(first.position, second.position) if self.visit == other.visit else [])
        found += between(first.facts, second.facts)
        if found or source is None or self.witnesses == other.witnesses:
            return found
        if name := source.contradicts(other.witnesses):
            found.append(f"the data has other values in {name!r} on rank {first.rank} than on rank {second.rank}")
        return found


def _refuse(differences: list[str]) -> None:
    if differences:
        raise RuntimeError(
            f"The ranks' loaders disagree, so examples would be lost or repeated: {'; '.join(differences)}. Give every "
            "rank the same data, settings, seed and state, and take each batch on all of them: the Loader divides the "
            "data itself. For data that is one rank's alone, pass shards=Shards(world_size=1), and for that of a group "
            "of ranks, Shards(group=...)."
        )


@dataclass
class _Meetings:
    """Those of this process in one job."""

    prefix: str  # of their keys
    counts: Counter[str] = field(default_factory=Counter)  # by place
    lonely: set[str] = field(default_factory=set)  # the places at which waiting has been in vain


_MEETINGS: WeakKeyDictionary[Any, _Meetings] = WeakKeyDictionary()  # by `Job.handle`
_MADE: Counter[str] = Counter()  # how many Loaders this process has made at each place


def _was_made_here(loader: str) -> bool:
    place, number = loader.split()
    return int(number) < _MADE[place]


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _place() -> str:
    """A digest of the calls that have led here, without libraries' generators: one rank may have a progress bar."""

    def counts(frame: FrameType) -> bool:
        return not (frame.f_code.co_flags & inspect.CO_GENERATOR and "-packages" in frame.f_code.co_filename)

    return derived([(frame.f_code.co_qualname, frame.f_lineno) for frame in filter(counts, _callers())])


class Agreement:
    """The part that one Loader or BatchSampler takes of every step, and its checks that others take the rest."""

    def __init__(self, shards: Shards, device: Device) -> None:
        self._shards, self._device, self._process = shards, device, os.getpid()
        self.rank_slice = rank_slice_of(shards, device)
        place = derived(_place(), self.rank_slice.width)
        self._name = f"{place} {_MADE[place]}"
        _MADE[place] += 1
        self._starts: dict[Hashable, int] = {}  # numbered
        self._attended: defaultdict[str, set[Hashable]] = defaultdict(set)  # the starts at each place

    def job(self) -> Job | None:
        return running_job(self._shards.group, self._device)

    def check_process(self, what: str) -> None:
        """Raise unless this process can still take its part. `what` is the class that a message names."""
        data = sys.modules.get("torch.utils.data")
        if (worker := data and data.get_worker_info()) and not self._is_part_of(worker.id, worker.num_workers):
            raise RuntimeError(
                f"A {what} cannot run in a DataLoader's workers: each would repeat every example, and in the same "
                f"order in every epoch. Iterate over the {what} itself. A Loader has workers= of its own."
            )
        if rank_slice_of(self._shards, self._device) != self.rank_slice:
            raise RuntimeError(f"A distributed job started or ended after this {what} was made. Make it anew.")

    def _is_part_of(self, worker: int, workers: int) -> bool:
        """Whether a DataLoader's worker has made this itself, with a rank that tells it from the other workers."""
        rank, size = self._shards.rank, self._shards.world_size
        if rank is None or size is None or size % workers or self._process != os.getpid():
            return False
        return worker in (rank % workers, rank * workers // size)

    def _report(self, job: Job, share: RankSlice, intent: Intent) -> _Report:
        unused = {"filler"} if intent.settings.shuffle else {"filler", "seed"}
        settings = {name: value for name, value in vars(intent.settings).items() if name not in unused}
        settings, position, facts = (
            {name: describe(value)[:_SETTING_LENGTH] for name, value in part.items()}
            for part in (settings | {"world_size * devices": share.width}, intent.position, intent.facts)
        )
        witnesses = {} if intent.source is None else intent.source.witnesses
        return _Report(job.rank, list(share.own), settings, position, facts, witnesses, self._name)

    def check_all(self, intend: Callable[[], Intent]) -> None:
        """Compare all ranks in collectives, and raise on every one alike."""
        share = self.rank_slice
        if not (job := self.job()):
            if len(share.own) < share.width:
                raise RuntimeError("No torch.distributed or JAX job is running, so there are no ranks to ask.")
            return
        mine = self._report(job, share, intent := intend())
        reports = [_Report(*one) for one in job.gather(tuple(mine))]
        for differences in job.gather(mine.differences(reports[0], intent.source)):
            _refuse(differences)
        if missing := set(range(share.width)).difference(*(report.own for report in reports)):
            _refuse([f"no rank takes shard {min(missing)} of {share.width}, so check rank and world_size"])

    def meet(self, start: Hashable, intend: Callable[[], Intent], is_dealt: bool = False) -> None:
        """Compare this rank with its neighbours, as it begins to iterate.

        Args:
            start: Changes with each epoch and each jump. Going on after an error or a `break` is no new meeting.
            is_dealt: Whether all the job's processes have every batch, for Accelerate to give each its own.
        """
        share, rows = self.rank_slice, self._device.row_shards()
        is_shared = is_dealt or len(share.own) < share.width or (rows and rows.spans_processes)
        data = sys.modules.get("torch.utils.data")
        if not is_shared or self._process != os.getpid() or (data and data.get_worker_info()):
            return  # A fork must not use its parent's connection to the store.
        if not (job := self.job()) or job.size == 1 or start in self._attended[place := _place()]:
            return
        if any(frame.f_code.co_qualname.startswith(_DIVIDING_AGAIN) for frame in _callers()):
            raise RuntimeError(
                "Accelerate is about to divide batches that are one rank's share already, which would lose examples. "
                "Do not wrap the Loader in a dataset: pass it to attach, of infeed.integrations.accelerate or of "
                "infeed.integrations.transformers."
            )
        share = RankSlice(share.count, job.size, (job.rank,), False) if is_dealt else share
        mine = self._report(job, share, intent := intend())._replace(visit=f"{place} {len(self._attended[place])}")
        for other in _neighbours(job, mine, share.width, place, self._starts.setdefault(start, len(self._starts))):
            if other.loader != mine.loader and _was_made_here(other.loader):
                continue  # The ranks take their Loaders in different orders, as when each draws a task for every step.
            _refuse(mine.differences(other, intent.source))
            if other.rank != mine.rank and other.own == mine.own and share.width == job.size * len(mine.own):
                ranks = " and ".join(map(str, sorted([other.rank, mine.rank])))
                _refuse([f"ranks {ranks} both take shard {mine.own[0]} of {share.width}, so check rank and world_size"])
        self._attended[place].add(start)


def _posted(job: Job, keys: list[str], deadline: float) -> list[_Report]:
    """The reports under these keys, as soon as there is one. There may be none by the deadline."""
    pause = 0.001
    while not (texts := list(filter(None, map(job.read, keys)))) and time.monotonic() < deadline:
        time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
    return [_Report(*json.loads(text)) for text in texts]


def _neighbours(job: Job, mine: _Report, width: int, place: str, start: int) -> Iterator[_Report]:
    """Post `mine`, and give the reports for its shards, for those beside them and for the first, as they come."""
    beside = {(shard + step) % width for shard in mine.own for step in (-1, 1)} | {0}
    # A job may have no store, as under MPI, and the process that held it may have finished its work.
    with suppress(RuntimeError):
        meetings = _MEETINGS.get(job.handle) or _MEETINGS.setdefault(job.handle, _Meetings(job.new_prefix()))
        meetings.counts[place] += 1
        addresses = f"{meetings.prefix}/{place}/{meetings.counts[place]}", f"{meetings.prefix}/{mine.loader}/{start}"
        for address, shard in product(addresses, mine.own):
            job.post(f"{address}/{shard}", json.dumps(mine))
        deadline, absent = time.monotonic() + PATIENCE * (place not in meetings.lonely), []
        for shard in [*mine.own, *sorted(beside.difference(mine.own))]:
            # The address that is posted first is read last, so that a report under both is found under it.
            reports = _posted(job, [f"{address}/{shard}" for address in reversed(addresses)], deadline)
            absent += [] if reports else [shard]
            yield from reports
        if absent and place not in meetings.lonely:
            meetings.lonely.add(place)
            warnings.warn(
                f"Rank {mine.rank} has waited {PATIENCE:.0f} s for the rank with shard {absent[0]} of {width} to begin "
                "the same Loader. It goes on with its own share, and that rank is checked if it comes. If the Loader "
                "is for this rank alone, pass shards=Shards(world_size=1), which gives it all the data at once.",
                stacklevel=2,
            )
