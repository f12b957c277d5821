"""Lowers the operators that move values about, and those that look 8-bit values up in a table."""

import math
from collections.abc import Iterator

import numpy as np

from depthwise import quant
from depthwise.activation import IDENTITY
from depthwise.dtypes import HostArray
from depthwise.graph import tables
from depthwise.graph.form import Node
from depthwise.graph.lowering.tasks import Context, Inside, Task, stored
from depthwise.graph.lowering.views import Walk, broadcast_strides, merged, strides_of
from depthwise.graph.operators import MOVES
from depthwise.graph.values import Value
from depthwise.kernels.network.base import FLAT_LANES, GPU_LANES
from depthwise.kernels.network.move import Gather, Margin, Move


def _as_stored(real: HostArray, like: Value, rounding: quant.Rounding) -> HostArray:
    if like.quantization:
        kind = stored(like)
        return quant.quantized(real, kind.scale, kind.zero, kind.dtype, rounding)
    with np.errstate(over="ignore", invalid="ignore"):
        return real.astype(like.dtype)


def lower(node: Node, context: Context) -> Iterator[Task]:
    x, y = node.inputs[0], node.output
    reads, writes = strides_of(x.shape), strides_of(y.shape)
    if node.operator == "concatenate":
        start = 0
        for part in node.inputs:
            walks = map(Walk, part.shape, zip(strides_of(part.shape), writes, strict=True))
            yield _task(node, context, part, list(walks), 0, start)
            start += part.shape[node["axis"]] * writes[node["axis"]]
    elif node.operator == "slice":
        sizes = tuple(map(len, node["ranges"]))
        steps = (each.step * stride for each, stride in zip(node["ranges"], reads, strict=True))
        start = sum(each.start * stride for each, stride in zip(node["ranges"], reads, strict=True))
        yield _task(node, context, x, list(map(Walk, sizes, zip(steps, strides_of(sizes), strict=True))), start)
    elif node.operator == "pad":
        # What negative pads crop is no part of the source.
        start = sum(max(0, -pair[0]) * stride for pair, stride in zip(node["pads"], reads, strict=True))
        margins = [
            Margin(max(0, before), size + min(0, before) + min(0, after)) if max(before, after) > 0 else None
            for size, (before, after) in zip(x.shape, node["pads"], strict=True)
        ]
        yield _task(node, context, x, list(map(Walk, y.shape, zip(reads, writes, strict=True), margins)), start)
    elif node.operator in ("transpose", "expand"):
        order = node.attributes.get("axes")
        reads = broadcast_strides(x.shape, y.shape) if order is None else tuple(reads[axis] for axis in order)
        yield _task(node, context, x, list(map(Walk, y.shape, zip(reads, writes, strict=True))))
    else:
        yield _task(
            node, context, x, [Walk(-(-y.size // FLAT_LANES), (FLAT_LANES,) * 2, "whole"), Walk(FLAT_LANES, (1, 1))]
        )


def lower_gather(node: Node, context: Context) -> Iterator[Task]:
    (x, indices), axis = node.inputs, node["axis"]
    itemsize = np.dtype(x.dtype).itemsize
    run = math.prod(x.shape[axis + 1 :]) * max(1, itemsize // 4)  # 64 bits are pairs of words
    table = (indices.array.ravel().astype(np.int64) % x.shape[axis] * run).astype(np.int32)
    operation = Gather(context.target, (table.size, run), min(itemsize, 4), x.shape[axis] * run)
    yield Task(operation, math.prod(x.shape[:axis]), {"source": x, "destination": node.output, "table": table})


def _task(node: Node, context: Context, x: Value, walks: list[Walk], source: int = 0, destination: int = 0) -> Task:
    y = node.output
    if x.is_constant and not (x.quantization and y.quantization and x.quantization.axis is None):
        real = x.real() if x.quantization else x.array
        x = Value.of(x.array if x.is_stored_as(y) else _as_stored(real, y, context.rounding), "", y.quantization)
    table = _as_stored(np.array([node.attributes.get("value", 0.0)]), y, context.rounding)
    # TFLite's moves copy bytes whatever their tensors' scales say, but for concatenation.
    is_copy = node.operator in MOVES and (
        x.is_stored_as(y) or (context.rounding == "tflite" and node.operator != "concatenate")
    )
    if not is_copy:
        found = tables.table(x, y, node.operator, node.attributes.get("activation", IDENTITY), context.rounding)
        table = np.concatenate([table, found])
    itemsize = np.dtype(y.dtype).itemsize
    if itemsize == 8:  # as pairs of words
        walks = [*(walk._replace(strides=tuple(2 * each for each in walk.strides)) for walk in walks), Walk(2, (1, 1))]
    walks = merged(walks)
    if not walks or walks[-1].strides[1] != 1:
        walks.append(Walk(1, (1, 1)))
    if len(walks) < 2 or isinstance(walks[0].note, Margin):
        walks.insert(0, Walk(1, (0, 0)))
    margins = tuple(walk.note if isinstance(walk.note, Margin) else None for walk in walks)
    reads, writes = zip(*(walk.strides for walk in walks), strict=True)
    operation = Move(
        context.target,
        tuple(walk.size for walk in walks[1:]),
        min(itemsize, 4),
        reads,
        writes,
        math.gcd(GPU_LANES, source, destination),
        margins if any(margins) else (),
        node.attributes.get("mode", "constant"),
        not is_copy,
    )
    ends = {"source": Inside(x, source * itemsize), "destination": Inside(y, destination * itemsize)}
    return Task(operation, walks[0].size, {**ends, "table": table})
