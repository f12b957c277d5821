"""GPU: a thread sums four filters for a few pixels, or a part of that sum when outputs are few."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import add

import numpy as np

from depthwise import dtypes
from depthwise.dtypes import DType, HostArray
from depthwise.ir import (
    Bool,
    Const,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    Type,
    all_of,
    broadcast,
    cast,
    ceil_div,
    dot,
    lane,
    minimum,
    multiply_add,
    pack,
    select,
    shuffle,
    within,
)
from depthwise.kernels.common.long_sums import carry
from depthwise.kernels.common.requantization import load_requantization, requantize
from depthwise.kernels.network import split_reduction
from depthwise.kernels.network.base import GPU_LANES
from depthwise.kernels.network.dense import Dense, DenseLayer, DenseWriter
from depthwise.problem.folding import Folded, Row
from depthwise.target import GpuTarget

_UNROLLED_TERMS = 4


@dataclass(frozen=True)
class GpuDense(Dense[GpuTarget]):
    tile: int  # pixels for a thread
    parts: int  # threads for each sum

    name = "dense"

    @staticmethod
    def chosen(target: GpuTarget, layer: DenseLayer, count: int) -> "GpuDense":
        items = count * layer.pixels * ceil_div(layer.filters, GPU_LANES)
        # Mali's threads have few registers.
        tiles = (4, 2) if target.advice else (8, 4, 2)
        tile = next((each for each in tiles if split_reduction.fills(target, items // each)), 1)
        steps = GpuDense(target, layer, 1, 1).steps
        return GpuDense(target, layer, tile, split_reduction.parts_for(target, items, steps) if tile == 1 else 1)

    @property
    def depth(self) -> int:
        """The channels in one load."""
        return 1 if self.layer.is_planar else math.gcd(GPU_LANES, self.layer.channels)

    @property
    def steps(self) -> int:
        return self.layer.channels // self.depth

    @property
    def uses_dots(self) -> bool:
        return bool(self.layer.scaling) and self.target.dot_products and self.depth == 4

    @property
    def vectors(self) -> int:
        return ceil_div(self.layer.filters, GPU_LANES)

    @property
    def weight_dtype(self) -> DType:
        return self.layer.weight_dtype if self.layer.scaling else self.layer.dtype

    @property
    def loop_turns(self) -> int:
        return self.layer.terms // self.depth // self.parts

    def work(self, count: int) -> int:
        return split_reduction.groups(
            self.target, ceil_div(count * self.layer.pixels, self.tile) * self.vectors, self.parts
        )

    def cycles(self, count: int) -> float:
        return 0

    def _arranged(self, w: HostArray) -> HostArray:
        """[term][filter], or for dot products [four terms][filter][term]."""
        padded = np.pad(w.reshape(self.layer.terms, -1), ((0, 0), (0, -self.layer.filters % GPU_LANES)))
        if self.uses_dots:
            padded = padded.reshape(-1, 4, padded.shape[1]).transpose(0, 2, 1)
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(padded, dtypes.NUMPY[self.weight_dtype])

    def arrange(self, w: HostArray, bias: HostArray) -> tuple[HostArray, HostArray]:
        return self._arranged(w), np.pad(bias, (0, -len(bias) % GPU_LANES))

    def arrange_folded(self, w: HostArray, folded: Folded) -> tuple[HostArray, HostArray]:
        assert self.layer.scaling
        return self._arranged(w), folded.table(self.rows_for_stored(folded, self.layer.scaling.input_zero))

    def build(self) -> Kernel:
        return _Writer(self).write()


class _Writer:
    def __init__(self, operation: GpuDense) -> None:
        self.operation, self.layer = operation, operation.layer
        self.k = DenseWriter(operation, operation.weight_dtype)

    def write(self) -> Kernel:
        k, operation, layer = self.k, self.operation, self.layer
        pixels = k.let("pixels", k.count * layer.pixels)
        self.threads = threads = split_reduction.SplitReduction(
            k, ceil_div(pixels, operation.tile) * operation.vectors, operation.parts
        )
        vector, tile = k.unflatten(threads.item, vector=operation.vectors)
        self.channel = k.let("first_filter", vector * GPU_LANES)
        own = [k.let(f"pixel{each}", tile * operation.tile + each) for each in range(operation.tile)]
        sums = [k.variable(f"acc_p{each}", Const(0, Type(k.accumulator, GPU_LANES))) for each in range(operation.tile)]
        self.highs = [k.variable(f"{each.name}_high", Const(0, each.type)) for each in sums if layer.carries]
        # Pixels beyond the last repeat it, so that their loads need no guard.
        self.accumulate(sums, [own[0], *(k.let("read", minimum(pixel, pixels - 1)) for pixel in own[1:])])
        totals = [threads.total(each, add) for each in sums]
        highs = [threads.total(each, add) for each in self.highs]
        bias = k.load("bias", k.bias, self.channel, GPU_LANES)
        parameters = load_requantization(k, layer, k.bias, self.channel, GPU_LANES, GPU_LANES)
        for place, (pixel, total) in enumerate(zip(own, totals, strict=True)):
            with k.when(all_of(threads.is_first, pixel < pixels)):
                total = k.let("sum", total + bias)
                if layer.skip_channels:
                    total = total + self.skipped(pixel)
                rows = parameters | {Row.BASE: parameters[Row.BASE] + highs[place]} if layer.carries else parameters
                self.store(
                    pixel,
                    requantize(k, layer, total, rows, k.bias, False, False) if layer.scaling else k.finish(total),
                )
        return k.kernel

    def pieces(self, channels: int) -> Iterator[tuple[int, int, Bool]]:
        """The thread's filters in aligned accesses to a tensor with so many channels."""
        lanes = math.gcd(GPU_LANES, channels)
        for first in range(0, GPU_LANES, lanes):
            is_whole = GPU_LANES * (self.operation.vectors - 1) + first < channels
            yield first, lanes, is_whole or self.channel + first < channels

    def skipped(self, pixel: Int) -> Expr:
        k, channels = self.k, self.layer.skip_channels
        parts = [
            k.let(
                "skipped",
                cast(k.load("skip", k.skip, pixel * channels + self.channel + first, lanes, guard), "float32"),
            )
            for first, lanes, guard in self.pieces(channels)
        ]
        return pack([lane(part, each) for part in parts for each in range(part.type.lanes)])

    def store(self, pixel: Int, result: Expr) -> None:
        k, filters = self.k, self.layer.filters
        result = k.let("result", result)
        for first, lanes, guard in self.pieces(filters):
            k.store(k.y, pixel * filters + self.channel + first, shuffle(result, range(first, first + lanes)), guard)

    @contextmanager
    def each_tap(self, pixels: list[Int]) -> Iterator[tuple[Int, list[tuple[Int, Bool]]]]:
        """A tap, and for each pixel where its input lies and whether that is in the image."""
        k, layer, rows, cols = self.k, self.layer, self.layer.rows, self.layer.cols
        height, width, pitch = rows.nominal_size, cols.nominal_size, 1 if layer.is_planar else layer.channels
        places = [k.unflatten(pixel, ox=cols.nominal_outputs, oy=rows.nominal_outputs) for pixel in pixels]
        with k.loop("ky", 0, rows.taps) as ky, k.loop("kx", 0, cols.taps) as kx:
            found = []
            for ox, oy, image in places:
                iy = k.let("iy", oy * rows.stride - rows.pad + ky * rows.dilation)
                ix = k.let("ix", ox * cols.stride - cols.pad + kx * cols.dilation)
                start = k.let("start", image * (height * width * layer.channels) + (iy * width + ix) * pitch)
                found.append((start, k.let_condition("is_inside", all_of(within(iy, height), within(ix, width)))))
            yield ky * cols.taps + kx, found

    def accumulate(self, sums: list[Name], pixels: list[Int]) -> None:
        k, operation, layer = self.k, self.operation, self.layer
        with self.each_tap(pixels) as (tap, places):
            if operation.parts == 1 and layer.channels <= _UNROLLED_TERMS:
                for step in range(operation.steps):
                    self.step(sums, places, tap, step)
            else:
                with k.loop("step", self.threads.part, operation.steps, operation.parts) as each:
                    self.step(sums, places, tap, each)

    def step(self, sums: list[Name], places: list[tuple[Int, Bool]], tap: Int, step: Int) -> None:
        k, operation, layer, depth = self.k, self.operation, self.layer, self.operation.depth
        row = operation.vectors * GPU_LANES
        w = k.offset(
            "w_step",
            k.w,
            (tap * operation.steps + step) * (depth * row) + self.channel * (4 if operation.uses_dots else 1),
        )
        if operation.uses_dots:
            weights = self.dot_weights(w)
        else:
            weights = [
                k.let("weight", cast(k.load("weight", w, i * row, GPU_LANES), k.accumulator)) for i in range(depth)
            ]
        plane = layer.rows.nominal_size * layer.cols.nominal_size if layer.is_planar else depth
        for total, (start, is_inside) in zip(sums, places, strict=True):
            value = k.load("in", k.x, start + step * plane, depth, is_inside)
            if layer.scaling and layer.scaling.input_zero:
                value = k.let("in", select(is_inside, value, Const(layer.scaling.input_zero, value.type)))
            if operation.uses_dots:
                k.assign(total, pack([dot(value, weight, lane(total, i)) for i, weight in enumerate(weights)]))
                continue
            value = k.let("in", cast(value, k.accumulator))
            for index, weight in enumerate(weights):
                k.assign(total, multiply_add(broadcast(lane(value, index), GPU_LANES), weight, total))
        if layer.carries:
            for high, low in zip(self.highs, sums, strict=True):
                carry(k, high, low)

    def dot_weights(self, w: Pointer) -> list[Expr]:
        """Each filter's four."""
        lanes = 16 // dtypes.ITEMSIZE[self.operation.weight_dtype]
        loaded = [self.k.load("weights", w, first, lanes) for first in range(0, 16, lanes)]
        return [
            self.k.let("four", shuffle(each, range(first, first + 4)))
            for each in loaded
            for first in range(0, lanes, 4)
        ]
