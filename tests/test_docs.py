"""The manual's examples run, and its links lead somewhere."""

import json
import re
from pathlib import Path

import pytest
import torch
from launch import finish, started

import infeed
from infeed.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """Their own `assert`s are the checks."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks_of(page), 1):
        exec(compile(block, f"{page.name}, example {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page_and_the_reference_every_name():
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[2:])
    assert all(f"`{name}" in (ROOT / "docs" / "api.md").read_text() for name in infeed.__all__)


@pytest.mark.parametrize("name", ["train_torch.py", "train_jax.py"])
def test_the_distributed_examples_run_on_two_processes(name, tmp_path):
    (block,) = [block for block in blocks_of(ROOT / "docs" / "distributed.md") if block.startswith(f"# {name}")]
    (tmp_path / name).write_text(block)
    with started(tmp_path / name, 2) as running:
        assert all("500 examples" in printed for printed in finish(running))


def test_the_quickstart_stops_on_one_process_and_resumes_on_two(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load, train = blocks_of(ROOT / "docs" / "quickstart.md")
    exec(load, {})
    (tmp_path / "train.py").write_text(train)
    for processes, step in ((1, 0), (2, 3)):
        with started(tmp_path / "train.py", processes) as running:
            assert all(f"From step {step} of 5" in printed for printed in finish(running))


def test_pretraining_resumes_on_two_processes_with_another_source(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    prepare, train, *_ = blocks_of(ROOT / "docs" / "pretraining.md")
    exec(prepare, {})
    (tmp_path / "pretrain.py").write_text(train)
    tokens = []
    for processes in (1, 2):
        with started(tmp_path / "pretrain.py", processes) as running:
            (printed,) = set(finish(running))
        tokens.append(json.loads(printed))
        (tmp_path / "weights.json").write_text('{"web": 0.4, "books": 0.2, "code": 0.1, "maths": 0.3}')
    gained = {name: count - tokens[0].get(name, 0) for name, count in tokens[1].items()}
    shares = [count / (20 * 2 * 512) for count in gained.values()]
    assert shares == pytest.approx([0.4, 0.2, 0.1, 0.3], abs=0.03)
    (command,) = re.findall(r"^infeed (step .*)", (ROOT / "docs" / "pretraining.md").read_text(), re.MULTILINE)
    with pytest.raises(SystemExit, match="0"):
        main(command.split())
    assert "Shard 1, row 1" in capsys.readouterr().out
