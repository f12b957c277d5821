"""Lets 1×1 depthwise and elementwise nodes write over an input that nothing else needs."""

from collections import Counter

from depthwise.graph.form import Graph, Node
from depthwise.graph.operators import ARITHMETIC, FUNCTIONS
from depthwise.graph.passes.rewriting import has_computed_weights, is_depthwise
from depthwise.graph.values import Value


def is_view(node: Node) -> bool:
    """Whether its output is its input's own bytes, so that nothing is run."""
    x, y = node.inputs[0], node.output
    return node.operator == "reshape" and (x.is_stored_as(y) or "is_relabelling" in node.attributes)


def _is_elementwise(node: Node) -> bool:
    if is_depthwise(node):
        return not has_computed_weights(node) and all(
            (walk.taps, walk.stride, walk.pad) == (1, 1, 0) for walk in node["walks"]
        )
    return node.operator in (*ARITHMETIC, "activation", *FUNCTIONS)


def run_in_place(graph: Graph) -> None:
    # A view shares its fate with the tensor that it is a view of.
    owners: dict[Value, Value] = {}
    for node in filter(is_view, graph.nodes):
        owners[node.output] = owners.get(node.inputs[0], node.inputs[0])
    readers = Counter(
        owner for node in graph.nodes if not is_view(node) for owner in {owners.get(each, each) for each in node.inputs}
    )
    edges = {owners.get(value, value) for value in graph.inputs + graph.outputs}
    for node in filter(_is_elementwise, graph.nodes):
        for value in node.inputs:
            owner = owners.get(value, value)
            is_free = readers[owner] == 1 and owner not in edges and not owner.is_constant
            if is_free and value.shape == node.output.shape and value.is_stored_as(node.output):
                node.in_place = value
                break
