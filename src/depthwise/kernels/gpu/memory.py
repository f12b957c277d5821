"""Moves data on a GPU, as runs of elements in the widest aligned accesses and as copies by a whole group."""

import math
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
    ceil_div,
    lane,
)
from depthwise.kernels.common.accessors import Coord, Input
from depthwise.kernels.common.builders import LayerBuilder
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.target import GpuTarget

# Loads that a thread has in flight before it stores them, when it copies through registers.
_COPY_BATCH = 16


def access_width(itemsize: int, alignment: int, *counts: int) -> int:
    """Return the most elements in one access, if addresses are `alignment` bytes plus multiples of the counts."""
    return math.gcd(max(1, min(alignment, FULL_ALIGNMENT) // itemsize), *counts)


def widened(k: LayerBuilder, name: str, loaded: Expr) -> list[Expr]:
    """Return a loaded vector's lanes, in the type of the sums."""
    whole = k.widen(name, loaded)
    return [lane(whole, index) for index in range(loaded.type.lanes)]


def load_run(k: LayerBuilder, name: str, pointer: Pointer, index: Int, count: int, width: int) -> list[Expr]:
    vectors = [k.load(name, pointer, index + start, width) for start in range(0, count, width)]
    return [value for vector in vectors for value in widened(k, name, vector)]


@dataclass(frozen=True)
class Box:
    """Shares a grid of items out among a group's threads. Its innermost axis comes first.

    A thread keeps its place along the inner axes, and moves along the outer ones by constants, so
    its addresses are computed once.
    """

    extents: tuple[int, ...]
    threads: int

    @property
    def steps(self) -> list[int]:
        """Return how much of each axis one pass covers."""
        steps, room = [], self.threads
        for extent in self.extents:
            steps.append(min(extent, room))
            room //= steps[-1]
        return steps

    @property
    def passes(self) -> int:
        return math.prod(ceil_div(extent, step) for extent, step in zip(self.extents, self.steps, strict=True))

    def walk(self, k: Builder) -> tuple[list[Int], list[tuple[list[int], Bool]]]:
        """Return a thread's first coordinates and, for each pass, how far it has moved and whether it has an item."""
        steps, passes = self.steps, []
        *place, _ = k.unflatten(THREAD, **{f"box{axis}": step for axis, step in enumerate(steps)})
        is_active = math.prod(steps) == self.threads or k.let("is_active", math.prod(steps) > THREAD)
        for number in range(self.passes):
            moves: list[int] = []
            guards: list[Bool] = [is_active]
            for start, extent, step in zip(place, self.extents, steps, strict=True):
                number, index = divmod(number, ceil_div(extent, step))
                moves.append(index * step)
                guards.append((index + 1) * step <= extent or start < extent - index * step)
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

    def stage(
        self,
        destination: Pointer,
        to: Int,
        tensor: Input,
        source: Pointer,
        start: Int,
        at: Coord,
        wanted: Bool,
        is_real: Bool,
    ) -> None:
        """Copy the vector of `tensor` that lies at `at`, as `copy` does, and run any prologue on the way."""
        width = len(at.channels.offsets) * at.columns
        if not tensor.has_prologue:
            self.copy(destination, to, source, start, width, wanted, is_real)
            return
        inside = self.k.let_condition("is_inside", all_of(wanted, is_real))
        raw = self.k.load("staging", source, start, width, inside)
        self.put(destination, to, tensor.transform(raw, at, inside), wanted)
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


class HoldingCopier(Copier):
    """Keeps all that is `put` in registers until it is told to store it, so that other work can hide the loads."""

    def flush(self, beyond: int = 0) -> None:
        if not beyond:
            super().flush()
