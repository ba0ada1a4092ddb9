"""The frameworks' private names are in one place and exist, and importing infeed leaves the frameworks as they were."""

import ast
import copy
import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from integrations.runs import arguments
from integrations.tiny import loader_of, model_of

import infeed
from infeed.integrations.transformers import Trainer, check_isolation

PACKAGE = Path(infeed.__file__).parent
HOOKS = PACKAGE / "integrations" / "hooks"


def foreign_private_names(path):
    """The attributes, keywords, imports and strings with an underscore, but those of the file's own objects."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            names.add(node.attr)
        elif isinstance(node, ast.keyword | ast.alias):
            names.add(getattr(node, "arg", None) or getattr(node, "name", ""))
        elif isinstance(node, ast.Call | ast.Tuple):  # as in getattr, or a list of names for it
            parts = node.args if isinstance(node, ast.Call) else node.elts
            names.update(str(part.value) for part in parts if isinstance(part, ast.Constant))
    return {name for name in names - {"_replace"} if name.isidentifier() and name[0] == "_" and name[-1] != "_"}


def test_private_names_are_used_in_the_hooks_alone():
    others = [path for path in HOOKS.parent.rglob("*.py") if path.parent != HOOKS]
    assert {path.name: names for path in others if (names := foreign_private_names(path))} == {}


def names_of(*classes):
    """The methods of `classes`, and the attributes that those use."""
    members = [member for kind in classes for base in kind.__mro__ for member in vars(base).items()]
    codes = [getattr(getattr(value, "__wrapped__", value), "__code__", None) for _, value in members]
    return {name for name, _ in members} | {name for code in codes if code for name in code.co_names}


def known_to(framework):
    if framework == "transformers":
        compiled = type(torch.compile(torch.nn.Identity(), backend="eager"))
        return names_of(transformers.Seq2SeqTrainer, transformers.PreTrainedConfig, compiled, torch.Tensor)
    if framework == "trl":
        import trl

        return names_of(trl.DPOTrainer, trl.GRPOTrainer, trl.DistillationTrainer)
    if framework == "modules":
        return names_of(transformers.PreTrainedModel, transformers.PreTrainedConfig) | {*vars(torch)}
    if framework == "torch":
        importlib.import_module("torch.nn.attention.varlen")
        used = foreign_private_names(HOOKS / "torch.py")
        return {name for name in used if hasattr(torch.ops.aten, name) or hasattr(torch.ops.torch_attn, name)}
    if framework == "accelerate":
        return names_of(importlib.import_module("accelerate").Accelerator)
    from lightning.pytorch import loops

    optimization = loops.optimization.automatic
    return names_of(loops._FitLoop, optimization._AutomaticOptimization, optimization.Closure) | {
        *vars(loops.utilities)
    }


FRAMEWORKS = pytest.mark.parametrize("framework", sorted(path.stem for path in HOOKS.glob("[a-z]*.py")))


@FRAMEWORKS
def test_each_private_name_exists(framework):
    used = foreign_private_names(HOOKS / f"{framework}.py")
    assert used
    assert not used - known_to(framework)


@pytest.mark.parametrize("framework", ["accelerate", "lightning", "transformers"])
def test_a_framework_that_is_too_old_is_named_on_import(framework, monkeypatch):
    monkeypatch.setattr(importlib.import_module(framework), "__version__", "0.9.0")
    with pytest.raises(ImportError, match=rf"needs {framework} [\d.]+ or later, and this is 0.9.0"):
        runpy.run_path(HOOKS / f"{framework}.py")


def test_a_loader_needs_a_later_transformers_than_the_attention(monkeypatch, tmp_path):
    monkeypatch.setattr("infeed.integrations.hooks.transformers.transformers.__version__", "5.17.0")
    with pytest.raises(ImportError, match=r"from a Loader needs transformers 5\.25"):
        Trainer(model_of("llama"), arguments(tmp_path), train_dataset=loader_of())


IMPORTING = """
import ast, importlib, os, pathlib, sys, warnings

package = pathlib.Path(sys.argv[1])
files = [path for path in package.rglob("*.py") if path.name != "__main__.py"]
for node in (node for path in files for node in ast.parse(path.read_text()).body):
    if isinstance(node, ast.Import | ast.ImportFrom) and "infeed" not in ast.unparse(node):
        exec(ast.unparse(node), {})  # The libraries change each other as they are imported.
import numba, torch, transformers

def members():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("numba", "torch", "transformers"):
            for key, value in list(getattr(module, "__dict__", {}).items()):
                found[name, key] = value
                if issubclass(type(value), type) and value.__module__ == name:
                    found.update({(name, key, inner): member for inner, member in vars(value).items()})
    return found

def settings():
    hooks = [dict(value) for key, value in vars(torch.nn.modules.module).items() if key.endswith("_hooks") and value]
    attentions = [dict(kind()) for kind in (transformers.AttentionInterface, transformers.AttentionMaskInterface)]
    others = [{key: value for key, value in table.items() if key != "infeed"} for table in attentions]
    defaults = torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype()
    return hooks, others, defaults, dict(os.environ), warnings.filters[:]

before, settled = members(), settings()
for path in files:
    importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"))
after = members()
changed = [key for key in before if after.get(key) is not before[key]]
changed += [key for key in after.keys() - before.keys() if len(key) == 3 and key[:2] in before]
assert not changed, changed
assert settings() == settled

# Code of one's own still compiles with all of Numba, after infeed's kernels have run.
import infeed, numpy as np
list(infeed.Loader([[1], [2]], infeed.Fixed(1)))
assert numba.njit(lambda n: np.sort(np.arange(n)[::-1]))(3).tolist() == [0, 1, 2]
"""


def test_importing_every_module_changes_nothing_in_torch_transformers_or_numba():
    run = subprocess.run([sys.executable, "-c", IMPORTING, PACKAGE], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]


def hooks_of(model):
    return sum(len(module._forward_pre_hooks) for module in model.modules())


def test_only_models_that_choose_the_attention_get_hooks_whichever_way_they_choose_it(tmp_path):
    """ModernBERT keeps the positions from its layers, so it leaks without them."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ModernBertConfig(vocab_size=64, pad_token_id=0, initializer_range=0.2, **sizes)
    plain = transformers.AutoModel.from_config(copy.deepcopy(config))
    plain.save_pretrained(tmp_path)
    switched = copy.deepcopy(plain)
    for attention in ("infeed", "sdpa", "infeed"):
        switched.set_attn_implementation(attention)
    built = transformers.AutoModel.from_config(config, attn_implementation="infeed")
    loaded = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="infeed")
    assert hooks_of(plain) == 0
    for model in (built, loaded, switched, copy.deepcopy(built)):
        assert hooks_of(model) == hooks_of(built) > 0
        check_isolation(model)
