"""A layer with data to run it on, and the result that it must give."""

import math
import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

import depthwise as dw
from depthwise import dtypes, reference
from depthwise.arrays.host import aligned_empty
from depthwise.bench import quantization
from depthwise.bench.layer import Layer, Padding
from depthwise.bench.settings import Settings
from depthwise.dtypes import HostArray
from depthwise.problem.layer import Layout

_PRODUCTS_PER_THREAD = 2_000_000
_MALLOC_HEADER = 16
# On x86 the peers scale 8-bit sums in float32. Elsewhere they may round in fixed point, and be one step away.
_PEERS_STEPS = 0 if platform.machine().lower() in ("x86_64", "amd64") else 1


@dataclass(frozen=True, eq=False)
class Workload:
    """Only the batch's first and last images, the probes, are checked: the reference is slow."""

    layer: Layer
    settings: Settings
    probes: HostArray  # (1 or 2, H, W, C)
    weights: HostArray  # (KH, KW, C·M)
    bias: HostArray | None
    # How this differs from the layer that was asked for, when it was reshaped to suit a peer.
    changes: tuple[str, ...] = ()
    quant: dw.Quant | None = None

    @classmethod
    def of(cls, layer: Layer, settings: Settings) -> "Workload":
        random = np.random.default_rng(0)
        dtype = dtypes.NUMPY[settings.dtype]
        shape = (min(settings.batch, 2), *layer.size, layer.channels)
        if settings.dtype in dtypes.QUANTIZED:
            stored = random.integers(*dtypes.limits(settings.dtype), shape, dtype, endpoint=True)
            weights, bias, quant = quantization.stored_parameters(layer, settings.dtype, random)
            return cls(layer, settings, stored, np.ascontiguousarray(weights), bias, quant=quant)
        probes = random.standard_normal(shape, np.float32)
        weights, bias = quantization.real_parameters(layer, random)
        bias = None if bias is None else bias.astype(dtype)
        return cls(layer, settings, probes.astype(dtype), weights.astype(dtype, order="C"), bias)

    @property
    def bytes_moved(self) -> int:
        """Every input, weight and output, once."""
        parameters = self.weights.nbytes + (0 if self.bias is None else self.bias.nbytes)
        return self.settings.batch * self.layer.elements_per_image * self.probes.itemsize + parameters

    @property
    def blank(self) -> float:
        """What an output is filled with beforehand, so that any part left unwritten shows."""
        return 77 if self.quant else math.nan

    @property
    def probe_places(self) -> list[int]:
        return sorted({0, self.settings.batch - 1})

    @property
    def channels_first_weights(self) -> HostArray:
        """(C·M, 1, KH, KW)."""
        return np.moveaxis(self.weights, -1, 0)[:, None].copy()

    def probes_in(self, layout: Layout) -> HostArray:
        return np.moveaxis(self.probes, -1, 1).copy() if layout == "NCHW" else self.probes

    def images(self, layout: Layout) -> HostArray:
        """A new batch, with at least four axes: the first probe, repeated, and then the last."""
        return repeated(self.probes_in(layout), self.settings)

    def own_shape(self) -> tuple[int, ...]:
        """The shape of the input to `plan`, which has no row axis in a 1-D layer."""
        layer, batch = self.layer, self.settings.batch
        size = layer.size[1:] if layer.is_1d else layer.size
        return (batch, *size, layer.channels) if self.settings.layout == "NHWC" else (batch, layer.channels, *size)

    def plan(self, x: Any) -> dw.Plan:
        layer, channels_last = self.layer, self.settings.layout == "NHWC"
        weights = self.weights if channels_last else self.channels_first_weights[:, 0]
        if layer.is_1d:
            weights = weights[0] if channels_last else weights[:, 0]
        how: dict[str, Any] = {"device": self.settings.device, "dtype": self.settings.dtype, "quant": self.quant}
        return dw.plan(x, weights, self.bias, activation=layer.activation, **how, **self.options)

    @property
    def options(self) -> dict[str, Any]:
        """The geometry and layout, as the functions for this layer's number of axes take them."""
        if not self.layer.is_1d:
            return {
                **self.layer.geometry,
                "layout": self.settings.layout.replace("H", "DH" if self.layer.is_3d else "H"),
            }
        geometry = {argument: pair[1] for argument, pair in self.layer.geometry.items()}
        return {**geometry, "layout": "NLC" if self.settings.layout == "NHWC" else "NCL"}

    def error_ratio(self, outputs: HostArray) -> float:
        """Score our outputs for the probes: a right result scores at most 1. In 8 bits it must be exact."""
        if self.quant:
            steps = self._steps_away(as_nhwc(outputs, self.settings.layout), self.quant.rounding)
            return steps + 1 if steps else 0.0
        expected = reference.activate(self._sums, self.layer.activation)
        # Rounding errors have the scale of the sums, which a clamp hides; they grow as the root of the taps.
        hidden = _scale(self._sums) / _scale(expected)
        taps = math.ceil(self.layer.taps * max(1.0, hidden) ** 2)
        return reference.error_ratio(as_nhwc(outputs, self.settings.layout), expected, self.settings.dtype, taps)

    def roughly_matches(self, outputs: HostArray, layout: Layout) -> bool:
        """Whether a peer computed this layer. Peers may sum in 16 bits or TF32, or round twice."""
        if self.quant:
            return self._steps_away(as_nhwc(outputs, layout), "onnx") <= _PEERS_STEPS
        expected = reference.activate(self._sums, self.layer.activation)
        tolerance = _scale(self._sums) * (0.05 if self.probes.itemsize == 2 else 0.002)
        got = as_nhwc(outputs, layout).astype(np.float64)
        return got.shape == expected.shape and np.allclose(got, expected, rtol=0, atol=tolerance, equal_nan=True)

    def with_padding_among(self, *paddings: Padding) -> "Workload":
        """The same work for a peer that knows only some paddings, at no cost to that peer."""
        layer, unpadded = self.layer, ((0, 0),) * len(self.layer.size)
        if layer.padding in (*paddings, unpadded):
            return self
        for padding in paddings:
            if layer.output_size_with(padding) == layer.output_size:
                change = f"padding {padding}, which gives as many outputs"
                return replace(self, layer=replace(layer, padding=padding), changes=(*self.changes, change))
        zero = self.quant.input[1] if self.quant else 0
        probes = np.pad(self.probes, [(0, 0), *layer.padding, (0, 0)], constant_values=zero)
        layer = replace(layer, size=probes.shape[1:-1], padding=unpadded)
        return replace(self, layer=layer, probes=probes, changes=(*self.changes, "input padded beforehand"))

    def as_column(self) -> "Workload":
        """A 1-D layer as one column rather than one row. Its data lie the same in memory."""
        row = self.layer
        column = replace(
            row,
            size=row.size[::-1],
            filter=row.filter[::-1],
            stride=row.stride[::-1],
            dilation=row.dilation[::-1],
            padding=row.padding[::-1],
            weights=None,
            quant=None,
        )
        probes, weights = self.probes.swapaxes(1, 2).copy(), self.weights.swapaxes(0, 1).copy()
        changes = (*self.changes, "run as one column")
        return replace(self, layer=column, probes=probes, weights=weights, changes=changes)

    def _steps_away(self, outputs: HostArray, rounding: str) -> float:
        """The greatest difference between 8-bit outputs and the reference's."""

        def part(inputs: slice, filters: slice) -> HostArray:
            assert self.quant
            x, w = self.probes[..., inputs], self.weights[..., filters]
            bias = None if self.bias is None else self.bias[filters]
            quant = quantization.for_channels(self.quant, filters, rounding)
            return reference.quantized_conv2d(x, w, bias, quant, activation=layer.activation, **layer.geometry)

        layer = self.layer
        if rounding not in self._rounded:
            self._rounded[rounding] = by_channels(layer, part)
        expected = self._rounded[rounding]
        return float(np.abs(outputs.astype(int) - expected).max()) if outputs.shape == expected.shape else math.inf

    @cached_property
    def _rounded(self) -> dict[str, HostArray]:
        """The reference's 8-bit outputs, for each rounding that has been asked for."""
        return {}

    @cached_property
    def _sums(self) -> HostArray:
        def sums(inputs: slice, outputs: slice) -> HostArray:
            bias = None if self.bias is None else self.bias[outputs]
            return reference.conv2d(self.probes[..., inputs], self.weights[..., outputs], bias, **self.layer.geometry)

        return by_channels(self.layer, sums)


