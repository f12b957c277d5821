"""How GPU threads move data: runs of elements in the widest aligned accesses, and copies by a whole group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from depthwise.ir import (
    THREAD,
    Bool,
    Builder,
    Expr,
    Int,
    Pointer,
    Type,
    all_of,
    cast,
    ceil_div,
    lane,
    multiply_add,
    pack,
)
from depthwise.kernels.common.frame import Frame, LayerFrame
from depthwise.kernels.common.requantization import Ending
from depthwise.kernels.common.windows import each_tap
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.target import GpuTarget

# Loads that a thread has in flight before it stores them, when it copies through registers.
_COPY_BATCH = 16


def access_width(itemsize: int, alignment: int, *counts: int) -> int:
    """The most elements in one access, if addresses are `alignment` bytes plus multiples of the counts."""
    return math.gcd(max(1, min(alignment, FULL_ALIGNMENT) // itemsize), *counts)


def widened(k: LayerFrame, name: str, loaded: Expr) -> list[Expr]:
    """A loaded vector's lanes, in the accumulator's type."""
    whole = k.widen(name, loaded)
    return [lane(whole, index) for index in range(loaded.type.lanes)]


def load_run(
    k: LayerFrame, name: str, pointer: Pointer, index: Int, count: int, width: int, guard: Bool = True
) -> list[Expr]:
    pieces = [k.load(name, pointer, index + start, width, guard) for start in range(0, count, width)]
    return [value for piece in pieces for value in widened(k, name, piece)]


def finished(k: Frame, sums: Sequence[Expr], ending: Ending | None = None) -> Expr:
    """Complete sums, activated and rounded into one vector."""
    if ending:
        return k.let("out", k.finish(k.let("sums", pack(sums)), ending))
    results = [k.activated(total) for total in sums]
    return k.let("out", cast(pack(results), k.problem.dtype))


def exact_sum(k: Frame, image: Int, channel: Int, oy: Int, ox: Int, start: Expr) -> Expr:
    """One output, tap by tap from global memory, with the weights rounded as tensor cores have them."""
    problem, total = k.problem, k.variable("exact", start)
    with (
        each_tap(k, "ky", problem.rows, k.height, oy) as (ky, iy),
        each_tap(k, "kx", problem.cols, k.width, ox) as (kx, ix),
    ):
        source = k.let_index("source", channel // problem.multiplier)
        value = k.load("in", k.x, k.element(k.input, image, source, k.let_index("iy", iy), ix))
        weight = k.load("weight", k.w, k.weight_index(channel, ky * problem.cols.taps + kx))
        k.assign(total, multiply_add(k.widen("in", value), k.widen("weight", k.rounded(weight)), total))
    return total


@dataclass(frozen=True)
class Box:
    """A grid of items, innermost axis first, shared out among a group's threads.

    A thread keeps its place along the inner axes, and moves along the outer ones by constants, so
    its addresses are computed once.
    """

    extents: tuple[int, ...]
    threads: int

    @property
    def steps(self) -> list[int]:
        """How much of each axis one pass covers."""
        steps, room = [], self.threads
        for extent in self.extents:
            steps.append(min(extent, room))
            room //= steps[-1]
        return steps

    @property
    def passes(self) -> int:
        return math.prod(ceil_div(extent, step) for extent, step in zip(self.extents, self.steps, strict=True))

    def walk(self, k: Builder) -> tuple[list[Int], list[tuple[list[int], Bool]]]:
        """A thread's first coordinates; and for each pass, how far it has moved and whether it has an item."""
        steps, passes = self.steps, []
        *place, _ = k.unflatten(THREAD, **{f"box{axis}": step for axis, step in enumerate(steps)})
        is_active = math.prod(steps) == self.threads or k.let("is_active", math.prod(steps) > THREAD)
        for number in range(self.passes):
            moves: list[int] = []
            guards: list[Bool] = [is_active]
            for start, extent, step in zip(place, self.extents, steps, strict=True):
                number, turn = divmod(number, ceil_div(extent, step))
                moves.append(turn * step)
                guards.append((turn + 1) * step <= extent or start < extent - turn * step)
            passes.append((moves, all_of(*guards)))
        return place, passes


class Copier:
    """Copies from global to shared memory with many loads in flight. `finish` makes them visible."""

    def __init__(self, k: Builder, target: GpuTarget) -> None:
        self.k, self.target = k, target
        self.pending: list[tuple[Pointer, Int, Expr, Bool]] = []

    def copy(
        self, destination: Pointer, to: Int, source: Pointer, start: Int, width: int, wanted: Bool, is_real: Bool = True
    ) -> None:
        """Where `wanted`, copy `width` elements, or zeros unless `is_real`."""
        if self.target.async_copy and Type(source.scalar, width).nbytes >= 4:
            with self.k.when(wanted):
                self.k.copy_async(destination, to, source, start, width, is_real)
        else:
            self.put(destination, to, self.k.load("staging", source, start, width, all_of(wanted, is_real)), wanted)
            self.flush(beyond=_COPY_BATCH)

    def put(self, destination: Pointer, to: Int, value: Expr, wanted: Bool) -> None:
        """Store a value that is still being loaded, once other loads have been started."""
        self.pending.append((destination, to, value, wanted))

    def copy_flat(self, destination: Pointer, source: Pointer, count: Int, most: int, width: int) -> None:
        step = self.k.kernel.group_size * width
        index = self.k.let("copied", THREAD * width)
        for start in range(0, most, step):
            is_whole = isinstance(count, int) and start + step <= count
            self.copy(destination, index + start, source, index + start, width, is_whole or index < count - start)

    def flush(self, beyond: int = 0) -> None:
        """Store what is pending, if there are at least `beyond` values."""
        if len(self.pending) < beyond:
            return
        for destination, to, value, wanted in self.pending:
            self.k.store(destination, to, value, wanted)
        self.pending.clear()

    def finish(self) -> None:
        self.flush()
        self.k.barrier()
