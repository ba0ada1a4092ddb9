"""Fine-tune an embedding model with in-batch negatives, none of which is another copy of the right passage."""

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import infeed
from infeed.integrations.transformers import step_loss

DESKS = {"invoices": "Go to the blue desk.", "passwords": "Ask upstairs, in room nine.", "parking": "Ring the bell."}
QUESTIONS = ("Who deals with {}?", "I need help with {}.", "Where do I take a question about {}?", "{}")
PAIRS = [{"query": question.format(topic), "passage": DESKS[topic]} for topic in DESKS for question in QUESTIONS]


def main():
    torch.manual_seed(0)
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    loss, optimizer = MultipleNegativesRankingLoss(model), torch.optim.AdamW(model.parameters(), 5e-5)
    data = infeed.load(PAIRS, tokenizer=model.tokenizer, tokenize=["query", "passage"]).unique_by("passage")
    policy = infeed.Fixed(3, max_length=model.max_seq_length, oversize="truncate")
    loader = infeed.Loader(data, policy, collate=infeed.Encoder(), to=model.device)
    model.train()
    losses = []
    for _ in range(3):
        losses.append(0.0)
        for batch in loader:
            found = step_loss(loss, batch)  # Filler is neither a query nor a negative.
            found.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[-1] += found.item() / len(loader)
    print(f"Loss in the first epoch and the last: {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
