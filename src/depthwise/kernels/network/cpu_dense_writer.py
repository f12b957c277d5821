"""Writes the kernel of `cpu_dense`."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

from depthwise.ir import (
    WORK_BEGIN,
    WORK_END,
    Const,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    Type,
    as_expr,
    bitcast,
    broadcast,
    cast,
    ceil_div,
    differs,
    dot,
    maximum,
    minimum,
    multiply_add,
    resize,
    select,
    within,
)
from depthwise.kernels.common.long_sums import carry
from depthwise.kernels.common.requantization import load_requantization
from depthwise.kernels.cpu.neon_requantization import requantize_vector
from depthwise.kernels.cpu.packing import concatenated
from depthwise.kernels.network.dense import DenseWriter
from depthwise.problem.folding import Row

if TYPE_CHECKING:
    from depthwise.kernels.network.cpu_dense import CpuDense

# Steps in one turn of the innermost loop, and the most that need no loop.
_UNROLL, _STRAIGHT = 4, 9


class CpuDenseWriter:
    def __init__(self, operation: "CpuDense") -> None:
        self.operation, self.layer = operation, operation.layer
        self.k = DenseWriter(operation, operation.weight_dtype)

    def write(self) -> Kernel:
        k, operation, layer = self.k, self.operation, self.layer
        size = operation.block * operation.tile
        line = k.count if layer.is_pointwise else layer.cols.nominal_outputs
        if operation.is_staged:
            staged = k.allocate("staged", operation.staged_dtype, operation.runs * operation.staged_row, "scratch")
            staged_block = k.variable("staged_block", Const(-1, k.index))
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            panel, block = k.unflatten(item, panel=operation.panels)
            turn, row = (block, 0) if layer.is_pointwise else k.unflatten(block, turn=ceil_div(line, size))
            # A last block, and a last tile, that would be short begin earlier and repeat some pixels.
            first = k.let("first", minimum(turn * size, line - operation.tile))
            count = k.let("pixels", minimum(line - first, size))
            if operation.is_staged:
                with k.when(differs(staged_block, block)):
                    self.stage(staged, row, first, count)
                    k.assign(staged_block, as_expr(block, k.index))
            x = staged if operation.is_staged else k.offset("x_block", k.x, first * layer.channels)
            start = k.let("first_pixel", row * line + first)
            for channel, filters, skipped in self.kinds_of_panel(panel):
                with k.loop("tile", 0, count, operation.tile) as tile:
                    ox = k.let("ox", minimum(tile, count - operation.tile))
                    x_tile = k.offset("x_tile", x, ox * (layer.cols.stride * operation.pixel))
                    self.tile(x_tile, start + ox, channel, filters, skipped)
        return k.kernel

    def kinds_of_panel(self, panel: Int) -> Iterator[tuple[Int, int, int]]:
        """A panel's first filter, its filters, and how many of those have a skip connection."""
        lanes, layer = self.operation.lanes, self.layer
        kinds: dict[tuple[int, int], list[int]] = {}
        for index in range(self.operation.panels):
            counts = (max(0, min(lanes, each - index * lanes)) for each in (layer.filters, layer.skip_channels))
            kinds.setdefault((next(counts), next(counts)), []).append(index)
        for (filters, skipped), indices in kinds.items():
            with self.k.when(len(kinds) == 1 or within(panel - indices[0], len(indices))):
                yield self.k.let("first_filter", (panel if len(indices) > 1 else indices[0]) * lanes), filters, skipped

    def stage(self, staged: Pointer, row: Int, first: Int, count: Int) -> None:
        k, operation, layer = self.k, self.operation, self.layer
        rows, cols, pixel = layer.rows, layer.cols, operation.pixel
        if layer.is_pointwise:
            self.copy(staged, k.offset("x_block", k.x, first * pixel), count * pixel)
            return
        (oy, image), planes = k.unflatten(row, oy=rows.nominal_outputs), layer.channels // pixel
        left = k.let("left", first * cols.stride - cols.pad)
        reach = k.let("reach", (count - 1) * cols.stride + cols.span)
        low = k.let("first_inside", minimum(maximum(0 - left, 0), reach))
        high = k.let("stop_inside", maximum(minimum(cols.nominal_size - left, reach), low))
        with k.loop("run", 0, operation.runs) as run:
            plane, ky = k.unflatten(run, plane=planes)
            iy = k.let("iy", oy * rows.stride - rows.pad + ky * rows.dilation)
            stop = k.let("stop", select(within(iy, rows.nominal_size), as_expr(high, k.index), low))
            to = k.offset("staged_row", staged, run * operation.staged_row)
            corner = ((image * planes + plane) * rows.nominal_size + iy) * cols.nominal_size + left + low
            self.fill(to, 0, low * pixel)
            self.copy(k.offset("inside", to, low * pixel), k.offset("x_row", k.x, corner * pixel), (stop - low) * pixel)
            self.fill(to, stop * pixel, reach * pixel)

    def fill(self, to: Pointer, start: Int, stop: Int) -> None:
        """It may overrun."""
        k, operation = self.k, self.operation
        padding = self.layer.scaling.input_zero + operation.shift if self.layer.scaling else 0
        lanes = operation.target.vector_bytes // Type(to.scalar).itemsize
        with k.loop("filled", start, stop, lanes) as index:
            k.store(to, index, Const(padding, Type(to.scalar, lanes)))

    def copy(self, to: Pointer, source: Pointer, count: Int) -> None:
        k, operation = self.k, self.operation
        lanes, count = 2 * operation.target.vector_bytes // Type(to.scalar).itemsize, k.let("elements", as_expr(count))

        def move(index: Int, lanes: int) -> None:
            value = cast(k.load("raw", source, index, lanes), to.scalar)
            k.store(to, index, value + operation.shift if operation.shift else value)

        with k.when(count >= lanes):
            with k.loop("copied", 0, count - lanes, lanes) as index:
                move(index, lanes)
            move(count - lanes, lanes)
        with k.otherwise(), k.loop("copied", 0, count) as index:
            move(index, 1)

    def tile(self, x: Pointer, pixel: Int, channel: Int, filters: int, skipped: int) -> None:
        k, operation, layer, native = self.k, self.operation, self.layer, self.operation.native
        vectors = operation.vectors if filters == operation.lanes else operation.tail_vectors
        starts = [k.load("bias", k.bias, channel + each * native, native) for each in range(vectors)]
        sums = [[k.variable(f"acc_p{p}_v{v}", start) for v, start in enumerate(starts)] for p in range(operation.tile)]
        steps = operation.runs * operation.segments * operation.groups
        zero = Const(0, Type("int32", native))
        highs = [[k.variable(f"{total.name}_high", zero) for total in own if layer.carries] for own in sums]
        self.accumulate(sums, highs, x, k.offset("w_panel", k.w, channel * (steps * operation.depth)))
        y = k.offset("y_tile", k.y, pixel * layer.filters + channel)
        if layer.scaling:
            parameters = load_requantization(k, layer, k.bias, channel, vectors * native, vectors * native)
            for place, own in enumerate(sums):
                rows = (
                    parameters | {Row.BASE: parameters[Row.BASE] + concatenated(highs[place])}
                    if layer.carries
                    else parameters
                )
                joined = k.let("sums", concatenated(own))
                result = requantize_vector(k, operation.target, layer, joined, rows, k.bias, operation.is_shifted)
                k.store(y, place * layer.filters, resize(result, filters))
            return
        skip = k.offset("skip_tile", k.skip, pixel * layer.skip_channels + channel) if skipped else None
        for place, own in enumerate(sums):
            for first, total in zip(range(0, filters, native), own, strict=True):
                value: Expr = total
                if skip and skipped > first:
                    added = k.load("skipped", skip, place * layer.skip_channels + first, min(native, skipped - first))
                    value = total + cast(k.let("skipped", resize(added, native)), "float32")
                k.store(y, place * layer.filters + first, resize(k.finish(value), min(native, filters - first)))

    def accumulate(self, sums: list[list[Name]], highs: list[list[Name]], x: Pointer, w: Pointer) -> None:
        k, operation, groups, depth = self.k, self.operation, self.operation.groups, self.operation.depth
        size = len(sums[0]) * operation.native * depth
        with k.loop("run", 0, operation.runs) as run, k.loop("segment", 0, operation.segments) as segment:
            x = k.offset(
                "x_run", x, run * operation.staged_row + segment * (self.layer.cols.dilation * operation.pixel)
            )
            w = k.offset("w_run", w, (run * operation.segments + segment) * (groups * size))
            looped = 0 if groups <= _STRAIGHT else groups - groups % _UNROLL
            if looped:
                with k.loop("group", 0, looped, _UNROLL) as group:
                    x_turn, w_turn = k.offset("x_turn", x, group * depth), k.offset("w_turn", w, group * size)
                    for each in range(_UNROLL):
                        self.step(sums, x_turn, w_turn, each)
                    self.carry(sums, highs)
            for each in range(looped, groups):
                self.step(sums, x, w, each)
            self.carry(sums, highs)

    def carry(self, sums: list[list[Name]], highs: list[list[Name]]) -> None:
        if self.layer.carries:
            for high, low in zip(chain(*highs), chain(*sums), strict=True):
                carry(self.k, high, low)

    def step(self, sums: list[list[Name]], x: Pointer, w: Pointer, group: int) -> None:
        k, operation, depth = self.k, self.operation, self.operation.depth
        lanes, vectors = operation.native * depth, len(sums[0])
        weights = [k.load(f"w_v{each}", w, (group * vectors + each) * lanes, lanes) for each in range(vectors)]
        for place, own in enumerate(sums):
            value = k.load(f"in_p{place}", x, place * self.layer.cols.stride * operation.pixel + group * depth, depth)
            spread = broadcast(bitcast(value, "int32") if depth > 1 else value, operation.native)
            value = k.let(f"in_p{place}", bitcast(spread, x.scalar) if depth > 1 else spread)
            for total, weight in zip(own, weights, strict=True):
                k.assign(total, dot(value, weight, total) if self.layer.scaling else multiply_add(value, weight, total))
