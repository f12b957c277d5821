"""Describes the tile that a thread moves down a strip of an image, for the schedules that do so.

Both tasks have one shape. A thread owns some `pixels`, whose results it stores: y's in the forward pass, and x's in
the backward pass. Around them it keeps a `window` of the other tensor in registers, after that tensor's fused
operations. Each step loads only the window's new rows, so those operations are repeated only at a strip's sides.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from depthwise.ir import ceil_div
from depthwise.kernels.common.compound import CompoundBuilder, CompoundRecipe, bias_reason, pixel_axes
from depthwise.kernels.common.norms import PIVOT_SAMPLES
from depthwise.kernels.gpu.memory import access_width
from depthwise.kernels.gpu.planes import covering_loads
from depthwise.kernels.gpu.reduction import Reduction
from depthwise.kernels.gpu.tiles import Tiling, tile_sizes, tiling
from depthwise.kernels.recipe import Sizes, group_violation
from depthwise.problem.fused import Activate, Chain, NormGradient
from depthwise.problem.layer import UNIT_AXIS, Axis, Problem
from depthwise.target import GpuTarget

# Every weight stays in a register, as does its gradient.
MOST_TAPS = 64
# This bounds the time to compile.
_MOST_PRODUCTS = 3000
_BUDGETS = (64, 80, 96, 128, 168, 255)


class Counts(NamedTuple):
    """Counts a thread's instructions in one step, and the registers that it needs."""

    products: float
    window: float  # conversions and fused operations, for the window's new rows
    pixels: float  # the same, for the tile's own pixels
    accesses: float
    moves: float  # of the rows that the next step keeps
    kept: float  # those rows, as a share of the new ones
    live: float


def walked_axes(problem: Problem) -> tuple[Axis, Axis]:
    """Return the axes down and across which the tile moves. An NHWC line is walked as an image of one column."""
    rows, cols = pixel_axes(problem)
    return (cols, rows) if is_turned(problem) else (rows, cols)


def is_turned(problem: Problem) -> bool:
    return problem.layout == "NHWC" and problem.rows == UNIT_AXIS


def chain_instructions(chain: Chain, is_rough: bool) -> int:
    def of(op: object) -> int:
        if isinstance(op, NormGradient):
            return 2 + (op.activation.name != "identity") * (2 + of(Activate(op.activation)))
        return (6 if is_rough and op.activation.name == "silu" else op.cost) if isinstance(op, Activate) else 1

    return sum(map(of, chain))


