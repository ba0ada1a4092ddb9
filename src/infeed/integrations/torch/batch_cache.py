"""Token batches that are stored on first use.

Version 1 is a folder `batches-v1-<key>`, where the key hashes the records' text and every option:

    shapes.npy   int64 [batches, 3]: rows, the length of the inputs, the length of the targets
    tokens.npy   int64: each batch's padded inputs and then its targets, row-major, end to end
    infeed.json  the version, the key, and the XXH3-128 of each of those files
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from infeed.arrays.types import Ints, whole
from infeed.integrations.torch.token_pairs import FIELDS, BucketSampler, produce_batches, texts_of, warn_of_skipped
from infeed.store.cache import MANIFEST, cached
from infeed.store.errors import Damaged

_VERSION = 1
_FILES = ("shapes.npy", "tokens.npy")


def _key(texts: list[str], options: list[Any]) -> str:
    digest = xxhash.xxh3_128(json.dumps(options).encode())
    for text in texts:
        digest.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))
    return digest.hexdigest()


def _manifest(folder: Path, key: str) -> dict[str, Any]:
    """The manifest that the files in `folder` should have, as they are now."""
    digests = {}
    for name in _FILES:
        with open(folder / name, "rb") as file:
            digests[name] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return {"version": _VERSION, "key": key, "xxh3_128": digests}


def _write(folder: Path, key: str, batches: Iterable[list[Any]]) -> None:
    shapes, tokens = [], [np.zeros(0, np.int64)]
    for inputs, targets in batches:
        shapes.append((*inputs.shape, targets.shape[1]))
        tokens += [inputs.numpy().ravel(), targets.numpy().ravel()]
    for name, array in zip(_FILES, (np.array(shapes).reshape(-1, 3), np.concatenate(tokens)), strict=True):
        np.save(folder / name, array.astype("<i8", copy=False), allow_pickle=False)
    (folder / MANIFEST).write_text(json.dumps(_manifest(folder, key), indent=2) + "\n")


def _read(folder: Path, key: str) -> list[Ints]:
    try:
        if json.loads((folder / MANIFEST).read_bytes()) != _manifest(folder, key):
            raise ValueError("its files do not match its manifest")
        return [np.load(folder / name, mmap_mode="r", allow_pickle=False) for name in _FILES]
    except ValueError as error:
        raise Damaged(f"{folder} is damaged: {error}") from None


def _batches(shapes: Ints, tokens: Ints) -> Iterator[list[Any]]:
    at = 0
    for rows, *lengths in shapes.tolist():
        batch = []
        for length in lengths:
            batch.append(torch.from_numpy(np.array(tokens[at : at + rows * length], np.int64)).view(rows, length))
            at += rows * length
        yield batch


def get_batches(
    batches_directory: str | os.PathLike[str],
    data: Iterable[Any],
    batch_size: int,
    maximum_length: int | None = None,
    seed: int = 0,
    epoch: int = 0,
) -> Iterator[list[Any]]:
    """One epoch of `produce_batches`, stored under `batches_directory` on first use and read from there later.

    Other text or other options get a folder of their own. A damaged folder is rebuilt, and of several processes
    that want the same one, one builds it while the others wait.
    """
    budget = whole("batch_size", batch_size)
    longest = budget if maximum_length is None else whole("maximum_length", maximum_length)
    options = [budget, longest, whole("seed", seed, None), whole("epoch", epoch, 0)]
    texts = [text for _, _, text in texts_of(data)]
    key = _key(texts, [*options, BucketSampler.MIN_BOUNDARY, BucketSampler.BOUNDARY_SCALE])
    built = False

    def build(folder: Path) -> None:
        nonlocal built
        records = (dict(zip(FIELDS, texts[i : i + 2], strict=True)) for i in range(0, len(texts), 2))
        loader = produce_batches(records, budget, longest, seed)
        loader.batch_sampler.set_epoch(epoch)
        _write(folder, key, loader)
        built = True

    folder = Path(batches_directory) / f"batches-v{_VERSION}-{key}"
    shapes, tokens = cached(folder, build, lambda found: _read(found, key))
    if not built:  # Otherwise the sampler has said so.
        warn_of_skipped(len(texts) // 2 - int(shapes[:, 0].sum()), len(texts) // 2, longest)
    return _batches(shapes, tokens)
