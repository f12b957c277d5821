"""This cost model turns what a group does into the time that a launch takes. All GPU schedules share it."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import ClassVar, TypeVar

from depthwise.ir import ceil_div
from depthwise.kernels.common.builders import ConvolutionBuilder, LayerBuilder
from depthwise.kernels.recipe import NO_TRANSPOSED, Sizes, TunableRecipe, group_violation
from depthwise.problem.fused import chain_cost
from depthwise.problem.layer import Axis, Problem
from depthwise.target import GpuTarget

# The batch is a run-time argument, so kernels are chosen for a typical one.
NOMINAL_BATCH, _NOMINAL_VOLUMES = 48, 3
# Not fitted: it is just enough that a tile which stores whole words wins wherever there is one.
_ATOMIC_STORES = 8
# A size-generic kernel is chosen for the sides that networks have near its typical one: so many quarters of the power
# of two below it, plus so many pixels.
_USUAL_SIDES = ((4, 0), (4, 1), (5, 0), (6, 0), (7, 0))
BuilderT = TypeVar("BuilderT", bound=LayerBuilder)


@dataclass(frozen=True)
class Usage:
    """Says what one group needs. Its instructions are those of one thread."""

    registers: float
    arithmetic: float  # multiply-adds and conversions
    loads: float  # memory instructions
    overhead: float  # indices, guards and loops
    cache_cycles: float  # passes through the L1 cache and shared memory
    sectors: float  # of 32 bytes, to and from the L2 cache
    round_trips: float  # waits for memory that cannot overlap each other
    requests: float = 0  # to the L2 cache; each is of up to a line
    unrolled: float = 0  # instructions that a thread runs only once, and so must be fetched as it goes
    global_loads: float = 0  # those that the arithmetic waits for, rather than a barrier
    barriers: int = 0
    shared_bytes: int = 0
    matrix_cycles: float = 0
    register_budget: int | None = None  # what the compiler should be told that it may use


@dataclass(frozen=True)
class Rates:
    """Holds the cycles for each thing in a `Usage`, as fitted by `benchmarks/fit.py`."""

    memory_byte: float = 0.0861
    arithmetic: float = 0.903
    load: float = 2.89
    overhead: float = 1.52
    cache_cycle: float = 0.479
    matrix_cycle: float = 0.981
    round_trip: float = 369.0
    group: float = 0.4
    lone_warp: float = 0.959  # how much slower a warp runs than the unit could issue for it
    lone_group: float = 0.328  # how much of its work a group does one thing at a time
    request: float = 2.32
    sector: float = 0.00101
    long_code: float = 0.0181
    global_load: float = 0.426
    barrier: float = 41.4
    interference: float = 0.00906  # what the parts that are not the busiest still cost
    tail: float = 1.52
    blend: float = 2.4  # the norm that combines the limits; infinity would be their maximum


@dataclass(frozen=True)
class Estimate:
    """Describes a launch as one unit sees it."""

    usage: Usage
    queued: int  # groups in all
    resident: int  # groups at once
    memory_bytes: float  # a group's share of the tensors
    issue: float  # cycles to issue one instruction for a whole group
    spills: float  # the factor on instructions from running out of registers
    fixed: float = 0  # cycles that are spent besides

    def cycles(self, rates: Rates) -> float:
        """Estimate the launch's cycles.

        A unit is held back by its busiest part, or by too few groups to hide their waits.
        """
        usage = self.usage
        instructions = usage.arithmetic * rates.arithmetic + usage.loads * rates.load + usage.overhead * rates.overhead
        instructions *= self.spills * (1 + rates.long_code * (usage.unrolled / 1000) ** 2)
        limits = [
            self.memory_bytes * rates.memory_byte,
            usage.requests * rates.request + usage.sectors * rates.sector,
            instructions * self.issue + rates.group,
            usage.cache_cycles * rates.cache_cycle,
            usage.matrix_cycles * rates.matrix_cycle,
        ]
        waits = usage.round_trips * rates.round_trip + usage.barriers * rates.barrier * self.issue
        waits += usage.global_loads * rates.global_load
        alone = waits + instructions * rates.lone_warp + sum(limits[1:]) * rates.lone_group
        each = sum(limit**rates.blend for limit in (*limits, alone / self.resident)) ** (1 / rates.blend)
        return float(self.queued * (each + rates.interference * sum(limits[1:])) + rates.tail * alone + self.fixed)


class GpuRecipe(TunableRecipe[GpuTarget]):
    # Measured: a size-generic kernel's time over its estimate, relative to that of `registers`.
    any_size_penalty: ClassVar[float] = 1

    @property
    @abstractmethod
    def group_size(self) -> int: ...

    @abstractmethod
    def usage(self) -> Usage: ...

    def nominal_sizes(self, batch: int) -> Sizes:
        return nominal_sizes(self.problem, batch)

    def limit_violation(self, shared_bytes: int) -> str | None:
        if reason := group_violation(self.group_size, self.target):
            return reason
        if shared_bytes > self.target.shared_bytes:
            return f"a group needs {shared_bytes} bytes of shared memory, and may have {self.target.shared_bytes}"
        return None

    def builder(self) -> ConvolutionBuilder:
        """Begin this recipe's kernel."""
        return self.begin(ConvolutionBuilder)

    def begin(self, kind: type[BuilderT]) -> BuilderT:
        k = kind(self, "int64" if self.problem.access.wide else "int32")
        k.kernel.group_size = self.group_size
        k.kernel.register_budget = self.usage().register_budget
        return k

    @property
    def penalty(self) -> float:
        """Return a factor on the estimate, for what a schedule is known to lose beyond it."""
        return 1

    def cost(self) -> float:
        batch = 1 if self.problem.is_lone else _NOMINAL_VOLUMES if self.problem.is_volume else NOMINAL_BATCH
        estimate = self.estimate(batch)
        # Where shared memory is only more global memory, staging through it is a second copy.
        is_wasteful = self.target.advice is not None and estimate.usage.barriers > 0
        penalty = self.penalty * (_ATOMIC_STORES if self.shares_words and not self.target.narrow_stores else 1)
        if self.problem.rows.size is None:
            penalty *= self.any_size_penalty
        if self.builds_slowly:  # it is a last resort, and then the shortest code wins
            penalty *= self.straight_products**2
        return penalty * (1 + 2 * is_wasteful) * self.estimated_cycles(estimate, batch) / batch

    def estimated_cycles(self, estimate: Estimate, batch: int) -> float:
        return estimate.cycles(Rates())

    @property
    def straight_products(self) -> int:
        """Count the multiply-adds in a tile's straight-line code, where a large filter makes them many."""
        return 0

    @property
    def builds_slowly(self) -> bool:
        return self.target.quick_products is not None and self.straight_products > self.target.quick_products

    @property
    def shares_words(self) -> bool:
        """Say whether a thread stores its outputs less than 32 bits at a time."""
        return False

    def capacity(self, usage: Usage) -> int:
        """Count the groups that one unit can hold at once."""
        target = self.target
        threads = ceil_div(self.group_size, target.warp) * target.warp
        registers = min(target.registers, 8 * math.ceil(usage.registers / 8))
        return min(
            target.groups_per_unit,
            target.threads_per_unit // threads,
            target.registers_per_unit // (registers * threads),
            target.shared_bytes_per_unit // (usage.shared_bytes + 1024),
        )

    def estimate(self, batch: int) -> Estimate:
        return self.queue(self.usage(), self.queued(batch), batch * self.problem.bytes_per_image)

    def queued(self, batch: int) -> int:
        """Count one unit's groups. A size-generic kernel's are a mean, so that no tile is favoured for one size."""
        sizes = self.nominal_sizes(batch)
        if self.problem.rows.size is not None or self.problem.computes != "output":
            return ceil_div(self.work(sizes), self.target.units)
        usual = usual_sizes(self.problem, batch)
        work = _wary_mean(self.work(each) / each.out_pixels for each in usual) * sizes.out_pixels
        return math.ceil(work / self.target.units)

    def queue(self, usage: Usage, queued: int, moved: float) -> Estimate:
        """Return one unit's part of a launch that moves so many bytes in all."""
        target, resident = self.target, self.capacity(usage)
        spills = 1 + max(0, usage.registers / target.registers - 1) * 8 + (resident == 0)
        issue = ceil_div(self.group_size, target.warp) * target.warp / target.lanes_per_unit
        return Estimate(usage, queued, max(1, min(resident, queued)), moved / target.units / queued, issue, spills)


