"""GPU, channels innermost, filters that fit in registers: a thread walks a few channels through a span of time.

It carries the last steps in registers, so only those before its span are loaded twice. Backward, the gradient of
step t is complete once the walk reaches t + history; so the walk goes that far past the end, and its first
results are the initial states' gradients.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from depthwise.dtypes import ITEMSIZE
from depthwise.ir import (
    GROUP,
    THREAD,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    all_of,
    cast,
    ceil_div,
    lane,
    minimum,
    pack,
    select,
    within,
)
from depthwise.kernels.causal.frame import Causal, CausalFrame, CausalRecipe, CausalSizes, Split, Taps, Window
from depthwise.kernels.gpu.reduction import Reduction
from depthwise.target import GpuTarget


@dataclass(frozen=True)
class CausalWalk(CausalRecipe[GpuTarget]):
    channels: int  # a thread's channels, which are one access
    steps: int  # the steps that it loads at once
    across: int  # a group's threads along the channels
    down: int  # and its spans
    registers: int
    span: int  # the most steps in a span

    name = "walk"

    @classmethod
    def default(cls, problem: Causal, target: GpuTarget, dim: int) -> Self:
        size, is_narrow = ITEMSIZE[problem.filter.dtype], problem.filter.history < 4
        is_alone = problem.filter.is_wide and problem.is_backward
        channels = min(problem.access, (4 if is_narrow else 2) // (2 if size == 8 or is_alone else 1))
        across = min(32, 1 << (dim // channels - 1).bit_length())
        if problem.filter.is_wide:
            steps, registers, span = (8, 168, 256) if problem.is_backward else (16, 255, 128)
            return cls(problem, target, channels, steps, across, 128 // across, registers, span)
        registers, span = (128, 128) if problem.is_backward else (96, 8 if size > 2 else 16)
        steps = 4 if problem.is_backward and channels * size > 8 else 8
        registers += 32 * (problem.has_ids or not is_narrow)
        return cls(problem, target, channels, steps, across, 128 // across, registers, span)

    @property
    def overrun(self) -> int:
        return self.problem.filter.history * self.problem.is_backward

    def split(self, sizes: CausalSizes) -> Split:
        length, blocks = sizes.length + self.overrun, ceil_div(sizes.dim, self.channels * self.across)
        # Long spans load less twice, as long as they leave enough groups to fill the device.
        # Backward, each group's folding costs so much that one wave of them is best.
        groups = (4 if self.problem.is_backward else 8) * self.target.units
        filling = sizes.batch * length * blocks // (groups * self.down)
        spans = ceil_div(length, max(self.steps, min(self.span, filling)))
        span = ceil_div(ceil_div(length, spans), self.steps) * self.steps
        parts = ceil_div(sizes.batch * ceil_div(length, span), self.down)
        return Split(parts * blocks, parts, span)

    def build(self) -> Kernel:
        k = CausalFrame(self)
        k.kernel.group_size, k.kernel.register_budget = self.across * self.down, self.registers
        blocks = k.let("blocks", ceil_div(k.dim, self.channels * self.across))
        block, part = k.unflatten(cast(GROUP, k.index.scalar), block=blocks)
        channel = k.let("channel", (block * self.across + THREAD % self.across) * self.channels)
        end = k.let("end", k.length + self.overrun)
        number, image = k.unflatten(
            k.let("flat", part * self.down + THREAD // self.across), number=k.let("spans", ceil_div(end, k.share))
        )
        first = k.let("first", k.share * number)
        # An idle thread reads the last channels' weights and walks no steps, so that it has sums of zero.
        taps = self.taps(k, k.let("weighted", minimum(k.dim - self.channels, channel)))
        sums = taps.new_sums() if self.problem.is_backward else []
        with k.when(all_of(channel < k.dim, image < k.batch)):
            walker = _Walker(k, taps, image, channel, self.channels)
            stop = minimum(end, first + k.share)
            if self.problem.is_backward:
                walker.backward(first, stop, self.steps, sums)
            else:
                walker.forward(first, stop, self.steps)
        if self.problem.is_backward:
            self.fold(k, sums, part, block)
        return k.kernel

    def taps(self, k: CausalFrame, channel: Int) -> Taps:
        width = k.filter.width
        count = self.channels * width
        lanes = math.gcd(count, 16 // ITEMSIZE[k.filter.weight_dtype])
        pieces = [k.widen("w", k.load("w", k.w, channel * width + at, lanes)) for at in range(0, count, lanes)]
        flat = [lane(piece, index) for piece in pieces for index in range(lanes)]
        start = k.let("starts", pack([k.start_of(channel + index) for index in range(self.channels)]))
        return Taps(k, [k.let(f"w{tap}", pack(flat[tap::width])) for tap in range(width)], start)

    def fold(self, k: CausalFrame, sums: Sequence[Expr], part: Int, block: Int) -> None:
        """Add up the sums of the group's spans."""

        def store(owner: Int, index: Int, total: Expr) -> None:
            channel = k.let("summed", (block * self.across + owner) * self.channels + index // len(sums))
            k.store_partial(part, index % len(sums), channel, total, channel < k.dim)

        values = [lane(total, index) for index in range(self.channels) for total in sums]
        size = ITEMSIZE[k.filter.accumulator]
        Reduction(self.across, self.down, True, len(values), size, k.kernel.group_size).write(k, values, store)


@dataclass(frozen=True)
class _Walker:
    k: CausalFrame
    taps: Taps
    image: Int
    channel: Int
    lanes: int

    def forward(self, first: Int, stop: Int, count: int) -> None:
        k, before, steps = self.k, range(-self.k.filter.history, 0), range(count)
        past_x, past_ids = self.carry("x", self.earlier_x(first, before)), self.carry("id", self.ids(first, before))
        with k.loop("t", first, stop, count) as t:
            x, ids = {**past_x, **self.load(k.x, k.x_strides, t, steps)}, {**past_ids, **self.ids(t, steps)}
            y = k.offset("y_steps", k.out, k.place(k.out_strides, self.image, self.channel, t))
            for step in steps:
                result = k.let("rounded", cast(self.taps.output(x, ids, step), k.filter.dtype))
                k.store(y, k.out_strides[1] * step, result, t + step < k.length)
            self.advance(count, (past_x, x), (past_ids, ids))

    def backward(self, first: Int, stop: Int, count: int, sums: Sequence[Name]) -> None:
        k, taps, history = self.k, self.taps, self.k.filter.history
        before, steps = range(-history, 0), range(count)
        # The slopes before the span are computed again, which with a SiLU takes the steps before those.
        reach = range(-history * (2 if k.filter.has_silu else 1), 0)
        dy = self.load(k.dy, k.dy_strides, first, before)
        x, ids = self.earlier_x(first, reach), self.ids(first, reach)
        past_slopes = self.carry("slope", {step: taps.slope(x, ids, step, dy[step]) for step in before})
        past_x, past_ids = self.carry("x", x), self.carry("id", ids)
        with k.loop("t", first, stop, count) as t:
            x, dy = {**past_x, **self.load(k.x, k.x_strides, t, steps)}, self.load(k.dy, k.dy_strides, t, steps)
            ids = {**past_ids, **self.ids(t, steps)}
            slopes: dict[int, Expr] = {**past_slopes}
            dx = k.offset("dx_steps", k.out, k.place(k.out_strides, self.image, self.channel, t - history))
            for step in steps:
                slopes[step] = taps.slope(x, ids, step, dy[step])
                taps.accumulate(sums, x, ids, step, slopes[step])
                result = k.let("rounded", cast(taps.input_gradient(slopes, ids, step - history), k.filter.dtype))
                done = t + (step - history)
                k.store(dx, k.out_strides[1] * step, result, within(done, k.length))
                with k.when(self.k.problem.has_initial and step < history and done < 0):
                    for index in range(self.lanes):
                        k.store_state_gradient(self.image, self.channel + index, done, lane(result, index))
            self.advance(count, (past_x, x), (past_ids, ids), (past_slopes, slopes))

    def load(self, tensor: Pointer, strides: Sequence[Expr], t: Int, steps: range) -> Window:
        k = self.k
        rows = k.offset("rows", tensor, k.place(strides, self.image, self.channel, t))
        loaded = {at: k.load("row", rows, strides[1] * at, self.lanes, within(t + at, k.length)) for at in steps}
        return {at: k.widen(f"{tensor.name}{at}", value) for at, value in loaded.items()}

    def earlier_x(self, t: Int, steps: range) -> Window:
        k = self.k
        window = self.load(k.x, k.x_strides, t, steps)
        if not k.problem.has_initial:
            return window
        filled = {at: k.variable("filled", value) for at, value in window.items()}
        with k.when(t + steps.start < 0):
            for at, value in filled.items():
                states = [k.state(self.image, self.channel + index, t + at) for index in range(self.lanes)]
                k.assign(value, select(t + at < 0, pack(states), value))
        return filled

    def ids(self, t: Int, steps: range) -> Window:
        return {at: self.k.id_at(self.image, t + at) for at in steps if self.k.problem.has_ids}

    def carry(self, name: str, window: Window) -> dict[int, Name]:
        history = self.k.filter.history
        return {at: self.k.variable(f"past_{name}{at}", value) for at, value in window.items() if at >= -history}

    def advance(self, count: int, *pairs: tuple[dict[int, Name], Window]) -> None:
        for past, window in pairs:
            for at, variable in past.items():
                self.k.assign(variable, window[at + count])
