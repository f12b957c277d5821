import numpy as np
from pass_tools import SHAPE, begin, finish, layer, normal, optimised

import depthwise as dw


def test_inner_tensors_change_and_the_edges_do_not():
    graph, x = begin()
    y = layer(graph, x, taps=3, channels=1)
    finish(graph, layer(graph, y), y, x)
    types = [(node.operator, node.output.dtype) for node in optimised(graph, "float16").nodes]
    assert types == [("cast", "float16"), *[("conv2d", "float16")] * 2, *[("cast", "float32")] * 2]
    for half, full in zip(*(dw.Model(graph, dtype=each)(normal(*SHAPE)) for each in ("float16", None)), strict=True):
        assert half.dtype == np.float32
        np.testing.assert_allclose(half, full, atol=2e-3 * np.abs(full).max())


def test_the_squares_in_a_variance_do_not_overflow():
    graph, x = begin()
    variance = graph.apply("mean", graph.apply("activation", x, activation="square"), axes=3)
    deviation = graph.apply("activation", graph.apply("unsqueeze", variance, axes=3), activation="sqrt")
    finish(graph, graph.apply("divide", x, deviation))
    half, full = (dw.Model(graph, dtype=each)(1000 * normal(*SHAPE))[0] for each in ("float16", None))
    np.testing.assert_allclose(half, full, atol=2e-3 * np.abs(full).max())
