"""A Trainer that a Loader feeds takes the plain Trainer's step, whatever its loss and options."""

import copy
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from integrations.runs import arguments
from integrations.tiny import loader_of, model_of, texts, weights_of
from torch.nn import functional

import infeed
from infeed.integrations.transformers import Trainer, attach

COUNT = 12
CLASSES = [{"input_ids": one["input_ids"], "labels": int(n in (3, 4))} for n, one in enumerate(texts(COUNT))]
TAGS = [{"input_ids": one["input_ids"], "labels": (one["input_ids"] % 5 == 0).astype(int)} for one in texts(COUNT)]
WEIGHTS = torch.tensor([1.0, 10.0])


def bert(head=transformers.BertForSequenceClassification):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return head(transformers.BertConfig(vocab_size=64, initializer_range=0.5, **sizes, **dropout))


def padded(examples):
    def rows(key, fill):
        values = [torch.tensor(example[key]) for example in examples]
        return torch.nn.utils.rnn.pad_sequence(values, True, fill) if values[0].ndim else torch.stack(values)

    tokens = rows("input_ids", -1)
    return {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens >= 0).long(), "labels": rows("labels", -100)}


def trainer_with(loss):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return loss(model(**inputs).logits, labels)

    return Own


def assert_same_step(folder, model, data, loader, kind=transformers.Trainer, **options):
    """As with all of `data` in one padded batch."""
    losses, models = [], [model, copy.deepcopy(model)]
    for one, is_fed in zip(models, (False, True), strict=True):
        args = arguments(folder, num_train_epochs=2, per_device_train_batch_size=len(data), **options)
        trainer = kind(one, args, padded, data)
        losses.append((attach(trainer, loader) if is_fed else trainer).train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    np.testing.assert_allclose(*map(weights_of, models), atol=2e-4)


def focal(logits, labels):
    each = functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - torch.exp(-each)) ** 2 * each).mean()


def among_the_batch(logits, labels):
    return functional.cross_entropy(logits @ logits.T, torch.arange(len(logits)))


@pytest.mark.parametrize(
    "loss",
    [
        torch.nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
        lambda logits, labels: functional.nll_loss(logits.log_softmax(1), labels, torch.tensor([0.0, 1.0])),
        focal,
    ],
    ids=["weights", "a class without weight", "focal"],
)
@pytest.mark.parametrize("options", [{"per_step": COUNT}, {"shards": 16}], ids=str)
def test_a_classifiers_own_loss_is_that_of_the_whole_step(tmp_path, loss, options):
    loader = infeed.Loader(CLASSES, infeed.Dynamic(40), **options)
    assert_same_step(tmp_path, bert(), CLASSES, loader, trainer_with(loss))


def test_weights_of_tags_are_those_of_the_whole_step(tmp_path):
    kind = trainer_with(lambda logits, labels: functional.cross_entropy(logits.transpose(1, 2), labels, WEIGHTS))
    loader = infeed.Loader(TAGS, infeed.Dynamic(40), per_step=COUNT)
    assert_same_step(tmp_path, bert(transformers.BertForTokenClassification), TAGS, loader, kind)


def test_per_step_refuses_a_loss_that_depends_on_the_batch_and_whole_batches_keep_it(tmp_path):
    kind = trainer_with(among_the_batch)
    with pytest.raises(ValueError, match=r"has its own compute_loss.* Use Fixed\(n\)"):
        assert_same_step(tmp_path, bert(), CLASSES, infeed.Loader(CLASSES, infeed.Dynamic(40), per_step=COUNT), kind)
    assert_same_step(tmp_path, bert(), CLASSES, infeed.Loader(CLASSES, infeed.Fixed(COUNT)), kind)


def test_a_loss_that_reads_padding_gets_it(tmp_path):
    kind = trainer_with(lambda logits, labels: logits.logsumexp(-1).mean())
    loader = infeed.Loader(TAGS, infeed.Fixed(COUNT), collate=padded)
    assert_same_step(tmp_path, bert(transformers.BertForTokenClassification), TAGS, loader, kind)


def translator(name):
    torch.manual_seed(0)
    sizes = {f"{side}coder_{size}": 2 for side in ("en", "de") for size in ("layers", "attention_heads", "ffn_dim")}
    quiet = dict.fromkeys(["dropout", "attention_dropout", "encoder_layerdrop", "decoder_layerdrop"], 0.0)
    config = transformers.AutoConfig.for_model(name, vocab_size=64, d_model=8, init_std=0.3, **sizes, **quiet)
    return transformers.AutoModelForSeq2SeqLM.from_config(config)


