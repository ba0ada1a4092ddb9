"""Tiny models, their data, and plain training on one example at a time as the reference."""

from functools import partial

import numpy as np
import torch
import transformers

import infeed

EXAMPLES = 37
RATE = 0.5


def model_of(kind, attention="sdpa"):
    torch.manual_seed(0)
    common = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.2}
    if kind == "gpt2":
        dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=20, **dropout, **common)
    elif kind == "llama":
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(**sizes, **common)
    elif kind == "bloom":
        config, attention = transformers.BloomConfig(vocab_size=64, hidden_size=16, n_layer=1, n_head=2), "eager"
    else:
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=64, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def recogniser(**options):
    torch.manual_seed(0)
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2), "feat_extract_norm": "layer"}
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 1, "do_stable_layer_norm": True}
    config = transformers.Wav2Vec2Config(vocab_size=9, **convolutions, **sizes, **positions, **options)
    return transformers.Wav2Vec2ForCTC(config).eval()


def clips():
    rng = np.random.default_rng(0)
    return [
        {"input_values": rng.normal(size=100 + 30 * i).astype(np.float32), "labels": rng.integers(1, 9, i)}
        for i in range(1, 6)
    ]


def texts(count=EXAMPLES):
    """Example `i` starts with the token `i + 1`, and its first third is a prompt."""
    rng, data = np.random.default_rng(0), []
    for i in range(count):
        ids = np.append(i + 1, rng.integers(0, 64, rng.integers(1, 18)))
        data.append({"input_ids": ids, "labels": np.where(np.arange(len(ids)) > len(ids) // 3, ids, -100)})
    return data


def loader_of(shards=4, policy=None, **options):
    return infeed.Loader(texts(), policy or infeed.Pack(40), collate=infeed.CausalLM(), shards=shards, **options)


def mean_loss(model, examples):
    """The loss per label over examples that are run one at a time."""
    total = count = 0
    for example in examples:
        labels = int((example["labels"] != -100).sum())
        total += model(**{key: torch.tensor(value)[None] for key, value in example.items()}).loss * labels
        count += labels
    return total / count


def ids_of(step):
    return [i for shard in step for i in shard.ids[shard.ids >= 0].tolist()]


def trained_plainly(epochs=2):
    model, data = model_of("llama"), texts()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for epoch in range(epochs):
        for step in infeed.plan(infeed.load(data).sizes, infeed.Pack(40), shards=4, epoch=epoch):
            mean_loss(model, [data[i] for i in ids_of(step)]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def trained_on_padded_batches(per_step, epochs=2):
    """The weights and the loss curve, from one padded batch for each step of `per_step` examples."""
    model, data, curve = model_of("llama"), texts(), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for epoch in range(epochs):
        for step in infeed.plan([1] * len(data), infeed.Fixed(1), per_step=per_step, epoch=epoch):
            rows = {key: [torch.tensor(data[i][key]) for i in ids_of(step)] for key in ("input_ids", "labels")}
            pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_value=-100)
            loss = model(pad(rows["input_ids"]).clamp(min=0), labels=pad(rows["labels"])).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curve.append(loss.item())
    return model, curve


def weights_of(model):
    whole = [weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters()]
    return torch.cat([weight.detach().ravel() for weight in whole]).tolist()


def watched(model):
    """A list that grows by the ids of the examples that `model` trains on."""
    seen = []

    def note(module, args, inputs):
        if module.training and "position_ids" in inputs:
            firsts = inputs["input_ids"][inputs["position_ids"] == 0]
            seen.extend((firsts[firsts > 0] - 1).tolist())

    model.register_forward_pre_hook(note, with_kwargs=True)
    return seen
