"""Kernels that walk along the middle axis of (count, length, width): reductions, arg max and softmax."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from depthwise.dtypes import DType
from depthwise.ir import (
    WORK_BEGIN,
    WORK_END,
    Bool,
    Const,
    Expr,
    Int,
    Kernel,
    Pointer,
    Type,
    as_expr,
    bitcast,
    broadcast,
    cast,
    ceil_div,
    iota,
    is_nan,
    lane,
    maximum,
    minimum,
    pack,
    select,
    shuffle,
)
from depthwise.kernels.common.elementary import Decay, log_one_plus, precision
from depthwise.kernels.common.long_sums import LongSum
from depthwise.kernels.common.requantization import nearest
from depthwise.kernels.network import split_reduction
from depthwise.kernels.network.base import GPU_LANES, Opener, Operation, Writer, cpu_vectors
from depthwise.kernels.network.storage import Result, Stored
from depthwise.kernels.network.totals import Total, greater
from depthwise.problem.folding import LOW_BITS
from depthwise.target import CpuTarget, GpuTarget, Target

Combine: TypeAlias = Callable[[Expr, Expr], Expr]
# From values and their indices along the line to what is combined.
Term: TypeAlias = Callable[[Expr, Expr], Expr]
_CPU_COLUMNS = 32
_ELEMENTS_PER_ITEM = 1024
_INDEX_BITS = 20
_SHORTEST_RUN = 128
# The terms in a run, where the length is an argument.
_OPEN_RUN = 256
# A length that is an argument fills at least one vector along the line.
_SHORTEST_OPEN = 16


@dataclass(frozen=True)
class Line:
    """The elements of `lanes` adjacent columns. With just one column, a CPU's vectors run along it instead."""

    k: Writer
    operation: "Lines"
    source: Pointer
    outer: Int
    column: Int
    lanes: int
    threads: split_reduction.SplitReduction | None = None

    @property
    def guard(self) -> Bool:
        """For storing the line's result."""
        return self.threads.is_first if self.threads else True

    @property
    def result_index(self) -> Int:
        return self.outer * self.operation.width + self.column

    def index(self, place: Int) -> Int:
        return (self.outer * self.operation.length + place) * self.operation.width + self.column

    def load(self, place: Int, lanes: int) -> Expr:
        return self.operation.x.widened(self.k, self.k.load("element", self.source, self.index(place), lanes))

    @property
    def along(self) -> int:
        """The lanes of a vector that runs along the line."""
        target, length = self.operation.target, self.operation.length
        if not isinstance(target, CpuTarget) or self.operation.width > 1:
            return 1
        lanes = target.vector_bytes // 4
        return min(lanes, 1 << length.bit_length() - 1) if isinstance(length, int) else lanes

    def places(self) -> Iterator[tuple[Int, int]]:
        if self.along > 1:
            yield from cpu_vectors(self.k, self.operation.length, self.along)
            return
        first, step = (self.threads.part, self.threads.parts) if self.threads else (0, 1)
        with self.k.loop("place", first, self.operation.length, step) as place:
            yield place, self.lanes

    def fold(self, initial: Const, term: Term, combine: Combine, is_idempotent: bool = False) -> Expr:
        k, length, along = self.k, self.operation.length, self.along

        def take(place: Int, lanes: int) -> Expr:
            index = broadcast(cast(as_expr(place), "int32"), lanes)
            return k.let("term", term(self.load(place, lanes), index + iota(lanes) if along > 1 else index))

        lanes, left_over = max(along, self.lanes), length % along
        first, step = (self.threads.part, self.threads.parts) if self.threads else (0, along)
        start, stop = Const(initial.value, initial.type.with_lanes(lanes)), length - left_over
        # A long float sum is made in runs, since its rounding error grows with the terms that one total takes.
        is_exact = is_idempotent or not initial.type.is_float
        is_open = not isinstance(length, int)
        run = step * _OPEN_RUN if is_open else stop if is_exact else step * max(_SHORTEST_RUN, math.isqrt(stop // step))
        total = k.variable("acc", start)
        with k.loop("run", 0, stop, run) as begin:
            own = k.variable("run_acc", start) if is_open or run < stop else total
            with k.loop("place", begin + first, minimum(begin + run, stop), step) as place:
                k.assign(own, combine(own, take(place, lanes)))
            if own is not total:
                k.assign(total, combine(total, own))
        if along == 1:
            return self.threads.total(total, combine) if self.threads else total
        if is_idempotent and left_over:
            k.assign(total, combine(total, take(length - along, along)))
        result: Expr = total
        while (half := result.type.lanes // 2) > 0:
            result = k.let("halved", combine(shuffle(result, range(half)), shuffle(result, range(half, 2 * half))))
        if is_open:
            whole = k.variable("joined", result)
            with k.loop("place", length if is_idempotent else stop, length) as place:
                k.assign(whole, combine(whole, take(place, 1)))
            return whole
        for place in range(length - left_over * (not is_idempotent), length):
            result = k.let("joined", combine(result, take(place, 1)))
        return result


@dataclass(frozen=True)
class Lines(Operation[Target]):
    """A kernel of (x, y)."""

    length: int
    width: int
    parts: int  # GPU threads for each line
    x: Stored

    @staticmethod
    def parts_for(target: Target, count: int, length: int, width: int) -> int:
        items = count * width // math.gcd(GPU_LANES, width)
        return split_reduction.parts_for(target, items, length) if isinstance(target, GpuTarget) else 1

    @property
    def loop_turns(self) -> int:
        return 3 * self.length // self.parts

    @property
    def _chunk(self) -> Any:
        """Lines in an item of a CPU's work."""
        return maximum(_ELEMENTS_PER_ITEM // (self.length * self.width), 1)

    @property
    def _blocks(self) -> int:
        """Of columns, on a CPU. The last takes what is left over too."""
        return max(1, self.width // _CPU_COLUMNS)

    def work(self, count: int) -> int:
        if isinstance(self.target, GpuTarget):
            return split_reduction.groups(
                self.target, count * self.width // math.gcd(GPU_LANES, self.width), self.parts
            )
        return ceil_div(count, int(self._chunk)) * self._blocks

    def cycles(self, count: int) -> float:
        return count * (self.length * self.width / 2 + 10)

    def each_line(self, k: Writer, source: Pointer) -> Iterator[Line]:
        if not k.on_cpu:
            lanes = math.gcd(GPU_LANES, self.width)
            threads = split_reduction.SplitReduction(k, k.count * (self.width // lanes), self.parts)
            vector, outer = k.unflatten(threads.item, vector=self.width // lanes)
            yield Line(k, self, source, outer, vector * lanes, lanes, threads)
            return
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            block, chunk = k.unflatten(item, block=self._blocks)
            first, whole = k.let("first", chunk * self._chunk), self.width - self.width % _CPU_COLUMNS
            with k.loop("outer", first, minimum(first + self._chunk, k.count)) as outer:
                if whole:
                    yield Line(k, self, source, outer, block * _CPU_COLUMNS, _CPU_COLUMNS)
                with k.when(block >= self._blocks - 1):
                    for column, lanes in cpu_vectors(k, self.width - whole, _CPU_COLUMNS):
                        yield Line(k, self, source, outer, whole + column, lanes)

    def _with_open_length(self, argument: Opener) -> Self:
        is_short = self.width == 1 and self.length < _SHORTEST_OPEN
        return self if is_short else replace(self, length=argument(self.length))

    def greatest(self, line: Line) -> Expr:
        initial = Const(-math.inf, Type("float32")) if self.x.is_float else Const(-256, Type("int32"))
        return line.k.let("greatest", line.fold(initial, lambda value, _: value, greater, True))


@dataclass(frozen=True)
class Reduce(Lines):
    total: Total

    name = "reduce"

    def opened(self, argument: Opener) -> Self:
        return self if self.total.is_long(self.length) else self._with_open_length(argument)

    def build(self) -> Kernel:
        k, total = Writer(self), self.total
        x, y = k.pointer("x", self.x.dtype), k.pointer("y", total.result.stored.dtype, writable=True)
        for line in self.each_line(k, x):
            if isinstance(self.length, int) and total.is_long(self.length):
                result = total.finish_long(k, self.long_sum(line), self.length)
            else:
                gathered = line.fold(total.initial(1), lambda value, _: value, total.combine, total.kind == "max")
                result = total.finish(k, gathered, self.length, self.length)
            k.store(y, line.result_index, result, line.guard)
        return k.kernel

    def long_sum(self, line: Line) -> LongSum:
        """An int32 sum has the lower 32 bits, and one in float32 is near enough to tell how often that wrapped."""
        k, centred, zero = line.k, self.total.centred, Const(0.0, Type("float32"))
        wrapped = k.let("wrapped", line.fold(self.total.initial(1), lambda value, _: centred(value), operator.add))
        rough = line.fold(zero, lambda value, _: cast(centred(value), "float32"), operator.add)
        wraps = k.let("wraps", nearest(k, (rough - cast(wrapped, "float32")) * 2.0**-32))
        return LongSum.above(k, (wraps + (wrapped >> 31)) << 32 - LOW_BITS, wrapped)


@dataclass(frozen=True)
class ArgMax(Lines):
    dtype: DType  # int64 is written as pairs of words, which every device can do
    takes_last: bool

    name = "arg_max"

    def build(self) -> Kernel:
        k = Writer(self)
        x, y = (
            k.pointer("x", self.x.dtype),
            k.pointer("y", "int32" if self.dtype == "int64" else self.dtype, writable=True),
        )
        for line in self.each_line(k, x):
            rank = k.let("rank", self.best_rank(line))
            index = k.let("winner", rank if self.takes_last else self.length - 1 - rank)
            if self.dtype == "int64":
                for each in range(line.lanes):
                    words = pack([lane(index, each), Const(0, Type("int32"))])
                    k.store(y, 2 * (line.result_index + each), words, line.guard)
            else:
                index = k.let("real", cast(index, "float32")) if "float" in self.dtype else index
                k.store(y, line.result_index, cast(index, self.dtype), line.guard)
        return k.kernel

    def best_rank(self, line: Line) -> Expr:
        """Of equal values, the one whose index ranks highest wins. As in NumPy, a NaN is greater than any number."""

        def rank(index: Expr) -> Expr:
            return index if self.takes_last else self.length - 1 - index

        lowest = Const(-(2**30), Type("int32"))
        if not self.x.is_float and self.length <= 2**_INDEX_BITS:
            keys = line.fold(lowest, lambda value, index: (value << _INDEX_BITS) + rank(index), maximum, True)
            return keys & (1 << _INDEX_BITS) - 1
        top = self.greatest(line)

        def candidate(value: Expr, index: Expr) -> Expr:
            ranked = select(value < top, lowest, rank(index))
            if not self.x.is_float:
                return ranked
            return select(is_nan(value), rank(index), select(is_nan(top), lowest, ranked))

        return line.fold(lowest, candidate, maximum, True)


def _log(k: Writer, x: Expr) -> Expr:
    """For x >= 1, or a NaN, which it keeps."""
    facts = precision(x)
    x = k.let("total", x)
    power = k.let("power", (bitcast(x, "int32") >> facts.mantissa_bits) - facts.exponent_bias)
    unscale = bitcast((facts.exponent_bias - power) << facts.mantissa_bits, "float32")
    return cast(power, "float32") * math.log(2) + log_one_plus(k, k.let("fraction", x * unscale - 1.0))


@dataclass(frozen=True)
class Softmax(Lines):
    beta: float
    is_logarithm: bool
    result: Result

    name = "softmax"

    def opened(self, argument: Opener) -> Self:
        return self._with_open_length(argument)

    def cycles(self, count: int) -> float:
        return 10 * super().cycles(count)

    def build(self) -> Kernel:
        k = Writer(self)
        x, y = k.pointer("x", self.x.dtype), k.pointer("y", self.result.stored.dtype, writable=True)
        for line in self.each_line(k, x):
            self.normalise(k, line, y)
        return k.kernel

    def normalise(self, k: Writer, line: Line, y: Pointer) -> None:
        top = self.greatest(line)

        def gap(value: Expr) -> Expr:
            return k.let("gap", cast(top - value, "float32") * (self.x.scale * self.beta))

        def weight(value: Expr, _: Expr | None = None) -> Expr:
            below = gap(value)
            return Decay(k, k.let("magnitude", minimum(below, precision(below).decay_limit))).value()

        total = line.fold(Const(0.0, Type("float32")), weight, operator.add)
        share = k.let("share", -_log(k, total) if self.is_logarithm else 1.0 / total)
        for place, lanes in line.places():
            value = line.load(place, lanes)
            result = self.result.of_real(k, share - gap(value) if self.is_logarithm else weight(value) * share)
            k.store(y, line.index(place), result, line.threads.is_active if line.threads else True)
