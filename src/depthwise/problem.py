"""What a kernel computes: frozen records, built from users' arguments by `arguments`."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from depthwise.activation import IDENTITY, Activation
from depthwise.dtypes import ITEMSIZE, DType

Layout: TypeAlias = Literal["NHWC", "NCHW"]
# "taps" is (KH, KW, C·M) in memory, and "channels" is (C·M, KH, KW).
WeightOrder: TypeAlias = Literal["taps", "channels"]

# The widest access that any kernel makes needs this many bytes of alignment.
FULL_ALIGNMENT = 16
# Kernels are chosen for this many outputs along an axis whose size is only known at run time.
NOMINAL_LENGTH = 1024


@dataclass(frozen=True)
class Axis:
    """The filter's walk along one spatial axis.

    `size` and `outputs` are None when they are run-time arguments. Padding at the far edge needs
    no field: it is whatever the last outputs reach beyond `size`.
    """

    size: int | None
    outputs: int | None
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0

    @property
    def span(self) -> int:
        """The distance that one window covers."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def nominal_outputs(self) -> int:
        return NOMINAL_LENGTH if self.outputs is None else self.outputs

    @property
    def nominal_size(self) -> int:
        return NOMINAL_LENGTH * self.stride if self.size is None else self.size

    def reach(self, outputs: int) -> int:
        """The distance that the windows of consecutive outputs cover."""
        return (outputs - 1) * self.stride + self.span

    def products_inside(self) -> int:
        """How many (output, tap) pairs read the image rather than the padding."""
        total = 0
        for tap in range(self.taps):
            shift = tap * self.dilation - self.pad
            first = max(0, -(shift // self.stride))
            last = min(self.nominal_outputs - 1, (self.nominal_size - 1 - shift) // self.stride)
            total += max(0, last - first + 1)
        return total

    def with_runtime_size(self) -> "Axis":
        return replace(self, size=None, outputs=None)

    def __str__(self) -> str:
        sizes = "any size" if self.size is None else f"{self.size} -> {self.outputs}"
        return f"{sizes}, {self.taps} taps, stride {self.stride}, dilation {self.dilation}, pad {self.pad}"


UNIT_AXIS = Axis(size=1, outputs=1)


@dataclass(frozen=True)
class Access:
    """How the tensors of a call lie in memory. The distance between images is a run-time argument."""

    # Elements from one NHWC pixel to the next, where that is more than the channels (a channel slice).
    x_pitch: int | None = None
    y_pitch: int | None = None
    # Bytes that divide the address of every image of x and y, and the address of the weights and bias.
    alignment: int = FULL_ALIGNMENT
    weight_alignment: int = FULL_ALIGNMENT
    # Whether offsets within one image need 64 bits.
    wide: bool = False


@dataclass(frozen=True)
class Problem:
    """One depthwise layer, for any batch. A 1-D layer has `UNIT_AXIS` for its rows."""

    layout: Layout
    dtype: DType
    channels: int
    multiplier: int
    rows: Axis
    cols: Axis
    weight_dtype: DType
    weight_order: WeightOrder
    bias_dtype: DType | None = None
    activation: Activation = IDENTITY
    access: Access = Access()

    @property
    def out_channels(self) -> int:
        return self.channels * self.multiplier

    @property
    def taps(self) -> int:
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
        """Whether each output depends on the input at its own place alone, so that `out=x` is safe."""
        return self.multiplier == 1 and all(
            (axis.taps, axis.stride, axis.pad, axis.size) == (1, 1, 0, axis.outputs) for axis in (self.rows, self.cols)
        )

    @property
    def outputs_per_image(self) -> int:
        return self.out_channels * self.rows.nominal_outputs * self.cols.nominal_outputs

    @property
    def bytes_per_image(self) -> int:
        """Every input and output, once."""
        inputs = self.channels * self.rows.nominal_size * self.cols.nominal_size
        return (inputs + self.outputs_per_image) * self.itemsize

    @property
    def products_per_image(self) -> int:
        """The multiply-adds that touch the image."""
        return self.out_channels * self.rows.products_inside() * self.cols.products_inside()

    def __str__(self) -> str:
        bias = f"{self.bias_dtype} bias" if self.bias_dtype else "no bias"
        return (
            f"{self.layout} {self.dtype}, {self.channels} channels, multiplier {self.multiplier}\n"
            f"rows: {self.rows}\ncolumns: {self.cols}\n"
            f"{self.weight_dtype} weights with {self.weight_order} outermost, {bias}, {self.activation!r}"
        )
