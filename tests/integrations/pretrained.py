"""Real models, cut to a few layers and loaded once."""

import copy
from functools import cache

import torch
import transformers

BERT, ROBERTA, T5 = "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "google-t5/t5-small"

tokenizer_of = cache(transformers.AutoTokenizer.from_pretrained)


@cache
def _loaded(head, name, **options):
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, **options)


def bert(head, name=BERT, **options):
    """Its first layer, without dropout. The caller may change it."""
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return copy.deepcopy(_loaded(head, name, num_hidden_layers=1, **dropout, **options))


def t5():
    """Whole, and shared."""
    return _loaded("Seq2SeqLM", T5, dropout_rate=0.0)


def gradient_of(model, losses):
    """The sum of `losses`, and its gradient at the model's layer norms, which everything flows through."""
    weights = [weight for name, weight in model.named_parameters() if "norm" in name.lower()]
    loss = sum(losses)
    return loss.detach(), torch.cat([found.ravel() for found in torch.autograd.grad(loss, weights)])


def assert_same(found, usual):
    torch.testing.assert_close(found, usual, rtol=1e-3, atol=2e-5)


def arguments(kind, folder, **options):
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    return kind(str(folder), **quiet | {"optim": "sgd", "learning_rate": 0.01, "max_steps": 1} | options)
