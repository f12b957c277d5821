import numpy as np
from pass_tools import SHAPE, after, assert_same_unfused, begin, finish, layer, normal

import depthwise as dw
from depthwise.graph.passes.in_place import run_in_place


def _in_place(graph):
    return [node.output.name for node in after(graph, run_in_place).nodes if node.in_place]


def test_elementwise_and_unit_depthwise_nodes_write_over_their_input():
    graph, x = begin()
    y = layer(graph, graph.apply("exp", x, name="reads the input"), channels=1, name="unit")
    y = layer(graph, graph.apply("subtract", normal(4), y, name="second input"), taps=3, channels=1, padding=1)
    finish(graph, graph.apply("multiply", y, y, name="square"))
    assert _in_place(graph) == ["unit", "second input", "square"]
    assert_same_unfused(graph)


def test_input_with_another_reader_is_kept_even_if_that_reads_a_view():
    graph, x = begin()
    y = layer(graph, x)
    flat = graph.apply("reshape", y, shape=-1)
    assert _in_place(finish(graph, graph.apply("exp", y), graph.apply("exp", flat))) == []


def test_edges_are_kept_even_behind_views():
    graph, x = begin()
    y = layer(graph, x)
    finish(graph, graph.apply("exp", y), graph.apply("flatten", y))
    other = graph.apply("flatten", graph.input(SHAPE))
    assert _in_place(finish(graph, graph.apply("exp", other))) == []


def test_shape_and_quantization_must_stay():
    graph, x = begin(dtype="int8", quantization=dw.Quantization(0.1))
    y = graph.apply("add", graph.apply("add", x, x), np.ones((3, *SHAPE)), name="grows")
    y = graph.apply("activation", y, activation="relu", quantization=dw.Quantization(0.2), name="rescales")
    assert _in_place(finish(graph, graph.apply("activation", y, activation="tanh", name="keeps"))) == ["keeps"]
