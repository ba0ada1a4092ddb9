"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from launch import finish, started

import infeed

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """Their own `assert`s are the checks."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks_of(page), 1):
        exec(compile(block, f"{page.name}, example {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_page_and_the_reference_every_name():
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])
    assert all(f"`{name}" in (ROOT / "docs" / "api.md").read_text() for name in infeed.__all__)


@pytest.mark.parametrize("name", ["train_torch.py", "train_jax.py"])
def test_the_distributed_examples_run_on_two_processes(name, tmp_path):
    (block,) = [block for block in blocks_of(ROOT / "docs" / "distributed.md") if block.startswith(f"# {name}")]
    (tmp_path / name).write_text(block)
    with started(tmp_path / name, 2) as running:
        assert all("500 examples" in printed for printed in finish(running))
