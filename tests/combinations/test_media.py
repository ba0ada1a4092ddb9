"""Chats with images under random runs. The oracle is the processor, on each chat alone.

A chat starts and ends with its number, so that what truncation leaves of it is still known.
"""

import itertools
import json
import os
import random
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import transformers
from combinations.cases import Run

import infeed

if transformers.__version__ < "5":
    pytest.skip("Processors need Transformers 5.", allow_module_level=True)

from vision import ID, picture, processed, processor_of, says

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SEEDS = range(*map(int, os.environ.get("COMBINATIONS", "0:40").split(":")))
WITH_IMAGES, PLAIN = range(48), range(50, 80)
HOLDERS = ["list", "file", "urls", "prepared", "remote", "stream"]
IMAGE_TOKEN = {"llava": ID["<image>"], "gemma3": ID["<image>"], "qwen2_vl": ID["<|image_pad|>"]}


def chat(number):
    images = [picture(10 * number + i) for i in range((1, 2, 0, 1)[number % 4] if number in WITH_IMAGES else 0)]
    messages = [says("user", f"{number:02}", *[None][: len(images)], "?"), says("assistant", "ab" * (1 + number % 7))]
    messages += [says("user", "And", *[None][: len(images) // 2]), says("assistant", f"{number:02}")]
    return {"messages": messages, "images": images}


@cache
def alone(model, number):
    """A chat's tokens, labels and marks of image tokens, and the pixels of each image."""
    found = {key: value.numpy() for key, value in processed(processor_of(model), chat(number)).items()}
    pixels = [processor_of(model).image_processor([image])["pixel_values"] for image in chat(number)["images"]]
    ids = found["input_ids"][0]
    around = 3 if model == "gemma3" else 0  # Its processor frames an image with two line breaks and a mark.
    is_image = np.convolve(ids == IMAGE_TOKEN[model], np.ones(2 * around + 1), "same") > 0
    return ids.tolist(), found["labels"][0].tolist(), is_image, pixels


def held(numbers, holder, model, folder):
    rows, options = [chat(number) for number in numbers], {"tokenizer": processor_of(model)}
    if holder in ("list", "stream"):
        return infeed.load(rows, **options) if holder == "list" else infeed.stream(rows, window=20, **options)
    folder.mkdir()
    for number, row in zip(numbers, rows, strict=True):
        names = [f"{number}-{i}.png" for i in range(len(row["images"]))]
        for name, image in zip(names, row["images"], strict=True):
            image.save(folder / name)
        row["images"] = [f"local://{folder / name}" for name in names] if holder == "urls" else names
    (file := folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if holder in ("file", "urls"):
        return infeed.load(file, fetch_urls=holder == "urls", **options)
    prepared = infeed.prepare(file, folder / "prepared", **options)
    return infeed.load(prepared if holder == "prepared" else f"local://{prepared}")


def opened(rng, model, folder):
    """The data, and the numbers of each source's chats."""
    holder, numbers = rng.choice(HOLDERS), list(WITH_IMAGES)
    view = "none" if holder == "stream" else rng.choice(["none", "slice", "without", "concat"])
    data = held(numbers, holder, model, folder / "images")
    if view == "slice":
        data, numbers = data[:2:-1], numbers[:2:-1]
    elif view == "without":
        data, numbers = data.without(numbers[::5]), [number for number in numbers if number % 5]
    elif view == "concat":
        data, numbers = infeed.concat([held(PLAIN, "list", model, None), data]), [*PLAIN, *numbers]
    print(holder, view)
    if view == "concat" or rng.random() < 0.6:
        return data, [numbers]
    sources = {"images": data, "text": held(PLAIN, rng.choice(HOLDERS), model, folder / "text")}
    return infeed.mix(sources, {"images": 2, "text": 1}, total=6000), [numbers, list(PLAIN)]


def suited(run, rng):
    """No chat with an image can be split, and only `CausalLM` gives pixels."""
    oversize = "truncate" if run.oversize == "split" else run.oversize
    changes = {"oversize": oversize, "limit": 104 if oversize == "error" else 48, "remainder": "pad"}
    changes |= {"collate": rng.choice(["CausalLM", "flat"]), "transform": run.transform and run.policy != "Tree"}
    return replace(run, **changes, per_step=run.per_step or (17 if run.policy == "Tree" else None), keep_fields=())


def kept(model, number, run):
    """The part of a chat that `oversize` leaves, as a slice. It takes each image whole or not at all."""
    is_image = alone(model, number)[2]
    if len(is_image) <= run.limit or run.oversize == "drop":
        return slice(0, len(is_image)) if len(is_image) <= run.limit else None
    cuts = [cut for cut in range(1, len(is_image)) if not (is_image[cut - 1] and is_image[cut])]
    if run.keep == "start":
        return slice(0, max(cut for cut in cuts if cut <= run.limit))
    return slice(min(cut for cut in cuts if len(is_image) - cut <= run.limit), len(is_image))


def chats_in(batch, model, run):
    """Their numbers, once the batch's labels and pixels are checked."""
    parts = {number: part for number in (*WITH_IMAGES, *PLAIN) if (part := kept(model, number, run))}
    known = {number: alone(model, number)[0][part] for number, part in parts.items()}
    is_real = batch["input_ids"] != ID["<pad>"]
    tokens, numbers, labels, pixels = batch["input_ids"][is_real].tolist(), [], [], []
    while tokens:
        (number,) = (number for number, ids in known.items() if tokens[: len(ids)] == ids)
        _, own_labels, is_image, images = alone(model, number)
        starts, part = np.flatnonzero(np.diff(is_image, prepend=0) > 0), parts[number]
        pixels += [image for start, image in zip(starts, images, strict=True) if part.start <= start < part.stop]
        labels += [-100, *own_labels[part][1:]]
        numbers.append(number)
        del tokens[: len(known[number])]
    assert batch["labels"][is_real].tolist() == labels
    assert (batch["labels"][~is_real] == -100).all()
    assert ("pixel_values" in batch) == bool(pixels)
    if pixels:
        np.testing.assert_array_equal(batch["pixel_values"], np.concatenate(pixels))
    return numbers


def taken(data, model, run, state=None, steps=None):
    """The chats of all ranks' steps, and the state after them."""
    by_rank = []
    for rank in range(run.ranks):
        with run.loader(data, rank) as loader:
            if state:
                loader.load_state_dict(state)
            by_rank.append(list(itertools.islice(loader.steps(), steps)))
            after = loader.state_dict()
    numbers = Counter()
    for step in zip(*by_rank, strict=True):
        batches = list(itertools.chain(*step))
        numbers.update(number for batch in batches for number in chats_in(batch, model, run))
        if run.count:
            targets = sum(int((batch["labels"] != -100).sum()) for batch in batches)
            assert {int(batch["num_items_in_batch"]) for batch in batches} == {max(1, targets)}
    return numbers, after


@pytest.mark.parametrize("seed", SEEDS)
def test_each_chat_comes_once_with_its_own_pixels(seed, tmp_path):
    rng = random.Random(seed)
    model, run = rng.choice(list(IMAGE_TOKEN)), suited(Run.drawn(rng), rng)
    other = suited(run.changed(rng), rng)
    print(model, run, other, sep="\n")
    data, sources = opened(rng, model, tmp_path)
    numbers, state = taken(data, model, run, steps=rng.randint(1, 4))
    if state["epoch"] == 0:
        numbers += taken(data, model, other, state)[0]
    for source in sources:
        times = [numbers.pop(number, 0) for number in source if kept(model, number, run)]
        assert set(times) == {1} if len(sources) == 1 else max(times) - 1 <= min(times) and sum(times) > 20
    assert not numbers
