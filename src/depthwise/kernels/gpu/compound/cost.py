"""Estimates how long a launch takes whose threads walk down strips."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from depthwise.ir import ceil_div
from depthwise.kernels.gpu.compound.base import Counts, StripRecipe
from depthwise.kernels.gpu.cost import NOMINAL_BATCH, nominal_sizes
from depthwise.kernels.recipe import Sizes


@dataclass(frozen=True)
class Rates:
    """Holds the cycles for each thing that the estimate counts, fitted by `benchmarks/fit.py`."""

    memory_byte: float = 0.0823
    # The next seven are the shares by which memory is slower, for each unit of what their comments name.
    halo: float = 0.031  # the kept rows, over the steps of a strip
    tall: float = 0.0109  # the root of a strip's height
    short_run: float = 4.49  # one over the bytes in a run
    spilled_traffic: float = 0.617  # the share of registers that are missing
    narrow: float = 0.108  # accesses of two bytes
    short_step: float = 0.0391  # one over the rows in a step
    unhidden: float = 0.0516  # loads that are not started ahead
    idle: float = 0.164  # an exponent, of the busiest unit's groups over the mean
    product: float = 1.19
    window: float = 1.17
    pixel: float = 1.78
    access: float = 3.22
    move: float = 0.18
    step: float = 15.6
    strip: float = 56.0
    copy: float = 4.85
    spill: float = 1.31  # the instructions that grow with the share of registers that are missing
    crowding: float = 1.06  # the registers that a thread really needs for each that is counted
    long_code: float = 0.0263
    cache_cycle: float = 1.1
    shared_cycle: float = 1.23
    request: float = 1.17
    partial_sector: float = 1.24
    round_trip: float = 1520.0
    hidden_trip: float = 1030.0  # one that overlaps the arithmetic of the step before
    staging_trip: float = 4030.0
    hidden_staging: float = 272.0  # one that overlaps the arithmetic on the images before
    queued: float = 0.245  # a warp's wait for each of its passes through the L1 cache
    tail: float = 0.0416  # the share of one round in which the device drains
    lone_warp: float = 1.73  # how much slower a warp runs than the unit could issue for it
    group: float = 2980.0
    handed_over: float = 0.354  # each sum that a thread hands to its group
    partial: float = 1.68  # each partial sum that is written and read again
    second_launch: float = 7680.0
    launch: float = 515.0
    blend: float = 3.77  # the norm that combines the limits; infinity would be their maximum


_FITTED = Rates()


class Traffic(NamedTuple):
    """Counts what a group moves in one step, beyond what `Counts` has for a thread."""

    run: float  # the adjacent bytes that a group reads
    is_narrow: bool = False  # whether a thread accesses global memory two bytes at a time
    cache_cycles: float = 0  # passes through the L1 cache
    shared_cycles: float = 0
    requests: float = 0  # to the L2 cache
    partial_sectors: float = 0  # that a store fills only in part
    copies: float = 0  # a thread's accesses that stage whole planes, in each round rather than each step


class Division(NamedTuple):
    """Says how a call is divided: a thread takes `rounds` strips of `steps` steps, in each of so many `splits`."""

    steps: int
    rounds: int
    splits: int


class Estimate(NamedTuple):
    """Describes a launch as one unit of the device sees it."""

    counts: Counts
    traffic: Traffic
    division: Division
    groups: float  # in the mean
    capacity: int
    issue: float  # the cycles to issue one instruction for a whole group
    memory_bytes: float
    rows: int
    registers: int
    is_ahead: bool
    sums: int  # that a group's threads hand over
    partial_sums: int | None  # that a group writes, unless there is no second launch

    def cycles(self, rates: Rates) -> float:
        """Combine the limits of memory, of the caches, of issuing instructions and of a single warp's waits."""
        counts, traffic, (steps, rounds, _) = self.counts, self.traffic, self.division
        groups = math.ceil(self.groups)  # on the busiest unit
        waves = ceil_div(groups, self.capacity)
        loading = counts.window * rates.window + counts.accesses * rates.access
        step = counts.products * rates.product + counts.pixels * rates.pixel + loading + counts.moves * rates.move
        missing = max(0, counts.live * rates.crowding / self.registers - 1)
        step *= 1 + rates.spill * missing
        step = step * (1 + rates.long_code * (step / 1000) ** 2) + rates.step
        strip = steps * step + counts.kept * loading + rates.strip + traffic.copies * rates.copy
        alone = strip * rates.lone_warp
        if traffic.copies:
            alone += rates.hidden_staging if self.is_ahead else rates.staging_trip
        elif self.is_ahead:
            alone = rates.round_trip + math.hypot(alone, steps * rates.hidden_trip)
        else:
            alone += steps * rates.round_trip
        # Each of a warp's accesses also waits its turn in the L1 cache.
        alone += steps * traffic.cache_cycles / self.issue * rates.queued
        visits = groups * rounds * (steps + counts.kept / 2)
        # Memory is fastest when the threads that run together read long runs that lie close to each other.
        scatter = 1 + rates.halo * counts.kept / steps + rates.tall * (steps * self.rows) ** 0.5 * (not traffic.copies)
        scatter += rates.short_run / traffic.run + rates.spilled_traffic * missing
        scatter += (
            rates.narrow * traffic.is_narrow + rates.short_step / self.rows + rates.unhidden * (not self.is_ahead)
        )
        limits = (
            self.memory_bytes * rates.memory_byte * scatter * (groups / self.groups) ** rates.idle,
            groups * rounds * strip * self.issue,
            visits * (traffic.cache_cycles * rates.cache_cycle + traffic.shared_cycles * rates.shared_cycle),
            visits * (traffic.requests * rates.request + traffic.partial_sectors * rates.partial_sector),
            waves * rounds * alone,
        )
        fixed = rates.launch + waves * rates.group + groups * self.sums * rates.handed_over + rates.tail * alone
        if self.partial_sums is not None:
            fixed += rates.second_launch + self.groups * self.partial_sums * rates.partial
        return float(sum(limit**rates.blend for limit in limits) ** (1 / rates.blend) + fixed)


