"""Lowers arithmetic, activations, conversions and products of two computed matrices."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from depthwise.activation import IDENTITY
from depthwise.dtypes import HostArray
from depthwise.graph import tables
from depthwise.graph.form import Node
from depthwise.graph.lowering import fitting, moves
from depthwise.graph.lowering.fitting import Lines
from depthwise.graph.lowering.tasks import Context, Task, readable, result, stored
from depthwise.graph.lowering.views import Walk, broadcast_strides, merged
from depthwise.graph.operators import ARITHMETIC, FUNCTIONS
from depthwise.graph.values import Value
from depthwise.kernels.network.base import FLAT_LANES
from depthwise.kernels.network.elementwise import SUM_FRACTION, Elementwise, Fitted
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
        return tuple(Ratio.of(min(scale / y.scale, 2.0**31)) for scale in (a.scale, a.scale * b.scale))
    return (_product_ratio(a, b, y),) if operator == "multiply" else ()


def lower(node: Node, context: Context) -> Iterator[Task]:
    inputs, y, ending = list(map(readable, node.inputs)), node.output, result(node, context.rounding)
    is_binary = node.operator in ARITHMETIC
    wraps = node.operator == "cast" and not (inputs[0].is_float or y.is_float)
    if not (is_binary or wraps) and inputs[0].quantization and y.quantization:
        ramp = _tabled_ramp(node, context, inputs[0])
        yield from [ramp] if ramp else moves.lower(node, context)
        return
    function = node.operator if is_binary or node.operator in FUNCTIONS else "wrap" if wraps else "copy"
    if node.operator == "quantize":
        function = context.rounding
    is_integer = is_binary and _in_integers(context, inputs, y, ending)
    ratios = _ratios(node.operator, stored(inputs[0]), stored(inputs[1]), ending.stored) if is_integer else ()
    fitted = _fitted(node, context, inputs, ratios) if ratios else None
    yield fitted or _task(Elementwise, context, function, inputs, y, ending, ratios=ratios)


def _task(
    kind: type[Elementwise], context: Context, function: str, inputs: list[Value], y: Value, ending: Result, **more: Any
) -> Task:
    steps = zip(*(broadcast_strides(each.shape, y.shape) for each in inputs), strict=True)
    walks = merged([Walk(size, strides) for size, strides in zip(y.shape, steps, strict=True)])
    if len(walks) < 2:
        strides = walks[0].strides if walks else (0,) * len(inputs)
        walks = [
            Walk(-(-y.size // FLAT_LANES), tuple(FLAT_LANES * each for each in strides)),
            Walk(FLAT_LANES, strides),
        ]
    shape, reads = tuple(walk.size for walk in walks[1:]), tuple(zip(*(walk.strides for walk in walks), strict=True))
    operation = kind(context.target, shape, function, tuple(map(stored, inputs)), reads, ending, **more)
    return Task(operation, walks[0].size, {**dict(zip("abc", inputs, strict=False)), "y": y})


def _fitted(node: Node, context: Context, inputs: list[Value], ratios: tuple[Ratio, ...]) -> Task | None:
    (a, b), ending = map(stored, inputs), result(node, context.rounding)
    if node.operator in ("add", "subtract"):
        if not (line := fitting.for_sum(a, b, ending.stored, ratios, 1 if node.operator == "add" else -1)):
            return None
        numbers = {"multipliers": line[:2], "bias": line[2], "shift": line[3]}
        return _task(Fitted, context, "sum", inputs, node.output, ending, **numbers)
    if node.operator != "prelu" or not inputs[1].is_constant:
        return None
    slopes, places = np.unique(inputs[1].array.astype(np.int64) - b.zero, return_inverse=True)
    values = fitting.centred_values(a)
    steps = np.where(values < 0, tables.scaled(np.outer(slopes, values), ratios[1]), tables.scaled(values, ratios[0]))
    found = fitting.for_ramp(a, ending.stored, steps, slopes * fitting.real(ratios[1]), fitting.real(ratios[0]))
    return found and _ramp(context, inputs[0], node.output, ending, found, places.reshape(inputs[1].shape))


def _tabled_ramp(node: Node, context: Context, x: Value) -> Task | None:
    """A change of scale, a ReLU or a leaky one is faster computed than looked up."""
    y, activation = node.output, node.attributes.get("activation", IDENTITY)
    if node.operator in FUNCTIONS or activation.name not in ("identity", "relu", "leaky_relu"):
        return None
    source, target = stored(x), stored(y)
    by_byte = tables.table(x, y, node.operator, activation, context.rounding)
    results = by_byte[(fitting.centred_values(source) + source.zero) % 256].astype(np.int64)
    above = source.scale / target.scale
    below = above * (activation["slope"] if activation.name == "leaky_relu" else activation.name != "relu")
    found = fitting.for_ramp(source, target, results[np.newaxis] - target.zero, np.array([below]), above)
    return found and _ramp(context, x, y, Result(target), found, np.zeros((), int))


def _ramp(
    context: Context, x: Value, y: Value, ending: Result, lines: tuple[Lines, Lines, int], places: HostArray
) -> Task:
    """`places` says which of the lines for negative inputs each of x's channels takes."""
    below, above, shift = lines
    own = [Value.of(np.asarray(each[places], np.int32)) for each in (below.multipliers[:, 0], below.biases)]
    numbers = {"multipliers": (int(above.multipliers[0, 0]),), "bias": int(above.biases[0]), "shift": shift}
    return _task(Fitted, context, "ramp", [x, *own], y, ending, **numbers)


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
