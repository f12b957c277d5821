"""Rewrites a transposed convolution as a plain one, which computes a stride's worth of outputs as more channels.

Output q·stride + r is the sum over j of input q − j times tap j·stride + r. So each phase r is a convolution with its
own taps, no sum changes, and the phases are then interleaved.
"""

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.graph.form import Graph, Node
from depthwise.graph.passes.rewriting import Expansion, expand_nodes
from depthwise.graph.values import Quantization, Value


def expand_transposed(graph: Graph) -> None:
    expand_nodes(graph, lambda node: _expand(node) if node.operator == "conv_transpose2d" else [node])


def _expand(node: Node) -> list[Node]:
    (x, w, *bias), y, strides, parts = node.inputs, node.output, node["stride"], Expansion(node)
    groups, phases = x.shape[3] // w.shape[2], strides[0] * strides[1]
    if w.quantization and w.quantization.axis not in (None, -1, 3):
        w = Value.of(w.real())
    taps = Value.of(_taps(w, strides, node["dilation"], groups), w.name, _for_phases(w.quantization, groups, phases))
    # Without a stride the taps stay as far apart as they are.
    dilation = tuple(each if stride == 1 else 1 for each, stride in zip(node["dilation"], strides, strict=True))
    pads, crops = [], []
    for axis, (stride, crop) in enumerate(zip(strides, node["crops"], strict=True)):
        first, last = crop // stride, (crop + y.shape[1 + axis] - 1) // stride
        pads.append(((taps.shape[axis] - 1) * dilation[axis] - first, last + 1 - x.shape[1 + axis]))
        crops.append((first * stride - crop, crop + y.shape[1 + axis] - (last + 1) * stride))
    result = parts.apply(
        "conv2d",
        parts.pad(x, [(min(0, before), min(0, after)) for before, after in pads]),
        taps,
        *(_bias(each, groups, phases) for each in bias),
        like=y,
        padding=tuple((max(0, before), max(0, after)) for before, after in pads),
        dilation=dilation,
        activation=node["activation"],
    )
    if phases > 1:
        batch, height, width, _ = result.shape
        result = parts.apply("reshape", result, shape=(batch, height, width, groups, *strides, -1))
        if groups > 1 or (width > 1 and strides[0] > 1):
            result = parts.apply("transpose", result, axes=(0, 1, 4, 2, 5, 3, 6))
        parts.pad(parts.apply("reshape", result, shape=(batch, height * strides[0], width * strides[1], -1)), crops)
    return parts.finish()


def _taps(w: Value, strides: tuple[int, int], dilation: tuple[int, int], groups: int) -> HostArray:
    """Return the plain layer's weights, whose filters are in the order of group, phase and the group's own."""
    steps = [each if stride > 1 else 1 for each, stride in zip(dilation, strides, strict=True)]
    spans = [(taps - 1) * step + 1 for taps, step in zip(w.shape, steps, strict=False)]
    rows, cols = (-(-span // stride) for span, stride in zip(spans, strides, strict=True))
    spread = np.empty((rows * strides[0], cols * strides[1], *w.shape[2:]), w.dtype)
    spread[...] = w.quantization.zero_points if w.quantization else 0
    spread[: spans[0] : steps[0], : spans[1] : steps[1]] = w.array
    split = spread.reshape(rows, strides[0], cols, strides[1], w.shape[2], groups, -1)[::-1, :, ::-1]
    return split.transpose(0, 2, 4, 5, 1, 3, 6).reshape(rows, cols, w.shape[2], -1)


def _repeated(values: object, groups: int, phases: int) -> HostArray:
    """Return one value for each of the plain layer's filters, unless there is one for all."""
    flat = np.ravel(np.asarray(values))
    return np.repeat(flat.reshape(groups, 1, -1), phases, 1).ravel() if flat.size > 1 else flat


def _for_phases(own: Quantization | None, groups: int, phases: int) -> Quantization | None:
    return own and Quantization(_repeated(own.scales, groups, phases), _repeated(own.zero_points, groups, phases), -1)


def _bias(bias: Value, groups: int, phases: int) -> Value:
    repeated = Value.of(
        _repeated(bias.array, groups, phases), bias.name, _for_phases(bias.quantization, groups, phases)
    )
    repeated.stored = bias.stored and _bias(bias.stored, groups, phases)
    return repeated
