"""What several passes need."""

from collections.abc import Callable, Iterable

from depthwise.graph.form import Graph, Node, readers_of
from depthwise.graph.values import Value

LAYERS = ("conv2d", "fully_connected")


def is_depthwise(node: Node) -> bool:
    """With one input channel a layer is dense too, and runs faster as that."""
    return node.operator == "conv2d" and node.inputs[1].shape[2] == 1 and node.inputs[0].shape[3] > 1


def is_pointwise(node: Node) -> bool:
    """Whether it is a dense layer over the last axis alone."""
    if node.operator != "conv2d" or is_depthwise(node) or "is_planar" in node.attributes:
        return node.operator == "fully_connected"
    return all((walk.taps, walk.stride, walk.pad, walk.size) == (1, 1, 0, walk.outputs) for walk in node["walks"])


def merge_pairs(graph: Graph, merge: Callable[[Node, Node], Node | None]) -> None:
    """Offer `merge` each node with the only reader of its output. The node that it returns replaces both."""
    readers = readers_of(graph)
    makers: dict[Value, Node] = {}
    for node in graph.nodes:
        output = node.output
        for value in node.inputs:
            first = makers.get(value)
            if first and len(readers[value]) == 1 and (merged := merge(first, node)):
                absorbed = first if merged is node else node
                merged.fused += [absorbed.label or absorbed.operator, *absorbed.fused]
                del makers[value]
                node, merged.output = merged, output
                break
        makers[output] = node
    graph.nodes = list(makers.values())


def expand_nodes(graph: Graph, expand: Callable[[Node], Iterable[Node]]) -> None:
    graph.nodes = [part for node in graph.nodes for part in expand(node)]


def other_input(node: Node, value: Value) -> Value:
    return node.inputs[node.inputs[0] is value]
