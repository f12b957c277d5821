"""Fixes a graph's shapes for one call, and computes all that follows from shapes and constants alone."""

import math
from collections.abc import Sequence

import numpy as np

from depthwise.dtypes import ITEMSIZE
from depthwise.errors import Error, ModelError
from depthwise.graph import limits
from depthwise.graph.evaluation import evaluate
from depthwise.graph.form import Graph, Node, UnrunnableError, needed_nodes
from depthwise.graph.inference import infer
from depthwise.graph.operators import OPERATORS
from depthwise.graph.support import type_without_kernel, weights_without_kernel
from depthwise.graph.values import Value, check_quantization
from depthwise.problem.arguments import Shape

# Weights may be dequantized, transposed and reshaped on their way to a kernel.
_COPIES = 6


def fold_constants(source: Graph, shapes: Sequence[Shape]) -> Graph:
    """A copy of the graph, which later passes may change. Any states are its last inputs and outputs."""
    graph, nodes = Graph(source.rounding), needed_nodes(source)
    graph.inputs = [value.like(shape) for value, shape in zip(source.inputs, shapes, strict=True)]
    graph.input_shapes, graph.output_names = list(shapes), source.output_names
    copies = dict(zip(source.inputs, graph.inputs, strict=True))
    copies |= {each.before: each.before.like(each.initial.shape) for each in source.states}
    graph.inputs = list(copies.values())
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
                        raise UnrunnableError(f"its {key} cannot be computed at load")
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
        except UnrunnableError as error:
            refusal = UnrunnableError(f"{node}: {error}")
            refusal.step = old.step
            raise refusal from None
        except (Error, ValueError, TypeError, IndexError, OverflowError) as error:  # NumPy's, on absurd constants
            raise ModelError(f"{node}: {error}") from None
        copies[old.output] = folded or node.output
    graph.outputs = [copies.get(value, value) for value in source.outputs]
    for name, value in zip(graph.output_names, graph.outputs, strict=True):
        if value.dtype not in ITEMSIZE:
            raise ModelError(f"output {name!r} has type {value.dtype}; it must be one of {', '.join(ITEMSIZE)}")
    for before, after, initial in source.states:
        graph.outputs.append(left := copies.get(after, after))
        if (left.shape, left.dtype) != (initial.shape, before.dtype):
            kinds = f"{initial.shape} {before.dtype}, and becomes {left.shape} {left.dtype}"
            raise ModelError(f"variable {before.name!r} begins as {kinds}")
    graph.nodes = needed_nodes(graph)
    return graph


def _check_types(node: Node) -> None:
    """That a kernel can compute it."""
    output, computed = node.output, [value for value in node.inputs if not value.is_constant]
    if node.operator != "rearrange" and not OPERATORS[node.operator].runs:
        raise UnrunnableError("it can only be computed at load, and its inputs are not known then")
    if not output.size or not all(value.size for value in node.inputs):
        raise UnrunnableError(
            f"its input has shape {node.inputs[0].shape} and its output {output.shape}; neither may be empty"
        )
    if output.quantization:
        check_quantization(output.quantization, output.dtype, None)
    if fault := weights_without_kernel(node, computed):
        raise UnrunnableError(f"it has {fault}, and they must be constants")
    if dtype := type_without_kernel(node, computed):
        raise UnrunnableError(f"it computes on {dtype}; kernels take float32, float16, and 8 bits with a scale")
