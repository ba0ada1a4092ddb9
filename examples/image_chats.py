"""Fine-tune a vision-language model on packed chats with images.

python examples/image_chats.py [MODEL [CHATS.jsonl]]
"""

import sys

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainingArguments

import infeed
from infeed.integrations.transformers import Trainer


def colour_chats():
    for colour in ("red", "green", "blue", "yellow"):
        messages = [{"role": "user", "content": "<image>Which colour?"}, {"role": "assistant", "content": colour}]
        yield {"messages": messages, "images": [Image.new("RGB", (64, 48), colour)]}  # or a path


def main(name="HuggingFaceTB/SmolVLM-256M-Instruct", path=None):
    args = TrainingArguments("image-model", num_train_epochs=2, use_cpu=not torch.cuda.is_available())
    processor = AutoProcessor.from_pretrained(name, **{} if path else {"do_image_splitting": False})
    chats = infeed.load(path or list(colour_chats()), tokenizer=processor)
    loader = infeed.Loader(chats, infeed.Pack(4096 if path else 192), collate=infeed.CausalLM(), workers=2)
    trainer = Trainer(
        AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32), args, train_dataset=loader
    )
    before = trainer.evaluate(loader)["eval_loss"]
    trainer.train()
    print(f"Loss on the assistant's tokens: {before:.3f} -> {trainer.evaluate(loader)['eval_loss']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
