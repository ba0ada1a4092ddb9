import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
import vision

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def printed(name, *args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(f"{EXAMPLES / name}.py", run_name="__main__")
        return capsys.readouterr().out

    return printed


def losses_in(printed):
    return tuple(map(float, re.search(r"([\d.]+) -> ([\d.]+)", printed).groups()))


@pytest.mark.parametrize("name", ["translation_jax", "graph_network"])
def test_the_example_learns(run, name):
    before, after = losses_in(run(name))
    assert after < 0.8 * before


def test_chat_finetuning_learns(run, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    for part in (
        tokenizer,
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)),
    ):
        part.save_pretrained(tmp_path / "tiny")
    before, after = losses_in(run("chat_finetuning", tmp_path / "tiny"))
    assert after < before


def test_image_chats_are_learnt(run, tmp_path):
    for part in (vision.processor_of("smolvlm"), vision.model_of("smolvlm")):
        part.save_pretrained(tmp_path / "tiny")
    before, after = losses_in(run("image_chats", tmp_path / "tiny"))
    assert after < before


def test_embedding_pairs_the_texts_by_topic(run):
    assert "[2, 3, 0, 1]" in run("embedding")


def test_grpo_raises_the_reward(run):
    before, after = map(float, re.search(r"from (\d\.\d+) to (\d\.\d+)", run("grpo")).groups())
    assert after > before + 0.2
