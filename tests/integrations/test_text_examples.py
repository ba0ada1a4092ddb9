"""The examples for text learn. Those for BERT run on its first layer."""

import re
import runpy
from pathlib import Path

import pytest
from integrations.pretrained import BERT, bert, tokenizer_of

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def small_bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    for part in (bert("MaskedLM"), tokenizer_of(BERT)):
        part.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", ["masked_lm", "sentence_pairs", "retrieval", "tagging", "translation"])
def test_the_example_learns(name, small_bert, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(f"{EXAMPLES / name}.py")["main"](*() if name in ("retrieval", "translation") else [small_bert])
    before, after = map(float, re.search(r"([\d.]+) -> ([\d.]+)", capsys.readouterr().out).groups())
    assert after > before if name in ("tagging", "translation") else after < before
