"""Variable-length examples in, batches on devices out.

Names are imported on first use, so that `import infeed` and `infeed --help` do not wait for Numba and Arrow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from infeed.cli.showing.display import show
    from infeed.collate.arrays import Arrays
    from infeed.collate.base import Collate
    from infeed.collate.causal_lm import CausalLM
    from infeed.collate.encoder import Encoder
    from infeed.collate.graphs import Graphs
    from infeed.collate.preference import Preference
    from infeed.collate.seq2seq import Seq2Seq
    from infeed.feed.heaviest import largest_budget
    from infeed.feed.loader import Loader
    from infeed.feed.shards import Shards
    from infeed.planning.buckets.policy import Buckets
    from infeed.planning.dynamic import Dynamic
    from infeed.planning.fixed import Fixed
    from infeed.planning.pack.policy import Pack
    from infeed.planning.plan import Plan, plan
    from infeed.sources.concat import concat
    from infeed.sources.load import load
    from infeed.sources.measuring import measure
    from infeed.sources.mixture import mix
    from infeed.sources.prepare import prepare
    from infeed.sources.source import Source
    from infeed.sources.stream import stream

__version__ = "0.2.0"

__all__ = [
    "Arrays",
    "Buckets",
    "CausalLM",
    "Collate",
    "Dynamic",
    "Encoder",
    "Fixed",
    "Graphs",
    "Loader",
    "Pack",
    "Plan",
    "Preference",
    "Seq2Seq",
    "Shards",
    "Source",
    "concat",
    "largest_budget",
    "load",
    "measure",
    "mix",
    "plan",
    "prepare",
    "show",
    "stream",
]

_HOMES = {
    "Arrays": "collate.arrays",
    "Buckets": "planning.buckets.policy",
    "CausalLM": "collate.causal_lm",
    "Collate": "collate.base",
    "Dynamic": "planning.dynamic",
    "Encoder": "collate.encoder",
    "Fixed": "planning.fixed",
    "Graphs": "collate.graphs",
    "Loader": "feed.loader",
    "Pack": "planning.pack.policy",
    "Plan": "planning.plan",
    "Preference": "collate.preference",
    "Seq2Seq": "collate.seq2seq",
    "Shards": "feed.shards",
    "Source": "sources.source",
    "concat": "sources.concat",
    "largest_budget": "feed.heaviest",
    "load": "sources.load",
    "measure": "sources.measuring",
    "mix": "sources.mixture",
    "plan": "planning.plan",
    "prepare": "sources.prepare",
    "show": "cli.showing.display",
    "stream": "sources.stream",
}

if not TYPE_CHECKING:  # A type checker that saw __getattr__ would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name in ("ops", "integrations"):
            return import_module(f"infeed.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'infeed' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"infeed.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
