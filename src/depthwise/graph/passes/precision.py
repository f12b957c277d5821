"""Stores every float tensor inside a graph in one type. Its inputs and outputs keep theirs."""

from dataclasses import replace

from depthwise.graph.form import Graph, Node, needed_nodes


def set_precision(graph: Graph, dtype: str) -> None:
    edges = dict.fromkeys(graph.inputs + graph.outputs)
    inner = {
        value: replace(value, dtype=dtype)
        for value in edges
        if value.is_float and value.dtype != dtype and not value.is_constant
    }
    for node in graph.nodes:
        node.inputs = [inner.get(value, value) for value in node.inputs]
        node.output = inner.get(node.output, node.output)
        if node.output.is_float:
            node.output.dtype = dtype
    first = [Node("cast", [value], inner[value]) for value in inner if value in graph.inputs]
    last = [Node("cast", [inner[value]], value) for value in inner if value not in graph.inputs]
    graph.nodes = first + graph.nodes + last
    graph.nodes = needed_nodes(graph)
