"""Turns dequantize, a float operator and quantize into one 8-bit node, and the reverse where no kernel fits."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from depthwise.dtypes import QUANTIZED
from depthwise.graph.form import Graph, Node, needed_nodes, readers_of
from depthwise.graph.operators import ARITHMETIC, FUNCTIONS, LAYERS, MOVES, REDUCTIONS
from depthwise.graph.passes.rewriting import expand_nodes
from depthwise.graph.values import Value
from depthwise.problem.lookups import CLAMPS

# Their kernels read and write floats and 8-bit values in any mixture.
_MIXING = (
    *ARITHMETIC,
    *REDUCTIONS,
    "activation",
    *FUNCTIONS,
    "quantize",
    "max_pool",
    "average_pool",
    "resize",
    "softmax",
)


def fuse_quantizers(graph: Graph) -> None:
    expand_nodes(graph, _relabel)
    # TFLite's operators compute in integers what their files ask to be computed so, and no more.
    if graph.rounding == "onnx":
        _dequantize_late(graph)
        _fuse(graph)
    expand_nodes(graph, _surround)


def _relabel(node: Node) -> Iterator[Node]:
    """Afterwards the scale that a node reads its input with is always the input's own."""
    x = node.inputs[0]
    if node.operator in ("dequantize", "cast") and x.quantization != (wanted := node.attributes.get("stored_as")):
        node.inputs = [Value(x.name, x.dtype, x.shape, wanted)]
        yield Node("reshape", [x], node.inputs[0], {"is_relabelling": True})
    yield node


def _dequantize_late(graph: Graph) -> None:
    """Changes of layout are made on the bytes, so that none parts a dequantize from the operator that it is for."""
    stored: dict[Value, Value] = {}

    def expand(node: Node) -> Iterator[Node]:
        source = stored.get(node.inputs[0])
        if source and node.operator in ("transpose", "reshape"):
            moved = source.like(node.output.shape)
            yield replace(node, inputs=[source], output=moved)
            node = Node("dequantize", [moved], node.output)
        if node.operator == "dequantize":
            stored[node.output] = node.inputs[0]
        yield node

    expand_nodes(graph, expand)
    graph.nodes = needed_nodes(graph)


def _fuse(graph: Graph) -> None:
    readers = readers_of(graph)
    stored = {node.output: node.inputs[0] for node in graph.nodes if node.operator == "dequantize"}
    absorbed = set()
    for node in graph.nodes:
        if node in absorbed or node.operator not in (*_MIXING, *MOVES, *LAYERS, "arg_max"):
            continue
        reader = readers[node.output][0] if len(readers[node.output]) == 1 else None
        quantizer = reader if reader and reader.operator == "quantize" and node.output.is_float else None
        inputs = [stored.get(value, value) for value in node.inputs]
        if node.operator in LAYERS:
            inputs[1] = inputs[1].stored or inputs[1]
            is_clamped = node["activation"].name in CLAMPS
            if not (quantizer and is_clamped and _is_integer(inputs[0], inputs[1], quantizer.output)):
                continue
        elif node.operator in MOVES and not (quantizer and all(v.quantization or v.is_constant for v in inputs)):
            continue
        node.inputs = inputs
        if quantizer:
            node.output = quantizer.output
            absorbed.add(quantizer)
        if node.operator == "quantize" and inputs[0].is_stored_as(node.output):
            node.operator = "reshape"
    graph.nodes = [node for node in graph.nodes if node not in absorbed]
    graph.nodes = needed_nodes(graph)


def _is_float(x: Value, w: Value, y: Value) -> bool:
    return x.is_float and x.dtype == y.dtype and (w.is_constant or w.dtype == x.dtype)


def _is_integer(x: Value, w: Value, y: Value) -> bool:
    if not (x.quantization and w.quantization and y.quantization) or x.dtype != y.dtype or w.dtype not in QUANTIZED:
        return False
    return w.is_constant and w.quantization.axis in (None, -1, w.rank - 1)


def _with_scale(bias: Value, x: Value, w: Value) -> Value:
    """An int32 bias without a scale has that of the 8-bit sums, which a layer that runs in floats must be told."""
    if bias.dtype != "int32" or bias.quantization or not (x.quantization and w.quantization):
        return bias
    real = bias.array.ravel() * (x.quantization.scale * np.array(w.quantization.scales))
    return Value.of(real, bias.name)


def _surround(node: Node) -> Iterator[Node]:
    """A layer's kernel takes one type throughout, and a move's cannot go between floats and 8 bits."""
    x, y = node.inputs[0], node.output
    if node.operator in MOVES and not node.attributes.get("is_relabelling"):
        for place, value in enumerate(node.inputs):
            is_tabled = value.quantization and y.quantization
            if not (value.is_constant or is_tabled or value.is_stored_as(y)):
                node.inputs[place] = y.like(value.shape)
                yield Node("quantize" if y.quantization else "cast", [value], node.inputs[place])
    elif node.operator in LAYERS and not _is_float(x, node.inputs[1], y) and not _is_integer(x, node.inputs[1], y):
        if not (w := node.inputs[1]).is_constant and w.dtype != "float32":
            node.inputs[1] = Value(w.name, "float32", w.shape)
            yield Node("dequantize" if w.quantization else "cast", [w], node.inputs[1])
        node.inputs[2:] = [_with_scale(bias, x, node.inputs[1]) for bias in node.inputs[2:]]
        if x.dtype != "float32":
            node.inputs[0] = Value(x.name, "float32", x.shape)
            yield Node("dequantize" if x.quantization else "cast", [x], node.inputs[0])
        if y.dtype != "float32":
            node.output = Value(y.name, "float32", y.shape)
            yield node
            node = Node("quantize" if y.quantization else "cast", [node.output], y)
    yield node
