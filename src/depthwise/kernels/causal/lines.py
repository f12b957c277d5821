"""GPU, time innermost, filters that fit in registers: a thread takes a few runs of one line, each one access long.

Runs lie on the memory's aligned grid rather than the line's, so any length gets wide accesses. A thread
loads the steps around its run too; its neighbours load them as well, so they come from the L1 cache.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from depthwise.dtypes import ITEMSIZE
from depthwise.ir import (
    GROUP,
    THREAD,
    Const,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    Type,
    all_of,
    cast,
    ceil_div,
    lane,
    pack,
    select,
    within,
)
from depthwise.kernels.causal.frame import Causal, CausalFrame, CausalRecipe, CausalSizes, Split, Taps, Window
from depthwise.kernels.gpu.reduction import Reduction
from depthwise.target import GpuTarget

# The slopes in each access to shared memory.
_PASSED = 4


class _Line(NamedTuple):
    image: Int
    channel: Int


@dataclass(frozen=True)
class CausalLines(CausalRecipe[GpuTarget]):
    columns: int  # the steps of a run
    runs: int  # the runs that a thread loads at once
    group: int  # threads in a group
    registers: int
    turns: int = 4  # the most times that a thread of the backward pass does so, before its sums are folded

    name = "lines"

    @classmethod
    def default(cls, problem: Causal, target: GpuTarget, is_short: bool) -> Self:
        size = ITEMSIZE[problem.filter.dtype]
        is_plain = problem.filter.history < 4 and size < 8 and not problem.has_ids
        columns = 8 if size == 2 else 4
        if problem.filter.is_wide:  # a long run spreads the cost of loading the weights and the steps before it
            if problem.is_backward and problem.filter.has_silu:  # small groups wait less for each other's slopes
                return cls(problem, target, 8 if is_short else 16, 1, 64, 168, turns=8)
            registers = (128, 255 if size == 2 else 168)[problem.is_backward]
            return cls(problem, target, 8 if is_short else 2 * columns, 1, 128, registers, turns=8)
        if is_short:  # a longer run would lie mostly beyond the line's end
            return cls(
                problem, target, 4 if problem.is_backward else columns, 1, 128, 80 if is_plain else 128, turns=16
            )
        if problem.is_backward:  # one long run has fewer slopes beyond it to compute again than two short ones
            return cls(problem, target, 2 * columns, 1, 128, 80 if is_plain else 128)
        return cls(problem, target, columns, 2, 128, 48 if is_plain else 80)

    @property
    def access(self) -> int:
        return math.gcd(self.problem.access, self.columns)

    @property
    def lead(self) -> int:
        """The steps before the line that have a result: the initial states' gradients."""
        has_lead = self.problem.is_backward and self.problem.has_initial
        return ceil_div(self.problem.filter.history, self.columns) * self.columns * has_lead

    @property
    def helpers(self) -> int:
        """Count a group's last threads that only pass slopes back, where computing those twice would cost too much."""
        filter = self.problem.filter
        passes_slopes = self.problem.is_backward and filter.has_silu and filter.is_wide
        return ceil_div(filter.history, self.columns) * passes_slopes

    def threads_per_line(self, length: Int) -> Int:
        return ceil_div(length + self.lead + (self.access - 1) * self.problem.is_ragged, self.columns * self.runs)

    def split(self, sizes: CausalSizes) -> Split:
        per_channel = sizes.batch * self.threads_per_line(sizes.length)
        assert isinstance(per_channel, int)
        if not self.problem.is_backward:
            return Split(ceil_div(per_channel * sizes.dim, self.group), 0, 1)
        passes = ceil_div(per_channel, self.group - self.helpers)
        # Longer turns spread the folding's cost, as long as they leave enough groups to fill the device.
        parts = ceil_div(passes, max(1, min(self.turns, passes * sizes.dim // (32 * self.target.units))))
        return Split(parts * sizes.dim, parts, ceil_div(passes, parts))

    def build(self) -> Kernel:
        k = CausalFrame(self)
        k.kernel.group_size, k.kernel.register_budget = self.group, self.registers
        per_line = k.let("per_line", self.threads_per_line(k.length))
        (self.backward if self.problem.is_backward else self.forward)(k, per_line)
        return k.kernel

    def forward(self, k: CausalFrame, per_line: Int) -> None:
        flat = k.let("flat", cast(GROUP, k.index.scalar) * self.group + THREAD)
        first, channel, image = k.unflatten(flat, first=per_line, channel=k.dim)
        with k.when(image < k.batch):
            line, history = _Line(image, channel), k.filter.history
            starts = self.starts(k, line, first, per_line)
            loaded = [self.load(k, k.x, k.x_strides, line, t, history, 0) for t in starts]
            taps = self.taps(k, channel)
            for t, pieces in zip(starts, loaded, strict=True):
                x, ids = self.window(k, pieces, t, line), self.ids(k, image, t, history, 0)
                self.store(k, line, t, [taps.output(x, ids, step) for step in range(self.columns)])

    def backward(self, k: CausalFrame, per_line: Int) -> None:
        channel, part = k.unflatten(cast(GROUP, k.index.scalar), channel=k.dim)
        taps = self.taps(k, channel)
        sums = taps.new_sums()
        with k.loop("turn", 0, k.share) as turn:
            flat = k.let("flat", (k.share * part + turn) * (self.group - self.helpers) + THREAD)
            first, image = k.unflatten(flat, first=per_line)
            (self.passing_slopes if self.helpers else self.alone)(k, taps, sums, _Line(image, channel), first, per_line)
        reduction = Reduction(1, self.group, False, len(sums), ITEMSIZE[k.filter.accumulator], self.group)
        reduction.write(k, sums, lambda _, tap, total: k.store_partial(part, tap, channel, total, True))

    def alone(self, k: CausalFrame, taps: Taps, sums: list[Name], line: _Line, first: Int, per_line: Int) -> None:
        """Take the gradients of a thread's runs, with every slope that they need."""
        history = k.filter.history
        with k.when(line.image < k.batch):
            starts = self.starts(k, line, first, per_line)
            loaded = [
                (
                    self.load(k, k.x, k.x_strides, line, t, history, history * k.filter.has_silu),
                    self.load(k, k.dy, k.dy_strides, line, t, 0, history),
                )
                for t in starts
            ]
            for t, (x_pieces, dy_pieces) in zip(starts, loaded, strict=True):
                x, dy = self.window(k, x_pieces, t, line), self.window(k, dy_pieces, t, None)
                ids = self.ids(k, line.image, t, history, history)
                slopes = {step: taps.slope(x, ids, step, dy[step]) for step in range(self.columns + history)}
                for step in range(self.columns):
                    taps.accumulate(sums, x, ids, step, slopes[step])
                self.store(k, line, t, [taps.input_gradient(slopes, ids, step) for step in range(self.columns)])

    def passing_slopes(
        self, k: CausalFrame, taps: Taps, sums: list[Name], line: _Line, first: Int, per_line: Int
    ) -> None:
        """Do the same for one run without ids, but take the slopes beyond it from the next threads."""
        history, own = k.filter.history, range(self.columns)
        passed = k.allocate("passed", k.filter.accumulator, self.group * self.columns, "shared")
        is_real = k.let_condition("is_real", line.image < k.batch)
        is_owner = k.let_condition("is_owner", all_of(is_real, self.group - self.helpers > THREAD))
        [t] = self.starts(k, line, first, per_line)
        slopes: dict[int, Name] = {step: k.variable(f"slope{step}", k.zero()) for step in own}

        def place(step: int) -> Int:
            return (THREAD + step // self.columns) * _PASSED + step % self.columns * self.group

        with k.when(is_real):
            x_pieces = self.load(k, k.x, k.x_strides, line, t, history, 0)
            dy_pieces = self.load(k, k.dy, k.dy_strides, line, t, 0, 0)
            x, dy = self.window(k, x_pieces, t, line), self.window(k, dy_pieces, t, None)
            for step in own:
                k.assign(slopes[step], taps.slope(x, {}, step, dy[step]))
            with k.when(is_owner):
                for step in own:
                    taps.accumulate(sums, x, {}, step, slopes[step])
        k.barrier()
        for step in own[::_PASSED]:
            k.store(passed, place(step), pack([slopes[step + index] for index in range(_PASSED)]))
        k.barrier()
        with k.when(is_owner):
            window: dict[int, Expr] = {**slopes}
            for step in range(self.columns, self.columns + history, _PASSED):
                piece = k.load("later", passed, place(step), _PASSED, first + step // self.columns < per_line)
                window |= {step + index: lane(piece, index) for index in range(_PASSED)}
            self.store(k, line, t, [taps.input_gradient(window, {}, step) for step in own])

    def taps(self, k: CausalFrame, channel: Int) -> Taps:
        width = k.filter.width
        lanes = math.gcd(width, 16 // ITEMSIZE[k.filter.weight_dtype])
        pieces = [k.widen("w", k.load("w", k.w, channel * width + tap, lanes)) for tap in range(0, width, lanes)]
        return Taps(k, [lane(piece, index) for piece in pieces for index in range(lanes)], k.start_of(channel))

    def starts(self, k: CausalFrame, line: _Line, first: Int, per_line: Int) -> list[Int]:
        """Each run's first step. Adjacent threads have adjacent runs."""
        skew = k.let("skew", k.place(k.x_strides, *line, 0) & (self.access - 1)) if self.problem.is_ragged else 0
        return [k.let("t", (first + per_line * run) * self.columns - self.lead - skew) for run in range(self.runs)]

    def pieces(self, before: int, after: int, access: int) -> dict[int, int]:
        """The lanes of the accesses that cover a run and the steps around it, by their first step."""
        side = min(access, 1 << (max(before, after, 1) - 1).bit_length())
        sides = [*range(-ceil_div(before, side) * side, 0, side), *range(self.columns, self.columns + after, side)]
        return dict.fromkeys(range(0, self.columns, access), access) | dict.fromkeys(sides, side)

    def load(
        self, k: CausalFrame, tensor: Pointer, strides: Sequence[Expr], line: _Line, t: Int, before: int, after: int
    ) -> Window:
        """The accesses that touch the line, and zeros for the others."""
        place = k.let("place", k.place(strides, *line, t))
        run, pieces = k.offset("run", tensor, place), self.pieces(before, after, self.access)
        if not self.problem.is_ragged:
            return {at: k.load("piece", run, at, lanes, within(t + at, k.length)) for at, lanes in pieces.items()}
        loaded = {at: k.variable("piece", Const(0, Type(tensor.scalar, lanes))) for at, lanes in pieces.items()}
        end = k.place(strides, k.batch - 1, k.dim - 1, k.length)
        with k.when(place + max(at + lanes for at, lanes in pieces.items()) <= end):
            for at, lanes in pieces.items():
                touches = within(t + at + lanes - 1, k.length + lanes - 1)
                k.assign(loaded[at], k.load("whole", run, at, lanes, touches))
        with k.otherwise():  # a whole access could overrun the tensor
            for at, lanes in pieces.items():
                steps = range(at, at + lanes)
                k.assign(loaded[at], pack([k.load("one", run, step, 1, within(t + step, k.length)) for step in steps]))
        return loaded

    def window(self, k: CausalFrame, pieces: Window, t: Int, states: _Line | None) -> Window:
        """The loaded values, with any initial states before the line and zeros elsewhere outside it."""
        window: dict[int, Name] = {}
        for at, piece in pieces.items():
            whole = k.widen("wide", piece)
            window |= {at + i: k.variable(f"in{at + i}", lane(whole, i)) for i in range(piece.type.lanes)}
        if self.problem.is_ragged:
            with k.when((k.length < t + max(window) + 1) | (t + min(window) < 0)):
                for step, value in window.items():
                    k.assign(value, select(within(t + step, k.length), value, 0.0))
        if states and self.problem.has_initial:
            with k.when(t + min(window) < 0):
                for step, value in window.items():
                    if step < self.lead + (self.access - 1) * self.problem.is_ragged:
                        k.assign(value, select(t + step < 0, k.state(*states, t + step), value))
        return window

    def ids(self, k: CausalFrame, image: Int, t: Int, before: int, after: int) -> Window:
        if not self.problem.has_ids:
            return {}
        ids: dict[int, Expr] = {}
        access = 1 if self.problem.is_ragged else min(self.access, 16 // self.problem.id_bytes)
        for at, lanes in self.pieces(before, after, access).items():
            piece = k.id_at(image, t + at, lanes)
            is_early = at < self.lead and t + at < 0
            ids |= {at + i: k.let("id", select(is_early, lane(piece, 0), lane(piece, i))) for i in range(lanes)}
        return ids

    def store(self, k: CausalFrame, line: _Line, t: Int, values: Sequence[Expr]) -> None:
        run, access = k.offset("out_run", k.out, k.place(k.out_strides, *line, t)), self.access
        for at in range(0, self.columns, access):
            piece = k.let("rounded", cast(pack(values[at : at + access]), k.filter.dtype))
            with k.when(all_of(k.length >= t + at + access, t + at >= 0)):
                k.store(run, at, piece)
            if self.problem.is_ragged or self.lead:
                with k.otherwise():
                    for step in range(at, at + access):
                        value = lane(piece, step - at)
                        k.store(run, step, value, self.problem.is_ragged and within(t + step, k.length))
                        k.store_state_gradient(*line, t + step, value)
