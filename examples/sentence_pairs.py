"""Fine-tune BERT to tell whether one sentence follows from another.

python examples/sentence_pairs.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForSequenceClassification, TrainingArguments

import infeed
from infeed.integrations.transformers import Trainer

PAIRS = [
    {"premise": f"The {animal} sleeps{place}.", "hypothesis": f"The {animal} is {state}.", "label": label}
    for animal in ("cat", "old dog", "horse")
    for place in ("", " in the shade of a tall tree")
    for label, state in enumerate(("running", "resting"))
]


def main(name="google-bert/bert-base-uncased"):
    args = TrainingArguments("pair-model", num_train_epochs=3, use_cpu=not torch.cuda.is_available())
    data = infeed.load(PAIRS, tokenizer=name, columns={"text": "premise", "text_pair": "hypothesis", "label": "label"})
    policy = infeed.Dynamic(4096, max_length=128, oversize="truncate")  # The longer text loses tokens first.
    loader = infeed.Loader(data, policy, collate=infeed.Encoder(), per_step=6, to=args.device)
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    trainer = Trainer(model, args, train_dataset=loader)
    before = trainer.evaluate(loader)["eval_loss"]
    trainer.train()
    after = trainer.evaluate(loader)["eval_loss"]
    print(f"Loss on each pair: {before:.3f} -> {after:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
