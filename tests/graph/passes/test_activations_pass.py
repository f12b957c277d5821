import numpy as np
import pytest
from pass_tools import SHAPE, after, assert_same_unfused, begin, finish, layer, operators

import depthwise as dw
from depthwise.graph.passes.activations import fold_activations


def test_only_the_first_of_two_activations_joins_the_layer():
    graph, x = begin()
    finish(graph, graph.apply("activation", graph.apply("clip", layer(graph, x), lower=0, upper=6), activation="tanh"))
    assert [node["activation"].name for node in after(graph, fold_activations).nodes] == ["relu6", "tanh"]
    assert_same_unfused(graph)


def test_activation_stays_if_its_input_has_another_reader():
    graph, x = begin()
    y = layer(graph, x)
    finish(graph, graph.apply("add", graph.apply("activation", y, activation="relu"), y))
    assert operators(after(graph, fold_activations)) == ["conv2d", "activation", "add"]


@pytest.mark.parametrize(("gate", "name"), [("sigmoid", "silu"), ("hard_sigmoid", "hard_swish")])
def test_gate_becomes_one_activation(gate, name):
    graph, x = begin()
    y = layer(graph, x)
    finish(graph, graph.apply("multiply", y, graph.apply("activation", y, activation=gate)))
    assert [node["activation"].name for node in after(graph, fold_activations).nodes] == [name]
    assert_same_unfused(graph)


@pytest.mark.parametrize(("name", "scale", "nodes"), [("relu6", 0.1, 1), ("relu6", 0.2, 2), ("tanh", 0.1, 2)])
def test_in_8_bits_only_a_clamp_between_equal_scales_is_folded(name, scale, nodes):
    graph, x = begin(dtype="int8", quantization=dw.Quantization(0.1, -5))
    y = graph.apply("activation", graph.apply("add", x, x), activation=name, quantization=dw.Quantization(scale, -5))
    assert len(after(finish(graph, y), fold_activations).nodes) == nodes
    assert_same_unfused(graph, np.resize(np.arange(-128, 128, dtype=np.int8), SHAPE))


@pytest.mark.parametrize("divides_first", [False, True])
@pytest.mark.parametrize(("offset", "is_found"), [(3, True), (2, False)])
def test_hard_swish_that_is_spelt_out(divides_first, offset, is_found):
    graph, x = dw.Graph(), np.linspace(-5, 5, 21, dtype=np.float32)
    value = graph.input(x.shape)
    gate = graph.apply("clip", graph.apply("add", value, offset), lower=0, upper=6)
    if divides_first:
        graph.output(graph.apply("multiply", graph.apply("multiply", 1 / 6, gate), value))
    else:
        graph.output(graph.apply("divide", graph.apply("multiply", value, gate), 6))
    model = dw.Model(graph)
    assert ("hard_swish" in model.summary()) == is_found
    np.testing.assert_allclose(model(x)[0], x * (x + offset).clip(0, 6) / 6, atol=1e-6)
