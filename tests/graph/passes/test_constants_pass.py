import numpy as np
import pytest
from pass_tools import after, begin, finish, normal, operators, run

import depthwise as dw
from depthwise.graph.passes.constants import fold_constants


def test_shape_arithmetic_is_folded_for_each_shape():
    graph, x = begin((None, None, 6))
    batch = graph.apply("unsqueeze", graph.apply("gather", graph.apply("shape", x), 0), axes=0)
    finish(graph, graph.apply("reshape", x, shape=graph.apply("concatenate", batch, [-1, 2])))
    for shape, expected in (((1, 4, 6), (1, 12, 2)), ((5, 1, 6), (5, 3, 2))):
        folded = fold_constants(graph, [shape])
        assert (operators(folded), folded.outputs[0].shape) == (["reshape"], expected)


def test_nodes_that_no_output_needs_are_dropped():
    graph, x = begin()
    graph.apply("floor", x)
    assert operators(after(finish(graph, graph.apply("exp", x)))) == ["exp"]


def test_scales_follow_a_transposed_constant():
    graph, x = begin((3, 2))
    stored = graph.constant(np.int8([[1, 2], [3, 4], [5, 6]]), quantization=dw.Quantization([1, 10, 100], 0, 0))
    moved = after(finish(graph, x, graph.apply("transpose", stored))).outputs[1]
    assert moved.real().tolist() == [[1, 30, 500], [2, 40, 600]]


def test_integer_division_rounds_towards_zero():
    graph, x = begin()
    assert run(finish(graph, x, graph.apply("divide", [7, -7], [2, 2])))[1].tolist() == [3, -3]


def test_constants_that_would_fill_the_memory_are_refused():
    graph, x = begin((1,))
    finish(graph, graph.apply("add", x, graph.apply("expand", normal(1), shape=(2**15, 2**14))))
    with pytest.raises(dw.ModelError, match="constants at load"):
        dw.Model(graph)
