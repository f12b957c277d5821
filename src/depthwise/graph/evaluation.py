"""Computes a node whose inputs are all constant, in NumPy. Operators that are missing here run on the device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from depthwise import dtypes, quant, reference
from depthwise.activation import IDENTITY
from depthwise.dtypes import HostArray
from depthwise.graph.form import Node
from depthwise.graph.operators import ON_CONSTANTS
from depthwise.graph.values import Value, along, broadcast_scales, check_quantization


def _divide(a: HostArray, b: HostArray) -> Any:
    """Integers are rounded towards zero."""
    return a / b if a.dtype.kind == "f" else np.abs(a) // np.abs(b) * np.sign(a) * np.sign(b)


def _slice(node: Node, x: HostArray) -> Any:
    return x[tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) if r else slice(0) for r in node["ranges"])]


def _pad(node: Node, x: HostArray) -> Any:
    pads = np.array(node["pads"]).reshape(-1, 2)
    kept = x[tuple(slice(max(0, -a), size - max(0, -b)) for size, (a, b) in zip(x.shape, pads, strict=True))]
    fill = {"constant_values": node["value"]} if node["mode"] == "constant" else {}
    return np.pad(kept, pads.clip(0), node["mode"], **fill) if x.ndim else x


def _scatter(node: Node, x: HostArray, updates: HostArray) -> Any:
    parts = x.reshape(node["parts"], -1).copy()
    parts[node["places"]] = updates.reshape(-1, parts.shape[1])
    return parts


def _numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *arrays: function(*arrays)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, x: function(x, axis=node["axes"])


# These only move values about, so they serve quantized constants too.
_MOVES: dict[str, Callable[..., Any]] = {
    "reshape": lambda node, x: x,
    "transpose": lambda node, x: x.transpose(node["axes"]),
    "slice": _slice,
}
_FROM_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: _numpy(getattr(np, name)) for name in (*ON_CONSTANTS, "add", "subtract", "multiply", "exp")},
    **{name: _numpy(getattr(np, name)) for name in ("maximum", "minimum", "power", "log")},
    **{name: _reduction(getattr(np, name)) for name in ("mean", "sum", "max", "min")},
    "erf": _numpy(reference.erf),
    "product": _reduction(np.prod),
    "divide": _numpy(_divide),
}
_OTHERS: dict[str, Any] = {
    "activation": lambda node, x: x,
    "cast": lambda node, x: x,
    "pad": _pad,
    "scatter": _scatter,
    "rearrange": lambda node, x: x.reshape(node["split"]).transpose(node["order"]),
    "concatenate": lambda node, *arrays: np.concatenate(arrays, node["axis"]),
    "gather": lambda node, x, indices: np.take(x, indices.astype(np.int64), node["axis"]),
    "expand": lambda node, x: np.broadcast_to(x, node.output.shape),
    "tile": lambda node, x: np.tile(x, node["repeats"]),
    "range": lambda node, start, stop, step: start.item() + np.arange(node.output.size) * step.item(),
}
_COPIES = ("pad", "concatenate", "gather", "expand", "tile", "rearrange", "scatter", "max", "min")
_FUNCTIONS = _MOVES | _FROM_NUMPY | _OTHERS


def _moved(node: Node, source: Value) -> Value | None:
    """None if a constant's scales cannot follow it."""
    output, quantization = node.output, source.quantization
    if quantization and quantization.axis is not None:
        axis = quantization.axis % source.rank
        if node.operator == "transpose":
            quantization = along(quantization, node["axes"].index(axis))
        elif node.operator == "slice" and output.rank == source.rank and output.size:
            taken = node["ranges"][axis]
            scales, zeros = ([each[i] for i in taken] for each in (quantization.scales, quantization.zero_points))
            quantization = type(quantization)(scales, zeros, axis)
        else:
            outer = np.prod(source.shape[: axis + 1])
            same = [
                i
                for i, size in enumerate(output.shape)
                if size == source.shape[axis] and np.prod(output.shape[: i + 1]) == outer
            ]
            if node.operator != "reshape" or not same:
                return None
            quantization = along(quantization, same[0])
    moved = Value.of(
        np.asarray(_MOVES[node.operator](node, source.array)).reshape(output.shape), output.name, quantization
    )
    moved.stored = source.stored and _moved(node, source.stored)
    return moved


def evaluate(node: Node, rounding: quant.Rounding) -> Value | None:
    output, source = node.output, node.inputs[0]
    if node.operator in _MOVES and (moved := _moved(node, source)):
        return moved
    if node.operator == "dequantize":
        stored = Value.of(source.array, source.name, node["stored_as"])
        return Value(output.name, "float32", output.shape, None, stored.real(), stored)
    if node.operator != "quantize" and node.operator not in _FUNCTIONS:
        return None
    # Values that are only picked or copied stay the integers that they are.
    sources = node.inputs[:1] if node.operator == "gather" else node.inputs
    has_one_scale = output.dtype in dtypes.QUANTIZED and output.quantization and output.quantization.axis is None
    is_copied = node.operator in _COPIES and has_one_scale and all(each.is_stored_as(output) for each in sources)
    is_raw = node.operator == "cast"
    arrays = [each.real() if each.quantization and not is_raw else each.array for each in node.inputs]
    with np.errstate(all="ignore"):
        result = arrays[0] if node.operator == "quantize" else np.asarray(_FUNCTIONS[node.operator](node, *arrays))
        if (activation := node.attributes.get("activation", IDENTITY)) != IDENTITY:
            result = np.asarray(reference.activate(result.astype(np.float64), activation))
        result = result.reshape(output.shape)
        if (node.operator == "quantize" or is_copied) and output.quantization:
            check_quantization(output.quantization, output.dtype, output.shape)
            scales, zeros = broadcast_scales(output.quantization, output.rank)
            stored_type = dtypes.parse(output.dtype, "its output")
            return Value.of(
                quant.quantized(result, scales, zeros, stored_type, rounding), output.name, output.quantization
            )
        if any(each.quantization for each in node.inputs) and not is_raw:
            return Value.of(result.astype(np.float32), output.name)
        if is_raw:
            return Value.of(result.astype(output.dtype), output.name, output.quantization)
        is_truth = result.dtype == bool and node.operator in ON_CONSTANTS
        return Value.of(result if is_truth or node.operator == "where" else result.astype(output.dtype), output.name)
