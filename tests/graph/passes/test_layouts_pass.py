import math
import random

import numpy as np
import pytest
from pass_tools import after, begin, finish, layer, normal, operators, optimised, run

from depthwise.graph.passes.layouts import cancel_transposes


def _nchw_layer(graph, x, channels=8):
    y = layer(graph, graph.apply("transpose", x, axes=(0, 2, 3, 1)), 8, channels=channels)
    return graph.apply("transpose", y, axes=(0, 3, 1, 2))


def test_only_the_edges_are_converted():
    graph, x = begin((1, 8, 5, 6))
    a = graph.apply("multiply", _nchw_layer(graph, x), normal(8, 1, 1))
    gate = graph.apply("mean", a, axes=(2, 3), keepdims=True)
    b = graph.apply("pad", graph.apply("multiply", a, _nchw_layer(graph, gate)), pads=(0, 0), axes=2)
    joined = graph.apply("softmax", graph.apply("concatenate", a, b, axis=1), axis=1)
    found = operators(after(finish(graph, _nchw_layer(graph, joined, 16)), cancel_transposes))
    assert [index for index, name in enumerate(found) if name == "transpose"] == [0, len(found) - 1]


def test_one_dimensional_layers_are_converted_once_and_still_fuse():
    graph, y = begin((1, 8, 20))
    for _ in range(3):
        y = graph.apply("squeeze", _nchw_layer(graph, graph.apply("unsqueeze", y, axes=2)), axes=2)
        y = graph.apply("activation", graph.apply("add", y, normal(8, 1)), activation="relu")
    found = [name for name in operators(optimised(finish(graph, y))) if name != "reshape"]
    assert found == ["transpose", "conv2d", "conv2d", "conv2d", "transpose"]


def test_a_channel_shuffle_is_one_transposition():
    graph, x = begin((2, 5, 6, 8))
    y = graph.apply("reshape", graph.apply("transpose", layer(graph, x, 8), axes=(0, 3, 1, 2)), shape=(2, 2, 4, 5, 6))
    y = graph.apply("reshape", graph.apply("transpose", y, axes=(0, 2, 1, 3, 4)), shape=(2, 8, 5, 6))
    y = layer(graph, graph.apply("transpose", y, axes=(0, 2, 3, 1)), 8)
    assert operators(after(finish(graph, y), cancel_transposes)).count("transpose") == 1


def _step(graph, y, real, rng):
    axis, order = rng.randrange(real.ndim), rng.sample(range(real.ndim), real.ndim)
    other = normal(*(rng.choice((1, size)) for size in real.shape[axis:]))
    pads = [(rng.randrange(2), 0) for _ in real.shape]
    axes, keeps = tuple(order[:2]), real.ndim < 4 or bool(rng.randrange(2))
    joined = (*real.shape[:axis], -1, *real.shape[axis + 2 :])
    parted = (*real.shape[:axis], math.gcd(2, real.shape[axis]), -1, *real.shape[axis + 1 :])
    choices = [
        lambda: (graph.apply("reshape", y, shape=joined), real.reshape(joined)),
        lambda: (graph.apply("reshape", y, shape=parted), real.reshape(parted)),
        lambda: (graph.apply("transpose", y, axes=order), real.transpose(order)),
        lambda: (graph.apply("transpose", y, axes=order), real.transpose(order)),
        lambda: (graph.apply("subtract", other, y), other - real),
        lambda: (
            graph.apply("add", y, graph.apply("max", y, axes=axis, keepdims=True)),
            real + real.max(axis, keepdims=True),
        ),
        lambda: (graph.apply("concatenate", y, real, y, axis=axis), np.concatenate([real] * 3, axis)),
        lambda: (graph.apply("pad", y, pads=pads), np.pad(real, pads)),
        lambda: (graph.apply("mean", y, axes=axes, keepdims=keeps), real.mean(axes, keepdims=keeps)),
        lambda: (graph.apply("unsqueeze", y, axes=axis), np.expand_dims(real, axis)),
        lambda: (graph.apply("reshape", y, shape=real.shape[::-1]), real.reshape(real.shape[::-1])),
        lambda: (
            graph.apply("slice", y, starts=-1, stops=-9, steps=-2, axes=axis),
            real.take(range(real.shape[axis])[-1:-9:-2], axis),
        ),
    ]
    return rng.choice(choices)()


@pytest.mark.parametrize("seed", [*range(25), *(pytest.param(s, marks=pytest.mark.full) for s in range(25, 300))])
def test_any_chain_of_operators_keeps_its_result(seed):
    rng = random.Random(seed)
    shape = tuple(rng.choice((1, 2, 3, 4)) for _ in range(4))
    (graph, y), real = begin(shape), normal(*shape)
    for _ in range(6):
        y, real = _step(graph, y, real, rng) if 1 < real.ndim < 8 else (y, real)
    np.testing.assert_allclose(*run(finish(graph, y)), real, atol=1e-5, strict=True)
