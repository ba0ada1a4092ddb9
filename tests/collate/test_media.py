"""Images and audio beside tokens. Every value of image `n` is `n`."""

import numpy as np
import pytest
import torch
import transformers

import infeed
from infeed import CausalLM, Encoder, Fixed, Loader, Pack, Preference, Seq2Seq
from infeed.integrations.transformers import step_loss

FIXED = {"fixed": ["pixel_values"]}


def picture(n, *count):
    return np.full((*count, 3, 4, 4), n, np.float32)


def numbers(batch):
    return batch["pixel_values"][:, 0, 0, 0].tolist() if "pixel_values" in batch else []


def chats(count):
    """The token 100 + n stands for image n."""
    return [{"input_ids": [100 + n, *[1] * (1 + n % 3)], "pixel_values": picture(n)} for n in range(count)]


def placeholders(batch):
    return (batch["input_ids"][batch["input_ids"] >= 100] - 100).tolist()


@pytest.mark.parametrize("collate", [CausalLM(), CausalLM(keep="pixel_values"), CausalLM(flat=True)], ids=repr)
@pytest.mark.parametrize("policy", [Fixed(4), infeed.Buckets(24, 1), Pack(8, 2)], ids=repr)
def test_images_come_in_the_order_of_their_tokens_and_filler_brings_none(policy, collate):
    batches = list(Loader(infeed.load(chats(7), **FIXED), policy, collate=collate, shards=8))
    assert [numbers(batch) for batch in batches] == [placeholders(batch) for batch in batches]
    assert sorted(n for batch in batches for n in numbers(batch)) == list(range(7))


def test_they_need_no_option_and_may_come_from_a_transform_or_several_at_once():
    def read(example, rng):
        return example | {"pixel_values": picture(example["input_ids"][0] - 100)}

    paths = [{"input_ids": chat["input_ids"], "image": "a.png"} for chat in chats(3)]
    several = [{"input_ids": [100 + n] * n + [1, 1], "pixel_values": picture(n, n)} for n in range(3)]
    mixed = infeed.concat([infeed.load(chats(2), **FIXED), [[1, 2]]])
    for data, transform in [(chats(3), None), (paths, read), (several, None), (mixed, None)]:
        (batch,) = Loader(data, Fixed(4), collate=CausalLM(), transform=transform)
        assert numbers(batch) == placeholders(batch) != []


@pytest.mark.parametrize("policy", [Fixed(4), Pack(8, 2)], ids=repr)
def test_each_side_of_a_pair_gets_the_image(policy):
    pairs = [
        {"chosen_ids": one["input_ids"], "rejected_ids": [one["input_ids"][0], 2], "prompt_length": 1, **one}
        for one in chats(5)
    ]
    data = infeed.load(pairs, columns=["chosen_ids", "rejected_ids", "prompt_length", "pixel_values"], **FIXED)
    for batch in Loader(data, policy, collate=Preference()):
        assert numbers(batch) == placeholders(batch)


@pytest.mark.parametrize(("collate", "labels"), [(Encoder(), 1), (Seq2Seq(), [1] * 9)], ids=["Encoder", "Seq2Seq"])
def test_an_encoder_gets_an_image_for_each_row(collate, labels):
    data = infeed.load([chat | {"labels": labels} for chat in chats(3)[1:]], **FIXED)
    (batch,) = Loader(data, Fixed(3), collate=collate, shuffle=False)
    assert numbers(batch) == [1, 2, 0]


