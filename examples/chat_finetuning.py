"""Fine-tune a chat model on packed conversations with Transformers' Trainer.

python examples/chat_finetuning.py [MODEL [CHATS.jsonl]]
torchrun --nproc-per-node 2 examples/chat_finetuning.py    # the same steps, shared between two GPUs
"""

import sys

import torch
from transformers import AutoModelForCausalLM, TrainingArguments

import infeed
from infeed.integrations.transformers import Trainer


def counting_chats():
    for last in range(2, 26):
        answer = ", ".join(map(str, range(1, last + 1))) + "."
        yield {"messages": [{"role": "user", "content": f"Count to {last}."}, {"role": "assistant", "content": answer}]}


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", path=None):
    # The arguments come first: making them starts the distributed job that the loaders divide their data among.
    args = TrainingArguments("chat-model", num_train_epochs=1, logging_steps=1, use_cpu=not torch.cuda.is_available())
    chats = infeed.load(path or list(counting_chats()), tokenizer=name)
    policy = infeed.Pack(2048 if path else 256, oversize="truncate")
    loader = infeed.Loader(chats, policy, collate=infeed.CausalLM(train_on="assistant"), shards=2, to=args.device)
    # The Trainer gives the model attention by segment, so a row costs what its conversations would alone.
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), args, train_dataset=loader)
    before = trainer.evaluate(loader)["eval_loss"]
    trainer.train()
    after = trainer.evaluate(loader)["eval_loss"]
    print(f"Loss on the assistant's tokens: {before:.3f} -> {after:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
