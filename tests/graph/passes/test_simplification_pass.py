import numpy as np
import torch
from pass_tools import SHAPE, after, begin, finish, normal, operators, run


def test_grouped_convolution_runs_group_by_group():
    graph, x = begin()
    w, bias = normal(3, 3, 2, 6), normal(6)
    finish(graph, graph.apply("conv2d", x, w, bias))
    assert operators(after(graph)) == ["slice", "conv2d"] * 2 + ["concatenate"]
    planes, filters = torch.from_numpy(normal(*SHAPE)).permute(0, 3, 1, 2), torch.from_numpy(w).permute(3, 2, 0, 1)
    expected = torch.conv2d(planes, filters, torch.from_numpy(bias), groups=2).permute(0, 2, 3, 1)
    np.testing.assert_allclose(*run(graph), expected, atol=1e-5)


def test_product_with_a_constant_is_a_layer():
    graph, x = begin()
    assert operators(after(finish(graph, graph.apply("matmul", x, normal(4, 3))))) == ["fully_connected"]


def test_arg_max_writes_the_type_that_it_is_cast_to():
    graph, x = begin()
    finish(graph, graph.apply("cast", graph.apply("arg_max", x), dtype="uint8"))
    [result] = run(graph)
    assert (operators(after(graph)), result.dtype) == (["arg_max"], np.uint8)
    np.testing.assert_array_equal(result, normal(*SHAPE).argmax(-1))
