"""Lowers arithmetic, activations, conversions and products of two computed matrices."""

import math
from collections.abc import Iterator

import numpy as np

from depthwise.activation import IDENTITY
from depthwise.graph.form import Node
from depthwise.graph.lowering import moves
from depthwise.graph.lowering.tasks import Context, Task, readable, result, stored
from depthwise.graph.lowering.views import Walk, broadcast_strides, merged
from depthwise.graph.operators import ARITHMETIC, FUNCTIONS
from depthwise.graph.values import Value
from depthwise.kernels.network.base import FLAT_LANES
from depthwise.kernels.network.elementwise import SUM_FRACTION, Elementwise
from depthwise.kernels.network.matmul import Matmul
from depthwise.kernels.network.storage import Result, Stored
from depthwise.problem.folding import Ratio


def _in_integers(context: Context, inputs: list[Value], y: Value, ending: Result) -> bool:
    return (
        context.rounding == "tflite"
        and all(each.quantization for each in (*inputs, y))
        and ending.activation == IDENTITY
    )


def _product_ratio(a: Stored, b: Stored, y: Stored) -> Ratio:
    """TFLite forms this one in float32."""
    with np.errstate(over="ignore"):
        return Ratio.of(min(float(np.float32(a.scale) * np.float32(b.scale) / np.float32(y.scale)), 2.0**31))


def _ratios(operator: str, a: Stored, b: Stored, y: Stored) -> tuple[Ratio, ...]:
    if operator in ("add", "subtract"):
        common = 2 * max(a.scale, b.scale)
        return Ratio.of(a.scale / common), Ratio.of(b.scale / common), Ratio.of(common / (2**SUM_FRACTION * y.scale))
    if operator == "prelu":
        return _product_ratio(a, Stored(b.dtype), y), _product_ratio(a, b, y)
    return (_product_ratio(a, b, y),) if operator == "multiply" else ()


def lower(node: Node, context: Context) -> Iterator[Task]:
    inputs, y, ending = list(map(readable, node.inputs)), node.output, result(node, context.rounding)
    is_binary = node.operator in ARITHMETIC
    wraps = node.operator == "cast" and not (inputs[0].is_float or y.is_float)
    if not (is_binary or wraps) and inputs[0].quantization and y.quantization:
        yield from moves.lower(node, context)
        return
    kinds = tuple(map(stored, inputs))
    function = node.operator if is_binary or node.operator in FUNCTIONS else "wrap" if wraps else "copy"
    if node.operator == "quantize":
        function = context.rounding
    is_integer = is_binary and _in_integers(context, inputs, y, ending)
    ratios = _ratios(node.operator, kinds[0], kinds[1], ending.stored) if is_integer else ()
    steps = zip(*(broadcast_strides(each.shape, y.shape) for each in inputs), strict=True)
    walks = merged([Walk(size, strides) for size, strides in zip(y.shape, steps, strict=True)])
    if len(walks) < 2:
        strides = walks[0].strides if walks else (0,) * len(inputs)
        walks = [
            Walk(-(-y.size // FLAT_LANES), tuple(FLAT_LANES * each for each in strides)),
            Walk(FLAT_LANES, strides),
        ]
    shape, reads = tuple(walk.size for walk in walks[1:]), tuple(zip(*(walk.strides for walk in walks), strict=True))
    operation = Elementwise(context.target, shape, function, kinds, reads, ending, ratios)
    yield Task(operation, walks[0].size, {**dict(zip("ab", inputs, strict=False)), "y": y})


def lower_matmul(node: Node, context: Context) -> Iterator[Task]:
    inputs, y, ending = list(map(readable, node.inputs)), node.output, result(node, context.rounding)
    a, b = (1, *inputs[0].shape)[inputs[0].rank > 1 :], (*inputs[1].shape, 1)[: max(2, inputs[1].rank)]
    batch = (1, *np.broadcast_shapes(a[:-2], b[:-2]))
    left, right = (
        tuple(step * math.prod(each[-2:]) for step in broadcast_strides(each[:-2], batch)) for each in (a, b)
    )
    kinds = stored(inputs[0]), stored(inputs[1])
    ratio = _product_ratio(*kinds, ending.stored) if _in_integers(context, inputs, y, ending) else None
    strides = (*left, a[-1], 0), (*right, 0, 1)
    operation = Matmul(context.target, (*batch[1:], a[-2], b[-1]), a[-1], kinds, strides, ending, ratio)
    yield Task(operation, 1, {**dict(zip("ab", inputs, strict=False)), "y": y})
