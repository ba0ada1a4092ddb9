"""Fine-tune T5 to translate, and evaluate it by generating.

python examples/translation.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import infeed
from infeed.integrations.transformers import generate, step_loss

THINGS = {"the cat": "die Katze", "the small dog": "den kleinen Hund", "the old house by the lake": "das alte Seehaus"}
DEEDS = {"I see": "Ich sehe", "We are looking for": "Wir suchen", "She paints": "Sie malt", "He likes": "Er mag"}
PAIRS = [
    {"source": f"translate English to German: {deed} {thing}.", "target": f"{DEEDS[deed]} {THINGS[thing]}."}
    for deed in DEEDS
    for thing in THINGS
]


def main(name="google-t5/t5-small"):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name).to(device), AutoTokenizer.from_pretrained(name)
    data = infeed.load(PAIRS, tokenizer=tokenizer, tokenize=["source", "target"])
    policy = infeed.Dynamic(1024, max_length=128, oversize="truncate")  # The budget counts both sides.
    loader = infeed.Loader(data, policy, collate=infeed.Seq2Seq(), per_step=6, to=device)

    def exact():
        translations = tokenizer.batch_decode(generate(model, loader, max_new_tokens=16))
        return sum(found == pair["target"] for found, pair in zip(translations, PAIRS, strict=True))

    before, optimizer = exact(), torch.optim.AdamW(model.parameters(), 5e-4)
    model.train()
    for _ in range(3):
        for step in loader.steps():
            for batch in step:
                step_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    print(f"Exact translations, of {len(PAIRS)}: {before} -> {exact()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
