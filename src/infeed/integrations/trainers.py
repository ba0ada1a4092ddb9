"""What the adapters for PyTorch trainers share."""

import json
from pathlib import Path
from typing import Any

from infeed.feed.loader import Loader

STATE_FILE = "infeed_state.json"


def check_ranks(loader: Any, ranks: int, what: str) -> None:
    """Raise unless `loader` divides its data among exactly the trainer's `ranks`. Every rank must call this."""
    if not isinstance(loader, Loader):
        raise TypeError(f"{what} must be an infeed.Loader, got {type(loader).__name__}.")
    share = loader.rank_slice
    if share.width != ranks or len(share.own) != 1:
        raise ValueError(
            f"{what} gives this process {len(share.own)} of every {share.width} shard(s), but the trainer has {ranks} "
            "data-parallel process(es), so examples would be lost or repeated. Make the Loader once the processes "
            "have started, and leave rank, world_size and devices out of Shards."
        )
    if ranks > 1:
        loader.check_ranks()


def accumulation_for(loader: Loader, given: int, name: str) -> int:
    """The items in an optimiser step, which the loader decides. `given` is the trainer's setting, called `name`."""
    if given not in (1, loader.accumulation):
        raise ValueError(
            f"{name} is {given}, but a step of the Loader has {loader.accumulation} item(s) in each process, so losses "
            f"and checkpoints would be wrong. Give the Loader shards={given * loader.rank_slice.width} instead."
        )
    return loader.accumulation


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
