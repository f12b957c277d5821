"""Gives every computed tensor a place in one block of memory, which tensors share unless they are alive at once."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from depthwise.graph.form import Graph
from depthwise.graph.passes.in_place import is_view
from depthwise.graph.values import Value
from depthwise.kernels.network.base import FLAT_LANES

_ALIGNMENT = 64
_MOST_REPAIRS = 12
# Beyond this many blocks, only the first order is tried.
_MANY_BLOCKS = 1000


def reserved_bytes(elements: int, itemsize: int) -> int:
    """Elementwise kernels work in whole vectors, so there is room for the last."""
    return -(-(elements + -elements % FLAT_LANES) * itemsize // _ALIGNMENT) * _ALIGNMENT


class MemoryPlan(NamedTuple):
    offsets: dict[Value, int]
    nbytes: int
    most_alive: int  # the bytes of the largest set of tensors that are alive at once


@dataclass(eq=False)
class _Block:
    nbytes: int
    first: int
    last: int


def _blocks(graph: Graph) -> dict[Value, _Block]:
    def new(value: Value, step: int) -> _Block:
        return _Block(reserved_bytes(value.size, np.dtype(value.dtype).itemsize), step, step)

    blocks = {value: new(value, 0) for value in graph.inputs}
    for step, node in enumerate(graph.nodes):
        for value in node.inputs:
            if value in blocks:
                blocks[value].last = step
        shared = node.inputs[0] if is_view(node) else node.in_place
        blocks[node.output] = blocks[shared] if shared else new(node.output, step)
    for value in graph.outputs:
        if value in blocks:
            blocks[value].last = len(graph.nodes)
    return blocks


def _place(blocks: list[_Block]) -> dict[_Block, int]:
    """Each in turn at the lowest offset that is free throughout its life."""
    sizes, firsts, lasts = (np.array([getattr(each, name) for each in blocks]) for name in ("nbytes", "first", "last"))
    offsets = np.zeros(len(blocks), np.int64)
    for index, block in enumerate(blocks):
        met = np.flatnonzero((firsts[:index] <= block.last) & (lasts[:index] >= block.first))
        met = met[np.argsort(offsets[met])]
        ends = np.concatenate([[0], np.maximum.accumulate(offsets[met] + sizes[met])])
        fits = np.flatnonzero(offsets[met] - ends[:-1] >= block.nbytes)
        offsets[index] = ends[fits[0] if fits.size else -1]
    return dict(zip(blocks, offsets.tolist(), strict=True))


_ORDERS: list[Callable[[_Block], int]] = [
    lambda block: -block.nbytes,
    lambda block: -block.nbytes * (block.last - block.first + 1),
    lambda block: block.first,
]


def plan_memory(graph: Graph) -> MemoryPlan:
    owners = _blocks(graph)
    blocks = list(dict.fromkeys(owners.values()))
    changes = [0] * (len(graph.nodes) + 2)
    for block in blocks:
        changes[block.first] += block.nbytes
        changes[block.last + 1] -= block.nbytes
    most_alive = max(accumulate(changes))
    best: MemoryPlan | None = None
    for key in _ORDERS:
        order = sorted(blocks, key=key)
        for _ in range(_MOST_REPAIRS):
            offsets = _place(order)
            top = max(order, key=lambda block: offsets[block] + block.nbytes)
            if best is None or offsets[top] + top.nbytes < best.nbytes:
                places = {value: offsets[block] for value, block in owners.items()}
                best = MemoryPlan(places, offsets[top] + top.nbytes, most_alive)
            if best.nbytes <= 1.02 * most_alive or len(blocks) > _MANY_BLOCKS:
                return best
            # The block that sticks out found no gap, so next time it chooses first.
            order.insert(0, order.pop(order.index(top)))
    assert best
    return best
