"""What the passes' tests share."""

import numpy as np

import depthwise as dw
from depthwise.graph.passes import optimise
from depthwise.graph.passes.constants import fold_constants
from depthwise.graph.passes.simplification import simplify

SHAPE = (2, 6, 7, 4)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def begin(shape=SHAPE, rounding="tflite", **options):
    graph = dw.Graph(rounding)
    return graph, graph.input(shape, **options)


def layer(graph, x, filters=4, taps=1, channels=4, **attributes):
    return graph.apply("conv2d", x, normal(taps, taps, channels, filters), normal(filters), **attributes)


def finish(graph, *outputs):
    for value in outputs:
        graph.output(value)
    return graph


def after(graph, *passes):
    """The graph with its shapes fixed, once these passes alone have run."""
    fixed = fold_constants(graph, graph.input_shapes)
    simplify(fixed)
    for each in passes:
        each(fixed)
    return fixed


def optimised(graph, dtype=None):
    return optimise(graph, graph.input_shapes, dtype)


def operators(graph):
    return [node.operator for node in graph.nodes]


def run(graph, *inputs):
    return dw.Model(graph)(*inputs or [normal(*shape) for shape in graph.input_shapes])


def assert_same_unfused(graph, *inputs):
    """A tensor that the caller reads is never fused away, so making them all outputs gives the plain result."""
    results, count = run(graph, *inputs), len(graph.outputs)
    finish(graph, *(node.output for node in graph.nodes))
    for result, plain in zip(results, run(graph, *inputs)[:count], strict=True):
        np.testing.assert_allclose(result, plain, rtol=0, atol=1e-5 * np.abs(plain).max() * (plain.dtype.kind == "f"))
