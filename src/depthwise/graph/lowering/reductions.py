"""Lowers pools, reductions, arg max and softmax."""

import math
from collections.abc import Iterator
from dataclasses import replace

from depthwise import dtypes
from depthwise.graph.form import Node
from depthwise.graph.lowering import softmax
from depthwise.graph.lowering.tasks import Context, Task, readable, result, stored
from depthwise.kernels.network.lines import ArgMax, Lines, Reduce
from depthwise.kernels.network.pool import Pool
from depthwise.kernels.network.totals import Total
from depthwise.problem.folding import Ratio


def _mean_ratio(ratio: Ratio, terms: int) -> Ratio:
    """TFLite divides the multiplier, once it has shifted it up by as much as the division will take."""
    shift = min(terms.bit_length() - 1, 31 + ratio.exponent)
    return Ratio((ratio.multiplier << shift) // terms, ratio.exponent - shift)


def lower_lines(node: Node, context: Context) -> Iterator[Task]:
    x, y, target = readable(node.inputs[0]), node.output, context.target
    axes = [axis for axis in node["axes"] if x.shape[axis] > 1] or [x.rank]
    count, width = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
    length = x.size // (count * width)
    common = target, length, width, Lines.parts_for(target, count, length, width), stored(x)
    if node.operator == "softmax":
        yield softmax.task(node, context, x, count, common)
        return
    operation: Lines
    if node.operator == "arg_max":
        operation = ArgMax(*common, dtypes.parse(y.dtype, "y"), node["takes_last"])
    else:
        ratio = None
        if context.rounding == "tflite" and x.quantization and y.quantization and node.operator != "max":
            ratio = Ratio.of(x.quantization.scale / y.quantization.scale)
            ratio = _mean_ratio(ratio, length) if node.operator == "mean" else ratio
        operation = Reduce(*common, Total(node.operator, stored(x), result(node, context.rounding), ratio))
    yield Task(operation, count, {"x": x, "y": y})


def lower_pool(node: Node, context: Context) -> Iterator[Task]:
    x, y, target, walks = readable(node.inputs[0]), node.output, context.target, node["walks"]
    counts_padding = node.attributes.get("counts_padding")
    is_rounded = context.rounding == "tflite" and x.quantization and x.is_stored_as(y) and not counts_padding
    kind = "max" if node.operator == "max_pool" else "rounded" if is_rounded else "mean"
    total = Total(kind, stored(x), result(node, context.rounding))
    if all((walk.taps, walk.outputs, walk.pad) == (walk.size, 1, 0) and walk.span == walk.size for walk in walks):
        length, width = math.prod(x.shape[1:3]), x.shape[3]
        parts = Lines.parts_for(target, x.shape[0], length, width)
        yield Task(Reduce(target, length, width, parts, stored(x), total), x.shape[0], {"x": x, "y": y})
        return
    rows, cols = (
        replace(walk, size=walk.size + sum(pads), pad=0) for walk, pads in zip(walks, node["padding"], strict=True)
    )
    yield Task(
        Pool(target, y.shape[1:], walks, total, (rows, cols) if counts_padding else None), x.shape[0], {"x": x, "y": y}
    )