@dataclass(frozen=True)
class StripRecipe(CompoundRecipe[GpuTarget]):
    rows: int  # a tile's pixels
    columns: int
    span: int  # a group's threads along the channels
    registers: int  # the most that the compiler may give a thread
    ahead: int  # start the loads of the next step, or of the next images, before this one's arithmetic

    switches = ("ahead",)

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        if not problem.is_compound or problem.taps > MOST_TAPS or problem.multiplier not in (1, 2, 4):
            return f"it takes filters of up to {MOST_TAPS} taps, and multipliers of 1, 2 and 4"
        return bias_reason(problem) or super().unsupported_reason(problem, target)

    @staticmethod
    def tiles(problem: Problem, widest: int) -> Iterator[tuple[int, int]]:
        """Yield the plausible (rows, columns)."""
        down, across = walked_axes(problem)
        heights = tile_sizes(down, 16 if across.nominal_outputs == 1 else 7)
        yield from product(heights, tile_sizes(across, widest, problem.layout == "NHWC"))

    def budgets(self) -> list[int]:
        """List the two least budgets of registers that are likely to do."""
        return [each for each in _BUDGETS if each >= 0.9 * self.counts.live][:2]

    @property
    def is_forward(self) -> bool:
        return self.problem.computes == "output"

    @property
    def inputs(self) -> int:
        """Count a thread's channels of x."""
        return 1

    @property
    def filters(self) -> int:
        return self.inputs * self.problem.multiplier

    @property
    @abstractmethod
    def member_count(self) -> int:
        """Count a group's threads that have the same channels."""

    @property
    def group_size(self) -> int:
        return self.span * self.member_count

    @property
    def parts(self) -> int:
        """Count the groups that share out the channels."""
        return ceil_div(self.problem.channels, self.span * self.inputs)

    def work(self, sizes: Sizes) -> int:
        return self.parts * self.splits(sizes)

    @cached_property
    def tilings(self) -> tuple[Tiling, Tiling]:
        down, across = walked_axes(self.problem)
        return tiling(down, self.rows), tiling(across, self.columns, self.problem.layout == "NHWC")

    @property
    def advance(self) -> int:
        """Count the window's rows from one step to the next."""
        down = self.tilings[0]
        return down.tile * down.spacing * down.axis.stride // down.axis.spread

    @property
    def is_one_step(self) -> bool:
        down = self.tilings[0]
        return down.axis.outputs is not None and down.nominal_count == down.spacing

    @cached_property
    def kept_rows(self) -> list[int]:
        """List the window's rows that the step before has loaded."""
        uses = self.tilings[0].uses
        return [] if self.is_one_step else [place for place in uses if place + self.advance in uses]

    @property
    def alignment(self) -> int:
        """Return the alignment of the planes that the tile reads."""
        return self.problem.access.alignment

    @property
    def loads_ahead(self) -> bool:
        """Say whether the next step's loads wait in registers."""
        return bool(self.ahead) and not self.is_one_step

    @cached_property
    def widths(self) -> tuple[int, int]:
        """Return the elements in an NCHW access to the window, and in one to the pixels."""
        across, size = self.tilings[1], self.problem.itemsize
        axis, has_several = across.axis, across.nominal_count > 1 or across.axis.size is None
        return (
            access_width(size, self.alignment, axis.size or 1, has_several * self.columns * axis.stride // axis.spread),
            access_width(size, self.alignment, axis.outputs or 1, self.columns),
        )

    @property
    def entries(self) -> int:
        """Count the sums that a thread keeps for each filter."""
        problem = self.problem
        return 2 if self.is_forward else problem.taps + bool(problem.bias_dtype) + 2 * problem.has_input_norm

    @property
    def reduction(self) -> Reduction:
        """Return the reduction that hands totals to threads in the order in which they lie in memory."""
        problem, count = self.problem, self.entries * self.filters
        run = self.filters if self.is_forward or problem.weight_order == "taps" else 0
        is_owner_fastest = problem.layout == "NHWC"
        return Reduction(
            self.span, self.member_count, is_owner_fastest, count, max(4, problem.itemsize), self.group_size, run
        )

    @property
    def staged_weights(self) -> int:
        """Count the weights that go through shared memory, because a warp would find them scattered."""
        problem = self.problem
        is_scattered = problem.weight_order == "channels" and problem.layout == "NHWC" and problem.taps > 9
        return self.span * self.filters * problem.taps * is_scattered

    @property
    def shared_bytes(self) -> int:
        values = self.staged_weights + self.is_forward * PIVOT_SAMPLES * self.span * self.filters
        return self.reduction.shared_bytes + values * max(4, self.problem.itemsize) + 32

    @cached_property
    def row_accesses(self) -> tuple[int, int]:
        """Count the accesses to one row of the window, and to one of the pixels, in each tensor."""
        across = self.tilings[1]
        if self.problem.layout == "NHWC":
            return len(across.uses), self.columns
        planes = (1, self.filters) if self.is_forward else (self.filters, 1)
        window = len(covering_loads(list(across.uses), across.axis.lead, self.widths[0]))
        return window * planes[0], self.columns // self.widths[1] * planes[1]

    @cached_property
    def counts(self) -> Counts:
        problem, (down, across), filters = self.problem, self.tilings, self.filters
        size, is_half, words = problem.itemsize, problem.itemsize == 2, 1 + (problem.itemsize == 8)
        window_lanes, pixel_lanes = (self.inputs, filters) if self.is_forward else (filters, self.inputs)
        places, kept, pixels = len(across.uses), len(self.kept_rows), self.rows * self.columns
        new, tensors = len(down.uses) - kept, 1 + bool(problem.grad_prologue)
        on_input = chain_instructions(problem.prologue, is_half) + 1.5 * is_half * bool(problem.prologue)
        if self.is_forward:
            on_window, on_pixel = on_input + bool(problem.prologue), 3 + 1.5 * is_half
        else:
            on_window = chain_instructions(problem.grad_prologue, is_half) + bool(problem.grad_prologue)
            on_pixel = on_input + 3 * bool(problem.prologue) + 4 * problem.has_input_norm + 1.5 * is_half
            on_pixel += bool(problem.bias_dtype)
        window_loads, pixel_loads = new * self.row_accesses[0] * tensors, self.rows * self.row_accesses[1]
        loaded = max(window_loads, new * places * window_lanes * tensors * size / 4)
        loaded += 0 if self.is_forward else max(pixel_loads, pixels * pixel_lanes * size / 4)
        operands = 2 * filters if self.is_forward else 4 * bool(problem.grad_prologue) * filters
        operands += 3 * (len(problem.prologue) == 2 or problem.has_input_norm) * self.inputs
        open_rows = min(len(down.uses), max(kept + 1, ceil_div(down.taps, down.axis.spread)))
        held = (problem.taps + self.entries) * filters + operands + open_rows * places * window_lanes
        return Counts(
            products=down.counts[2] * across.counts[2] * filters * words * (2 - self.is_forward),
            window=new * places * window_lanes * (on_window + is_half * tensors) * words,
            pixels=pixels * pixel_lanes * on_pixel * words,
            accesses=window_loads + pixel_loads * (2 - self.is_forward),
            moves=max(0, kept - new) * places * window_lanes * words + loaded * self.loads_ahead,
            kept=kept / max(1, new),
            live=24 + (held + self.columns * filters) * words + loaded * (1.5 if self.loads_ahead else 0.25),
        )

    def tile_violation(self) -> str | None:
        down, across = self.tilings
        if self.rows % down.axis.spread or self.columns % across.axis.spread:
            return "a tile of x's gradient must be a multiple of the stride"
        if max(self.rows, self.columns) > 32 or self.counts.products > _MOST_PRODUCTS:
            return f"a tile may have at most 32 rows, 32 columns and {_MOST_PRODUCTS} multiply-adds"
        if not (down.uses and across.uses):
            return "every tap lies in the padding"
        if not 32 <= self.registers <= self.target.registers or self.counts.live > 1.5 * self.target.registers:
            return f"a thread may have from 32 to {self.target.registers} registers, and needs {self.counts.live:.0f}"
        return None

    def invalid_reason(self) -> str | None:
        if reason := self.tile_violation():
            return reason
        if self.shared_bytes > self.target.shared_bytes:
            return f"a group needs {self.shared_bytes} bytes of shared memory, and may have {self.target.shared_bytes}"
        return group_violation(self.group_size, self.target)

    def begin(self) -> CompoundBuilder:
        k = CompoundBuilder(self, "int64" if self.problem.access.wide else "int32")
        k.kernel.group_size, k.kernel.register_budget = self.group_size, self.registers
        return k
