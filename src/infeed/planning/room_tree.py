"""First fit, for kernels. The second half of `tree` is the room in each row, and a node holds the most below it."""

from typing import Any

from infeed.arrays.kernels import index, inlined
from infeed.arrays.types import Array


@inlined
def first_with_room(tree: Array, need: Any, start: int) -> int:
    """The first row from `start` on that has so much, or -1."""
    leaves = len(tree) // 2
    node = leaves + start if start else 1
    while 0 < node < len(tree) and tree[index(node)] < need:  # Go right, and up from a right child.
        while node & 1:
            node >>= 1
        node += node > 0
    if not 0 < node < len(tree):
        return -1
    while node < leaves:
        node = 2 * node + (tree[index(2 * node)] < need)
    return node - leaves


@inlined
def set_room(tree: Array, row: int, room: Any) -> None:
    node = len(tree) // 2 + row
    while node and tree[index(node)] != room:
        tree[index(node)] = room
        room, node = max(room, tree[index(node ^ 1)]), node >> 1
