"""Embed texts in batches of similar length, and get the vectors back in the order of the texts."""

import numpy as np
import torch
from transformers import AutoModel

import infeed

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@torch.inference_mode()
def embed(model, texts, tokenizer=MODEL):
    def vectors(batch):
        mask = batch["attention_mask"]
        states = model(batch["input_ids"], mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(dim=1))

    budget = 512 if model.device.type == "cpu" else 8192  # On a CPU, larger batches only add padding.
    policy = infeed.Dynamic(budget, max_length=256, oversize="truncate")  # A cut text keeps its closing [SEP].
    return np.stack(infeed.Loader(infeed.load(texts, tokenizer=tokenizer), policy, to=model.device).map(vectors))


def main():
    texts = ["A cat sleeps on the sofa.", "Shares fell sharply. " * 100, "The kitten naps.", "Markets were down today."]
    vectors = embed(AutoModel.from_pretrained(MODEL).to("cuda" if torch.cuda.is_available() else "cpu"), texts)
    nearest = (vectors @ vectors.T - np.eye(len(texts))).argmax(axis=1)
    print(f"The nearest to each text: {nearest.tolist()}")


if __name__ == "__main__":
    main()
