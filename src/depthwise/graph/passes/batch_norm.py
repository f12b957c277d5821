"""Folds a scale or a shift for each channel, which is what batch norm has become, into the layer before it."""

from typing import Any

import numpy as np

from depthwise.activation import IDENTITY
from depthwise.graph.form import Graph, Node
from depthwise.graph.operators import LAYERS
from depthwise.graph.passes.rewriting import has_computed_weights, merge_pairs, other_input
from depthwise.graph.values import Value


def fold_batch_norm(graph: Graph) -> None:
    merge_pairs(graph, _merge)


def _merge(layer: Node, node: Node) -> Node | None:
    if layer.operator not in LAYERS or node.operator not in ("add", "subtract", "multiply", "divide"):
        return None
    if has_computed_weights(layer):
        return None
    y, constant = layer.output, other_input(node, layer.output)
    is_first, filters = node.inputs[0] is y, y.shape[-1]
    if layer["activation"] != IDENTITY or not (y.is_float and y.is_stored_as(node.output) and constant.is_constant):
        return None
    if node.output.shape != y.shape or constant.size != (constant.shape or (1,))[-1]:
        return None
    if node.operator == "divide" and not is_first:
        return None
    numbers, weights = constant.real().astype(np.float64).ravel(), layer.inputs[1]
    bias = layer.inputs[2].real().ravel() if len(layer.inputs) > 2 else np.zeros(filters)
    with np.errstate(all="ignore"):
        lines: dict[str, tuple[Any, Any]] = {
            "add": (1.0, numbers),
            "subtract": (1.0, -numbers) if is_first else (-1.0, numbers),
            "multiply": (numbers, 0.0),
            "divide": (1 / numbers, 0.0),
        }
        factor, shift = lines[node.operator]
        bias = np.broadcast_to(bias * factor + shift, filters).astype(np.float32)
        if np.any(factor != 1):
            weights = Value.of((weights.real() * factor).astype(np.float32), weights.name)
    # An infinite weight would turn the padding, and sums that cancel, into NaNs.
    if not (np.isfinite(bias).all() and np.isfinite(weights.array).all()):
        return None
    layer.inputs[1:] = [weights, Value.of(bias)]
    layer.attributes["activation"] = node["activation"]
    return layer
