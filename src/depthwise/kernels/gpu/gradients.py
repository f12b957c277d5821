"""Splits the batch of a GPU weight gradient among groups, and estimates what that costs.

A group keeps its sums in registers while it takes every `splits`th part of the work, and then writes
them once. So there should be about as many groups as the device holds at once.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from depthwise.ir import Int, ceil_div
from depthwise.kernels.common.builders import GradientBuilder
from depthwise.kernels.gpu.cost import Estimate, GpuRecipe, Rates, Usage
from depthwise.kernels.recipe import GradientRecipe, Sizes
from depthwise.target import GpuTarget

# Cycles: for a group to write its sums, however few; and for the launch that adds partial sums.
_FINAL_STORES = 1200
_SECOND_LAUNCH = 3500
# A unit's cycles for each sum that a thread hands over, and for each partial sum that is written and read again.
_HANDED_OVER = 0.12
_PARTIAL = 0.35


class GpuGradientRecipe(GpuRecipe, GradientRecipe[GpuTarget]):
    """Computes weight gradients on a GPU. Its `usage` is that of one iteration of a group's main loop."""

    @property
    @abstractmethod
    def parts(self) -> int:
        """Count the groups that share out the channels and taps."""

    @property
    @abstractmethod
    def sums(self) -> int:
        """Count the sums that each thread keeps."""

    @abstractmethod
    def iterations(self, sizes: Sizes) -> int: ...

    @property
    def inner_iterations(self) -> int:
        """Count the loop iterations that recomputing its sums may cost a thread in each main iteration."""
        return 1

    @cached_property
    def iteration_usage(self) -> Usage:
        return self.usage()

    def splits(self, sizes: Sizes) -> int:
        iterations, units = max(1, self.iterations(sizes)), self.target.units
        capacity = max(1, self.capacity(self.iteration_usage))
        fitting = {units * groups // self.parts for groups in (capacity // 2, capacity, 2 * capacity, 4 * capacity)}
        limit = self.target.loop_turns
        fewest = ceil_div(iterations, max(1, limit // self.inner_iterations)) if limit else 1
        even = {ceil_div(iterations, ceil_div(iterations, max(fewest, most))) for most in (1, *fitting)}
        return min(sorted(even), key=lambda splits: self.split_estimate(sizes, splits).cycles(Rates()))

    def work(self, sizes: Sizes) -> int:
        return self.parts * self.splits(sizes)

    def estimate(self, batch: int) -> Estimate:
        sizes = self.nominal_sizes(batch)
        return self.split_estimate(sizes, self.splits(sizes))

    def split_estimate(self, sizes: Sizes, splits: int) -> Estimate:
        problem, units, rows = self.problem, self.target.units, self.partial_rows(splits)
        groups = ceil_div(self.parts * splits, units)
        moved = sizes.batch * problem.bytes_per_image * sizes.out_width / problem.cols.nominal_outputs
        estimate = self.queue(self.iteration_usage, groups * ceil_div(max(1, self.iterations(sizes)), splits), moved)
        waves = ceil_div(groups, estimate.resident)
        fixed = waves * _FINAL_STORES + groups * self.group_size * self.sums * _HANDED_OVER
        fixed += (rows > 1) * (_SECOND_LAUNCH + rows * problem.filters * problem.taps / units * _PARTIAL)
        return replace(estimate, resident=ceil_div(groups, waves), fixed=fixed)


@contextmanager
def each_iteration(k: GradientBuilder, split: Int, iterations: Int) -> Iterator[Int]:
    """Loop over a group's share of the work.

    Neighbouring groups take neighbouring parts, so that they find each other's edges in the L2 cache.
    """
    with k.loop("round", 0, ceil_div(iterations - split, k.splits)) as round:
        yield k.let("iteration", round * k.splits + split)


def register_budget(needed: float) -> int:
    """Choose a budget of registers.

    Stating it fixes how many groups a unit holds, which the splits are made to suit.
    """
    return next((each for each in (64, 80, 96, 128, 168) if needed <= each), 255)
