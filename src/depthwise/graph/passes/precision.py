"""Stores every float tensor inside a graph in one type, but for squares. Its inputs and outputs keep theirs."""

from dataclasses import replace

from depthwise.activation import IDENTITY
from depthwise.graph.form import Graph, Node, needed_nodes, readers_of
from depthwise.graph.operators import ARITHMETIC, REDUCTIONS
from depthwise.graph.values import Value

_ELEMENTWISE = (*ARITHMETIC, "activation")


def _squares(graph: Graph) -> set[Value]:
    """Squares and their sums, as in a variance. In float16 they would overflow from 256 on."""
    readers = readers_of(graph)
    free = set[Node | None]()  # nodes whose input may have any type
    for node in reversed(graph.nodes):
        is_passed_on = node.operator == "reshape" and free.issuperset(readers[node.output])
        if is_passed_on or node.operator in (*_ELEMENTWISE, *REDUCTIONS):
            free.add(node)
    found = set[Value]()
    for node in graph.nodes:
        is_square = node.operator in _ELEMENTWISE and node.attributes.get("activation", IDENTITY).name == "square"
        follows = node.operator in (*REDUCTIONS, "reshape") and node.inputs[0] in found
        if (is_square or follows) and free.issuperset(readers[node.output]):
            found.add(node.output)
    return found


def set_precision(graph: Graph, dtype: str) -> None:
    edges, wide = dict.fromkeys(graph.inputs + graph.outputs), _squares(graph)
    inner = {
        value: replace(value, dtype=dtype)
        for value in edges
        if value.is_float and value.dtype != dtype and not value.is_constant
    }
    for node in graph.nodes:
        node.inputs = [inner.get(value, value) for value in node.inputs]
        node.output = inner.get(node.output, node.output)
        if node.output.is_float:
            node.output.dtype = "float32" if node.output in wide else dtype
    first = [Node("cast", [value], inner[value]) for value in inner if value in graph.inputs]
    last = [Node("cast", [inner[value]], value) for value in inner if value not in graph.inputs]
    graph.nodes = first + graph.nodes + last
    graph.nodes = needed_nodes(graph)
