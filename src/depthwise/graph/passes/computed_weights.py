"""Rewrites layers whose weights or bias are computed, since dense kernels read weights that were packed at load."""

from itertools import product

from depthwise.graph.form import Node
from depthwise.graph.operators import CONVOLUTIONS, LAYERS
from depthwise.graph.passes.rewriting import Expansion, has_computed_weights, is_depthwise
from depthwise.graph.values import Value


def expand_computed_weights(node: Node) -> list[Node]:
    """A depthwise layer keeps its weights, a dense one becomes a product of matrices, and a computed bias is added."""
    if node.operator not in LAYERS or not has_computed_weights(node):
        return [node]
    x, w, *bias = node.inputs
    is_layer = w.is_constant or is_depthwise(node)
    if is_layer and all(each.is_constant for each in bias):
        return [node]
    parts, walk = Expansion(node), ("stride", "dilation", "padding", "output_padding", "size")
    if is_layer:
        y = parts.apply(node.operator, x, w, **{key: node[key] for key in walk if key in node.attributes})
    else:
        rows = _windows(parts, node) if node.operator in CONVOLUTIONS else x
        y = parts.apply("matmul", rows, parts.apply("reshape", w, shape=(-1, w.shape[-1])))
    if bias:
        y = parts.apply("add", y, parts.apply("reshape", bias[0], shape=(-1,)))
    if node["activation"].name != "identity":
        parts.apply("activation", y, activation=node["activation"])
    return parts.finish()


def _windows(parts: Expansion, node: Node) -> Value:
    """Return each output's inputs side by side, in the order of the weights."""
    x, walks = parts.pad(node.inputs[0], node["padding"]), node["walks"]
    if all(walk.taps == walk.stride == 1 for walk in walks):
        return x
    taps = []
    for tap in product(*(range(walk.taps) for walk in walks)):
        starts = [index * walk.dilation for index, walk in zip(tap, walks, strict=True)]
        stops = [start + walk.outputs * walk.stride for start, walk in zip(starts, walks, strict=True)]
        taps.append(
            parts.apply("slice", x, starts=starts, stops=stops, steps=node["stride"], axes=range(1, x.rank - 1))
        )
    return parts.apply("concatenate", *taps)
