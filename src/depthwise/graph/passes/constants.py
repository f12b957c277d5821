"""Fixes a graph's shapes for one call, and computes all that follows from shapes and constants alone."""

import math
from collections.abc import Sequence

import numpy as np

from depthwise.dtypes import ITEMSIZE, QUANTIZED
from depthwise.errors import Error, ModelError
from depthwise.graph import limits
from depthwise.graph.evaluation import evaluate
from depthwise.graph.form import Graph, Node, UnrunnableError, needed_nodes
from depthwise.graph.inference import infer
from depthwise.graph.operators import MOVES, OPERATORS
from depthwise.graph.passes.rewriting import LAYERS
from depthwise.graph.values import Value, check_quantization
from depthwise.problem.arguments import Shape

# Weights may be dequantized, transposed and reshaped on their way to a kernel.
_COPIES = 6


def fold_constants(source: Graph, shapes: Sequence[Shape]) -> Graph:
    """A copy of the graph, which later passes may change."""
    graph, nodes = Graph(source.rounding), needed_nodes(source)
    graph.inputs = [value.like(shape) for value, shape in zip(source.inputs, shapes, strict=True)]
    graph.input_shapes, graph.output_names = list(shapes), source.output_names
    copies = dict(zip(source.inputs, graph.inputs, strict=True))
    brought = {value for node in nodes for value in node.operands if value.is_constant}
    budget = limits.FOLDED_ELEMENTS + _COPIES * sum(value.size for value in brought)
    for old in nodes:
        inputs = [copies.get(value, value) for value in old.inputs]
        node = Node(old.operator, inputs, old.output.like(()), dict(old.attributes), old.label or old.operator)
        try:
            for key, given in old.attributes.items():
                if isinstance(given, Value):
                    known = copies.get(given, given)
                    if not known.is_constant:
                        raise ModelError(f"its {key} cannot be computed at load")
                    parse = OPERATORS[node.operator].attributes[key][0]
                    node.attributes[key] = parse(key, known.real() if known.quantization else known.array)
            infer(node)
            folded = None
            if node.operator == "shape":
                folded = Value.of(np.array(inputs[0].shape, node.output.dtype), node.output.name)
            elif all(value.is_constant for value in node.inputs):
                if (budget := budget - math.prod(node.output.shape)) < 0:
                    raise ModelError(f"the model computes more than {limits.FOLDED_ELEMENTS} constants at load")
                folded = evaluate(node, graph.rounding)
                # Arithmetic whose result is to be stored in 8 bits is left to the kernel, which rounds and saturates.
                if folded and old.output.quantization and not folded.quantization:
                    folded = None
            if folded is None:
                _check_types(node)
                graph.nodes.append(node)
        except (Error, ValueError, TypeError, IndexError, OverflowError) as error:  # NumPy's, on absurd constants
            raise ModelError(f"{node}: {error}") from None
        copies[old.output] = folded or node.output
    graph.outputs = [copies.get(value, value) for value in source.outputs]
    for name, value in zip(graph.output_names, graph.outputs, strict=True):
        if value.dtype not in ITEMSIZE:
            raise ModelError(f"output {name!r} has type {value.dtype}; it must be one of {', '.join(ITEMSIZE)}")
    graph.nodes = needed_nodes(graph)
    return graph


def _check_types(node: Node) -> None:
    """That a kernel can compute it."""
    output, computed = node.output, [value for value in node.inputs if not value.is_constant]
    if node.operator != "rearrange" and not OPERATORS[node.operator].runs:
        raise ModelError("it can only be computed at load, and its inputs are not known then")
    if not output.size or not all(value.size for value in node.inputs):
        raise ModelError(
            f"its input has shape {node.inputs[0].shape} and its output {output.shape}; neither may be empty"
        )
    if output.quantization:
        check_quantization(output.quantization, output.dtype, None)
    if node.operator in LAYERS and not all(each.is_constant for each in node.inputs[1:]):
        if node.operator == "conv_transpose2d" and not node.inputs[1].is_constant:
            raise UnrunnableError("its weights must be constants")
        if not all(each.is_float for each in (*computed, output)):
            raise UnrunnableError("its weights and bias must be constants, unless it computes in floats")
    if node.operator in (*MOVES, "tile", "rearrange", "gather") and all(
        value.is_stored_as(output) for value in computed
    ):
        if output.dtype in ("float32", "float16", "int32", "int64", *QUANTIZED):
            return
    elif node.operator in ("cast", "dequantize") and node.inputs[0].dtype in (*QUANTIZED, "int32", "int64"):
        computed = []
    is_index = node.operator == "arg_max" or (node.operator == "cast" and not node.inputs[0].is_float)
    if not (is_index and output.dtype in ("int32", "int64", *QUANTIZED)):
        computed.append(output)
    for value in computed:
        if value.dtype not in ("float32", "float16") and not value.quantization:
            raise ModelError(f"it computes on {value.dtype}; kernels take float32, float16, and 8 bits with a scale")