def as_nhwc(outputs: HostArray, layout: Layout) -> HostArray:
    channels_last = outputs if layout == "NHWC" else np.moveaxis(outputs, 1, -1)
    return channels_last if channels_last.ndim > 3 else channels_last[:, None]


def repeated(probes: HostArray, settings: Settings) -> HostArray:
    # LiteRT and PyTorch keep their tensors on cache lines, so every contender gets that by default.
    shape, skipped = (settings.batch, *probes.shape[1:]), settings.unaligned * _MALLOC_HEADER // probes.itemsize
    images = aligned_empty((skipped + math.prod(shape),), probes.dtype)[0][skipped:].reshape(shape)
    images[:-1], images[-1] = probes[0], probes[-1]
    return images


def by_channels(layer: Layer, compute: Callable[[slice, slice], HostArray]) -> HostArray:
    """Join the reference's results for runs of input channels and their output channels, made on all cores."""
    parts = min(os.cpu_count() or 1, math.ceil(layer.products_per_image / _PRODUCTS_PER_THREAD) or 1)
    step, m = math.ceil(layer.channels / parts), layer.multiplier
    starts = range(0, layer.channels, step)
    with ThreadPoolExecutor(len(starts)) as pool:
        results = pool.map(lambda c: compute(slice(c, c + step), slice(c * m, (c + step) * m)), starts)
        return np.concatenate(list(results), axis=-1)


def _scale(values: HostArray) -> float:
    return float(np.abs(values).max(initial=1.0, where=np.isfinite(values)))