class SizeAwareRecipe(GpuRecipe):
    """Is the base of schedules in which what a size-generic kernel's group does depends on the size."""

    @abstractmethod
    def usage_at(self, sizes: Sizes) -> Usage: ...

    def usage(self) -> Usage:
        return self.usage_at(self.nominal_sizes(1))

    def estimate_at(self, sizes: Sizes) -> Estimate:
        moved = sizes.batch * self.problem.bytes_per_image * sizes.out_pixels / self.nominal_sizes(1).out_pixels
        return self.queue(self.usage_at(sizes), ceil_div(self.work(sizes), self.target.units), moved)

    def estimate(self, batch: int) -> Estimate:
        return self.estimate_at(self.nominal_sizes(batch))

    def estimated_cycles(self, estimate: Estimate, batch: int) -> float:
        if self.problem.rows.size is not None:
            return super().estimated_cycles(estimate, batch)
        usual = usual_sizes(self.problem, batch)
        each_pixel = _wary_mean(self.estimate_at(each).cycles(Rates()) / each.out_pixels for each in usual)
        return each_pixel * self.nominal_sizes(1).out_pixels


def _wary_mean(values: Iterable[float]) -> float:
    """Return a mean that leans towards the largest, so that a kernel which is very slow on some sizes loses."""
    return math.cbrt(fmean(value**3 for value in values))


