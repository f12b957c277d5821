"""Lets a dense float layer add a skip connection to its sums."""

import numpy as np

from depthwise.activation import IDENTITY
from depthwise.graph.form import Graph, Node
from depthwise.graph.operators import LAYERS
from depthwise.graph.passes.rewriting import is_depthwise, merge_pairs, other_input
from depthwise.graph.values import Value


def fold_residuals(graph: Graph) -> None:
    """The skip connection becomes a fourth input."""
    merge_pairs(graph, _merge)
    merge_pairs(graph, _drop_channel_padding)


def _merge(layer: Node, add: Node) -> Node | None:
    if layer.operator not in LAYERS or add.operator != "add" or is_depthwise(layer) or len(layer.inputs) > 3:
        return None
    y, skip = layer.output, other_input(add, layer.output)
    is_alike = all(each.shape == y.shape and each.is_stored_as(y) for each in (skip, add.output))
    if layer["activation"] != IDENTITY or not y.is_float or not is_alike or skip.is_constant:
        return None
    layer.inputs[2:] = [*(layer.inputs[2:] or [Value.of(np.zeros(1, np.float32))]), skip]
    layer.attributes["activation"] = add["activation"]
    return layer


def _drop_channel_padding(pad: Node, layer: Node) -> Node | None:
    """A skip connection may have fewer channels than the sums, as where a block widens."""
    if pad.operator != "pad" or layer.operator not in LAYERS or layer.inputs[3:] != [pad.output]:
        return None
    *others, (before, after) = pad["pads"]
    if (pad["mode"], pad["value"], before) != ("constant", 0, 0) or after < 0 or any(map(any, others)):
        return None
    layer.inputs[3] = pad.inputs[0]
    return layer
