"""T5 has the loss and the translations that `DataCollatorForSeq2Seq` gives it."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from integrations.pretrained import T5, arguments, assert_same, gradient_of, t5, tokenizer_of
from integrations.tiny import model_of

import infeed
from infeed import Loader, Seq2Seq
from infeed.integrations.transformers import Trainer, attach, generate, step_loss

SENTENCES = {
    "The weather is fine, and we are going to the lake with our kids.": "Das Wetter ist schön, und wir gehen baden.",
    "Thank you.": "Danke.",
    "The house is small.": "Das Haus ist klein.",
    "Good morning!": "Guten Morgen, meine sehr verehrten Damen und Herren, liebe Kinder, Freunde und Nachbarn!",
    "I have a cat.": "Ich habe eine Katze.",
}
PAIRS = [{"en": f"translate English to German: {en}", "de": de} for en, de in SENTENCES.items()]
LONGEST = 16


def features():
    return [tokenizer_of(T5)(x["en"], text_target=x["de"], truncation=True, max_length=LONGEST) for x in PAIRS]


def collator():
    return transformers.DataCollatorForSeq2Seq(tokenizer_of(T5), t5())


def loader_of(**options):
    data = infeed.load(PAIRS, tokenizer=tokenizer_of(T5), tokenize=["en", "de"])
    policy = infeed.Fixed(3, max_length=LONGEST, oversize="truncate")
    return Loader(data, policy, collate=Seq2Seq(decoder_start=0), **options)


@cache
def translations():
    padded = collator()(features())
    found = t5().generate(padded["input_ids"], attention_mask=padded["attention_mask"], max_length=9)
    return [[id for id in row if id > 1] for row in found.tolist()]


def test_the_loss_equals_the_usual_one():
    model, (step,) = t5(), loader_of(shards=3, to="torch").steps()
    expected = gradient_of(model, [model(**collator()(features())).loss])
    assert_same(gradient_of(model, [step_loss(model, batch) for batch in step]), expected)


def test_translations_come_back_in_order_without_padding():
    found = generate(t5(), loader_of(shards=3), max_length=9)
    assert [ids.tolist() for ids in found] == translations()
    assert tokenizer_of(T5).decode(found[2]) == "Das Haus ist klein."


def test_texts_without_labels_get_several_sequences_each():
    data = infeed.load([pair["en"] for pair in PAIRS[1:3]], tokenizer=tokenizer_of(T5))
    options = {"num_beams": 2, "num_return_sequences": 2, "max_length": 6}
    for example, found in zip(data, generate(t5(), Loader(data, infeed.Fixed(3)), **options), strict=True):
        alone = t5().generate(torch.tensor(example["input_ids"])[None].long(), **options).tolist()
        assert [ids.tolist() for ids in found] == [[id for id in row if id > 1] for row in alone]


def test_a_decoder_goes_on_from_prompts_that_are_padded_on_the_left():
    model, prompts = model_of("llama"), [list(range(1, n)) for n in (4, 9, 2, 6)]
    options = {"max_new_tokens": 4, "eos_token_id": None}
    found = generate(model, Loader(prompts, infeed.Fixed(3), collate=infeed.Arrays(side="left")), **options)
    alone = [model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist() for prompt in prompts]
    assert [ids.tolist() for ids in found] == alone
    assert model.training
    with pytest.raises(ValueError, match='side="left"'):
        generate(model, Loader(prompts, infeed.Fixed(3)), **options)
    for collate in (infeed.Arrays(), infeed.CausalLM()):
        with pytest.raises(ValueError, match="packed rows"):
            generate(model, Loader(prompts, infeed.Pack(16), collate=collate), **options)


@pytest.mark.parametrize("way", ["policy", "loader", "own trainer"])
def test_a_trainer_generates_in_evaluation_and_takes_the_usual_step(way, tmp_path):
    options = {"predict_with_generate": True, "generation_max_length": 9, "learning_rate": 0.0}
    args, model, seen = arguments(transformers.Seq2SeqTrainingArguments, tmp_path, **options), copy.deepcopy(t5()), []

    def compute_metrics(found):
        seen.extend([[id for id in row if id > 1] for row in np.asarray(rows).tolist()] for rows in found)
        return {}

    common = {"compute_metrics": compute_metrics, "processing_class": tokenizer_of(T5)}
    if way == "policy":
        data = {"train_dataset": features(), "eval_dataset": features(), "data_collator": collator()}
        trainer = attach(transformers.Seq2SeqTrainer(model, args, **data, **common), infeed.Dynamic(64))
    elif way == "loader":
        trainer = transformers.Seq2SeqTrainer(model, args, eval_dataset=loader_of(), **common)
        attach(trainer, loader_of(shards=2))
    else:
        trainer = Trainer(model, args, train_dataset=loader_of(shards=2), eval_dataset=loader_of(), **common)
    expected = model(**collator()(features())).loss.item()
    assert trainer.train().training_loss == pytest.approx(expected, 1e-4)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, 1e-4)
    assert seen == [translations(), [one["labels"][:-1] for one in features()]]
