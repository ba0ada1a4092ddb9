"""What the adapters for PyTorch trainers share."""

import json
from pathlib import Path
from typing import Any, TypeVar

from infeed.feed.loader import Loader

T = TypeVar("T")


def in_turns(batches: list[T], turns: int) -> list[list[T]]:
    """Trainers count on equally many turns in every step, so a turn takes any number of batches. The last has some."""
    return [batches[turn * len(batches) // turns : (turn + 1) * len(batches) // turns] for turn in range(turns)]


def check_ranks(loader: Any, ranks: int, what: str) -> None:
    """Raise unless `loader` divides its data among exactly the trainer's `ranks`. Every rank must call this."""
    if not isinstance(loader, Loader):
        raise TypeError(f"{what} must be an infeed.Loader, got {type(loader).__name__}.")
    share = loader.rank_slice
    if share.width != ranks or len(share.own) != 1:
        raise ValueError(
            f"{what} gives this process {len(share.own)} of every {share.width} shard(s), but the trainer has {ranks} "
            "data-parallel process(es), so examples would be lost or repeated. Make the Loader once the processes "
            "have started, and leave rank, world_size and devices out of Shards. With tensor or context parallelism, "
            "give Shards the data-parallel group."
        )
    if ranks > 1:
        loader.check_ranks()


def accumulation_for(loader: Loader, given: int, name: str) -> int:
    """The turns in an optimiser step, which the loader decides. `given` is the trainer's setting, called `name`."""
    turns = loader.rank_slice.accumulation
    if given not in (1, turns) and loader.settings.per_step:
        raise ValueError(f"{name} is {given}, but with per_step the Loader decides what a step is. Leave it at 1.")
    if given not in (1, turns):
        raise ValueError(
            f"{name} is {given}, but a step of the Loader has {turns} batch(es) in each process, so losses "
            f"and checkpoints would be wrong. Give the Loader shards={given * loader.rank_slice.width} instead."
        )
    return turns


def check_deepspeed(loader: Loader, configured: Any, name: str) -> None:
    """DeepSpeed's engine accumulates as it is `configured` by the setting `name`, before any Loader is seen."""
    if loader.settings.per_step is not None:
        raise ValueError(
            "DeepSpeed counts on equally many batches in every step, and per_step varies them. Leave it out."
        )
    if configured not in ("auto", loader.accumulation):
        raise ValueError(
            f"DeepSpeed is set to accumulate {configured} batch(es), but a step of the Loader has "
            f"{loader.accumulation} in each process, so the optimiser would step at the wrong times. Set {name} to "
            f"{loader.accumulation}."
        )


def logged(loader: Loader) -> dict[str, float]:
    """Its `stats`, by the names that they have among a trainer's."""
    return {f"infeed/{name}": float(value) for name, value in loader.stats().items()}


def restart(loader: Loader, epoch: int = 0) -> None:
    """Go to the start of `epoch`, even from inside it."""
    loader.set_epoch(epoch + 1)
    loader.set_epoch(epoch)


def save_state(loader: Loader, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(loader.state_dict()))


def load_state(loader: Loader, path: Path, remedy: str) -> None:
    try:
        state = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no {path}, so it is not known which examples were seen. {remedy}") from None
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Use an earlier checkpoint.") from None
    loader.load_state_dict(state)
