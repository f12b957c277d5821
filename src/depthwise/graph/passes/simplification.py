"""Rewrites operators as others, so that later passes and kernels have fewer to know."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from depthwise.activation import IDENTITY
from depthwise.errors import ModelError
from depthwise.graph.evaluation import evaluate
from depthwise.graph.form import Graph, Node
from depthwise.graph.operators import CONVOLUTIONS, LAYERS
from depthwise.graph.passes.computed_weights import expand_computed_weights
from depthwise.graph.passes.rewriting import Expansion, expand_nodes, merge_pairs
from depthwise.graph.values import Value
from depthwise.quant import Rounding


def simplify(graph: Graph) -> None:
    merge_pairs(graph, _cast_indices)
    expand_nodes(graph, partial(_expand, graph.rounding))
    expand_nodes(graph, expand_computed_weights)
    expand_nodes(graph, _copy_constant_input)


def _cast_indices(first: Node, second: Node) -> Node | None:
    is_whole = first.operator == "arg_max" and first.output.dtype in ("int32", "int64")
    return first if is_whole and second.operator == "cast" else None


def _copy_constant_input(node: Node) -> Iterator[Node]:
    """Kernels are given float constants in float32, but a layer reads the type that it writes."""
    x = node.inputs[0]
    if node.operator in LAYERS and x.is_constant and x.is_float:
        node.inputs[0] = Value(x.name, "float16" if x.dtype == "float16" else "float32", x.shape)
        yield Node("cast", [x], node.inputs[0], {}, node.label)
    yield node


def _is_layer(rounding: Rounding, product: Node) -> bool:
    """In 8 bits, TFLite's product of matrices rounds otherwise than its fully connected layer."""
    x, w = product.inputs
    is_integer = x.quantization and product.output.quantization and w.quantization and w.quantization.axis is None
    return w.is_constant and w.rank == 2 and not (is_integer and rounding == "tflite")


def _expand(rounding: Rounding, node: Node) -> Iterator[Node]:
    x = node.inputs[0]
    if node.operator == "batch_norm":
        yield from _batch_norm(node)
    elif node.operator == "matmul" and _is_layer(rounding, node):
        yield replace(node, operator="fully_connected", attributes={"activation": IDENTITY})
    elif node.operator in CONVOLUTIONS and node.inputs[1].shape[-2] not in (1, x.shape[-1]):
        yield from _groups(node)
    elif node.operator == "rearrange":
        yield from _rearrange(node)
    elif node.operator == "scatter":
        yield from _scatter(node)
    elif node.operator == "tile":
        yield from _tile(node)
    elif node.operator == "cast" and x.dtype == node.output.dtype and not x.quantization:
        yield replace(node, operator="reshape")
    elif node.operator == "cast" and x.dtype in ("int32", "int64"):
        raise ModelError(f"{node}: indices can be cast only straight after the arg max that gives them")
    else:
        yield node


def _batch_norm(node: Node) -> Iterator[Node]:
    x = node.inputs[0]
    shape = node.inputs[1].shape + (1,) * (x.rank - node["axis"] - node.inputs[1].rank)
    scale, bias, mean, variance = (each.real().astype(np.float64).reshape(shape) for each in node.inputs[1:])
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + node["epsilon"])
        factors, shifts = (Value.of(each.astype(np.float32)) for each in (factor, bias - mean * factor))
    scaled = Value(node.output.name, x.dtype if x.is_float else "float32", x.shape)
    yield Node("multiply", [x, factors], scaled, {"activation": IDENTITY}, node.label)
    yield Node("add", [scaled, shifts], node.output, {"activation": IDENTITY}, node.label)


def _rearrange(node: Node) -> Iterator[Node]:
    split = node.inputs[0].like(node["split"])
    moved = split.like(tuple(split.shape[axis] for axis in node["order"]))
    yield Node("reshape", node.inputs, split, {}, node.label)
    yield Node("transpose", [split], moved, {"axes": node["order"]}, node.label)
    yield Node("reshape", [moved], node.output, {}, node.label)


def _scatter(node: Node) -> list[Node]:
    """As a gather from x and the updates, in the longest runs that lie together in both."""
    parts, count, places = Expansion(node), node["parts"], node["places"]
    sources = np.arange(count)
    sources[places] = count + np.arange(places.size)
    starts = np.flatnonzero(np.diff(sources, prepend=-2) != 1)
    run = int(np.gcd.reduce([count, places.size, *starts, *sources[starts]]))
    rows = (parts.apply("reshape", each, shape=(-1, run * node.output.size // count)) for each in node.inputs)
    joined = parts.apply("concatenate", *rows, like=node.output, axis=0)
    parts.apply("reshape", parts.apply("gather", joined, Value.of(sources[::run] // run)), shape=node.output.shape)
    return parts.finish()


def _tile(node: Node) -> Iterator[Node]:
    """As a broadcast along a new axis before each. Keras spells nearest upsampling with these."""
    x = node.inputs[0]
    spread = x.like(tuple(each for size in x.shape for each in (1, size)))
    copies = x.like(tuple(each for pair in zip(node["repeats"], x.shape, strict=True) for each in pair))
    yield Node("reshape", [x], spread, {}, node.label)
    yield Node("expand", [spread], copies, {}, node.label)
    yield Node("reshape", [copies], node.output, {}, node.label)


def _groups(node: Node) -> Iterator[Node]:
    """A grouped convolution, as a dense one for each group."""
    count = node.inputs[0].shape[-1] // node.inputs[1].shape[-2]
    results = []
    for group in range(count):
        inputs = []
        for value in node.inputs:
            if value.size == 1:
                inputs.append(value)
                continue
            size = value.shape[-1] // count
            ranges = (*map(range, value.shape[:-1]), range(group * size, (group + 1) * size))
            part = Node("slice", [value], value.like((*value.shape[:-1], size)), {"ranges": ranges}, node.label)
            constant = evaluate(part, "tflite") if value.is_constant else None
            inputs.append(constant or part.output)
            if not constant:
                yield part
        results.append(node.output.like((*node.output.shape[:-1], node.output.shape[-1] // count)))
        yield Node(node.operator, inputs, results[-1], dict(node.attributes), node.label)
    yield Node("concatenate", results, node.output, {"axis": node.output.rank - 1}, node.label)
