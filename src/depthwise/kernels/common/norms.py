"""Emits the sums over pixels that the batch norms on either side of a layer need, for any schedule's vectors."""

from collections.abc import Sequence
from typing import NamedTuple

from depthwise.activation import IDENTITY
from depthwise.ir import Bool, Expr, Int, Name, cast, maximum, minimum, multiply_add, select
from depthwise.kernels.common.accessors import Channels
from depthwise.kernels.common.compound import CompoundBuilder
from depthwise.kernels.common.derivatives import times_derivative
from depthwise.kernels.common.fused import emit
from depthwise.problem.fused import Activate

# The pivot is the median of so many outputs, so that no single outlier, such as an impulse, becomes it.
PIVOT_SAMPLES = 3


def pivot_sample(k: CompoundBuilder, which: Int) -> tuple[Int, Int, Int, Int]:
    """Return the image, slice, row and column of a sample. They lie far apart, and away from the padding."""
    slice, row, column = (
        size * (which + 1) // (PIVOT_SAMPLES + 1) for size in (k.out_depth, k.out_height, k.out_width)
    )
    return (k.batch - 1) * which // (PIVOT_SAMPLES - 1), slice, row, column


def pivot_of(k: CompoundBuilder, samples: Sequence[Expr]) -> Expr:
    a, b, c = samples
    return k.let("pivot", maximum(minimum(a, b), minimum(maximum(a, b), c)))


class Statistics:
    """Sums y − pivot and its square. With a pivot near the data, the variance does not cancel.

    Every thread of a channel must use the same pivot, which `CompoundBuilder.put_pivot` passes to the last launch.
    """

    def __init__(self, k: CompoundBuilder, pivot: Expr, lanes: int) -> None:
        self.k, self.pivot = k, pivot
        self.sums = {name: k.variable(f"sum_{name}", k.zero(lanes)) for name in ("output_mean", "output_variance")}

    def add(self, stored: Expr, is_counted: Bool = True) -> None:
        """Add outputs that have been rounded to the data's type."""
        k, (first, second) = self.k, self.sums.values()
        distance = k.let("distance", select(is_counted, k.widen("stored", stored) - self.pivot, 0.0))
        k.assign(first, first + distance)
        k.assign(second, multiply_add(distance, distance, second))


class Forward(NamedTuple):
    """Holds a vector of x in the type of the sums, and what the prologue's activation is applied to."""

    x: Expr
    normed: Expr


class PrologueGradient:
    """Takes gradients back through the prologue, and sums those of its scale and shift."""

    def __init__(self, k: CompoundBuilder, channels: Channels, center: Expr | None, lanes: int) -> None:
        self.k, self.center, self.values = k, center, channels.values
        self.activation = next((op.activation for op in k.problem.prologue if isinstance(op, Activate)), IDENTITY)
        names = ("grad_input_shift", "grad_input_scale") if k.problem.has_input_norm else ()
        self.sums: dict[str, Name] = {name: k.variable(f"sum_{name}", k.zero(lanes)) for name in names}

    @classmethod
    def of(cls, k: CompoundBuilder, first: Int, channels: int, lanes: int) -> "PrologueGradient":
        """Load the operands of so many adjacent channels, for vectors that have either those lanes or one channel."""
        center = k.input.load_channels("input_center", first, channels) if k.problem.has_input_norm else None
        return cls(k, k.input.for_channels(first, channels), center, lanes)

    def forward(self, raw: Expr) -> Forward:
        x = self.k.widen("x_value", raw)
        if not self.sums:
            return Forward(x, x)
        return Forward(x, self.k.let("normed", multiply_add(x, self.values["input_scale"], self.values["input_shift"])))

    def convolved(self, forward: Forward) -> Expr:
        """Return the value that the forward pass convolved, which it had rounded to the data's type."""
        k = self.k
        if not k.problem.prologue:
            return forward.x
        activated = emit(k, Activate(self.activation), forward.normed, (), k.is_rough)
        return k.widen("convolved", k.let("rounded", cast(activated, k.problem.dtype)))

    def backward(self, grad: Expr, forward: Forward, is_counted: Bool = True) -> Expr:
        """Return x's gradient, not yet rounded, from that of the convolved value. If not counted, x must be finite."""
        k = self.k
        passed = times_derivative(k, grad, self.activation, forward.normed, k.is_rough)
        if self.center is None:
            return passed
        counted, (shift, scale) = k.let("counted", select(is_counted, passed, 0.0)), self.sums.values()
        k.assign(shift, shift + counted)
        k.assign(scale, multiply_add(counted, forward.x - self.center, scale))
        return k.let("grad_x_value", passed * self.values["input_scale"])
