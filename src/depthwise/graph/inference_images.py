"""The rules of `inference` for operators on NHWC images."""

import math

import numpy as np

from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.graph.form import Node
from depthwise.problem.arguments import Shape
from depthwise.problem.layer import Axis


def _check_image(x: Shape) -> None:
    if len(x) != 4 or 0 in x:
        raise ModelError(f"its input has shape {x}; it takes images, as (N, H, W, C)")


def check_parameters(node: Node, filters: int) -> None:
    if not all(each.is_constant and each.size for each in node.inputs[1:]):
        raise ModelError("its weights and bias must be constants, and not empty")
    if len(node.inputs) > 2 and node.inputs[2].size not in (1, filters):
        raise ModelError(f"its bias has shape {node.inputs[2].shape}, and it has {filters} output channels")


def _walk(node: Node, x: Shape, window: Shape) -> tuple[int, int]:
    """Sets `walks`, an `Axis` for the rows and one for the columns, and makes `padding` explicit."""
    walks, pads = [], []
    for index, (size, taps) in enumerate(zip(x[1:3], window, strict=True)):
        stride, dilation = node["stride"][index], node["dilation"][index] if taps > 1 else 1
        span = (taps - 1) * dilation + 1
        if isinstance(node["padding"], str):
            total = max(0, (-(-size // stride) - 1) * stride + span - size)
            before = (total + (node["padding"] == "same_lower")) // 2
            after = total - before
        else:
            before, after = node["padding"][index]
        room = size + before + after - span
        if size + before + after > limits.PADDED_SIZE:
            raise ModelError(f"its padded input has {size + before + after} rows or columns, of {limits.PADDED_SIZE}")
        outputs = room // stride + 1
        # Rounding up adds a window only if it begins before the padding at the far edge.
        if node.attributes.get("ceil_mode") and room % stride and outputs * stride < size + before:
            outputs += 1
        if outputs < 1:
            raise ModelError(f"its window spans {span}, and its input of shape {x} has only {span + room} with padding")
        walks.append(Axis(size, outputs, taps, stride, dilation, before))
        pads.append((before, after))
    node.attributes.update(walks=tuple(walks), padding=tuple(pads))
    return walks[0].nominal_outputs, walks[1].nominal_outputs


def convolution(node: Node, x: Shape) -> Shape:
    _check_image(x)
    w = node.inputs[1].shape
    if len(w) != 4 or 0 in w or x[3] % w[2] or w[3] % (x[3] // w[2]):
        raise ModelError(f"its weights have shape {w} and its input {x}; they must be (KH, KW, C / groups, filters)")
    if node["groups"] not in (None, x[3] // w[2]):
        raise ModelError(f"it has {node['groups']} groups, which do not suit weights of shape {w} and an input of {x}")
    check_parameters(node, w[3])
    return (x[0], *_walk(node, x, w[:2]), w[3])


def pool(node: Node, x: Shape) -> Shape:
    _check_image(x)
    return (x[0], *_walk(node, x, node["window"]), x[3])


def resize(node: Node, x: Shape) -> Shape:
    """Afterwards `scales` has the two that place outputs among the inputs."""
    _check_image(x)
    size, scales = node["size"], node["scales"]
    given, unchanged = (size, (x[0], x[3])) if size else (scales or (), (1, 1))
    if given[:-2] not in ((), unchanged) or len(given) < 2 or not all(0 < each < math.inf for each in given):
        raise ModelError(f"it resizes {x} by or to {given}; only the height and width can change")
    if size:
        size = size[-2:]
        scales = (size[0] / x[1], size[1] / x[2])
    else:
        scales = scales[-2:]
        # In float32, as the runtimes that files are made for compute it.
        size = tuple(
            int(np.float32(min(scale, 2**31)) * np.float32(old)) for scale, old in zip(scales, x[1:3], strict=True)
        )
    if max(size) > limits.PADDED_SIZE:
        raise ModelError(f"it resizes to {size}; an image may have {limits.PADDED_SIZE} rows or columns")
    node.attributes["scales"] = scales
    return (x[0], *size, x[3])
