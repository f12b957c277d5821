import numpy as np
import pytest
from pass_tools import after, assert_same_unfused, begin, finish, layer, normal, operators, run

from depthwise.graph.passes.batch_norm import fold_batch_norm

STATISTICS = np.float32([[2, -1, 0.5, 3], [1, 0, -2, 4], [0.3, 0.1, -1, 2], [1, 4, 0.25, 9]])


@pytest.mark.parametrize("channels", [1, 4], ids=["depthwise", "dense"])
def test_batch_norm_joins_the_layer(channels):
    graph, x = begin()
    y = layer(graph, x, 4, 3, channels, padding=1)
    finish(graph, graph.apply("batch_norm", y, *STATISTICS, epsilon=0.1))
    assert operators(after(graph, fold_batch_norm)) == ["conv2d"]
    [result], (scale, bias, mean, variance) = run(graph), STATISTICS
    plain = run(finish(graph, y))[1]
    np.testing.assert_allclose(result, (plain - mean) / np.sqrt(variance + 0.1) * scale + bias, atol=2e-5)


@pytest.mark.parametrize("operator", ["add", "subtract", "multiply", "divide"])
@pytest.mark.parametrize("order", [1, -1])
def test_arithmetic_with_a_constant_on_either_side(operator, order):
    graph, x = begin()
    finish(graph, graph.apply(operator, *(layer(graph, x), STATISTICS[0])[::order], activation="relu"))
    assert len(after(graph, fold_batch_norm).nodes) == 1 + ((operator, order) == ("divide", -1))
    assert_same_unfused(graph)


def test_nothing_is_folded_across_an_activation():
    graph, x = begin()
    finish(graph, graph.apply("batch_norm", layer(graph, x, activation="relu"), *STATISTICS))
    assert operators(after(graph, fold_batch_norm)) == ["conv2d", "multiply", "add"]


def test_nothing_is_folded_across_a_tensor_with_another_reader():
    graph, x = begin()
    y = layer(graph, x)
    finish(graph, graph.apply("multiply", y, STATISTICS[0]), graph.apply("exp", y))
    assert operators(after(graph, fold_batch_norm)) == ["conv2d", "multiply", "exp"]


@pytest.mark.parametrize("constant", [normal(7, 1), normal(7, 4), np.float32(np.inf)], ids=["columns", "both", "inf"])
def test_other_constants_stay(constant):
    graph, x = begin()
    finish(graph, graph.apply("multiply", layer(graph, x), constant))
    assert operators(after(graph, fold_batch_norm)) == ["conv2d", "multiply"]
