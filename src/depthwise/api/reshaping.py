"""Weights as the matrix that the im2col route multiplies."""

import math
from dataclasses import replace
from typing import Any

from depthwise import arrays
from depthwise.arrays import Tensor
from depthwise.arrays.tensor import dense_strides
from depthwise.dtypes import FLOATS
from depthwise.engine import copies
from depthwise.engine.placement import check_place
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.problem import arguments, weight_forms
from depthwise.problem.weight_forms import Reading
from depthwise.runtimes import DeviceRuntime


def reshape_weights(w: Any, bias: Any = None, *, layout: str = "NHWC", weight_layout: str | None = None) -> Any:
    """Return one row for each output channel: its taps, row by row, and then its bias if one is given.

    The result is (C·M, KH·KW) or (C·M, KH·KW + 1), the same kind of array as `w`, and made where `w` lives.
    `layout` and `weight_layout` are those of `conv1d`, `conv2d` or `conv3d`. With no bias to settle it, four axes
    that begin with a 1 are read as TFLite's. Only a float bias can be appended.
    """
    settings = arguments.parse_settings(arguments.rank_of(layout), 1, 0, 1, False, layout, weight_layout, None, None)
    weights = arrays.inspect(w, "w", "float64")
    biases = None if bias is None else arrays.inspect(bias, "bias", weights.dtype)
    reading = _read(settings, weights, biases)
    filters, taps = reading.multiplier, math.prod(reading.taps)
    if biases:
        _check_bias(biases, weights, filters)
    result = weights.kind.empty(weights, (filters, taps + bool(biases)), weights.dtype)
    stream, (row, size) = weights.stream, result.strides

    # Forms with a multiplier of their own keep it as an axis, since its stride need not follow from the channels'.
    copied = weights.shape[reading.form.index("M")] if "M" in reading.form else 1
    shape, named = (filters // copied, copied, *reading.taps), dict(zip(reading.form, weights.strides, strict=True))
    weights.kind.acquire(weights, stream)
    source = weights.viewed(shape, tuple(named.get(axis, 0) for axis in f"CM{settings.spatial_names}"))
    copies.copy(source, result.viewed(shape, (row * copied, row, *dense_strides(reading.taps, size))), stream)
    if biases:
        biases.kind.acquire(biases, stream)
        source = biases
        if biases.host is not None and isinstance(weights.runtime, DeviceRuntime):
            source = copies.upload(biases, weights.runtime, stream)
        last = replace(result, address=weights.runtime.advance(result.address, taps * size))
        copies.copy(source, last.viewed((filters,), (row,)), stream)
        biases.kind.release(biases, stream, was_written=False)
    weights.kind.release(weights, stream, was_written=False)
    return weights.kind.deliver(result, weights)


def _read(settings: arguments.Settings, weights: Tensor, biases: Tensor | None) -> Reading:
    """Read the weights as if for one input channel, so that the multiplier counts the filters."""
    readings = [
        Reading(weight_forms.taps_of(sizes), sizes["C"] * sizes.get("M", 1), form)
        for form, sizes in weight_forms.shaped(weights.shape, settings.rank, settings.layout, settings.weight_form)
    ]
    if not readings:
        forms = " or ".join(weight_forms.forms(settings.rank, settings.layout, settings.weight_form))
        raise ArgumentError(f"w has shape {weights.shape}; it must be non-empty, with the axes {forms}")
    return next((each for each in readings if biases and each.multiplier == math.prod(biases.shape)), readings[0])


def _check_bias(biases: Tensor, weights: Tensor, filters: int) -> None:
    if weights.dtype not in FLOATS:
        raise ArgumentTypeError(f"w has type {weights.dtype}, whose bias is int32 and stays apart; omit bias")
    if biases.dtype != weights.dtype:
        raise ArgumentTypeError(f"bias has type {biases.dtype} and w has {weights.dtype}; convert one to the other's")
    arguments.check_bias_shape(biases.shape, filters)
    check_place("bias", biases, weights.runtime)