class EstimatedRecipe(StripRecipe):
    """Adds to a tile the division of a call among groups, and what that costs."""

    @property
    @abstractmethod
    def traffic(self) -> Traffic: ...

    @abstractmethod
    def divisions(self, sizes: Sizes) -> list[Division]:
        """List the plausible ways to divide a call."""

    @cached_property
    def capacity(self) -> int:
        """Count the groups that one unit can hold at once. Each quarter of a unit has its own registers."""
        target = self.target
        warps = ceil_div(self.group_size, target.warp)
        by_registers = target.registers_per_unit // 4 // (ceil_div(self.registers, 8) * 8 * target.warp) * 4 // warps
        by_memory = target.shared_bytes_per_unit // (self.shared_bytes + 1024)
        by_threads = target.threads_per_unit // (warps * target.warp)
        return max(1, min(target.groups_per_unit, by_threads, by_registers, by_memory))

    def divided(self, steps: int, iterations: int) -> Division:
        """Share a part's iterations evenly among as many groups as the device holds at once."""
        rounds = ceil_div(max(1, iterations), max(1, self.target.units * self.capacity // self.parts))
        return Division(steps, rounds, ceil_div(max(1, iterations), rounds))

    def estimates(self, sizes: Sizes) -> list[Estimate]:
        problem, target, sums = self.problem, self.target, self.entries * self.filters
        x = problem.channels * sizes.pixels * (1 if self.is_forward else 2)
        y = problem.filters * sizes.out_pixels * (1 + bool(problem.grad_prologue))
        return [
            Estimate(
                self.counts,
                self.traffic,
                division,
                groups=self.parts * division.splits / target.units,
                capacity=self.capacity,
                issue=ceil_div(self.group_size, target.warp) * target.warp / target.lanes_per_unit,
                memory_bytes=sizes.batch * (x + y) * problem.itemsize / target.units,
                rows=self.rows,
                registers=self.registers,
                is_ahead=self.loads_ahead or bool(self.traffic.copies and self.ahead),
                sums=self.group_size * sums,
                partial_sums=self.span * sums if division.splits > 1 or self.is_forward else None,
            )
            for division in self.divisions(sizes)
        ]

    def estimate_for(self, sizes: Sizes) -> Estimate:
        return min(self.estimates(sizes), key=lambda each: each.cycles(_FITTED))

    def estimate(self, batch: int) -> Estimate:
        return self.estimate_for(nominal_sizes(self.problem, batch))

    def splits(self, sizes: Sizes) -> int:
        return self.estimate_for(sizes).division.splits

    def cost(self) -> float:
        # A large plain filter is bound by arithmetic, where one kernel gains little and must not be chosen in error.
        doubt = 1.08 if self.problem.taps > 25 and not (self.problem.prologue or self.problem.grad_prologue) else 1
        return doubt * self.estimate(NOMINAL_BATCH).cycles(_FITTED) / NOMINAL_BATCH
