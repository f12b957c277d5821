"""Lowers pointwise, dense and fully connected layers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from depthwise import dtypes
from depthwise.activation import IDENTITY
from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.graph.form import Node
from depthwise.graph.lowering.parameters import parameters
from depthwise.graph.lowering.tasks import Context, Operand, Task, readable
from depthwise.graph.passes.rewriting import is_pointwise
from depthwise.kernels.network.cpu_dense import MOST_PIXELS, CpuDense
from depthwise.kernels.network.dense import Dense, DenseLayer
from depthwise.kernels.network.gpu_dense import GpuDense
from depthwise.problem.arguments import Shape
from depthwise.problem.folding import fold
from depthwise.problem.fused import chain_of
from depthwise.problem.layer import UNIT_AXIS, Axis, Problem
from depthwise.target import CpuTarget


def lower(node: Node, context: Context) -> Iterator[Task]:
    yield task(node, context)


def _typical(layer: DenseLayer, count: int, shape: Shape) -> tuple[DenseLayer, int, int]:
    """Return a layer, a count and the fewest pixels in a line, by which to choose the tiles for any size."""
    line = count if layer.is_pointwise else layer.cols.nominal_outputs
    # A tile must fit in a line, so the shortest lines have a few choices of their own.
    fewest = MOST_PIXELS if line >= MOST_PIXELS else 4 if line >= 4 else 1
    if layer.is_pointwise:
        return layer, max(math.prod(shape[:-1]), fewest * MOST_PIXELS) if fewest > 1 else 1, fewest
    rows, cols = replace(layer.rows, outputs=shape[1]), replace(layer.cols, outputs=max(shape[2], 4 * fewest))
    return replace(layer, rows=rows, cols=cols), shape[0], fewest


def task(node: Node, context: Context, fewest_pixels: int | None = None) -> Task:
    """`fewest_pixels` is for a pointwise kernel that is to be called on parts of its input."""
    x, y, target = readable(node.inputs[0]), node.output, context.target
    w, bias, quant = parameters(node, context.rounding)
    skip = node.inputs[3] if len(node.inputs) > 3 else None
    dtype, (channels, filters) = dtypes.parse(y.dtype, "y"), w.shape[2:]
    layer = DenseLayer(
        dtype, channels, filters, activation=node["activation"], skip_channels=skip.shape[-1] if skip else 0
    )
    count = y.size // filters
    if not is_pointwise(node):
        rows, cols = node["walks"]
        layer, count = replace(layer, rows=rows, cols=cols, is_planar="is_planar" in node.attributes), y.shape[0]
    if quant:
        terms = Axis(layer.terms, 1, layer.terms)
        as_depthwise = Problem(
            "NHWC",
            dtype,
            filters,
            1,
            UNIT_AXIS,
            terms,
            dtypes.parse(w.dtype, "w"),
            "taps",
            "int32",
            chain_of(layer.activation),
        )
        rounds_once = node.operator == "fully_connected"
        folded = fold(as_depthwise, quant, w.reshape(1, -1, filters), bias, rounds_once=rounds_once, is_dense=True)
        layer = replace(
            layer, activation=IDENTITY, scaling=folded.problem.scaling, weight_dtype=folded.problem.weight_dtype
        )
    operation: Dense[Any]
    typical = (
        (layer, count, fewest_pixels) if context.typical is None else _typical(layer, count, context.typical_shape(y))
    )
    if isinstance(target, CpuTarget):
        operation = replace(CpuDense.chosen(target, *typical), layer=layer)
        if operation.staged_bytes > limits.STAGED_BYTES:
            raise ModelError(
                f"a few of its windows span {operation.staged_bytes} bytes, and may span {limits.STAGED_BYTES}"
            )
    else:
        operation = replace(GpuDense.chosen(target, *typical[:2]), layer=layer)
    arranged = (
        operation.arrange_folded(folded.weights.reshape(w.shape), folded) if quant else operation.arrange(w, bias)
    )
    operands: dict[str, Operand] = {"x": x, "w": arranged[0], "bias": arranged[1], "y": y}
    return Task(operation, count, operands | {"skip": skip} if skip else operands)
