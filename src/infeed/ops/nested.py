"""Nested examples, which are tuples, lists, mappings and dataclasses around leaves, and padding one to a config.

optree knows the built-in containers. Each dataclass and other mapping is taught to it when first met, in a
namespace of our own, so that users register nothing and their own registrations are left alone.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from typing import Any

import numpy as np
import optree

from infeed.arrays.sparse import Sparse, checked
from infeed.ops.arguments import listed, open_sizes
from infeed.ops.stacking import as_array, grown, is_plain_list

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


class TooLarge(ValueError):
    """An example does not fit in a config."""


def _by_name(config: Any) -> Mapping[Any, Any] | None:
    """The config's entries, if it names them."""
    if dataclasses.is_dataclass(config):
        return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if hasattr(config, "_fields"):
        return dict(zip(config._fields, config, strict=True))
    return config if isinstance(config, Mapping) else None


def _share_out(config: Any, node: Any, keys: list[Any], name: str) -> list[Any]:
    """The part of `config` for each child of `node`."""
    if isinstance(config, Number):
        return [config] * len(keys)
    if (entries := _by_name(config)) is not None:
        if unknown := [key for key, size in entries.items() if key not in keys and size is not None]:
            raise ValueError(f"The config sizes {unknown}, but {name} has only {keys}. Correct the names.")
        return [entries.get(key) for key in keys]
    sizes = listed(f"The config for {name}", config)
    if not isinstance(node, tuple | list) or len(sizes) != len(keys):
        raise ValueError(
            f"The config gives {sizes} for {name}, whose parts are {keys}. Give one size for all of them, or "
            "an entry for each, in a dict if they have names."
        )
    return sizes


def _grow_leaf(leaf: Any, config: Any, name: str) -> Any:
    value = checked(leaf, name) if isinstance(leaf, Sparse) else as_array(leaf)
    shape = value.dense_shape.tolist() if isinstance(value, Sparse) else list(value.shape)
    sizes = open_sizes(f"The config for {name}", [config] if isinstance(config, Number) else config)
    if not shape:
        return leaf
    if len(sizes) > len(shape):
        raise ValueError(f"The config gives {sizes} for {name}, which has the shape {shape}. Give fewer sizes.")
    target = [have if size is None else size for have, size in zip(shape, sizes, strict=False)]
    target += shape[len(sizes) :]
    if any(have > size for have, size in zip(shape, target, strict=True)):
        raise TooLarge(f"Too large to pad: {name} has the shape {shape}, and the config allows {target}.")
    if isinstance(value, Sparse):
        return value._replace(dense_shape=np.array(target, np.int64))
    return grown(value, target)


def grow(node: Any, config: Any, owner: str, path: tuple[Any, ...] = ()) -> Any:
    """`node`, found at `path` in the example called `owner`, padded to `config`. Raises TooLarge."""
    if config is None or node is None:
        return node
    children, structure = flatten(node, lambda part: part is not node or is_plain_list(part))
    if structure.is_leaf():
        return _grow_leaf(node, config, place_name(owner, path))
    keys = list(getattr(node, "_fields", None) or structure.entries())
    configs = _share_out(config, node, keys, place_name(owner, path))
    parts = zip(children, configs, keys, strict=True)
    return structure.unflatten([grow(child, sizes, owner, (*path, key)) for child, sizes, key in parts])


def pad_example(example: Any, config: Any, allow_failure: bool = False) -> Any:
    """Pad each leaf of `example` that `config` sizes, at its ends and with zeros. Other leaves pass through.

    `config` mirrors the example: a dict, dataclass or named tuple by name, a tuple or list by position. A
    leaf's entry is the size of axis 0, or a list of sizes for its leading axes, where None or -1 leaves an axis
    as it is. One size in place of a container applies to every array in it.

    A leaf that is too large is a ValueError, or makes the result None with `allow_failure`.
    """
    try:
        return grow(example, config, "the example")
    except TooLarge as error:
        if allow_failure:
            return None
        raise ValueError(f"{error} Enlarge the config, or pass allow_failure=True to get None.") from None