@pytest.mark.parametrize("name", ["t5", "bart", "m2m_100"])
def test_label_smoothing_leaves_a_decoder_its_inputs(tmp_path, name):
    data = [{"input_ids": one["input_ids"], "labels": one["input_ids"][::-2]} for one in texts(5)]

    def losses(smoothing):
        model = model_of(name) if name == "t5" else translator(name)
        loaders = [infeed.Loader(data, infeed.Fixed(2), collate=infeed.Seq2Seq(), shards=4) for _ in range(2)]
        trainer = Trainer(model, arguments(tmp_path, label_smoothing_factor=smoothing), None, *loaders)
        return trainer.evaluate()["eval_loss"], trainer.train().training_loss

    assert losses(1e-7) == pytest.approx(losses(0), rel=1e-4)


def test_label_smoothing_predicts_the_next_token_for_a_model_of_any_name(tmp_path):
    class Renamed(transformers.LlamaForCausalLM):
        pass

    def loss(smoothing):
        model = model_of("llama")
        model.__class__ = Renamed
        return Trainer(model, arguments(tmp_path, label_smoothing_factor=smoothing)).evaluate(loader_of())["eval_loss"]

    assert loss(1e-7) == pytest.approx(loss(0), rel=1e-4)


@pytest.mark.parametrize("policy", [infeed.Dynamic(20), infeed.Pack(300)], ids=repr)
def test_neftune_adds_the_noise_of_the_step_as_one_padded_batch(tmp_path, policy):
    model, noises, data = model_of("llama"), [], texts(COUNT)
    model.get_input_embeddings().weight.data.zero_()
    model.model.layers[0].register_forward_pre_hook(
        lambda layer, inputs: noises.append(inputs[0].abs().max().item()) if layer.training else None
    )
    loader = infeed.Loader(data, policy, collate=infeed.CausalLM(), per_step=COUNT)
    Trainer(model, arguments(tmp_path, neftune_noise_alpha=5, num_train_epochs=1), train_dataset=loader).train()
    expected = 5 / (16 * max(len(one["input_ids"]) for one in data)) ** 0.5
    assert noises == pytest.approx([expected] * len(noises), rel=0.05)


def test_an_optimiser_that_steps_in_backward_gets_one_pass_a_step(tmp_path):
    def train(loader):
        model = model_of("llama")
        model.lm_head.weight.register_post_accumulate_grad_hook(lambda weight: None)
        return Trainer(model, arguments(tmp_path, max_steps=2), train_dataset=loader).train().global_step

    with pytest.raises(ValueError, match="Leave shards out"):
        train(loader_of())
    with pytest.raises(ValueError, match="Leave per_step out"):
        train(loader_of(None, per_step=20))
    assert train(loader_of(None)) == 2


def test_padding_and_common_prefixes_are_not_computed(tmp_path):
    data = [{key: np.append(np.arange(1, 20), value) for key, value in one.items()} for one in texts(COUNT)]
    loader = infeed.Loader(data, infeed.Fixed(COUNT), collate=infeed.CausalLM())
    assert_same_step(tmp_path, model_of("llama"), data, loader)
    trainer = Trainer(model_of("llama"), arguments(tmp_path, num_train_epochs=1), train_dataset=loader)
    trainer.train()
    distinct = 19 + sum(len(one["input_ids"]) for one in texts(COUNT))
    assert trainer.state.log_history[-1]["tokens_computed"] <= distinct


def test_the_examples_of_a_hybrid_models_packed_rows_stay_apart(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    model = transformers.Lfm2ForCausalLM(
        transformers.Lfm2Config(vocab_size=64, initializer_range=0.2, **sizes, **layers)
    )
    loader = infeed.Loader(texts(COUNT), infeed.Pack(40), collate=infeed.CausalLM(), per_step=COUNT)
    assert_same_step(tmp_path, model, texts(COUNT), loader)


@pytest.mark.parametrize(("is_sharded", "accumulation", "holds"), [(False, 1, 3), (True, 1, 0), (True, 4, 3)])
def test_fsdp_holds_gradients_back_only_if_the_user_accumulates(tmp_path, is_sharded, accumulation, holds):
    """Accelerate has no FSDP on a CPU, so the model gets only the sign by which Transformers knows it."""
    model, args = model_of("llama"), arguments(tmp_path, max_steps=1, gradient_accumulation_steps=accumulation)
    model._is_fsdp_managed_module = is_sharded
    trainer = Trainer(model, args, train_dataset=loader_of())
    with patch.object(trainer.accelerator, "no_sync") as no_sync:
        trainer.train()
    assert no_sync.call_count == holds
