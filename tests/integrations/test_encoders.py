"""BERT has the loss and the gradient that Transformers' usual collators give it."""

import copy

import pytest
import torch
import transformers
from integrations.pretrained import BERT, ROBERTA, arguments, assert_same, bert, gradient_of, tokenizer_of
from text.test_words import ROWS, usual

import infeed
from infeed import Encoder, Loader
from infeed.integrations.transformers import Trainer, check_isolation, step_loss

TEXTS = ["It rains.", "The road is wet, and so is the grass.", "Take an umbrella with you.", "No.", "We stay at home."]


def whole_step(data, policy, collate, shards=2):
    """One step that holds all of `data`. With enough `shards`, one is all filler."""
    return Loader(data, policy, collate=collate, shards=shards, per_step=len(data), to="torch")


def masked():
    """A packed Loader, and the padded batch with the same tokens hidden."""
    tokenizer = tokenizer_of(BERT)
    data = infeed.load([{"text": text, "text_pair": TEXTS[0]} for text in TEXTS], tokenizer=tokenizer)
    loader = whole_step(data, infeed.Pack(36), Encoder(mask=0.3, tokenizer=tokenizer))
    rows = loader.map(
        lambda batch: {key: batch[key] for key in ("input_ids", "token_type_ids", "labels")}, per_token=True
    )
    features = [{key: value.tolist() for key, value in row.items()} for row in rows]
    return loader, transformers.DataCollatorForTokenClassification(tokenizer)(features)


@pytest.mark.parametrize("attention", ["sdpa", "infeed"])
def test_masked_lm_on_packed_rows_equals_padded(attention):
    model, (loader, padded) = bert("MaskedLM"), masked()
    expected = gradient_of(model, [model(**padded).loss])
    model.set_attn_implementation(attention)
    (step,) = loader.steps()
    assert len(step) == 2
    assert_same(gradient_of(model, [step_loss(model, batch) for batch in step]), expected)


def test_the_trainer_takes_the_same_step_by_segment(tmp_path, segment_calls):
    model, (loader, padded) = bert("MaskedLM"), masked()
    expected = model(**padded).loss.item()
    trainer = Trainer(model, arguments(transformers.TrainingArguments, tmp_path), train_dataset=loader)
    assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(expected, 1e-4)
    assert trainer.train().training_loss == pytest.approx(expected, 1e-4)
    assert segment_calls


def test_a_model_that_leaks_is_found_out_and_mended():
    sizes = {"dim": 8, "hidden_dim": 8, "n_heads": 1, "n_layers": 1, "initializer_range": 0.5}
    torch.manual_seed(0)
    model = transformers.DistilBertForTokenClassification(transformers.DistilBertConfig(num_labels=7, **sizes)).eval()
    data = infeed.load(ROWS, tokenizer=tokenizer_of(BERT))
    (packed,), (padded,) = (whole_step(data, policy, Encoder(), 1) for policy in (infeed.Pack(64), infeed.Fixed(4)))
    with pytest.raises(ValueError, match=r"attends across.*compact\(model\)"):
        check_isolation(model)
    expected, by_segment = step_loss(model, padded), copy.deepcopy(model)
    by_segment.set_attn_implementation("infeed")
    check_isolation(by_segment)
    for one in (model, by_segment):
        assert_same(step_loss(one, packed), expected)


def test_roberta_is_refused_packed_rows_since_its_positions_start_at_two(tmp_path):
    model, tokenizer = bert("MaskedLM", ROBERTA), tokenizer_of(ROBERTA)
    loader = whole_step(
        infeed.load(TEXTS, tokenizer=tokenizer), infeed.Pack(32), Encoder(mask=0.3, tokenizer=tokenizer)
    )
    with pytest.raises(ValueError, match=r"positions.*Pad instead"):
        Trainer(model, arguments(transformers.TrainingArguments, tmp_path), train_dataset=loader).train()


@pytest.mark.parametrize("policy", [infeed.Dynamic(40), infeed.Pack(32)], ids=repr)
def test_tagging_equals_the_usual_recipe(policy):
    model, tokenizer = bert("TokenClassification", num_labels=7), tokenizer_of(BERT)
    features = [dict(zip(("input_ids", "labels"), usual(tokenizer, row), strict=True)) for row in ROWS]
    padded = transformers.DataCollatorForTokenClassification(tokenizer)(features)
    (step,) = whole_step(infeed.load(ROWS, tokenizer=tokenizer), policy, Encoder(), shards=5).steps()
    assert_same(gradient_of(model, [step_loss(model, x) for x in step]), gradient_of(model, [model(**padded).loss]))


@pytest.mark.parametrize("shards", [2, 6])
@pytest.mark.parametrize("labels", [[0, 1, 2, 1, 0], [0.5, 1.0, 0.0, 2.5, 1.5]], ids=["classes", "scores"])
def test_pairs_equal_the_usual_recipe(labels, shards):
    model = bert("SequenceClassification", num_labels=3 if type(labels[0]) is int else 1)
    tokenizer = tokenizer_of(BERT)
    rows = [{"text": a, "text_pair": b, "label": y} for a, b, y in zip(TEXTS, TEXTS[::-1], labels, strict=True)]
    features = [
        {**tokenizer(x["text"], x["text_pair"], truncation=True, max_length=14), "label": x["label"]} for x in rows
    ]
    padded = transformers.DataCollatorWithPadding(tokenizer)(features)
    policy = infeed.Fixed(4, max_length=14, oversize="truncate")
    (step,) = whole_step(infeed.load(rows, tokenizer=tokenizer), policy, Encoder(), shards).steps()
    assert not all(batch["example_mask"].all() for batch in step)
    assert_same(gradient_of(model, [step_loss(model, x) for x in step]), gradient_of(model, [model(**padded).loss]))


def test_packed_states_come_back_for_each_text():
    model, tokenizer = bert("MaskedLM").bert, tokenizer_of(BERT)
    loader = Loader(infeed.load(TEXTS, tokenizer=tokenizer), infeed.Pack(24), collate=Encoder(), to="torch")
    for text, states in zip(TEXTS, loader.map(lambda batch: model(**batch)[0], per_token=True), strict=True):
        assert_same(torch.from_numpy(states), model(**tokenizer(text, return_tensors="pt"))[0][0])
