"""Go on pre-training BERT, on packed rows whose hidden tokens are drawn anew in each epoch.

python examples/masked_lm.py [MODEL [TEXTS.jsonl]]
"""

import sys

import torch
from transformers import AutoModelForMaskedLM, TrainingArguments

import infeed
from infeed.integrations.transformers import Trainer

TEXTS = [f"Pump {n} feeds tank {n + 1}" + ", which overflows into the next" * (n % 3) + "." for n in range(24)]


def main(name="google-bert/bert-base-uncased", path=None):
    args = TrainingArguments("masked-model", num_train_epochs=2, use_cpu=not torch.cuda.is_available())
    data = infeed.load(path or TEXTS, tokenizer=name)
    policy = infeed.Pack(512, rows=8, oversize="split") if path else infeed.Pack(64, rows=3)
    loader = infeed.Loader(data, policy, collate=infeed.Encoder(mask=0.15, tokenizer=name), to=args.device)
    # The Trainer checks that the model keeps the examples of a row apart.
    trainer = Trainer(AutoModelForMaskedLM.from_pretrained(name), args, train_dataset=loader)
    before = trainer.evaluate(loader)["eval_loss"]
    trainer.train()
    after = trainer.evaluate(loader)["eval_loss"]
    print(f"Loss on the hidden tokens: {before:.3f} -> {after:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
