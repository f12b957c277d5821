"""The layers that the benchmark runs, apart from any type, layout or device."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from depthwise.activation import IDENTITY, Activation
from depthwise.dtypes import QUANTIZED, DType, HostArray
from depthwise.errors import ArgumentError
from depthwise.problem.arguments import Pair, same_pads
from depthwise.problem.layer import Axis
from depthwise.quant import Quant

Padding: TypeAlias = tuple[Pair, Pair]
NO_PADDING: Padding = ((0, 0), (0, 0))


@dataclass(frozen=True)
class Layer:
    """One depthwise layer. Pairs are (rows, columns), and a 1-D layer is a single row."""

    name: str
    size: Pair
    channels: int
    filter: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Padding = NO_PADDING
    multiplier: int = 1
    activation: Activation = IDENTITY
    # Trained values, (KH, KW, C·M) and (C·M,). A layer without weights gets random ones.
    weights: HostArray | None = field(default=None, compare=False, repr=False)
    bias: HostArray | None = field(default=None, compare=False, repr=False)
    # A quantized layer's scales and zero points, and the type of its data. Its weights and bias are then integers.
    quant: Quant | None = field(default=None, repr=False)
    dtype: DType | None = None

    def __post_init__(self) -> None:
        counts = (*self.size, *self.filter, *self.stride, *self.dilation, self.channels, self.multiplier)
        if min(counts) < 1 or min(*self.padding[0], *self.padding[1]) < 0 or min(self.output_size) < 1:
            raise ArgumentError(f"{self!r} has no output; sizes must be positive and the filter must fit")
        for argument, values, shape in (
            ("weights", self.weights, (*self.filter, self.out_channels)),
            ("bias", self.bias, (self.out_channels,)),
        ):
            if values is not None and values.shape != shape:
                raise ArgumentError(f"layer {self.name!r} has {argument} of shape {values.shape}, not {shape}")
        if self.quant and (self.weights is None or self.dtype not in QUANTIZED):
            raise ArgumentError(f"layer {self.name!r} has quant; give its weights too, and dtype 'int8' or 'uint8'")
        if self.quant and (self.quant.multipliers or self.quant.bounds or self.quant.pre_activation):
            raise ArgumentError(f"layer {self.name!r} has a quant that peers cannot follow; give scales alone")

    @property
    def out_channels(self) -> int:
        return self.channels * self.multiplier

    @property
    def taps(self) -> int:
        return self.filter[0] * self.filter[1]

    @property
    def geometry(self) -> dict[str, Any]:
        """As `conv2d` and the reference take it."""
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    @property
    def is_1d(self) -> bool:
        return (self.size[0], self.filter[0], self.padding[0]) == (1, 1, (0, 0))

    @property
    def output_size(self) -> Pair:
        return self.output_size_with(self.padding)

    def output_size_with(self, padding: Padding) -> Pair:
        rows, cols = (
            (self.size[axis] + sum(padding[axis]) - _span(self.filter, self.dilation, axis)) // self.stride[axis] + 1
            for axis in range(2)
        )
        return rows, cols

    @property
    def elements_per_image(self) -> int:
        """Inputs plus outputs."""
        rows, cols = self.output_size
        return self.size[0] * self.size[1] * self.channels + rows * cols * self.out_channels

    @property
    def products_per_image(self) -> int:
        """The multiply-adds that touch the image."""
        before = (self.padding[0][0], self.padding[1][0])
        axes = zip(self.size, self.output_size, self.filter, self.stride, self.dilation, before, strict=True)
        rows, cols = (Axis(*axis).products_inside() for axis in axes)
        return self.out_channels * rows * cols

    def named_by_shape(self, prefix: str, suffix: str = "") -> "Layer":
        """The same layer with a name such as `prefix_56x144_k5s2`: size, channels, filter and the rest."""

        def spell(pair: Pair) -> str:
            return str(pair[1]) if self.is_1d or pair[0] == pair[1] else f"{pair[0]}x{pair[1]}"

        options = {"s": spell(self.stride), "d": spell(self.dilation), "m": str(self.multiplier)}
        rest = "".join(letter + value for letter, value in options.items() if value != "1")
        shape = f"{spell(self.size)}x{self.channels}_k{spell(self.filter)}{rest}"
        return replace(self, name=f"{prefix}_{shape}{suffix}")


@dataclass(frozen=True)
class Network:
    """The depthwise layers of a built-in network or a model file."""

    layers: tuple[Layer, ...]
    # For each depthwise layer that cannot be run, the reason.
    left_out: tuple[str, ...] = ()

    @property
    def dtype(self) -> DType | None:
        """The 8-bit type of all its layers, if they share one."""
        types = {layer.dtype for layer in self.layers}
        return types.pop() if len(types) == 1 else None


def same_padding(size: Pair, filter: Pair, stride: Pair, dilation: Pair) -> Padding:
    rows, cols = (same_pads(size[axis], _span(filter, dilation, axis), stride[axis]) for axis in range(2))
    return rows, cols


def _span(filter: Pair, dilation: Pair, axis: int) -> int:
    return (filter[axis] - 1) * dilation[axis] + 1
