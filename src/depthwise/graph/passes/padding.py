"""Folds zero padding of rows and columns into the convolution that reads it."""

from dataclasses import replace

from depthwise.graph.form import Graph, Node
from depthwise.graph.passes.rewriting import merge_pairs


def fold_padding(graph: Graph) -> None:
    merge_pairs(graph, _merge)


def _merge(pad: Node, layer: Node) -> Node | None:
    if (pad.operator, layer.operator) != ("pad", "conv2d") or (pad["mode"], pad["value"]) != ("constant", 0):
        return None
    if layer.inputs[0] is not pad.output:
        return None
    x, axes = pad.inputs[0], (0, 2, 3, 1) if "is_planar" in layer.attributes else range(4)
    batch, *spatial, channels = (pad["pads"][axis] for axis in axes)
    if any(batch + channels) or min(map(min, spatial)) < 0 or not x.is_stored_as(pad.output):
        return None
    layer.inputs[0] = x
    layer.attributes["walks"] = tuple(
        replace(walk, size=x.shape[axis], pad=walk.pad + before)
        for walk, axis, (before, _) in zip(layer["walks"], axes[1:3], spatial, strict=True)
    )
    layer.attributes["padding"] = tuple(
        (own[0] + more[0], own[1] + more[1]) for own, more in zip(layer["padding"], spatial, strict=True)
    )
    return layer
