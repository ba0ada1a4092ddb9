import numpy as np
import pytest
import tokenizers
import torch
import transformers

import infeed
from infeed.integrations.torch import answer_logps

WORDS = ["the", "sky", "is", "blue", "green", "and", "grass"]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
POLICIES = [
    infeed.Fixed(3),
    infeed.Dynamic(200),
    infeed.Buckets(200, 3),
    infeed.Buckets(None, [(2, 64)]),
    infeed.Pack(64, 2),
]


def pairs(count):
    rng = np.random.default_rng(0)
    return [
        {
            "prompt": f"{i}:" + "p" * rng.integers(9),
            "chosen": "c" * rng.integers(1, 30),
            "rejected": "r" * rng.integers(1, 30),
        }
        for i in range(count)
    ]


def sides_of(batch):
    """Each pair as the prompts and answers that the model gets."""
    ids, labels, segments = (
        np.asarray(batch[k]).reshape(-1, batch[k].shape[-1]) for k in ("input_ids", "labels", "segment_ids")
    )
    mask = np.asarray(batch["example_mask"]).reshape(len(ids) // 2, -1)
    return [
        tuple(
            bytes(ids[r][(segments[r] == slot + 1) & ((labels[r] != -100) == is_answer)].tolist()).decode()
            for r in (2 * row, 2 * row + 1)
            for is_answer in (False, True)
        )
        for row, slot in np.argwhere(mask)
    ]


def expected(rows):
    return sorted((row["prompt"], row["chosen"], row["prompt"], row["rejected"]) for row in rows)


@pytest.mark.parametrize("per_step", [None, 8])
@pytest.mark.parametrize("policy", POLICIES, ids=repr)
def test_each_pair_comes_once_and_whole_and_a_step_counts_its_pairs(policy, per_step):
    rows, found = pairs(37), []
    data = infeed.load(rows, tokenizer="bytes")
    for step in infeed.Loader(data, policy, collate=infeed.Preference(), shards=2, per_step=per_step).steps():
        seen = [pair for batch in step for pair in sides_of(batch)]
        assert {int(batch["num_items_in_batch"]) for batch in step} == {len(seen)}
        assert all(batch["input_ids"].size <= (getattr(policy, "budget", None) or np.inf) for batch in step)
        found += seen
    assert sorted(found) == expected(rows)


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("policy", [infeed.Buckets(200, 2), infeed.Pack(64)], ids=repr)
def test_each_device_gets_both_sides_of_its_pairs(policy, stack):
    rows, found = pairs(21), []
    data, shards = infeed.load(rows, tokenizer="bytes"), infeed.Shards(devices=4, stack=stack)
    for batch in infeed.Loader(data, policy, collate=infeed.Preference(), shards=shards):
        for device in range(4):
            found += sides_of({key: np.split(value, 4)[device] for key, value in batch.items() if np.ndim(value)})
        chosen, _ = answer_logps(torch.zeros(*batch["labels"].shape, 256), batch)
        assert ((chosen < 0).numpy() == batch["example_mask"]).all()
    assert sorted(found) == expected(rows)


@pytest.mark.parametrize("policy", [infeed.Dynamic(200), infeed.Pack(64)], ids=repr)
def test_pairs_can_be_mixed_and_streamed(policy):
    rows = pairs(30)
    parts = {"a": infeed.load(rows[:10], tokenizer="bytes"), "b": infeed.load(rows[10:], tokenizer="bytes")}
    for data in (infeed.mix(parts), infeed.stream(lambda: iter(rows), tokenizer="bytes")):
        loader = infeed.Loader(data, policy, collate=infeed.Preference())
        assert sorted(pair for batch in loader for pair in sides_of(batch)) == expected(rows)


def test_truncation_may_cut_an_answer_short_but_not_away():
    rows = [{"prompt": "p" * size, "chosen": "ccc", "rejected": "r"} for size in (2, 6, 9)]
    data = infeed.load(rows, tokenizer="bytes")
    with pytest.raises(ValueError, match=r'nothing of an answer in 1 of 3 pairs. Example 2 is one.*keep="end"'):
        infeed.Loader(data, infeed.Pack(8, 3, oversize="truncate"), collate=infeed.Preference())
    loader = infeed.Loader(data[:2], infeed.Pack(8, 3, oversize="truncate"), collate=infeed.Preference())
    assert sorted(pair[1::2] for pair in sides_of(next(iter(loader)))) == [("cc", "r"), ("ccc", "r")]
    loader = infeed.Loader(data, infeed.Pack(8, 3, oversize="truncate", keep="end"), collate=infeed.Preference())
    assert [pair[1::2] for pair in sides_of(next(iter(loader)))] == [("ccc", "r")] * 3


@pytest.mark.parametrize(
    ("row", "oversize", "message"),
    [
        ({"chosen_ids": [1, 2], "rejected_ids": [1], "prompt_length": 1}, "split", "no pair"),
        ({"input_ids": [1, 2]}, "error", "columns="),
        ({"chosen_ids": [1, 2], "rejected_ids": [1]}, "error", "needs 'prompt_length'"),
        ({"chosen_ids": [1, 2], "rejected_ids": [1], "prompt_length": 2}, "error", "0 has the prompt_length 2"),
    ],
)
def test_what_makes_no_pair_is_refused(row, oversize, message):
    with pytest.raises(ValueError, match=message):
        list(infeed.Loader([row], infeed.Pack(8, oversize=oversize), collate=infeed.Preference()))


def merging_tokenizer():
    """It has a start token, and tokens that reach across the end of a prompt."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    backend.train_from_iterator([" ".join(WORDS * 2)], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=TEMPLATE
    )


def spelt(kind, prompt, chosen, rejected):
    if "chat" in kind:
        prompt = [{"role": "user", "content": prompt}]
        chosen, rejected = ([{"role": "assistant", "content": text}] for text in (chosen, rejected))
    if "implicit" in kind:
        return {"chosen": prompt + chosen, "rejected": prompt + rejected}
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


@pytest.mark.parametrize("kind", ["text", "implicit text", "chat", "implicit chat"])
def test_the_dpo_loss_equals_that_of_trl(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *_, **__: None)
    import datasets
    import trl

    rng, tokenizer = np.random.default_rng(1), merging_tokenizer()
    texts = [[" ".join(rng.choice(WORDS, rng.integers(2, 9))) for _ in range(3)] for _ in range(6)]
    rows = [spelt(kind, prompt + " " * (i % 2), *answers) for i, (prompt, *answers) in enumerate(texts)]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    model, reference = (transformers.LlamaForCausalLM(config) for _ in range(2))
    settings = trl.DPOConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False)
    dataset = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(model, reference, settings, train_dataset=dataset, processing_class=tokenizer)
    wanted = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))

    data = infeed.load(dataset, tokenizer=tokenizer)
    assert data.column("prompt_length").tolist() == [len(row["prompt_ids"]) for row in trainer.train_dataset]
    for policy in (infeed.Dynamic(256), infeed.Pack(128)):
        loss = 0
        for batch in infeed.Loader(data, policy, collate=infeed.Preference(), per_step=6, to="torch"):
            new, old = (torch.sub(*answer_logps(one(**batch).logits, batch)) for one in (model, reference))
            losses = -torch.nn.functional.logsigmoid(settings.beta * (new - old))
            loss += losses[batch["example_mask"]].sum() / batch["num_items_in_batch"]
        torch.testing.assert_close(loss, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("policy", [infeed.Dynamic(200), infeed.Pack(64)], ids=repr)
def test_sums_that_map_gives_come_back_beside_their_pairs(policy):
    def sums(batch):
        return answer_logps(torch.zeros(*batch["labels"].shape, 256), batch)[0]

    data = infeed.load(pairs(12), tokenizer="bytes")
    data = data.assign(old=np.array(infeed.Loader(data, policy, collate=infeed.Preference()).map(sums)))
    for batch in infeed.Loader(data, policy, collate=infeed.Preference(keep="old"), seed=1):
        np.testing.assert_allclose(batch["old"], sums(batch))


def test_an_output_for_each_token_of_packed_pairs_has_both_sides():
    data = infeed.load(pairs(12), tokenizer="bytes")
    found = infeed.Loader(data, infeed.Pack(64), collate=infeed.Preference()).map(lambda batch: batch["input_ids"])
    assert [row.tolist() for row in found] == [[*pair["chosen_ids"], *pair["rejected_ids"]] for pair in data]


def test_pairs_take_declared_sizes():
    data = infeed.load(pairs(5), tokenizer="bytes", sizes={"image": [3] * 5})
    assert data.dims == ("image", "chosen_ids", "rejected_ids")


def test_a_column_of_numbers_named_chosen_stays_numbers(tmp_path):
    (tmp_path / "texts.csv").write_text("text,chosen\nab,1\nc,0\n")
    assert infeed.load(tmp_path / "texts.csv", tokenizer="bytes").column("chosen").tolist() == [1, 0]
