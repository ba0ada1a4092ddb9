"""Tiny models of images and audio with their real processors, chats for them, and the processor alone as the oracle."""

from functools import cache

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODELS = ["llava", "qwen2_vl", "qwen3_vl", "gemma3", "smolvlm"]
SPECIAL = ["<pad>", "<s>", "<end>", "<turn>", "<open>", "<close>", "<image>", "<|image_pad|>", "<|video_pad|>"]
SPECIAL += ["<|AUDIO|>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
ID = {token: number for number, token in enumerate(SPECIAL)}
TEXT = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def template(medium):
    return (
        "{% for m in messages %}<turn>{{ m.role[0] }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}" + medium + "{% endif %}"
        "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<turn>a\n{% endif %}"
    )


def tokenizer_of(adds_start=False, **named):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({one: n for n, one in enumerate(SPECIAL + letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    if adds_start:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    usual = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<end>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **usual, extra_special_tokens=named)


class WithoutVideo:
    """A video processor needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None


class Qwen2(WithoutVideo, transformers.Qwen2VLProcessor):
    pass


class Qwen3(WithoutVideo, transformers.Qwen3VLProcessor):
    pass


@cache
def processor_of(name):
    if name == "llava":
        sizes = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
        options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1, "patch_size": 2}
        images = transformers.CLIPImageProcessorPil(**sizes)
        return transformers.LlavaProcessor(images, tokenizer_of(True), chat_template=template("<image>"), **options)
    if name == "gemma3":
        tokenizer = tokenizer_of(image_token="<image>", boi_token="<open>", eoi_token="<close>")
        images = transformers.Gemma3ImageProcessorPil(size={"height": 12, "width": 12})
        return transformers.Gemma3Processor(images, tokenizer, "<s>" + template("<open>"), image_seq_length=9)
    if name == "smolvlm":
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 24}, max_image_size={"longest_edge": 8})
        return transformers.Idefics3Processor(images, tokenizer_of(), 4, template("<image>"))
    if name == "qwen2_audio":
        features = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=3)
        return transformers.Qwen2AudioProcessor(features, tokenizer_of(), template("<open><|AUDIO|><close>"))
    sizes = {"shortest_edge": 16, "longest_edge": 320}
    images = transformers.Qwen2VLImageProcessorPil(size=sizes, patch_size=2, temporal_patch_size=1)
    kind = Qwen2 if name == "qwen2_vl" else Qwen3
    return kind(images, tokenizer_of(), None, chat_template=template("<open><|image_pad|><close>"))


def config_of(name):
    if name == "llava":
        tower = transformers.CLIPVisionConfig(**TOWER, image_size=8, patch_size=2)
        options = {"image_token_index": ID["<image>"], "vision_feature_layer": -1}
        return transformers.LlavaConfig(text_config=transformers.LlamaConfig(**TEXT), vision_config=tower, **options)
    if name == "gemma3":
        text = TEXT | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
        tower = TOWER | {"image_size": 12, "patch_size": 2, "vision_use_head": False}
        tokens = {"image_token_index": ID["<image>"], "boi_token_index": ID["<open>"], "eoi_token_index": ID["<close>"]}
        return transformers.Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=9, **tokens)
    if name == "smolvlm":
        parts = {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": TOWER | {"image_size": 8, "patch_size": 2},
        }
        return transformers.Idefics3Config(**parts, image_token_id=ID["<image>"], pad_token_id=0)
    if name == "qwen2_audio":
        tower = {"num_mel_bins": 8, "d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2}
        tower |= {"encoder_ffn_dim": 16, "max_source_positions": 150}
        return transformers.Qwen2AudioConfig(audio_config=tower, text_config=TEXT, audio_token_index=ID["<|AUDIO|>"])
    text = TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}}
    tokens = {"image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<|video_pad|>"]}
    tokens |= {"vision_start_token_id": ID["<open>"], "vision_end_token_id": ID["<close>"]}
    tower = {"depth": 1, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    if name == "qwen2_vl":
        tower |= {"embed_dim": 16, "hidden_size": 32}
        return transformers.Qwen2VLConfig(text_config=text, vision_config=tower, **tokens)
    tower |= {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "num_position_embeddings": 16}
    if name == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 1.0}
        text |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        return transformers.Qwen3_5Config(text_config=text, vision_config=tower, **tokens)
    return transformers.Qwen3VLConfig(
        text_config=text, vision_config=tower | {"deepstack_visual_indexes": [0]}, **tokens
    )


def model_of(name, **options):
    """Its tower's weights are large enough for the images to matter."""
    torch.manual_seed(0)
    kind = transformers.AutoModelForSeq2SeqLM if name == "qwen2_audio" else transformers.AutoModelForImageTextToText
    model = kind.from_config(config_of(name), **options)
    for weight in (weight for weight in model.parameters() if weight.ndim > 1):
        torch.nn.init.normal_(weight, std=0.2)
    return model


def picture(seed, width=None, height=None):
    rng = np.random.default_rng(seed)
    shape = height or rng.integers(6, 30), width or rng.integers(6, 30), 3
    return Image.fromarray(rng.integers(0, 256, shape, np.uint8))


def says(role, *parts):
    """A message. A None among its `parts` is the place of an image."""
    return {"role": role, "content": [{"type": "text", "text": one} if one else {"type": "image"} for one in parts]}


def chats(count=7):
    """In TRL's layout. Some have two images in two turns, and some have none."""
    rows = []
    for n in range(count):
        images = [picture(10 * n + i) for i in range((1, 2, 0, 1)[n % 4])]
        messages = [says("user", *[None][: len(images)], f"Q{n}?"), says("assistant", "ab" * (1 + n % 5))]
        messages += [says("user", "And", None), says("assistant", "c")] * (len(images) == 2)
        rows.append({"messages": messages, "images": images})
    return rows


def processed(processor, row, **options):
    """What the processor gives for the chat alone, with labels on the replies."""

    def through(count, prompt=False):
        parts = [part for message in row["messages"][:count] for part in message["content"]]
        text = processor.apply_chat_template(row["messages"][:count], add_generation_prompt=prompt)
        used = sum(part["type"] != "text" for part in parts)
        media = {"audio": row["audios"][:used]} if "audios" in row else {"images": [row["images"][:used]]}
        options = {"add_special_tokens": not text.startswith("<s>"), "return_tensors": "pt"}
        return processor(text=[text], **media if used else {}, **options)

    whole = dict(through(None))
    whole["labels"] = torch.full_like(whole["input_ids"], -100)
    for number in (number for number, message in enumerate(row["messages"]) if message["role"] == "assistant"):
        start, end = through(number, True)["input_ids"].shape[1], through(number + 1)["input_ids"].shape[1]
        whole["labels"][0, start:end] = whole["input_ids"][0, start:end]
    return whole


def outcome(model, losses):
    """The sum of `losses`, and its gradient."""
    loss = sum(losses)
    gradients = torch.autograd.grad(
        loss, [one for one in model.parameters() if one.requires_grad], materialize_grads=True
    )
    return loss.detach(), torch.cat([gradient.ravel() for gradient in gradients])


def losses_alone(model, processor, rows):
    """Each example's share of the mean over all targets."""
    examples = [processed(processor, row) for row in rows]
    counts = [int((example["labels"] != -100).sum()) for example in examples]
    return [model(**example).loss * count / sum(counts) for example, count in zip(examples, counts, strict=True)]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=5e-5)
