"""Rewrites a dense 3-D convolution as a 2-D one, whose images are the output's slices.

The input's slices under the filter are joined along the channels, so no sum changes.
"""

from depthwise.graph.form import Graph, Node
from depthwise.graph.passes.rewriting import Expansion, expand_nodes, is_depthwise
from depthwise.graph.values import Value, along


def flatten_volumes(graph: Graph) -> None:
    expand_nodes(graph, lambda node: [node] if node.operator != "conv3d" or is_depthwise(node) else _expand(node))


def _expand(node: Node) -> list[Node]:
    (x, w, *bias), y, depth, parts = node.inputs, node.output, node["walks"][0], Expansion(node)
    if w.quantization and w.quantization.axis not in (None, -1, 4):
        w = Value.of(w.real())
    taps = w.array.transpose(1, 2, 0, 3, 4).reshape(*w.shape[1:3], -1, w.shape[4])
    scales = w.quantization and along(w.quantization, -1)
    # Over the last axis alone it needs no reshape, which would keep a skip connection from joining it.
    if y.is_float and w.shape[:3] == (1, 1, 1) and x.shape[:4] == y.shape[:4] and not any(map(any, node["padding"])):
        weights = Value.of(taps[0, 0], w.name, scales)
        parts.apply("fully_connected", x, weights, *bias, activation=node["activation"])
        return parts.finish()
    x, reach = parts.pad(x, node["padding"][:1]), depth.outputs * depth.stride
    if (depth.taps, depth.stride) != (1, 1):
        slices = [
            parts.apply("slice", x, starts=[start], stops=[start + reach], steps=[depth.stride], axes=[1])
            for start in range(0, depth.span, depth.dilation)
        ]
        x = parts.apply("concatenate", *slices) if depth.taps > 1 else slices[0]
    images = parts.apply("reshape", x, shape=(-1, *x.shape[2:]))
    walk = {key: node[key][1:] for key in ("stride", "dilation", "padding")}
    weights = Value.of(taps, w.name, scales)
    result = parts.apply("conv2d", images, weights, *bias, like=y, activation=node["activation"], **walk)
    parts.apply("reshape", result, shape=y.shape)
    return parts.finish()
