"""Chats of oasst1, each with an image of one of COCO's sizes: fill, sizing against the processor, and training.

The images are JPEG files of smooth noise. The processors are SmolVLM's own, and Qwen2-VL's with SmolVLM's tokenizer.
The model that trains is Qwen2-VL at a quarter of the width and depth of the 2B one, with random weights. Every setting
takes the same steps of 8 chats, with SGD, in a process of its own. infeed's Loader learns only the replies.
"""

import gzip
import json
import os
import tempfile
import time
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as in sharing.py

import datasets
import numpy as np
import torch
import transformers
from common import data_folder, in_new_process, memory_figure, sizes_of
from PIL import Image
from trl import SFTConfig, SFTTrainer

import infeed
from infeed.integrations.transformers import Trainer, attach

SMOLVLM, STEP, STEPS = "HuggingFaceTB/SmolVLM-256M-Instruct", 8, 3
QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]


class QwenProcessor(transformers.Qwen2VLProcessor):
    def check_argument_for_proper_class(self, name, argument):
        """It has no video processor, which would need torchvision."""


def processor_of(name):
    smolvlm = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    if name == "SmolVLM":
        return smolvlm
    smolvlm.tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    smolvlm.tokenizer.image_token = "<|image_pad|>"
    template = smolvlm.chat_template.replace("<image>", "".join(QWEN_TOKENS[:3]))
    return QwenProcessor(transformers.Qwen2VLImageProcessorPil(), smolvlm.tokenizer, None, chat_template=template)


def write_chats(folder):
    random = np.random.default_rng(0)
    with gzip.open(data_folder() / "oasst1.jsonl.gz", "rt") as file:
        chats = [json.loads(line)["messages"] for line in file]
    chats = [chats[number] for number in random.permutation(len(chats))]
    with (folder / "chats.jsonl").open("w") as file:
        for number, (height, width) in enumerate(random.choice(sizes_of("coco"), len(chats)).tolist()):
            noise = Image.fromarray(random.integers(0, 256, (height // 4 + 1, width // 4 + 1, 3), np.uint8))
            noise.resize((width, height)).save(folder / f"{number}.jpg")
            print(json.dumps({"messages": chats[number], "images": [str(folder / f"{number}.jpg")]}), file=file)
    return folder / "chats.jsonl"


def rows_of(path, count):
    return list(map(json.loads, path.read_text().splitlines()[:count]))


def sizing(name, path):
    """The kernels are loaded, the cache is empty, and the processor is new to infeed."""
    infeed.load(path, tokenizer=processor_of(name), columns=["messages"])
    processor, start = processor_of(name), time.perf_counter()
    data = infeed.load(path, tokenizer=processor)
    ours, start = (time.perf_counter() - start) / len(data), time.perf_counter()
    for number, row in enumerate(rows := rows_of(path, 40)):
        first = row["messages"][0]
        first["content"] = [{"type": "image", "path": row["images"][0]}, {"type": "text", "text": first["content"]}]
        (ids,) = processor.apply_chat_template(row["messages"], tokenize=True)
        assert ids == data[number]["input_ids"].tolist()
    theirs = (time.perf_counter() - start) / len(rows)
    fill = infeed.plan(data.sizes, infeed.Pack(8192)).report().fill
    share = data.column("media_tokens").sum() / data.sizes.sum()
    print(f"| {name} | {share:.0%} | {fill:.3f} | {1e3 * ours:.2f} | {1e3 * theirs:.0f} | {theirs / ours:.0f} |")


def model_for(tokenizer):
    text = {"hidden_size": 384, "intermediate_size": 2240, "num_hidden_layers": 7, "vocab_size": len(tokenizer)}
    text |= {"num_attention_heads": 3, "num_key_value_heads": 1, "bos_token_id": None, "eos_token_id": None}
    start, image, end, video = tokenizer.convert_tokens_to_ids(QWEN_TOKENS)
    config = transformers.Qwen2VLConfig(
        text_config=text | {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}},
        vision_config={"depth": 8, "embed_dim": 320, "num_heads": 4, "hidden_size": 384},
        **{"image_token_id": image, "video_token_id": video, "tie_word_embeddings": True},
        **{"vision_start_token_id": start, "vision_end_token_id": end},
    )
    torch.manual_seed(0)
    return transformers.Qwen2VLForConditionalGeneration(config)


def training(path, way, batch, checkpoints):
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    processor, rows = processor_of("Qwen2-VL"), rows_of(path, STEP * STEPS)
    model = model_for(processor.tokenizer)
    settings = {"output_dir": str(path.parent / "run"), "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    settings |= {"optim": "sgd", "learning_rate": 1e-4, "bf16": False, "save_strategy": "no", "num_train_epochs": 1}
    settings |= {"activation_checkpointing": checkpoints, "train_sampling_strategy": "sequential"}
    if way == "Loader":
        data, policy = infeed.load(rows, tokenizer=processor), infeed.Pack(3072)
        loader = infeed.Loader(data, policy, collate=infeed.CausalLM(), per_step=STEP, shuffle=False)
        trainer = Trainer(model, transformers.TrainingArguments(**settings), train_dataset=loader)
    else:
        sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": STEP // batch}
        data = datasets.Dataset.from_list(rows).cast_column("images", [datasets.Image()])
        trainer = SFTTrainer(model, SFTConfig(**settings, **sizes, max_length=None), None, data, None, processor)
        trainer = attach(trainer) if way == "attach" else trainer
    trainer.remove_callback(transformers.PrinterCallback)
    start, loss = time.perf_counter(), trainer.train().training_loss
    return time.perf_counter() - start, memory_figure("/proc/self/status", "VmHWM") / 1e9, loss


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["INFEED_CACHE"] = f"{folder}/cache"
        path = write_chats(Path(folder))
        print("Targets: a fill of 0.98, and sizing 20 times as fast as the processor")
        print("| Processor | Image tokens | Fill of Pack(8192) | load, ms an example | The processor | Ratio |")
        for name in ("SmolVLM", "Qwen2-VL"):
            sizing(name, path)
        print("\nTargets: 1.5 times TRL's defaults, which come first, and no slower than its best setting")
        print("| Way | Batch | Checkpointing | Seconds | GB | Loss | Over the defaults |")
        defaults = None
        for setting in [
            *(("TRL", 8, True), ("attach", 8, True)),
            *(("TRL", 1, False), ("TRL", 2, False), ("attach", 1, False), ("attach", 2, False), ("Loader", 0, False)),
        ]:
            seconds, gigabytes, loss = in_new_process(training, path, *setting)
            defaults = defaults or seconds
            figures = f"{seconds:.1f} | {gigabytes:.1f} | {loss:.5f} | {defaults / seconds:.2f}"
            print(f"| {' | '.join(map(str, setting))} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
