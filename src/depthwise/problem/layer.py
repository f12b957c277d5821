"""Describes what a kernel computes, in frozen records that `arguments` builds from a user's arguments."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from depthwise.dtypes import ITEMSIZE, DType, accumulator
from depthwise.problem.fused import Chain, ChannelStatistics, ScaleShift, chain_cost, chain_of, with_operands
from depthwise.problem.operands import Operand

Layout: TypeAlias = Literal["NHWC", "NCHW"]
# "taps" is (KH, KW, C·M) in memory, and "channels" is (C·M, KH, KW). A 3-D filter has KD before KH.
WeightOrder: TypeAlias = Literal["taps", "channels"]
# A call computes y from x; or the gradients of the weights and the bias, from x and y's gradient; or x's gradient too.
Computes: TypeAlias = Literal["output", "weight_gradient", "both_gradients"]
# Each task has schedules of its own. "statistics" is y together with its mean and variance.
Task: TypeAlias = Computes | Literal["statistics"]
Method: TypeAlias = Literal["float", "narrow", "wide", "single", "long_float", "long_wide", "long_single"]

# The widest access that any kernel makes needs this many bytes of alignment.
FULL_ALIGNMENT = 16
# Kernels are chosen for this many outputs along an axis whose size is only known at run time.
NOMINAL_LENGTH = 1024


def _points_before(end: int, a: int, b: int) -> int:
    """Count the i, j ≥ 0 that have i·a + j·b < end.

    It divides as Euclid's algorithm does, so it takes few steps for any size.
    """
    if end <= 0:
        return 0
    # What is left to add is the sum of (i·a + rest) // b over i < count.
    total = count = (end - 1) // a + 1
    rest = (end - 1) % a
    while count:
        total += a // b * count * (count - 1) // 2 + rest // b * count
        count, rest = divmod(a % b * count + rest % b, b)
        a, b = b, a % b
    return total


@lru_cache(maxsize=1024)
def _pairs_before(end: int, outputs: int, stride: int, taps: int, dilation: int) -> int:
    """Count the (output, tap) pairs that have output·stride + tap·dilation < end."""
    past_outputs, past_taps = outputs * stride, taps * dilation
    corners = ((0, 1), (past_outputs, -1), (past_taps, -1), (past_outputs + past_taps, 1))
    return sum(sign * _points_before(end - corner, stride, dilation) for corner, sign in corners)


@dataclass(frozen=True)
class Axis:
    """Describes how the filter moves along one spatial axis.

    `size` and `outputs` are None when they are run-time arguments. Padding at the far edge needs
    no field: it is whatever the last outputs reach beyond `size`.

    `spread` is the input dilation, which is a transposed convolution's stride. The inputs lie that far apart, and a
    tap that falls between two of them is skipped. `pad` is counted in the same units, and may be negative.
    """

    size: int | None
    outputs: int | None
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    spread: int = 1
    # With run-time sizes: the outputs that kernels are chosen for. They must work with any number.
    typical: int = NOMINAL_LENGTH

    @property
    def span(self) -> int:
        """Return the distance that one window covers."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def nominal_outputs(self) -> int:
        return self.typical if self.outputs is None else self.outputs

    @property
    def nominal_size(self) -> int:
        return -(-self.typical * self.stride // self.spread) if self.size is None else self.size

    @property
    def lead(self) -> int:
        """Return how many inputs' worth of padding the first output's window begins with."""
        return self.pad // self.spread

    def place(self, output: int, tap: int) -> int | None:
        """Return the input that a tap reads, counted from `lead` before the image, or None if it falls between two."""
        place, between = divmod(output * self.stride + tap * self.dilation - self.pad % self.spread, self.spread)
        return None if between else place

    def reach(self, outputs: int) -> int:
        """Count the inputs that the windows of consecutive outputs cover, if the first is a multiple of `spread`."""
        return ((outputs - 1) * self.stride + self.span - 1 - self.pad % self.spread) // self.spread + 1

    def transposed(self) -> "Axis":
        """Return the axis that takes gradients back to the input. It meets the taps in reverse order."""
        return Axis(self.outputs, self.size, self.taps, 1, self.dilation, self.span - 1 - self.pad, self.stride)

    def products_inside(self) -> int:
        """Count the (output, tap) pairs that read the image rather than the padding."""
        if self.spread > 1:
            sizes, pad = (self.nominal_outputs, self.nominal_size), self.span - 1 - self.pad
            return Axis(*sizes, self.taps, self.spread, self.dilation, pad).products_inside()
        walk = (self.nominal_outputs, self.stride, self.taps, self.dilation)
        return _pairs_before(self.pad + self.nominal_size, *walk) - _pairs_before(self.pad, *walk)

    @property
    def mean_taps(self) -> float:
        """Return how many of an output's taps meet the image, on average."""
        return self.products_inside() / self.nominal_outputs

    def typical_in(self, parts: int) -> int:
        """Return `typical` for one of so many phases.

        Nothing is known of a 1-D length, so its phases count as long too.
        """
        return self.typical if self.typical == NOMINAL_LENGTH else -(-self.typical // parts)

    def with_runtime_size(self) -> "Axis":
        return replace(self, size=None, outputs=None)

    def __str__(self) -> str:
        sizes = "any size" if self.size is None else f"{self.size} -> {self.outputs}"
        step = f"stride {self.stride}" if self.spread == 1 else f"inputs {self.spread} apart"
        return f"{sizes}, {self.taps} taps, {step}, dilation {self.dilation}, pad {self.pad}"


UNIT_AXIS = Axis(size=1, outputs=1)


@dataclass(frozen=True)
class Access:
    """Describes how the tensors of a call lie in memory. The distance between images is a run-time argument."""

    # Elements from one NHWC pixel to the next, where that is more than the channels (a channel slice).
    x_pitch: int | None = None
    y_pitch: int | None = None
    # Bytes that divide the address of every image of x and y, and the address of the weights and bias.
    alignment: int = FULL_ALIGNMENT
    weight_alignment: int = FULL_ALIGNMENT
    # Whether offsets within one image need 64 bits.
    wide: bool = False
    # A size-generic NCHW problem has the `alignment` of its rows, and here that of its images.
    image_alignment: int = 0


@dataclass(frozen=True)
class Scaling:
    """Holds what a kernel knows of an 8-bit layer. Each channel's own numbers come in a table, in place of the bias."""

    input_zero: int
    output_zero: int
    lower: int
    upper: int
    # "float" is ONNX's rounding. "wide" is TFLite's, and "narrow" the same in fewer steps, for sums with bits to spare.
    # "single" is that of TFLite's fully connected layers, which round once.
    # The "long" ones are the same for sums that may not fit in int32, and "long_float" also for fractional biases.
    method: Method
    # Whether some channel is scaled by a half or more, so that it is not shifted right.
    has_large_ratio: bool = False
    # Whether results are then looked up in a table.
    has_lookup: bool = False

    @property
    def is_long(self) -> bool:
        return self.method.startswith("long")


@dataclass(frozen=True)
class Problem:
    """Describes one depthwise layer, for any batch. A 1-D layer has `UNIT_AXIS` for its rows.

    Each image of a 3-D layer is a volume: a stack of slices along `depth`, which in memory comes just before the rows.
    """

    layout: Layout
    dtype: DType
    channels: int
    multiplier: int
    rows: Axis
    cols: Axis
    weight_dtype: DType
    weight_order: WeightOrder
    bias_dtype: DType | None = None
    # These apply to each finished sum, before it is rounded to the data's type.
    epilogue: Chain = ()
    # These apply to x. Their result is rounded to the data's type, and the padding around it is zero.
    prologue: Chain = ()
    access: Access = Access()
    # Adjacent input channels that are summed into one output channel: what a multiplier is to its input's gradient.
    fan_in: int = 1
    # The taps lie in memory in reverse order.
    is_flipped: bool = False
    # float32 weights beside 16-bit data may be rounded to its type, as tensor cores need.
    may_round_weights: bool = False
    computes: Computes = "output"
    scaling: Scaling | None = None
    # float16 data is multiplied and summed in float16.
    sums_halves: bool = False
    # The name of a GPU whose choices are to be made, in place of the device's own.
    planned_as: str | None = None
    # These apply to y's gradient where both gradients are computed. The result is zero outside the image.
    grad_prologue: Chain = ()
    depth: Axis = UNIT_AXIS
    # The kernel is chosen for a lone image, which leaves most of a GPU idle. It still takes any batch.
    is_lone: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Migrate the problems in pickled tuning results of 0.1.0, which had two other fields."""
        if "activation" in state:
            state["epilogue"] = chain_of(state.pop("activation"))
            state["computes"] = "weight_gradient" if state.pop("is_weight_gradient") else "output"
        vars(self).update(state)

    @property
    def for_any_batch(self) -> "Problem":
        return replace(self, is_lone=False) if self.is_lone else self

    @property
    def task(self) -> Task:
        return "statistics" if ChannelStatistics() in self.epilogue else self.computes

    @property
    def is_compound(self) -> bool:
        """Say whether a call writes both an image and sums over the whole batch."""
        return self.task in ("statistics", "both_gradients")

    @property
    def has_input_norm(self) -> bool:
        """Say whether a call also computes the gradients of the prologue's scale and shift."""
        return self.computes == "both_gradients" and ScaleShift() in self.prologue

    @property
    def operands(self) -> tuple[Operand, ...]:
        """List the arrays of a call: first those that are read, and then those that are written."""
        x, is_gradient = Operand("x", self.dtype, "input"), self.computes != "output"
        prefix = "grad_" * is_gradient
        weights = [Operand(f"{prefix}w", self.weight_dtype, "weights", is_gradient)]
        if self.bias_dtype:
            weights.append(Operand(f"{prefix}bias", self.bias_dtype, "output_channels", is_gradient))
        y = Operand(f"{prefix}y", self.dtype, "output", not is_gradient)
        steps = with_operands(self.prologue, "input", self.dtype)
        steps += with_operands(self.epilogue + self.grad_prologue, "output", self.dtype)
        fused = [operand for _, operands in steps for operand in operands]
        if self.computes == "output":
            return tuple(sorted((x, *weights, y, *fused), key=lambda operand: operand.is_written))
        if self.computes == "weight_gradient":
            return x, y, *fused, *weights
        w, grad_x = Operand("w", self.weight_dtype, "weights"), Operand("grad_x", self.dtype, "input", True)
        if not self.has_input_norm:
            return x, y, w, *fused, grad_x, *weights
        # The scale's gradient is summed about this center, which should be near x's mean so that it does not cancel.
        center = Operand("input_center", accumulator(self.dtype), "input_channels")
        sums = (center._replace(name=f"grad_input_{role}", is_written=True) for role in ("shift", "scale"))
        return x, y, w, *fused, center, grad_x, *weights, *sums

    def length(self, operand: Operand) -> int:
        """Count the elements of an operand that is not an image."""
        counts = {"weights": self.filters * self.taps, "input_channels": self.channels}
        return counts.get(operand.extent, self.out_channels)

    @property
    def filters(self) -> int:
        return self.channels * self.multiplier

    @property
    def out_channels(self) -> int:
        return self.filters // self.fan_in

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.depth, self.rows, self.cols

    @property
    def is_volume(self) -> bool:
        return self.depth != UNIT_AXIS

    @property
    def is_plain(self) -> bool:
        """Say whether this is an ordinary convolution, apart from the order of its taps."""
        return self.fan_in == 1 and all(axis.spread == 1 and axis.pad >= 0 for axis in self.axes)

    @property
    def taps(self) -> int:
        return self.depth.taps * self.plane_taps

    @property
    def filter_rows(self) -> int:
        """Count the filter's rows, through all its slices."""
        return self.depth.taps * self.rows.taps

    @property
    def plane_taps(self) -> int:
        """Count the taps in one slice of the filter."""
        return self.rows.taps * self.cols.taps

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def x_pitch(self) -> int:
        return self.access.x_pitch or self.channels

    @property
    def y_pitch(self) -> int:
        return self.access.y_pitch or self.out_channels

    @property
    def is_elementwise(self) -> bool:
        """Say whether each output depends only on the input at its own place, so that `out=x` is safe."""
        return (
            self.is_plain
            and self.multiplier == 1
            and all((axis.taps, axis.stride, axis.pad, axis.size) == (1, 1, 0, axis.outputs) for axis in self.axes)
        )

    @property
    def prologue_cost(self) -> int:
        """Estimate the instructions that the prologue adds to each loaded input, with its padding and rounding."""
        return chain_cost(self.prologue) + 1 + 2 * (self.itemsize == 2) if self.prologue else 0

    @property
    def outputs_per_image(self) -> int:
        return self.out_channels * math.prod(axis.nominal_outputs for axis in self.axes)

    @property
    def bytes_per_image(self) -> int:
        """Return the bytes of one image of x and one of y."""
        inputs = self.channels * math.prod(axis.nominal_size for axis in self.axes)
        return (inputs + self.outputs_per_image) * self.itemsize

    @property
    def products_per_image(self) -> int:
        """Count the multiply-adds that touch the image."""
        return self.filters * math.prod(axis.products_inside() for axis in self.axes)

    def __str__(self) -> str:
        bias = f"{self.bias_dtype} bias" if self.bias_dtype else "no bias"
        kind = f"{self.computes.replace('_', ' ')} of " * (self.computes != "output") + "transposed " * self.is_flipped
        fan = f"multiplier {self.multiplier}" if self.fan_in == 1 else f"summed in groups of {self.fan_in}"
        before = "".join(f"{op} on the input, " for op in self.prologue)
        before += "".join(f"{op} on the gradient, " for op in self.grad_prologue)
        after = ", ".join(map(str, self.epilogue)) or "no activation"
        layout, depth = (
            (self.layout.replace("H", "DH"), f"depth: {self.depth}\n") if self.is_volume else (self.layout, "")
        )
        return (
            f"{kind}{layout} {self.dtype}, {self.channels} channels, {fan}\n"
            f"{depth}rows: {self.rows}\ncolumns: {self.cols}\n"
            f"{self.weight_dtype} weights with {self.weight_order} outermost, {bias}, "
            f"{before}{self.scaling or after}{', summed in float16' * self.sums_halves}"
        )
