"""Lets a dense convolution of few channels, as a network's first is, read NCHW where it lies."""

from depthwise.graph.form import Graph, Node
from depthwise.graph.passes.rewriting import is_depthwise, merge_pairs

_MOST_CHANNELS = 4


def read_planes(graph: Graph) -> None:
    merge_pairs(graph, _merge)


def _merge(transpose: Node, layer: Node) -> Node | None:
    if (transpose.operator, layer.operator) != ("transpose", "conv2d") or is_depthwise(layer):
        return None
    x = transpose.inputs[0]
    if transpose["axes"] != (0, 2, 3, 1) or x.shape[1] > _MOST_CHANNELS or not x.is_stored_as(transpose.output):
        return None
    if layer.inputs[0] is not transpose.output:
        return None
    layer.inputs[0], layer.attributes["is_planar"] = x, True
    return layer
