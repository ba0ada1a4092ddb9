"""Two structures in plain arrays, from which kernels pick in logarithmic time.

A *heap* of indices gives the one with the least load. A *max tree* gives the first of some values that is large enough:
its second half is the values, and every other node holds the most that is below it.
"""

from infeed.arrays.kernels import index, inlined, kernel
from infeed.arrays.types import Array, Ints


@kernel
def sink(heap: Ints, at: int, loads: Array) -> None:
    """Mend a heap after the load of `heap[at]` has grown."""
    moving = heap[at]
    while 2 * at + 1 < len(heap):
        child = 2 * at + 1
        if child + 1 < len(heap) and loads[heap[child + 1]] < loads[heap[child]]:
            child += 1
        if loads[heap[child]] > loads[moving]:
            break
        heap[at], at = heap[child], child
    heap[at] = moving


@kernel
def heapify(heap: Ints, loads: Array) -> None:
    for at in range(len(heap) // 2 - 1, -1, -1):
        sink(heap, at, loads)


@inlined
def first_at_least(tree: Array, least: float, start: int) -> int:
    """The first place from `start` on whose value in a max tree is at least so much, or -1."""
    leaves = len(tree) // 2
    node = leaves + start if start else 1
    while 0 < node < len(tree) and tree[index(node)] < least:  # Go right, and up from a right child.
        while node & 1:
            node >>= 1
        node += node > 0
    if not 0 < node < len(tree):
        return -1
    while node < leaves:
        node = 2 * node + (tree[index(2 * node)] < least)
    return node - leaves


@inlined
def set_value(tree: Array, place: int, value: float) -> None:
    """Change one value of a max tree."""
    node = len(tree) // 2 + place
    while node and tree[index(node)] != value:
        tree[index(node)] = value
        value, node = max(value, tree[index(node ^ 1)]), node >> 1
