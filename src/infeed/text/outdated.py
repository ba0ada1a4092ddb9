"""Prepared data of the first revision, whose tokens or targets a correction may concern."""

import warnings

import numpy as np
import pyarrow as pa

from infeed.store.dimensions import TOKENS
from infeed.store.prepared import Folder
from infeed.store.targets import SPANS

_MOST_READ = 64 << 20  # bytes. More would delay opening.
_LEFT_OUT = frozenset({"chat_template_kwargs", "history", "system", "text_pair"})


def warn_if_outdated(folder: Folder) -> Folder:
    if "revision" not in folder.manifest and folder.manifest["text"] and (cause := _concern(folder)):
        warnings.warn(
            f"{folder.path} was prepared by an earlier release, and is used as it was written. A correction may "
            f"concern it: {cause}. Prepare it again from the original data.",
            stacklevel=4,
        )
    return folder


def _concern(folder: Folder) -> str | None:
    manifest = folder.manifest
    has_turns, is_bytes = "spans.npy" in manifest["arrays"], manifest["text"]["tokenizer"] == "bytes"
    if left_out := sorted(manifest["shapes"].keys() & (_LEFT_OUT if has_turns else {"text_pair"})):
        return f"the fields {left_out} are not in its tokens"
    if has_turns:
        is_sound = is_bytes and _are_pairs(folder)
        return None if is_sound else "the targets of chats, their tool calls, or the space between prompt and response"
    if is_bytes or not manifest["separate"]:
        return None
    if manifest["separate"] != [TOKENS]:
        return "the special tokens of labels"
    is_large = sum(entry["ends"][-1] for entry in manifest["shards"]) > _MOST_READ
    return "doubled special tokens" if is_large or _has_doubles(folder) else None


def _are_pairs(folder: Folder) -> bool:
    """Whether its first examples each have one target that ends them, and none reads like a chat."""
    folder.shards[0].check(0)
    batch = folder.shards[0].batches()[0].slice(0, 64)
    return all(
        [turn["end"] for turn in turns] == [len(ids)] and b"assistant" not in bytes(ids[: turns[0]["start"]])
        for ids, turns in zip(batch[TOKENS].to_pylist(), batch[SPANS].to_pylist(), strict=True)
    )


def _has_doubles(folder: Folder) -> bool:
    """Whether an example repeats its first token next, or its last among the two before, as a frame would."""
    for shard in folder.shards:
        shard.check_all()
    column = pa.concat_arrays([batch[TOKENS] for shard in folder.shards for batch in shard.batches()])
    ids, offsets = column.values.to_numpy(), column.offsets.to_numpy()
    long = np.diff(offsets) > 1
    starts, ends = offsets[:-1][long], offsets[1:][long]
    # A start token is one that every example has.
    if len(np.unique(ids[starts])) == 1 and (ids[starts] == ids[starts + 1]).any():
        return True
    repeats = (ids[ends - 1] == ids[ends - 2]) | ((ends - starts > 2) & (ids[ends - 1] == ids[ends - 3]))
    return bool(folder.manifest["text"]["closing"] and repeats.any())
