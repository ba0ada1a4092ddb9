"""Padding one nested example to the sizes that a config gives its parts."""

import dataclasses
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from infeed.arrays.sparse import Sparse, checked
from infeed.ops.arguments import listed, open_sizes
from infeed.ops.stacking import as_array, grown, is_plain_list
from infeed.ops.structure import flatten, place_name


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