@pytest.mark.parametrize(
    ("example", "collate"),
    [
        ({"input_ids": [1, 2]}, CausalLM),
        ({"input_ids": [1, 2]}, Encoder),
        ({"source": [1], "target": [2]}, Seq2Seq),
        ({"chosen_ids": [1, 2], "rejected_ids": [1, 3], "prompt_length": 1}, Preference),
    ],
)
@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("images", ["wren.png"], {}),
        ("jpg", b"\xff\xd8", {}),
        ("audio", {"path": "a.wav"}, {}),
        ("image", np.ones((2, 2)), {"fixed": ["image"]}),
        ("audio_values", np.ones((2, 2)), {"fixed": ["audio_values"]}),
    ],
)
def test_what_would_not_reach_the_batch_is_refused_and_the_remedies_work(example, collate, name, value, options):
    given = [example | {name: value}]
    data = infeed.load(given, **options)
    with pytest.raises(ValueError, match=rf"'{name}'.*keep=\[?'{name}'.*columns="):
        list(Loader(data, Fixed(1), collate=collate()))
    assert name in next(iter(Loader(data, Fixed(1), collate=collate(keep=name))))
    assert list(Loader(infeed.load(given, columns=list(example)), Fixed(1), collate=collate()))
    assert name in next(iter(Loader(data, Fixed(1), collate=list)))[0]


def test_a_list_that_the_model_needs_with_its_images_is_not_left_behind():
    data = infeed.load([chat | {"image_sizes": [4, 4]} for chat in chats(1)], fixed=["pixel_values", "image_sizes"])
    with pytest.raises(ValueError, match=r"keep=\['pixel_values', 'image_sizes'\]"):
        list(Loader(data, Fixed(2), collate=CausalLM()))
    (batch,) = Loader(data, Fixed(2), collate=CausalLM(keep=["pixel_values", "image_sizes"]))
    assert (numbers(batch), batch["image_sizes"].tolist()) == ([0], [[4, 4]])


@pytest.mark.parametrize("oversize", ["truncate", "split"])
def test_an_example_with_an_image_is_not_cut(oversize):
    with pytest.raises(ValueError, match=r'Example 2 is cut.*oversize="drop"'):
        list(Loader(infeed.load(chats(3), **FIXED), Pack(3, oversize=oversize), collate=CausalLM()))


def test_several_devices_in_a_process_get_an_image_for_each_row_if_they_ask():
    data, shards = infeed.load(chats(3), **FIXED), infeed.Shards(devices=2)
    with pytest.raises(ValueError, match="shapes are not known ahead"):
        list(Loader(data, Fixed(2), collate=CausalLM(), shards=shards))
    (batch,) = Loader(data, Fixed(2), collate=CausalLM(keep="pixel_values"), shards=shards)
    assert batch["pixel_values"].shape == (4, 3, 4, 4)


def test_the_loss_of_patches_with_a_grid_is_that_of_the_examples_alone():
    text = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}, "initializer_range": 0.3}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 32, "num_heads": 2, "patch_size": 1, "temporal_patch_size": 1}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=60)
    model, rng, data, total = (
        transformers.Qwen2VLForConditionalGeneration(config).eval(),
        np.random.default_rng(0),
        [],
        0,
    )
    for grids in ([[1, 2, 4]], [[1, 4, 4], [1, 2, 2]], [[1, 4, 2]]):
        ids = np.array([token for _, h, w in grids for token in (5, *[60] * (h * w // 4))] + [7, 8])
        tokens = {"input_ids": ids, "labels": np.where(ids > 6, ids, -100), "mm_token_type_ids": 1 * (ids == 60)}
        tokens["labels"][ids == 60] = -100
        images = {"pixel_values": rng.random((4 * (ids == 60).sum(), 3), np.float32), "image_grid_thw": np.array(grids)}
        data.append(tokens | images)
        inputs = {key: value[None] for key, value in tokens.items()} | images
        total += model(**{key: torch.tensor(value) for key, value in inputs.items()}).loss.item() / 3
    for collate in (CausalLM(), CausalLM(flat=True)):
        batches = Loader(data, Fixed(2), collate=collate, shards=4, to="torch")
        assert sum(step_loss(model, batch).item() for batch in batches) == pytest.approx(total, rel=1e-4)


def test_types_that_mark_more_than_images_are_not_packed():
    data = [{"input_ids": [100, 1, 2], "token_type_ids": [0, 1, 1], "pixel_values": picture(0)}]
    with pytest.raises(ValueError, match=r"'token_type_ids' shows.*Pad instead"):
        list(Loader(data, Fixed(2), collate=CausalLM(flat=True)))
