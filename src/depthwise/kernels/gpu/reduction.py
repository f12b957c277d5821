"""Sums values across a GPU group's threads, through shared memory and in a fixed order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from depthwise.ir import THREAD, Builder, Expr, Int, Pointer, ceil_div, shared_size

_BUFFER_BYTES = 12288


@dataclass(frozen=True)
class Reduction:
    """Sums `count` values, one by one, over the `members` threads of each of the `owners`."""

    owners: int
    members: int
    is_owner_fastest: bool  # neighbouring threads have neighbouring owners, rather than the same one
    count: int
    itemsize: int
    threads: int
    # Neighbouring threads get this many adjacent totals before those of the next owner; 0 is as many as can be.
    run: int = 0

    @property
    def batch(self) -> int:
        """Count the values that pass through shared memory at once."""
        unit = self.run or 1
        most = max(1, _BUFFER_BYTES // (self.itemsize * self.threads * unit))
        return ceil_div(self.count // unit, ceil_div(self.count // unit, most)) * unit

    @property
    def shared_bytes(self) -> int:
        sizes = (self.batch * (self.threads | 1), self.threads)
        return sum(shared_size(size * self.itemsize) for size in sizes) if self.members > 1 else 0

    def write(self, k: Builder, values: Sequence[Expr], emit: Callable[[Int, Int, Expr], None]) -> None:
        """Give each total to one thread, as `emit(owner, index of the value, total)`. Every thread must get here."""
        if self.members == 1:
            with k.when(self.owners > THREAD):
                for index, value in enumerate(values):
                    emit(THREAD, index, value)
            return
        scalar, pitch = values[0].type.scalar, self.threads | 1
        buffer = k.allocate("summands", scalar, self.batch * pitch, "shared")
        subtotals = k.allocate("subtotals", scalar, self.threads, "shared")
        for first in range(0, len(values), self.batch):
            batch = values[first : first + self.batch]
            if first:
                k.barrier()
            for index, value in enumerate(batch):
                k.store(buffer, index * pitch + THREAD, value)
            k.barrier()
            self._add_batch(k, buffer, subtotals, range(first, first + len(batch)), emit)

    def _add_batch(
        self, k: Builder, buffer: Pointer, subtotals: Pointer, indices: range, emit: Callable[[Int, Int, Expr], None]
    ) -> None:
        """Sum one batch of values.

        Where there are fewer totals than threads, several threads first add a part of each.
        """
        run, totals = self.run or len(indices), len(indices) * self.owners
        each = ceil_div(self.members, max(1, self.threads // totals))
        ways = ceil_div(self.members, each)
        owner_step, member_step = (1, self.owners) if self.is_owner_fastest else (self.members, 1)

        def locate(flat: Int) -> tuple[Int, Int, Int]:
            low, owner, high, way = k.unflatten(flat, low=run, owner=self.owners, high=len(indices) // run)
            return owner, k.let("summand", high * run + low), way

        with k.loop("total", THREAD, totals * ways, self.threads) as flat:
            owner, index, way = locate(flat)
            first = k.let("first_member", way * each if ways > 1 else 0)
            at = k.offset("members", buffer, index * (self.threads | 1) + owner * owner_step + first * member_step)
            whole = self.members - (ways - 1) * each
            parts = [k.load("part", at, m * member_step, 1, m < whole or first + m < self.members) for m in range(each)]
            total = k.let("sum", reduce(add, parts))
            if ways == 1:
                emit(owner, index + indices.start, total)
            else:
                k.store(subtotals, flat, total)
        if ways > 1:
            k.barrier()
            with k.when(totals > THREAD):
                owner, index, _ = locate(THREAD)
                parts = [k.load("part", subtotals, THREAD + way * totals) for way in range(ways)]
                emit(owner, index + indices.start, k.let("sum", reduce(add, parts)))
