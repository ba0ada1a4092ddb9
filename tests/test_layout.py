"""A room imports only from rooms above it, and the core imports no framework."""

import ast
import os
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import infeed

ROOMS = [
    "arrays",
    "parallel",
    "planning",
    "store",
    "readers",
    "text",
    "sources",
    "collate",
    "feed",
    "ops",
    "integrations",
    "cli",
]
PACKAGE = Path(infeed.__file__).parent


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_package_is_a_room():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ROOMS)


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_imports_only_from_rooms_above_it(room):
    allowed = {*ROOMS[: ROOMS.index(room) + 1], "__version__", "errors"}
    for path in (PACKAGE / room).rglob("*.py"):
        for name in imported_by(path):
            package, _, inner = name.partition(".")
            assert package != "infeed" or room == "cli" or inner.partition(".")[0] in allowed, f"{path} imports {name}"


def modules_after(code):
    listing = subprocess.check_output([sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], text=True)
    return set(listing.split())


def test_importing_infeed_imports_nothing_heavy():
    assert not modules_after("import infeed") & {"numpy", "numba", "pyarrow"}


def test_batching_imports_no_framework():
    code = "from infeed import *; import infeed.ops; list(Loader([[1, 2]], Pack(4), collate=CausalLM()))"
    assert not modules_after(code) & {"torch", "jax", "transformers", "datasets", "tensorflow", "matplotlib"}


def test_kernels_work_where_nothing_can_be_written(tmp_path):
    # Permissions do not stop root, so a file stands where each of Numba's cache folders would go.
    copy, blocked = tmp_path / "infeed", tmp_path / "blocked"
    blocked.touch()
    for path in [*PACKAGE.rglob("*.py"), PACKAGE / "__init__.pyi"]:
        target = copy / path.relative_to(PACKAGE)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(path.read_bytes())
        (target.parent / "__pycache__").touch()
    environment = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    code = "import infeed; print(infeed.__file__, len(list(infeed.Loader([[1], [2]], infeed.Fixed(1)))))"
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=tmp_path, text=True)
    assert printed.split() == [str(copy / "__init__.py"), "2"]


def test_the_oldest_versions_tested_are_the_oldest_allowed():
    tests = Path(__file__).parent
    project = tomllib.loads((tests.parent / "pyproject.toml").read_text())["project"]
    tested_extras = [project["optional-dependencies"][name] for name in ("text", "vision", "audio", "jax", "plot")]
    extras = [requirement for extra in tested_extras for requirement in extra if not requirement.startswith("infeed")]
    allowed = dict(requirement.partition(";")[0].split(">=") for requirement in project["dependencies"] + extras)
    tested = dict(line.split("==") for line in (tests / "oldest.txt").read_text().splitlines() if line[0] != "#")
    assert allowed.keys() == tested.keys()
    assert all(tested[name] in (version, f"{version}.0") for name, version in allowed.items())


def underscore_names(path):
    """Those that a file defines, and those that it takes from elsewhere."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("infeed"):
            used.update(alias.name for alias in node.names)
    used -= {"_asdict", "_fields", "_make", "_replace"}  # A named tuple's are public.
    return [{name for name in names if name[0] == "_" and name[-1] != "_"} for names in (defined, used)]


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_uses_no_underscore_member_of_another(room):
    found = {other: [underscore_names(path) for path in (PACKAGE / other).rglob("*.py")] for other in ROOMS}
    defined = {other: set().union(*(names for names, _ in files)) for other, files in found.items()}
    used = set().union(*(names for _, names in found[room]))
    assert not (used - defined[room]) & set().union(*defined.values())


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and for type checking count too."""
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = {
        module: {one for name in imported_by(path) for one in (name, name.rpartition(".")[0]) if one in paths}
        for module, path in paths.items()
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths)
