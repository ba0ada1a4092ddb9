"""Fine-tune BERT to find names, from words and a tag for each, and get a predicted tag for each word.

python examples/tagging.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForTokenClassification

import infeed
from infeed.integrations.transformers import step_loss

OTHER, PERSON, PLACE = range(3)
SENTENCES = [
    {"words": [person, *verb, place, "."], "tags": [PERSON, *[OTHER] * len(verb), PLACE, OTHER]}
    for person in ("Ada", "Wojciech", "Oluwaseun")
    for verb in (["visited"], ["has", "moved", "to"])
    for place in ("Paris", "Ouagadougou")
]


def main(name="google-bert/bert-base-uncased"):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForTokenClassification.from_pretrained(name, num_labels=3, attn_implementation="infeed").to(device)
    data = infeed.load(SENTENCES, tokenizer=name)  # A word's tag goes on its first token, and -100 on the rest.
    loader = infeed.Loader(data, infeed.Pack(48), collate=infeed.Encoder(), to=device)

    @torch.no_grad()
    def right():
        model.eval()
        found = loader.map(lambda batch: (model(**batch).logits.argmax(-1), batch["labels"]), per_token=True)
        tags = [predicted[labels != -100].tolist() for predicted, labels in found]
        return sum(own == sentence["tags"] for own, sentence in zip(tags, SENTENCES, strict=True))

    before, optimizer = right(), torch.optim.AdamW(model.parameters(), 1e-4)
    model.train()
    for _ in range(3):
        for batch in loader:
            step_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    print(f"Sentences with every tag right, of {len(SENTENCES)}: {before} -> {right()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
