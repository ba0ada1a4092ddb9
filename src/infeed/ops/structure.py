"""Nested examples: tuples, lists, mappings and dataclasses around leaves.

optree knows the built-in containers. Each dataclass and other mapping is taught to it when first met, in a
namespace of our own, so that users register nothing and their own registrations are left alone.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optree

from infeed.arrays.sparse import Sparse

_NAMESPACE = "infeed"
_TEACHING = threading.Lock()


def _dataclass_node(kind: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """How to take a dataclass apart and build one. Fields that JAX or Flax would hold static are no leaves."""
    fields = dataclasses.fields(kind)
    static = [f.name for f in fields if f.metadata.get("static") or not f.metadata.get("pytree_node", True)]
    names = [f.name for f in fields if f.name not in static]

    def take_apart(node: Any) -> Any:
        return [getattr(node, name) for name in names], tuple(getattr(node, name) for name in static), names

    def build(fixed: tuple[Any, ...], children: Iterable[Any]) -> Any:
        node = kind.__new__(kind)  # __init__ may check shapes, which a batch no longer has.
        for name, value in zip([*static, *names], [*fixed, *children], strict=True):
            object.__setattr__(node, name, value)
        return node

    return take_apart, build


def _mapping_node() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """How to take any mapping apart, and build a dict in its place."""

    def take_apart(node: Any) -> Any:
        keys = tuple(sorted(node, key=repr))
        return [node[key] for key in keys], keys, keys

    return take_apart, lambda keys, children: dict(zip(keys, children, strict=True))


@functools.cache
def _teach(kind: Any) -> None:
    node = _mapping_node() if issubclass(kind, Mapping) else None
    node = _dataclass_node(kind) if dataclasses.is_dataclass(kind) else node
    with _TEACHING:
        if node and optree.register_pytree_node.get(kind, namespace=_NAMESPACE) is None:
            optree.register_pytree_node(kind, *node, namespace=_NAMESPACE)


def flatten(value: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves of `value` and its structure. A Sparse is a leaf; None is structure."""

    def visit(node: Any) -> bool:
        _teach(node.__class__)
        return isinstance(node, Sparse) or (is_leaf is not None and is_leaf(node))

    return optree.tree_flatten(value, visit, namespace=_NAMESPACE)


def leaf_name(structure: optree.PyTreeSpec, leaf: int, owner: str) -> str:
    """What an error calls leaf number `leaf` of `owner`, such as `example 3 at ['graph']['edges']`."""
    return place_name(owner, structure.paths()[leaf])


def place_name(owner: str, path: tuple[Any, ...]) -> str:
    return f"{owner} at {''.join(f'[{step!r}]' for step in path)}" if path else owner
