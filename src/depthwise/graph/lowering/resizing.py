"""Lowers resizing: works out which inputs each output row and column reads."""

import math
from collections.abc import Iterator

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.graph.form import Node
from depthwise.graph.lowering.tasks import Context, Task, readable, result, stored
from depthwise.kernels.network.resize import Resize
from depthwise.quant import Rounding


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


def _fixed_positions(coordinates: str, size: int, outputs: int) -> HostArray:
    """TFLite's bilinear int8 kernel alone takes steps that are rounded to ten bits, and so drifts."""
    gaps = (size - 1, outputs - 1) if coordinates == "align_corners" and outputs > 1 else (size, outputs)
    step = (1024 * gaps[0] + gaps[1] // 2) // gaps[1]
    return (np.arange(outputs) * step + (step // 2 - 512) * (coordinates == "half_pixel")) / 1024


def _entries(node: Node, positions: HostArray, size: int, step: int) -> HostArray:
    positions = positions.astype(np.float64).clip(0, size - 1)
    first = {
        "floor": np.floor(positions),
        "ceil": np.ceil(positions),
        "round_prefer_floor": np.ceil(positions - 0.5),
        "round_prefer_ceil": np.floor(positions + 0.5),
    }["floor" if node["mode"] == "linear" else node["nearest"]]
    weights = (positions - first).astype(np.float32).view(np.int32)
    return np.stack([first * step, np.ceil(positions) * step, weights], axis=1).astype(np.int32)


def lower(node: Node, context: Context) -> Iterator[Task]:
    x, y = readable(node.inputs[0]), node.output
    entries = []
    for axis, scale in zip((1, 2), node["scales"], strict=True):
        positions = _positions(node["coordinates"], x.shape[axis], y.shape[axis], scale, context.rounding)
        if (context.rounding, node["mode"], x.dtype) == ("tflite", "linear", "int8"):
            positions = _fixed_positions(node["coordinates"], x.shape[axis], y.shape[axis])
        entries.append(_entries(node, positions, x.shape[axis], math.prod(x.shape[axis + 1 :])))
    is_linear, ending = node["mode"] == "linear", result(node, context.rounding)
    operation = Resize(context.runtime.target, y.shape[1:], math.prod(x.shape[1:]), is_linear, stored(x), ending)
    yield Task(operation, x.shape[0], [x, np.concatenate(entries), y])
