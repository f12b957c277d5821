"""Transposes, slices, pads and joins: copies between strided views, through a table if 8-bit values change."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from depthwise.ir import (
    Bool,
    Expr,
    Int,
    Kernel,
    Pointer,
    Scalar,
    all_of,
    broadcast,
    cast,
    ceil_div,
    lane,
    maximum,
    minimum,
    pack,
    select,
    within,
)
from depthwise.kernels.network.base import Mapped, Opener, Writer, offset_of, open_strides
from depthwise.target import CpuTarget

_BITS: dict[int, Scalar] = {1: "uint8", 2: "int16", 4: "int32"}


class Margin(NamedTuple):
    """Along one axis, the source has `size` elements, the first at index `before` of the destination."""

    before: int
    size: int


@dataclass(frozen=True)
class Move(Mapped):
    """A kernel of (source, destination, table). The table has what constant margins hold, then any 256 results."""

    itemsize: int
    reads: tuple[int, ...]  # strides in the source
    writes: tuple[int, ...]  # in the destination, the last 1
    # A number of elements that divides the offsets at which both views begin.
    start_alignment: int
    margins: tuple[Margin | None, ...] = ()
    mode: str = "constant"
    has_table: bool = False

    name = "move"

    @property
    def last_margin(self) -> Margin | None:
        return self.margins[-1] if self.margins else None

    @property
    def alignment(self) -> int:
        if self.reads[-1] != 1 or (self.last_margin and self.mode != "constant"):
            return 1
        steps = (*self.reads[:-1], *self.writes[:-1], *(self.last_margin or ()))
        return math.gcd(self.shape[-1], self.start_alignment, *steps)

    @property
    def cpu_lanes(self) -> int:
        assert isinstance(self.target, CpuTarget)
        if self.last_margin:  # no vector may straddle the margin's edge
            return math.gcd(16, *self.last_margin) if self.mode == "constant" else 1
        return 4 if self.has_table or self.reads[-1] not in (0, 1) else 2 * self.target.vector_bytes // self.itemsize

    def cycles(self, count: int) -> float:
        is_scalar = self.has_table or self.reads[-1] != 1
        return super().cycles(count) * (3 if is_scalar else self.itemsize / 4)

    def opened(self, argument: Opener) -> Self:
        reads, writes = (open_strides(each, argument) for each in (self.reads, self.writes))
        margins = tuple(each and Margin(*map(argument, each)) for each in self.margins)
        return self.with_open_shape(argument, reads=reads, writes=writes, margins=margins, start_alignment=1)

    def build(self) -> Kernel:
        k = Writer(self)
        bits = _BITS[self.itemsize]
        source, destination = k.pointer("source", bits), k.pointer("destination", bits, writable=True)
        table = k.pointer("table", bits)
        for place, lanes in self.each_vector(k):
            found, is_inside = self.locate(k, place)
            value = self.read(k, source, k.let("start", offset_of(found, self.reads)), lanes, is_inside)
            if self.has_table:
                indices = k.let("entry", cast(value, "int32") + 1)
                value = pack([k.load("found", table, lane(indices, each)) for each in range(lanes)])
            if is_inside is not True:
                value = select(is_inside, value, broadcast(k.load("fill", table, 0), lanes))
            k.store(destination, offset_of(place, self.writes), value)
        return k.kernel

    def read(self, k: Writer, source: Pointer, start: Int, lanes: int, guard: Bool) -> Expr:
        if self.reads[-1] == 1:
            return k.load("value", source, start, lanes, guard)
        if self.reads[-1] == 0:
            return broadcast(k.load("value", source, start, 1, guard), lanes)
        return pack([k.load("value", source, start + each * self.reads[-1], 1, guard) for each in range(lanes)])

    def locate(self, k: Writer, place: list[Int]) -> tuple[list[Int], Bool]:
        found, conditions = list(place), []
        for axis, margin in enumerate(self.margins):
            if margin is None:
                continue
            index, last = k.let("inner", place[axis] - margin.before), margin.size - 1
            if self.mode == "constant":
                conditions.append(within(index, margin.size))
            elif self.mode == "edge":
                index = minimum(maximum(index, 0), last)
            elif self.mode == "wrap":
                index = (index + ceil_div(margin.before, margin.size) * margin.size) % margin.size
            else:
                repeats = self.mode == "symmetric"
                index = k.let("mirrored", maximum(index, 0 - index - repeats))
                index = minimum(index, 2 * last + repeats - index)
            found[axis] = index
        return found, k.let_condition("is_inside", all_of(*conditions))


@dataclass(frozen=True)
class Gather(Mapped):
    """A kernel of (source, destination, table), of shape (indices, run). The table has where each run begins."""

    itemsize: int
    step: int  # in the source, along the outermost axis

    name = "gather"

    def opened(self, argument: Opener) -> Self:
        return self.with_open_shape(argument, step=argument(self.step))

    def build(self) -> Kernel:
        k = Writer(self)
        bits = _BITS[self.itemsize]
        source, destination = k.pointer("source", bits), k.pointer("destination", bits, writable=True)
        table = k.pointer("table", "int32")
        for (outer, index, column), lanes in self.each_vector(k):
            value = k.load("value", source, outer * self.step + k.load("start", table, index) + column, lanes)
            k.store(destination, (outer * self.shape[0] + index) * self.shape[1] + column, value)
        return k.kernel
