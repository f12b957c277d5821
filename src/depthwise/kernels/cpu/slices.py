"""Keeps the staged slices of a volume in a ring, so that the next output slice stages only those that are new."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from depthwise.ir import Const, Int, as_expr, ceil_div, differs
from depthwise.kernels.common.builders import LayerBuilder
from depthwise.kernels.common.windows import each_tap
from depthwise.problem.layer import Axis


def ring_slots(depth: Axis) -> int:
    """Count the input slices that one output slice can read."""
    met = ceil_div(depth.taps * math.gcd(depth.dilation, depth.spread), depth.spread)
    return min(met, depth.size or met)


class SliceRing:
    """Notes which slice each slot holds. For a 2-D layer there is one slot, and no code."""

    def __init__(self, k: LayerBuilder) -> None:
        self.k, self.depth, self.slots = k, k.problem.depth, ring_slots(k.problem.depth)
        self._held = k.allocate("held_slices", "int64", self.slots, "scratch") if self.slots > 1 else None
        self.forget()

    def forget(self) -> None:
        if self._held:
            with self.k.loop("emptied", 0, self.slots) as slot:
                self.k.store(self._held, slot, Const(-1, self.k.index))

    @contextmanager
    def each_slice(self, oz: Int) -> Iterator[tuple[Int, Int, Int]]:
        """Loop over the input slices of an output slice, and yield the filter's slice, the input's and its slot."""
        k, depth = self.k, self.depth
        apart = depth.dilation // math.gcd(depth.dilation, depth.spread)
        with each_tap(k, "kz", depth, k.depth, oz) as (kz, iz):
            yield kz, iz, k.let_index("slot", iz // apart % self.slots)

    @contextmanager
    def each_missing(self, step: Int, oz: Int) -> Iterator[tuple[Int, Int]]:
        """Loop over the input slices that must be staged, and yield each with its slot.

        `step` numbers the pieces of work, of which each run of `out_depth` goes through the volume at one place.
        """
        k = self.k
        with self.each_slice(oz) as (_, iz, slot):
            if not self._held:
                yield iz, slot
                return
            wanted = k.let("wanted", as_expr(step // k.out_depth * k.depth + iz, k.index))
            with k.when(differs(k.load("held", self._held, slot), wanted)):
                k.store(self._held, slot, wanted)
                yield iz, slot
