"""CPU and GPU: a few steps of decoding. One thread filters a channel's new inputs, then moves them into its state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from depthwise.dtypes import DType
from depthwise.executable import ExecutableBuilder, Ref
from depthwise.ir import (
    GROUP,
    THREAD,
    WORK_BEGIN,
    WORK_END,
    Const,
    Expr,
    Int,
    Kernel,
    Scalar,
    Type,
    cast,
    ceil_div,
    maximum,
    multiply_add,
    select,
    within,
)
from depthwise.kernels.causal.frame import Filter, FilterBuilder, convert
from depthwise.kernels.recipe import Recipe
from depthwise.target import CpuTarget, Target

# The channels of a GPU group, or of an item of CPU work.
_BLOCK = 64
_UNROLLED = 16


class UpdateSizes(NamedTuple):
    """The integer arguments, in order. Strides count elements."""

    dim: int
    length: int
    entries: int  # the states that there are to choose from
    x_batch: int
    x_channel: int
    x_step: int
    state_entry: int
    state_channel: int
    state_step: int
    y_batch: int
    y_channel: int
    y_step: int
    w_channel: int
    w_tap: int
    bias_channel: int
    positions_batch: int
    indices_batch: int


@dataclass(frozen=True)
class Update(Recipe[Target]):
    """Its arrays are x, w, bias, state, positions, indices and y. Its sizes are the batch and an `UpdateSizes`."""

    target: Target
    filter: Filter
    state_dtype: DType
    state_length: int
    is_single: bool  # whether there is one step, which makes the kernel straight-line
    position_type: Scalar | None  # given positions, the state is a ring
    index_type: Scalar | None

    name = "causal_update"

    def lower(self, sizes: tuple[int, UpdateSizes], arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        (batch, own), filter = sizes, self.filter
        per_line = own.length * (2 * filter.width + 20 * filter.has_silu) + 2 * self.state_length
        into.launch(self, batch * ceil_div(own.dim, _BLOCK), own, batch * own.dim * per_line, arrays)

    def build(self) -> Kernel:
        return _Writer(self, self.target).write()


class _Writer:
    def __init__(self, problem: Update, target: Target) -> None:
        filter = problem.filter
        self.problem, self.is_cpu = problem, isinstance(target, CpuTarget)
        k = self.k = FilterBuilder(
            "update", f"{filter}\nstate: {problem.state_length} of {problem.state_dtype}", "int64", filter, target
        )
        self.x, self.w = k.pointer("x", filter.dtype), k.pointer("w", filter.weight_dtype)
        self.bias = k.pointer("bias", filter.bias_dtype or filter.dtype)
        self.state = k.pointer("state", problem.state_dtype, writable=True)
        self.positions = k.pointer("positions", problem.position_type or "int32")
        self.indices = k.pointer("indices", problem.index_type or "int32")
        self.y = k.pointer("y", filter.dtype, writable=True)
        self.size = {name: k.integer(name) for name in UpdateSizes._fields}
        self.length: Int = 1 if problem.is_single else self.size["length"]

    @contextmanager
    def lines(self) -> Iterator[tuple[Int, Int]]:
        """Each image and channel."""
        k, dim = self.k, self.size["dim"]
        if self.is_cpu:
            with k.loop("item", WORK_BEGIN, WORK_END) as item:
                block, image = k.unflatten(item, block=k.let("blocks", ceil_div(dim, _BLOCK)))
                first = k.let("first", block * _BLOCK)
                with k.loop("channel", first, select(first + _BLOCK < dim, first + _BLOCK, dim)) as channel:
                    yield image, channel
            return
        k.kernel.group_size = _BLOCK
        block, image = k.unflatten(GROUP, block=k.let("blocks", ceil_div(cast(dim, "int32"), _BLOCK)))
        channel = k.let("channel", block * _BLOCK + THREAD)
        with k.when(channel < dim):
            yield image, channel

    def counted(self, name: str, count: int) -> Iterator[Int]:
        """0 up to `count`, unrolled if they are few."""
        if count <= _UNROLLED:
            yield from range(count)
            return
        with self.k.loop(name, 0, count) as index:
            yield index

    def write(self) -> Kernel:
        k, size, problem = self.k, self.size, self.problem
        with self.lines() as (image, channel):
            self.x_line = k.offset("x_line", self.x, size["x_batch"] * image + size["x_channel"] * channel)
            y = k.offset("y_line", self.y, size["y_batch"] * image + size["y_channel"] * channel)
            entry = k.load("entry", self.indices, size["indices_batch"] * image) if problem.index_type else image
            self.state_line = k.offset(
                "state_line", self.state, size["state_entry"] * entry + size["state_channel"] * channel
            )
            self.oldest = self.ring_start(image) if problem.position_type and problem.state_length else None
            with k.when(problem.index_type is None or within(entry, size["entries"])):
                with k.loop("t", 0, self.length) as t:
                    k.store(y, size["y_step"] * t, cast(k.activated(self.total(channel, t)), k.filter.dtype))
                self.remember()
            if problem.index_type:
                with k.otherwise(), k.loop("t", 0, self.length) as t:
                    k.store(y, size["y_step"] * t, Const(0, Type(k.filter.dtype)))
        return k.kernel

    def ring_start(self, image: Int) -> Expr:
        """The position modulo the ring's length. The IR's remainder is of non-negative numbers only."""
        k, length = self.k, self.problem.state_length
        position = k.load("position", self.positions, self.size["positions_batch"] * image)
        start = select(position < 0, length - 1 - k.let("mirrored", -1 - position) % length, position % length)
        return k.let("oldest", cast(start, "int64"))

    def slot(self, age: Int) -> Expr:
        """Where the state keeps an element, counted from its oldest."""
        place = age if self.oldest is None else (self.oldest + age) % self.problem.state_length
        return self.size["state_step"] * place

    def element(self, t: Int, scalar: Scalar) -> Expr:
        """The input at step t; negative steps are the state's."""
        k = self.k
        new = convert(k.load("incoming", self.x_line, self.size["x_step"] * t, 1, t >= 0), scalar)
        if not self.problem.state_length:
            return new
        old = k.load("old", self.state_line, self.slot(t + self.problem.state_length), 1, t < 0)
        return k.let("element", select(t < 0, convert(old, scalar), new))

    def total(self, channel: Int, t: Int) -> Expr:
        k, size, filter = self.k, self.size, self.k.filter
        bias = k.load("bias", self.bias, size["bias_channel"] * channel, 1, filter.bias_dtype is not None)
        total = k.variable("total", k.widen("start", bias))
        for tap in self.counted("tap", filter.width):
            weight = k.widen("weight", k.load("w", self.w, size["w_channel"] * channel + size["w_tap"] * tap))
            value = self.element(t + tap * filter.dilation - filter.history, filter.accumulator)
            k.assign(total, multiply_add(value, weight, total))
        return total

    def remember(self) -> None:
        k, length, scalar = self.k, self.problem.state_length, self.problem.state_dtype
        if self.oldest is not None:
            with k.loop("t", maximum(self.length - length, 0), self.length) as t:
                new = k.load("incoming", self.x_line, self.size["x_step"] * t)
                k.store(self.state_line, self.slot(t), convert(new, scalar))
        elif length <= _UNROLLED:  # no load then waits behind a store that might have changed it
            kept = [self.element(self.length + age - length, scalar) for age in range(length)]
            for age, value in enumerate(kept):
                k.store(self.state_line, self.slot(age), value)
        else:
            with k.loop("age", 0, length) as older:
                k.store(self.state_line, self.slot(older), self.element(self.length + older - length, scalar))
