"""What the causal convolution's kernels share: the problem, their parameters and their arithmetic.

With X the input after its initial states, y[t] = act(bias + Σ w[j]·X[t − (width − 1 − j)·dilation]). Given sequence
ids, a term counts only if its two steps have one id, the states have the first step's, and a negative id gives zero.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from depthwise import dtypes
from depthwise.dtypes import DType
from depthwise.executable import ExecutableBuilder, Ref
from depthwise.ir import (
    Bool,
    Builder,
    Const,
    Expr,
    Int,
    Name,
    Scalar,
    Type,
    all_of,
    cast,
    differs,
    maximum,
    minimum,
    multiply_add,
    rough_exp2,
    rough_reciprocal,
    select,
    within,
)
from depthwise.kernels.common.elementary import Decay, precision
from depthwise.kernels.common.partial_sums import PartialSums
from depthwise.kernels.recipe import Recipe, TargetT
from depthwise.target import GpuTarget, Target

# A line's values by their distance from some step.
Window = Mapping[int, Expr]

# Beyond this, a float32 sigmoid is 0 or 1.
_SATURATED = 100.0


@dataclass(frozen=True)
class Filter:
    """What is done to each channel. The weights are a dense (dim, width) array, aligned to 16 bytes."""

    width: int
    dtype: DType
    weight_dtype: DType
    bias_dtype: DType | None
    has_silu: bool
    dilation: int = 1

    @property
    def history(self) -> int:
        """The steps before an output's own that the filter spans."""
        return (self.width - 1) * self.dilation

    @property
    def is_wide(self) -> bool:
        """Whether it spans so many steps that they take most of a GPU thread's registers."""
        return self.history >= 8

    @property
    def accumulator(self) -> DType:
        return dtypes.accumulator(self.dtype)


@dataclass(frozen=True)
class Causal:
    """What a kernel is built for. Every size but the filter's width and dilation is left to run time."""

    filter: Filter
    is_backward: bool
    is_channels_last: bool
    id_type: Scalar | None
    has_initial: bool
    # The most elements of an access along the innermost axis that is aligned in every tensor at once.
    access: int
    # Whether lines begin or end between such accesses.
    is_ragged: bool
    index: Scalar

    @property
    def has_ids(self) -> bool:
        return self.id_type is not None

    @property
    def id_bytes(self) -> int:
        return 8 if self.id_type == "int64" else 4


class CausalSizes(NamedTuple):
    """The integer arguments, in order. Strides count elements, and the innermost axis has a stride of 1."""

    batch: int
    dim: int
    length: int
    x_batch: int
    x_outer: int  # the stride of the channels or of time, whichever is not innermost
    out_batch: int  # `out` is y, or x's gradient
    out_outer: int
    dy_batch: int
    dy_outer: int
    initial_batch: int
    initial_channel: int
    initial_step: int


class Split(NamedTuple):
    """How a call is shared out."""

    work: int  # GPU groups, or items of CPU work
    parts: int  # the partial sums that a backward pass leaves for each weight
    share: int  # the kernel's last argument: how much one thread or group takes on


