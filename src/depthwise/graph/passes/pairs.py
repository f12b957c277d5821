"""Fuses a depthwise layer with the pointwise one after it, where the device says that this is faster."""

from collections.abc import Callable

from depthwise.graph.form import Graph, Node
from depthwise.graph.passes.rewriting import has_computed_weights, is_depthwise, is_pointwise, merge_pairs


def fuse_pairs(graph: Graph, is_faster: Callable[[Node, Node], bool]) -> None:
    def merge(first: Node, second: Node) -> Node | None:
        if first.operator != "conv2d":
            return None
        if not (is_depthwise(first) and is_pointwise(second) and second.inputs[0] is first.output):
            return None
        if has_computed_weights(first) or not is_faster(first, second):
            return None
        inputs, layers = [first.inputs[0], *second.inputs[3:]], {"layers": (first, second)}
        return Node("pair", inputs, second.output, layers, first.label, [*first.fused])

    merge_pairs(graph, merge)
