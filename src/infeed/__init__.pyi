# The public names. Type checkers read this file, and so does __init__.py, which imports each name on first use.

from . import integrations as integrations
from . import ops as ops
from .cli.show import show as show
from .collate.arrays import Arrays as Arrays
from .collate.base import Collate as Collate
from .collate.causal_lm import CausalLM as CausalLM
from .collate.encoder import Encoder as Encoder
from .collate.graphs import Graphs as Graphs
from .collate.preference import Preference as Preference
from .collate.seq2seq import Seq2Seq as Seq2Seq
from .feed.heaviest import largest_budget as largest_budget
from .feed.loader import Loader as Loader
from .feed.ranks import Shards as Shards
from .planning.buckets.policy import Buckets as Buckets
from .planning.dynamic import Dynamic as Dynamic
from .planning.fixed import Fixed as Fixed
from .planning.pack.policy import Pack as Pack
from .planning.plan import Plan as Plan
from .planning.plan import plan as plan
from .planning.tree.policy import Tree as Tree
from .sources.concat import concat as concat
from .sources.load import load as load
from .sources.measuring import measure as measure
from .sources.mixture import mix as mix
from .sources.prepare import prepare as prepare
from .sources.source import Source as Source
from .sources.stream import stream as stream

__version__: str