def nominal_sizes(problem: Problem, batch: int) -> Sizes:
    depth, rows, cols = problem.axes
    plane = rows.nominal_size, cols.nominal_size, rows.nominal_outputs, cols.nominal_outputs
    return Sizes(batch, 0, 0, *plane, depth.nominal_size, depth.nominal_outputs)


@lru_cache(maxsize=8)
def usual_sizes(problem: Problem, batch: int) -> list[Sizes]:
    """List the sizes that a kernel is chosen for."""
    if problem.rows.size is not None:
        return [nominal_sizes(problem, batch)]

    def side(axis: Axis, quarters: int, more: int) -> tuple[int, int]:
        outputs = (axis.nominal_outputs - 1) * quarters // 5 + more
        return ceil_div(outputs * axis.stride, axis.spread), outputs

    usual = []
    for each in _USUAL_SIDES:
        (height, out_height), (width, out_width) = side(problem.rows, *each), side(problem.cols, *each)
        plane = {"height": height, "width": width, "out_height": out_height, "out_width": out_width}
        usual.append(nominal_sizes(problem, batch)._replace(**plane))
    return usual


def tile_extents(axis: Axis, unit: int, largest: Iterable[int]) -> list[int]:
    """List the tile lengths, in units, that cut an axis evenly for each limit. Any size gets powers of two."""
    count = ceil_div(axis.nominal_outputs, unit)
    if axis.outputs is None:
        return sorted({min(1 << (each.bit_length() - 1), 1 << (count - 1).bit_length()) for each in largest})
    return sorted({ceil_div(count, ceil_div(count, most)) for most in largest})


def blocks_per_run(run: int, step: int, block: int) -> float:
    """Return the mean number of aligned blocks that `run` bytes touch, if they start at any multiple of `step`."""
    step = math.gcd(step, block)
    return (ceil_div(run, step) - 1) * step / block + 1


def no_tensor_cores_reason(problem: Problem, target: GpuTarget, takes_any_size: bool = False) -> str | None:
    """Return the reason why tensor cores cannot serve a problem, or None if they can."""
    if not problem.is_plain:
        return NO_TRANSPOSED
    if problem.sums_halves:
        return "tensor cores sum in float32, and accumulate is float16"
    if not target.matrix_products:
        return "this device has no tensor cores that it can use"
    if problem.itemsize != 2 or (problem.weight_dtype != problem.dtype and not problem.may_round_weights):
        return "it needs float16 or bfloat16 data, and weights of the same type"
    if (problem.cols.size is None and problem.rows.size is not None) or problem.taps == 1:
        return "it is for 2-D layers with more than one tap"
    return None if problem.cols.size or takes_any_size else "it needs the image's size compiled in"


def register_use(needed: float, loaded: float) -> tuple[int, float, float]:
    """Return the register budget to give the compiler, the registers that it will use, and the round trips to memory.

    The code is straight-line. It must hold `needed` registers, and loads `loaded` in all.

    Left to itself, NVIDIA's compiler saves registers by starting loads late, which costs up to a fifth.
    """
    budget = next((each for each in (128, 168) if needed <= each + 2), 255)
    used = max(needed, min(budget, needed + loaded))
    return budget, used, 1 + max(0, loaded / (used - needed + 16) - 1) / 2


def bank_passes(addresses: Iterable[int], nbytes: int) -> int:
    """Count the cycles that shared memory takes to serve one warp's accesses at these byte addresses."""
    listed, together = list(addresses), min(32, 128 // nbytes)
    passes = 0
    for start in range(0, len(listed), together):
        banks = [0] * 32
        for word in {address // 4 for address in listed[start : start + together]}:
            banks[word % 32] += 1
        passes += max(banks)
    return passes


def blocks_touched(addresses: Iterable[int], block: int) -> int:
    return len({address // block for address in addresses})


def finishing_instructions(problem: Problem) -> int:
    """Estimate the instructions that the epilogue, or requantization, adds to each output."""
    if problem.scaling:
        return (24 if problem.scaling.method == "wide" else 10) + 6 * problem.scaling.has_lookup
    return chain_cost(problem.epilogue)
