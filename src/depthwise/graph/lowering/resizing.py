"""Lowers resizing: works out which inputs each output row and column reads."""

import math
from collections.abc import Iterator

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.graph.form import Node
from depthwise.graph.lowering.tasks import Context, Task, readable, result, stored
from depthwise.graph.values import Value
from depthwise.kernels.network.resize import WEIGHT_BITS, Method, Resize
from depthwise.quant import Rounding

_TFLITE_METHODS: dict[str, Method] = {"int8": "fixed_point", "uint8": "four_products"}
# How near to a tie ONNX Runtime takes a position to be one, since a scale such as 1.2 is not exact in float32.
_TIE_WIDTH = 1e-6


def _positions(coordinates: str, size: int, outputs: int, scale: float, rounding: Rounding) -> HostArray:
    """Among the inputs. Each format's own float32 steps are followed, since they decide the nearest of two."""
    indices = np.arange(outputs, dtype=np.float32)
    if coordinates == "align_corners":
        gaps = np.float32(size - 1), np.float32(max(outputs - 1, 1))
        return indices * (gaps[0] / gaps[1]) if rounding == "tflite" else indices * gaps[0] / gaps[1]
    if coordinates == "pytorch_half_pixel" and outputs == 1:
        return indices
    centres = indices if coordinates == "asymmetric" else indices + np.float32(0.5)
    placed = centres * np.float32(1 / scale) if rounding == "tflite" else centres / np.float32(scale)
    return placed if coordinates in ("asymmetric", "tf_half_pixel") else placed - np.float32(0.5)


def _exact_positions(coordinates: str, size: int, outputs: int) -> HostArray:
    """One division of integers, which leaves a position that lies halfway between two inputs exactly there."""
    indices = np.arange(outputs)
    if coordinates == "align_corners" or (coordinates == "pytorch_half_pixel" and outputs == 1):
        return indices * (size - 1) / max(outputs - 1, 1)
    halves = (2 * indices + (coordinates != "asymmetric")) * size
    return (halves - outputs * (coordinates not in ("asymmetric", "tf_half_pixel"))) / (2 * outputs)


def _fixed_positions(coordinates: str, size: int, outputs: int) -> HostArray:
    """TFLite's bilinear int8 kernel alone takes steps that are rounded to ten bits, and so drifts."""
    gaps = (size - 1, outputs - 1) if coordinates == "align_corners" and outputs > 1 else (size, outputs)
    unit = 1 << WEIGHT_BITS
    step = (unit * gaps[0] + gaps[1] // 2) // gaps[1]
    return (np.arange(outputs) * step + (step // 2 - unit // 2) * (coordinates == "half_pixel")) / unit


def _nearest_inputs(node: Node, positions: HostArray, axis: int, rounding: Rounding) -> HostArray:
    rule = node["nearest"]
    if rule == "ceil" or (rule == "ceil_if_shrinking" and node["scales"][axis - 1] < 1):
        return np.ceil(positions)
    if rule in ("floor", "ceil_if_shrinking"):
        return np.floor(positions)
    if rounding == "onnx" and node["size"]:
        positions = _exact_positions(node["coordinates"], node.inputs[0].shape[axis], len(positions))
    elif rounding == "onnx":
        positions = np.where(abs(positions % 1 - 0.5) <= _TIE_WIDTH, np.floor(positions) + 0.5, positions)
    return np.ceil(positions - 0.5) if rule == "round_prefer_floor" else np.floor(positions + 0.5)


def _entries(node: Node, method: Method, axis: int, rounding: Rounding) -> HostArray:
    shape, outputs = node.inputs[0].shape, node.output.shape[axis]
    size, step = shape[axis], math.prod(shape[axis + 1 :])
    if method == "fixed_point":
        positions = _fixed_positions(node["coordinates"], size, outputs)
    else:
        positions = _positions(node["coordinates"], size, outputs, node["scales"][axis - 1], rounding).astype(float)
    if method == "nearest":
        positions = _nearest_inputs(node, positions, axis, rounding)
    # At an edge both inputs are the same one, but TFLite's weights there still show in its roundings.
    if method != "four_products":
        positions = positions.clip(0, size - 1)
    first, second = (each(positions).clip(0, size - 1) for each in (np.floor, np.ceil))
    rests = positions - first
    weights = rests * 2**WEIGHT_BITS if method == "fixed_point" else rests.astype(np.float32).view(np.int32)
    return np.stack([first * step, second * step, weights], axis=1).astype(np.int32)


def _method(node: Node, x: Value, rounding: Rounding) -> Method:
    y = node.output
    # TFLite's own operator has these coordinates, keeps its scale, and is given a size.
    is_like_tflite = (
        rounding == "tflite"
        and node["coordinates"] in ("half_pixel", "align_corners", "asymmetric")
        and x.is_stored_as(y)
        and node["scales"] == (y.shape[1] / x.shape[1], y.shape[2] / x.shape[2])
    )
    if node["mode"] == "nearest":
        return "nearest"
    return _TFLITE_METHODS.get(x.dtype, "linear") if is_like_tflite else "linear"


def lower(node: Node, context: Context) -> Iterator[Task]:
    x, y, ending = readable(node.inputs[0]), node.output, result(node, context.rounding)
    method = _method(node, x, context.rounding)
    table = np.concatenate([_entries(node, method, axis, context.rounding) for axis in (1, 2)])
    operation = Resize(context.target, y.shape[1:], math.prod(x.shape[1:]), method, stored(x), ending)
    yield Task(operation, x.shape[0], {"x": x, "table": table, "y": y})
