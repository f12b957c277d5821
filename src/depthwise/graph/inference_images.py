"""The rules of `inference` for operators on NHWC images."""

import math

import numpy as np

from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.graph.form import Node, UnrunnableError
from depthwise.problem.arguments import Shape
from depthwise.problem.layer import Axis


def _check_image(x: Shape) -> None:
    if len(x) != 4 or 0 in x:
        raise ModelError(f"its input has shape {x}; it takes images, as (N, H, W, C)")


def check_parameters(node: Node, filters: int) -> None:
    if not all(each.size for each in node.inputs[1:]):
        raise ModelError("its weights and bias must not be empty")
    if len(node.inputs) > 2 and node.inputs[2].size not in (1, filters):
        raise ModelError(f"its bias has shape {node.inputs[2].shape}, and it has {filters} output channels")


def _walk(node: Node, x: Shape, window: Shape) -> Shape:
    """Sets `walks`, which has an `Axis` for each spatial axis, and makes `padding` explicit."""
    walks, pads = [], []
    for index, (size, taps) in enumerate(zip(x[1:-1], window, strict=True)):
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
    return tuple(each.nominal_outputs for each in walks)


def _check_layer(node: Node, x: Shape) -> Shape:
    """Return the shape of the weights."""
    if not (is_volume := node.operator == "conv3d"):
        _check_image(x)
    elif len(x) != 5 or 0 in x:
        raise ModelError(f"its input has shape {x}; it takes volumes, as (N, D, H, W, C)")
    w = node.inputs[1].shape
    if len(w) != len(x) or 0 in w or x[-1] % w[-2] or w[-1] % (x[-1] // w[-2]):
        form = f"({'KD, ' * is_volume}KH, KW, C / groups, filters)"
        raise ModelError(f"its weights have shape {w} and its input {x}; they must be {form}")
    groups, taps = x[-1] // w[-2], math.prod(w[:-2])
    if node["groups"] not in (None, groups):
        raise ModelError(f"it has {node['groups']} groups, which do not suit weights of shape {w} and an input of {x}")
    check_parameters(node, w[-1])
    if w[-2] > 1 and groups > limits.GROUPS:
        raise UnrunnableError(f"it has {groups} groups; one that is not depthwise may have {limits.GROUPS}")
    gathered = taps if not node.inputs[1].is_constant else w[0] if is_volume else 1
    if (w[-2] > 1 or node.inputs[1].is_constant) and gathered > limits.GATHERED_TAPS:
        raise UnrunnableError(
            f"it would copy its input for each of {gathered} taps, and may for {limits.GATHERED_TAPS}"
        )
    return w


def convolution(node: Node, x: Shape) -> Shape:
    w = _check_layer(node, x)
    return (x[0], *_walk(node, x, w[:-2]), w[-1])


def transposed_convolution(node: Node, x: Shape) -> Shape:
    """Sets `crops`: how many of the rows, and of the columns, that the filter reaches lie before the output."""
    w, size, padding, extra = _check_layer(node, x), node["size"], node["padding"], node["output_padding"]
    if size and len(size) == 4:  # as TFLite lists it, with a batch that may be out of date
        size = size[1:3]
    if len(extra) != 2 or min(extra) < 0 or (size and len(size) != 2):
        raise ModelError(f"its output_padding is {extra} and its size {size}; give a height and a width for each")
    crops, outputs = [], []
    for axis, (stride, dilation) in enumerate(zip(node["stride"], node["dilation"], strict=True)):
        whole = (x[1 + axis] - 1) * stride + (w[axis] - 1) * dilation + 1 + extra[axis]
        if isinstance(padding, str):
            outputs.append(size[axis] if size else x[1 + axis] * stride)
            crops.append((max(0, whole - outputs[-1]) + (padding == "same_lower")) // 2)
        else:
            outputs.append(size[axis] if size else whole - sum(padding[axis]))
            crops.append(padding[axis][0])
        if not 0 < outputs[-1] <= limits.PADDED_SIZE or whole > limits.PADDED_SIZE:
            raise ModelError(f"its output has {outputs[-1]} rows or columns; it may have 1 to {limits.PADDED_SIZE}")
    spans = [(taps - 1) * d + s for taps, d, s in zip(w[:2], node["dilation"], node["stride"], strict=True)]
    if max(node["stride"]) > 1 and math.prod(spans) * w[2] * w[3] > limits.FOLDED_ELEMENTS:
        raise UnrunnableError(f"its weights, spread out by its stride, have more than {limits.FOLDED_ELEMENTS} values")
    node.attributes["crops"] = tuple(crops)
    return (x[0], *outputs, w[3])


def _rearranged(node: Node, split: Shape, order: Shape) -> None:
    """It becomes a reshape to `split`, a transposition and another reshape."""
    node.operator, node.attributes = "rearrange", {"split": split, "order": order}


def depth_and_space(node: Node, x: Shape) -> Shape:
    _check_image(x)
    (batch, height, width, channels), block, is_slower = x, node["block"], node["order"] == "DCR"
    if block < 1 or (channels % block**2 if node.operator == "depth_to_space" else height % block or width % block):
        raise ModelError(f"blocks of {block} do not divide its input, of shape {x}")
    if node.operator == "space_to_depth":
        split = (batch, height // block, block, width // block, block, channels)
        _rearranged(node, split, (0, 1, 3, 2, 4, 5) if is_slower else (0, 1, 3, 5, 2, 4))
        return batch, height // block, width // block, channels * block**2
    channels //= block**2
    if is_slower:
        _rearranged(node, (*x[:3], block, block, channels), (0, 1, 3, 2, 4, 5))
    else:
        _rearranged(node, (*x[:3], channels, block, block), (0, 1, 4, 2, 5, 3))
    return batch, height * block, width * block, channels


def batch_and_space(node: Node, x: Shape) -> Shape:
    block, count = node["block"], len(node["block"])
    sizes, rest, area = x[1 : 1 + count], x[1 + count :], math.prod(block)
    if not 0 < count < len(x) or min(block) < 1:
        raise ModelError(f"blocks of {block} do not suit its input, of shape {x}")
    pairs = list(zip(sizes, block, strict=True))
    if x[0] % area if node.operator == "batch_to_space" else any(size % each for size, each in pairs):
        raise ModelError(f"blocks of {block} do not divide its input, of shape {x}")
    last = 2 * count + 1
    if node.operator == "space_to_batch":
        split = (x[0], *(part for size, each in pairs for part in (size // each, each)), math.prod(rest))
        _rearranged(node, split, (*range(2, last, 2), 0, *range(1, last, 2), last))
        return x[0] * area, *(size // each for size, each in pairs), *rest
    order = (count, *(axis for place in range(count) for axis in (count + 1 + place, place)), last)
    _rearranged(node, (*block, x[0] // area, *sizes, math.prod(rest)), order)
    return x[0] // area, *(size * each for size, each in pairs), *rest


def pool(node: Node, x: Shape) -> Shape:
    _check_image(x)
    return (x[0], *_walk(node, x, node["window"]), x[3])


def resize(node: Node, x: Shape) -> Shape:
    """Afterwards `scales` has the two that place outputs among the inputs."""
    if len(x) != 4:
        raise UnrunnableError(f"its input has shape {x}; it takes images, as (N, H, W, C)")
    _check_image(x)
    size, scales = node["size"], node["scales"]
    given, unchanged = (size, (x[0], x[3])) if size else (scales or (), (1, 1))
    if given[:-2] not in ((), unchanged) or len(given) < 2 or not all(0 < each < math.inf for each in given):
        raise UnrunnableError(f"it resizes {x} by or to {given}; only the height and width can change")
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