@dataclass(frozen=True)
class CausalRecipe(Recipe[TargetT]):
    """A schedule applied to a problem. A subclass's own fields are its options."""

    problem: Causal
    target: TargetT

    @abstractmethod
    def split(self, sizes: CausalSizes) -> Split: ...

    def lower(self, sizes: CausalSizes, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        problem, filter, (work, parts, share) = self.problem, self.problem.filter, self.split(sizes)
        per_step = (0.3 + 0.1 * filter.width + filter.has_silu) * (1 + problem.is_backward)
        integers, cycles = (*sizes, share), sizes.batch * sizes.dim * sizes.length * per_step
        if not problem.is_backward:
            into.launch(self, work, integers, cycles, arrays)
            return
        with into.scratch(parts * sizes.dim * (filter.width + 1) * dtypes.ITEMSIZE[filter.accumulator]) as partial:
            into.launch(self, work, integers, cycles, {**arrays, "partials": partial})
            adder = PartialSums(self.target, filter.weight_dtype, filter.bias_dtype or filter.weight_dtype)
            adder.lower((parts, sizes.dim * filter.width, sizes.dim), {**arrays, "partial": partial}, into)


def convert(value: Expr, scalar: Scalar) -> Expr:
    """Between any two float types; 16-bit ones are reached through float32."""
    if value.type.scalar != scalar and (value.type.is_half or Type(scalar).is_half):
        value = cast(value, "float32")
    return cast(value, scalar)


def add_product(total: Expr, a: Expr, b: Expr, is_left_out: Bool) -> Expr:
    """A term is left out rather than zeroed, so that no NaN crosses from one sequence to another."""
    return select(is_left_out, total, multiply_add(a, b, total))


class FilterBuilder(Builder):
    """A kernel that applies a filter's activation, or its derivative."""

    def __init__(self, name: str, comment: str, index: Scalar, filter: Filter, target: Target) -> None:
        super().__init__(f"depthwise_causal_{name}", comment, index)
        self.filter = filter
        self.is_gpu = isinstance(target, GpuTarget)
        # The accurate exponential costs more than the rest of the kernel, and 16 bits cannot show the difference.
        self.is_rough = self.is_gpu and dtypes.ITEMSIZE[filter.dtype] == 2

    def widen(self, name: str, stored: Expr) -> Expr:
        return self.let(name, convert(stored, self.filter.accumulator))

    def zero(self, lanes: int = 1) -> Expr:
        return Const(0.0, Type(self.filter.accumulator, lanes))

    def _rough_sigmoid(self, total: Expr) -> Expr:
        return self.let("gate", rough_reciprocal(rough_exp2(total * -math.log2(math.e)) + 1.0))

    def _larger_sigmoid(self, decay: Expr) -> Expr:
        """1/(1 + decay). A GPU's division branches, and from 1 to 2 its reciprocal is within an ulp."""
        is_quick = self.is_gpu and decay.type.scalar == "float32"
        return self.let("larger", rough_reciprocal(decay + 1.0) if is_quick else 1.0 / (decay + 1.0))

    def activated(self, total: Expr) -> Expr:
        if not self.filter.has_silu:
            return total
        if self.is_rough:
            total = self.let("total", maximum(total, -_SATURATED))
            return total * self._rough_sigmoid(total)
        magnitude = self.let("magnitude", minimum(abs(total), precision(total).decay_limit))
        decay = Decay(self, magnitude)
        return maximum(total, 0.0) - decay.times(magnitude * self._larger_sigmoid(decay.value()))

    def through_silu(self, dy: Expr, total: Expr) -> Expr:
        """The gradient of a sum, from that of its SiLU: dy·s·(1 + total·(1 − s)), with s its sigmoid."""
        limit = _SATURATED if self.is_rough else precision(total).decay_limit
        total = self.let("total", minimum(maximum(total, -limit), limit))
        if self.is_rough:
            gate = self._rough_sigmoid(total)
            return dy * gate * multiply_add(total, 1.0 - gate, 1.0)
        decay = self.let("decay", Decay(self, self.let("magnitude", abs(total))).value())
        larger = self._larger_sigmoid(decay)
        smaller, is_negative = self.let("smaller", decay * larger), self.let("is_negative", total < 0.0)
        gate, rest = select(is_negative, smaller, larger), select(is_negative, larger, smaller)
        return dy * gate * multiply_add(total, rest, 1.0)


class CausalFrame(FilterBuilder):
    """A kernel of (x, w, bias, ids, initial, out, [dy, dinitial, partials], *CausalSizes, share).

    ids: dense (batch, length), aligned to 16 bytes. dinitial: dense (batch, dim, history).
    partials: a row for each part, with the weights' sums and then the bias's.
    """

    def __init__(self, recipe: CausalRecipe[Target]) -> None:
        problem = self.problem = recipe.problem
        filter, direction = problem.filter, "backward" if problem.is_backward else "forward"
        options = ", ".join(f"{field.name}={getattr(recipe, field.name)}" for field in fields(recipe)[2:])
        super().__init__(f"{recipe.name}_{direction}", f"{problem}\n{options}", problem.index, filter, recipe.target)
        self.x, self.w = self.pointer("x", filter.dtype), self.pointer("w", filter.weight_dtype)
        self.bias = self.pointer("bias", filter.bias_dtype or filter.dtype)
        self.ids, self.initial = self.pointer("ids", problem.id_type or "int32"), self.pointer("initial", filter.dtype)
        self.out = self.pointer("dx" if problem.is_backward else "y", filter.dtype, writable=True)
        if problem.is_backward:
            self.dy = self.pointer("dy", filter.dtype)
            self.dinitial = self.pointer("dinitial", filter.dtype, writable=True)
            self.partials = self.pointer("partials", filter.accumulator, writable=True)
        self.batch, self.dim, self.length = self._sizes("batch", "dim", "length")
        self.x_strides = self._sizes("x_batch", "x_outer")
        self.out_strides = self._sizes("out_batch", "out_outer")
        self.dy_strides = self._sizes("dy_batch", "dy_outer")
        self.initial_strides = self._sizes("initial_batch", "initial_channel", "initial_step")
        (self.share,) = self._sizes("share")

    def _sizes(self, *names: str) -> list[Expr]:
        return [self.let(name, cast(self.integer(f"arg_{name}"), self.index.scalar)) for name in names]

    def place(self, strides: Sequence[Expr], image: Int, channel: Int, t: Int) -> Expr:
        outer, inner = (t, channel) if self.problem.is_channels_last else (channel, t)
        return strides[0] * image + strides[1] * outer + inner

    def start_of(self, channel: Int) -> Expr:
        """What a channel's sums start from."""
        if self.filter.bias_dtype is None:
            return self.zero()
        return self.widen("start", self.load("bias", self.bias, channel))

    def is_state(self, t: Int) -> Bool:
        return self.problem.has_initial and within(t + self.filter.history, self.filter.history)

    def state(self, image: Int, channel: Int, t: Int, guard: Bool = True) -> Expr:
        """X[t] where that is an initial state, and otherwise zero."""
        by_image, by_channel, by_step = self.initial_strides
        index = by_image * image + by_channel * channel + by_step * (t + self.filter.history)
        return self.widen("state", self.load("state", self.initial, index, 1, all_of(guard, self.is_state(t))))

    def store_state_gradient(self, image: Int, channel: Int, t: Int, value: Expr, guard: Bool = True) -> None:
        if self.problem.is_backward:
            index = (self.dim * image + channel + 1) * self.filter.history + t
            self.store(self.dinitial, index, value, all_of(guard, self.is_state(t)))

    def id_at(self, image: Int, t: Int, lanes: int = 1) -> Expr:
        """The ids from a step on, or the nearest that exist."""
        return self.load("id", self.ids, self.length * image + minimum(self.length - lanes, maximum(t, 0)), lanes)

    def store_partial(self, part: Int, tap: Int, channel: Int, value: Expr, guard: Bool) -> None:
        """The tap after the last is the bias."""
        width = self.filter.width
        column = select(tap < width, channel * width + tap, self.dim * width + channel)
        self.store(self.partials, self.dim * part * (width + 1) + column, value, guard)


@dataclass(frozen=True)
class Taps:
    """The arithmetic on windows that are held in registers. `ids` is empty if there are none."""

    k: FilterBuilder
    weights: Sequence[Expr]
    start: Expr

    def _sources(self, t: int) -> list[tuple[int, int]]:
        """Each tap, and the step that it reads for output t."""
        filter = self.k.filter
        return [(tap, t - filter.history + tap * filter.dilation) for tap in range(filter.width)]

    @staticmethod
    def _apart(ids: Window, a: int, b: int) -> Bool:
        return bool(ids) and a != b and differs(ids[a], ids[b])

    def _total(self, x: Window, ids: Window, t: int) -> Expr:
        total = self.start
        for tap, source in self._sources(t):
            total = self.k.let("sum", add_product(total, x[source], self.weights[tap], self._apart(ids, source, t)))
        return total

    def output(self, x: Window, ids: Window, t: int) -> Expr:
        return self.k.let("y", select(bool(ids) and ids[t] < 0, 0.0, self.k.activated(self._total(x, ids, t))))

    def slope(self, x: Window, ids: Window, t: int, dy: Expr) -> Expr:
        """The gradient of output t's sum."""
        slope = self.k.through_silu(dy, self._total(x, ids, t)) if self.k.filter.has_silu else dy
        return self.k.let("slope", select(bool(ids) and ids[t] < 0, 0.0, slope))

    def input_gradient(self, slopes: Window, ids: Window, t: int) -> Expr:
        total = self.k.zero(self.start.type.lanes)
        for tap, weight in enumerate(reversed(self.weights)):
            reader = t + tap * self.k.filter.dilation
            total = self.k.let("dx", add_product(total, slopes[reader], weight, self._apart(ids, t, reader)))
        return total

    def new_sums(self) -> list[Name]:
        """The gradients of each weight and of the bias."""
        names = [*(f"dw{tap}" for tap in range(len(self.weights))), "dbias"]
        return [self.k.variable(name, self.k.zero(self.start.type.lanes)) for name in names]

    def accumulate(self, sums: Sequence[Name], x: Window, ids: Window, t: int, slope: Expr) -> None:
        for tap, source in self._sources(t):
            is_left_out = bool(ids) and (ids[t] < 0) | differs(ids[source], ids[t])
            self.k.assign(sums[tap], add_product(sums[tap], x[source], slope, is_left_out))
        self.k.assign(sums[-1], sums[-1] + slope)
