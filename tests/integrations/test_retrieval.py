"""In-batch negatives: the loss is that of sentence-transformers on the batch's real pairs."""

import copy

import datasets
import numpy as np
import pytest
import torch
from integrations.pretrained import arguments, assert_same, gradient_of
from integrations.tiny import weights_of
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss, MultipleNegativesRankingLoss

import infeed
from infeed import Encoder, Loader
from infeed.integrations.transformers import attach, step_loss

LONGEST = 10
PASSAGES = [
    "Go to the blue desk.",
    "Ask upstairs, in room nine, and bring the form that we sent you.",
    "Ring the bell.",
]
PAIRS = [
    {"query": f"Who deals with {topic}?", "passage": PASSAGES[i % 3], "negative": "No. " * i, "score": i / 7}
    for i, topic in enumerate(["bills", "passwords", "parking", "lost keys", "tax", "the lift", "post"])
]


@pytest.fixture(scope="module")
def model():
    config = {"num_hidden_layers": 2, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu", config_kwargs=config)
    model.max_seq_length = LONGEST
    return model


def loader_of(model, texts=("query", "passage"), labels=None, **options):
    data = infeed.load(PAIRS, tokenizer=model.tokenizer, tokenize=texts).unique_by("passage")
    policy = infeed.Fixed(4, max_length=LONGEST, oversize="truncate")
    return Loader(data, policy, collate=Encoder(labels=labels), **options)


def usual_loss(loss, ids, texts=("query", "passage")):
    """The mean over the step's pairs, each among its own batch."""
    total = 0
    for batch in filter(None, ([PAIRS[i] for i in shard if i >= 0] for shard in ids)):
        features = [loss.model.preprocess([pair[name] for pair in batch]) for name in texts]
        total += loss(features, torch.tensor([pair["score"] for pair in batch])) * len(batch)
    return total / sum((shard >= 0).sum() for shard in ids)


@pytest.mark.parametrize(
    ("kind", "texts", "labels"),
    [
        (MultipleNegativesRankingLoss, ("query", "passage"), None),
        (MultipleNegativesRankingLoss, ("query", "passage", "negative"), None),
        (CosineSimilarityLoss, ("query", "passage"), "score"),
    ],
)
def test_the_loss_is_the_librarys_own_and_filler_has_no_part_in_it(model, kind, texts, labels):
    loss = kind(model)
    ids, batches = zip(*loader_of(model, texts, labels, shards=8, to="torch").with_ids(), strict=True)
    assert {int(batch["example_mask"].sum()) for batch in batches} >= {0, 1}
    found = gradient_of(model, [step_loss(loss, batch) for batch in batches])
    assert_same(found, gradient_of(model, [usual_loss(loss, ids, texts)]))


def test_no_batch_holds_a_text_twice(model):
    loader = loader_of(model)
    for _ in range(3):
        batches = [ids[ids >= 0].tolist() for ids, _ in loader.with_ids()]
        assert sorted(np.concatenate(batches)) == list(range(len(PAIRS)))
        assert all(len({PAIRS[i]["passage"] for i in batch}) == len(batch) for batch in batches)
        assert len(batches) == 3


def test_the_librarys_trainer_takes_a_loader(model, tmp_path):
    loss, args = MultipleNegativesRankingLoss(model), arguments(SentenceTransformerTrainingArguments, tmp_path)
    trainer, loader = SentenceTransformerTrainer(model, args, loss=loss), loader_of(model, shards=3)
    ids = [ids for ids, _ in loader.with_ids()]
    assert any((shard < 0).any() for shard in ids)
    expected = usual_loss(loss, ids).item()
    assert attach(trainer, loader).train().training_loss == pytest.approx(expected, 1e-4)
    assert usual_loss(loss, ids) < expected


def test_the_librarys_trainer_keeps_its_own_batches_and_loses_their_padding(model, tmp_path):
    def trained(change):
        own, args = copy.deepcopy(model), arguments(SentenceTransformerTrainingArguments, tmp_path)
        data = datasets.Dataset.from_list(PAIRS).select_columns(["query", "passage"])
        metrics = change(SentenceTransformerTrainer(own, args, data, loss=MultipleNegativesRankingLoss(own))).train()
        return metrics.metrics, weights_of(own)

    (plain, expected), (found, weights) = trained(lambda trainer: trainer), trained(attach)
    assert found["train_loss"] == pytest.approx(plain["train_loss"], 1e-4)
    assert found["tokens_saved"] > 0
    np.testing.assert_allclose(weights, expected, atol=1e-4)
