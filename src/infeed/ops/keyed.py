"""Batches of nested examples that all have one shape, from one bucket or several."""

import enum
import math
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from infeed.arrays.sparse import Sparse
from infeed.ops.arguments import wholes
from infeed.ops.nested import flatten, leaf_name
from infeed.ops.stacking import Group, Namer, SparseStack, Stack, groups, grown, require_equal

K = TypeVar("K", bound=Hashable)

_REMEDY = "Pad them to one shape first, with pad_example."


class BatchRemainderBehavior(enum.Enum):
    """What becomes of the examples that are left when the source ends."""

    ERROR = "ERROR"  # raise ValueError
    DROP = "DROP"  # discard them, with a warning
    PAD_ZERO = "PAD_ZERO"  # fill the batch with all-zero examples


def _stack_leaf(leaves: Sequence[Any], dims: list[int], name: Namer) -> Any:
    sparse = [isinstance(leaf, Sparse) for leaf in leaves]
    if any(sparse) and not all(sparse):
        raise ValueError(
            f"Structures differ: {name(sparse.index(True))} is sparse, but {name(sparse.index(False))} is "
            "dense. Make them one kind."
        )
    stack = SparseStack(leaves, name) if any(sparse) else Stack(leaves, name)
    require_equal(stack.shapes, name, _REMEDY)
    shape = stack.shapes[0].tolist()
    if isinstance(stack, SparseStack):
        return stack.joined(dims, shape)
    real = stack.padded(shape)
    filled = real if len(real) == math.prod(dims) else grown(real, [math.prod(dims), *shape])
    return filled.reshape([*dims, *shape])


def stack_group(group: Group, dims: list[int]) -> Any:
    """Stack each leaf of the group's examples to `dims + leaf shape`, with zeros in the places left over."""
    leaves, structures = zip(*map(flatten, group.examples), strict=True)
    structure = structures[0]
    for i, other in enumerate(structures):
        if other != structure:
            raise ValueError(
                f"Structures differ: {group.name(i)} is {other}, but {group.name(0)} is {structure}. Give them "
                "the same fields. A list counts as structure, so use a NumPy array for data."
            )

    def stacked(leaf: int, column: Sequence[Any]) -> Any:
        return _stack_leaf(column, dims, lambda i: leaf_name(structure, leaf, group.name(i)))

    return structure.unflatten([stacked(*column) for column in enumerate(zip(*leaves, strict=True))])


def _batches(
    source: Iterable[tuple[Any, Any]], dims: Mapping[Any, list[int]], remainder: BatchRemainderBehavior
) -> Iterator[tuple[Any, Any]]:
    for group in groups(source, {key: math.prod(sizes) for key, sizes in dims.items()}):
        if group.full or remainder is BatchRemainderBehavior.PAD_ZERO:
            yield group.key, stack_group(group, dims[group.key])
            continue
        bucket = "" if group.key is None else f" in bucket {group.key!r}"
        problem = (
            f"The number of examples{bucket} is not divisible by batch size {group.size}: "
            f"{len(group.examples)} left over"
        )
        if remainder is BatchRemainderBehavior.ERROR:
            raise ValueError(f"{problem}. Set remainder_behavior to PAD_ZERO or DROP.")
        warnings.warn(f"{problem} and dropped.", stacklevel=2)


def batch_bucketed(
    source: Iterable[tuple[K, Any]],
    batch_dim_sizes: Mapping[K, Sequence[int]],
    remainder_behavior: BatchRemainderBehavior = BatchRemainderBehavior.ERROR,
) -> Iterator[tuple[K, Any]]:
    """Read `(key, example)` and give `(key, batch)` whenever a key's batch fills, as `batch` makes it.

    Leftovers follow in the order of `batch_dim_sizes`. A key that it lacks is a KeyError.
    """
    if not isinstance(batch_dim_sizes, Mapping):
        raise TypeError(f"batch_dim_sizes must be a dict from key to sizes, got {batch_dim_sizes!r}.")
    dims = {key: wholes(f"batch_dim_sizes[{key!r}]", sizes) for key, sizes in batch_dim_sizes.items()}
    return _batches(source, dims, BatchRemainderBehavior(remainder_behavior))


def batch(
    source: Iterable[Any],
    batch_dim_sizes: Sequence[int],
    remainder_behavior: BatchRemainderBehavior = BatchRemainderBehavior.ERROR,
) -> Iterator[Any]:
    """Group `prod(batch_dim_sizes)` examples and stack each leaf, row-major, to `batch_dim_sizes + its shape`.

    Examples are nested tuples, lists, dicts and dataclasses, equal in structure and shapes. None stays None.
    """
    dims = {None: wholes("batch_dim_sizes", batch_dim_sizes)}
    keyed = ((None, example) for example in source)
    return (batched for _, batched in _batches(keyed, dims, BatchRemainderBehavior(remainder_behavior)))
