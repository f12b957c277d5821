"""Converts layouts once: a transposition is put off until some operator needs it, by when it has usually cancelled.

Each tensor is tracked as the memory that holds it and the order in which its axes lie there. Operators that work
in any order run in the one they find, with their axes renumbered.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul
from typing import NamedTuple, TypeAlias

from depthwise.graph.form import Graph, Node, needed_nodes
from depthwise.graph.operators import ARITHMETIC, FUNCTIONS, REDUCTIONS
from depthwise.graph.values import Value
from depthwise.problem.arguments import Shape

# A tensor's axes, outermost first.
Order: TypeAlias = tuple[int, ...]
_UNARY = ("activation", *FUNCTIONS, "quantize", "dequantize", "cast")


class _Held(NamedTuple):
    memory: Value
    order: Order


def _plain(rank: int) -> Order:
    return tuple(range(rank))


def _long(order: Order, shape: Shape) -> list[int]:
    """Where axes of size 1 lie makes no difference."""
    return [axis for axis in order if shape[axis] > 1]


def _picked(items: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    return tuple(items[axis] for axis in order)


def _completed(long: Sequence[int], rank: int) -> Order:
    return (*(axis for axis in range(rank) if axis not in long), *long)


def _regrouped(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """A reshape, as the shortest runs of long axes that hold the same elements before it and after."""
    ends = set(accumulate(old, mul)) & set(accumulate(new, mul))
    groups: dict[int, tuple[list[int], list[int]]] = {}
    for side, shape in enumerate((old, new)):
        for axis in _long(_plain(len(shape)), shape):
            end = min(each for each in ends if each >= math.prod(shape[: axis + 1]))
            groups.setdefault(end, ([], []))[side].append(axis)
    return list(groups.values())


def cancel_transposes(graph: Graph) -> None:
    writer = _Writer()
    for node in graph.nodes:
        writer.held[node.output] = writer.visit(node)
    graph.outputs = [writer.arranged(value, _plain(value.rank)) for value in graph.outputs]
    graph.nodes = writer.nodes
    graph.nodes = needed_nodes(graph)


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.held: dict[Value, _Held] = {}
        self.made: dict[tuple[Value, str, Shape, Order], Value] = {}

    def find(self, value: Value) -> _Held:
        return self.held.get(value) or _Held(value, _plain(value.rank))

    def derive(self, source: Value, operator: str, shape: Shape, axes: Order = ()) -> Value:
        if operator == "reshape" and source.shape == shape:
            return source
        if (key := (source, operator, shape, axes)) not in self.made:
            self.made[key] = result = source.like(shape)
            if source.is_constant:
                result.data = source.array.transpose(axes) if axes else source.array.reshape(shape)
            else:
                self.nodes.append(Node(operator, [source], result, {"axes": axes} if axes else {}))
        return self.made[key]

    def arranged(self, value: Value, order: Order, shape: Shape | None = None) -> Value:
        """The tensor, with axes of size 1 put before it as needed, lying in this order."""
        extra = len(order) - value.rank
        shape = _picked((1,) * extra + value.shape, order) if shape is None else shape
        memory, found = self.find(value)
        wanted = tuple(axis - extra for axis in order if axis >= extra)
        if value.is_constant and (wanted, shape) == (found, value.shape):
            return value
        if value.quantization and value.quantization.axis is not None:
            memory = Value.of(value.real())
        if _long(found, value.shape) != _long(wanted, value.shape):
            whole = self.derive(memory, "reshape", _picked(value.shape, found))
            memory = self.derive(whole, "transpose", _picked(value.shape, wanted), tuple(map(found.index, wanted)))
        return self.derive(memory, "reshape", shape)

    def emit(self, node: Node, inputs: list[Value], shape: Shape, **attributes: object) -> Value:
        output = node.output.like(shape)
        self.nodes.append(replace(node, inputs=inputs, output=output, attributes=node.attributes | attributes))
        return output

    def visit(self, node: Node) -> _Held:
        x, y = node.inputs[0], node.output
        memory, order = self.find(x)
        if node.operator == "transpose" and x.is_stored_as(y):
            return _Held(memory, tuple(map(node["axes"].index, order)))
        if node.operator == "reshape" and x.is_stored_as(y):
            return self.reshape(x, y)
        if node.operator in _UNARY:
            return _Held(self.emit(node, [memory], memory.shape), order)
        if node.operator in (*ARITHMETIC, "concatenate"):
            return self.combine(node)
        if node.operator in (*REDUCTIONS, "arg_max", "softmax"):
            return self.reduce(node, order)
        if node.operator in ("pad", "slice") and x.rank == y.rank:
            key = "pads" if node.operator == "pad" else "ranges"
            renumbered = {key: _picked(node[key], order)}
            return _Held(self.emit(node, [self.arranged(x, order)], _picked(y.shape, order), **renumbered), order)
        inputs = [self.arranged(value, _plain(value.rank)) for value in node.inputs]
        return _Held(self.emit(node, inputs, y.shape), _plain(y.rank))

    def reshape(self, x: Value, y: Value) -> _Held:
        """Splitting an axis, as a channel shuffle does, moves nothing."""
        memory, order = self.find(x)
        found = _long(order, x.shape)
        if found == sorted(found):
            return _Held(memory, _plain(y.rank))
        # Axes that are joined must lie together, but the groups can stay where they are.
        groups = sorted(_regrouped(x.shape, y.shape), key=lambda group: found.index(group[0][0]))
        old, new = ([axis for group in groups for axis in group[side]] for side in (0, 1))
        if old != found:
            memory = self.arranged(x, _completed(old, x.rank))
        return _Held(memory, _completed(new, y.rank))

    def combine(self, node: Node) -> _Held:
        """The largest input decides the order, and of equal ones that which has been transposed."""
        y = node.output
        whole = [value for value in node.inputs if value.rank == y.rank and not value.is_constant]
        lead = max(whole, key=lambda each: (each.size, self.find(each).order != _plain(y.rank)), default=None)
        memory, order = self.find(lead or y)
        if node.operator == "concatenate":
            inputs = [self.arranged(value, order) for value in node.inputs]
            return _Held(self.emit(node, inputs, _picked(y.shape, order), axis=order.index(node["axis"])), order)
        long = _long(order, y.shape)
        if not lead or _picked(y.shape, long) != tuple(size for size in memory.shape if size > 1):
            return _Held(
                self.emit(node, [self.arranged(each, order) for each in node.inputs], _picked(y.shape, order)), order
            )

        def shaped(value: Value) -> Value:
            """With the memory's own axes, so that no reshape comes between it and the node that made it."""
            sizes = iter(_picked((1,) * (y.rank - value.rank) + value.shape, long))
            return self.arranged(value, order, tuple(next(sizes) if size > 1 else 1 for size in memory.shape))

        return _Held(self.emit(node, list(map(shaped, node.inputs)), memory.shape), order)

    def reduce(self, node: Node, order: Order) -> _Held:
        x, y, axes = node.inputs[0], node.output, node["axes"]
        places = [place for place, axis in enumerate(_long(order, x.shape)) if axis in axes]
        if places and places[-1] - places[0] >= len(places):  # kernels reduce one run of axes
            order = tuple(sorted(order, key=axes.__contains__))
        kept = [axis for axis in range(x.rank) if y.rank == x.rank or axis not in axes]
        result = tuple(kept.index(axis) for axis in order if axis in kept)
        renumbered = tuple(sorted(map(order.index, axes)))
        return _Held(self.emit(node, [self.arranged(x, order)], _picked(y.shape, result), axes=renumbered), result)
