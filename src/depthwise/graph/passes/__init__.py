"""The passes that make a graph ready to run. Each is a function that changes a graph whose shapes are known."""

from collections.abc import Sequence

from depthwise.graph.form import Graph
from depthwise.graph.passes.activations import find_hard_swish, fold_activations
from depthwise.graph.passes.batch_norm import fold_batch_norm
from depthwise.graph.passes.constants import fold_constants
from depthwise.graph.passes.layouts import cancel_transposes
from depthwise.graph.passes.padding import fold_padding
from depthwise.graph.passes.planar_input import read_planes
from depthwise.graph.passes.precision import set_precision
from depthwise.graph.passes.quantization import fuse_quantizers
from depthwise.graph.passes.residuals import fold_residuals
from depthwise.graph.passes.simplification import simplify
from depthwise.graph.passes.transposed import expand_transposed
from depthwise.graph.passes.volumes import flatten_volumes
from depthwise.problem.arguments import Shape


def optimise(source: Graph, shapes: Sequence[Shape], dtype: str | None = None, *, adds_residuals: bool = True) -> Graph:
    """All but `pairs`, which asks the device, and `in_place` and `memory`, which follow that."""
    graph = fold_constants(source, shapes)
    simplify(graph)
    cancel_transposes(graph)
    find_hard_swish(graph)
    fold_batch_norm(graph)
    fold_activations(graph)
    fuse_quantizers(graph)
    expand_transposed(graph)
    flatten_volumes(graph)
    read_planes(graph)
    fold_padding(graph)
    if adds_residuals:
        fold_residuals(graph)
    if dtype:
        set_precision(graph, dtype)
    return graph
