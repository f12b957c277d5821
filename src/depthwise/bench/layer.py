"""The layers that the benchmark runs, apart from any type, layout or device."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from depthwise.activation import IDENTITY, Activation
from depthwise.dtypes import QUANTIZED, DType, HostArray
from depthwise.errors import ArgumentError
from depthwise.problem.arguments import Pair, PerAxis, same_pads
from depthwise.problem.layer import Axis
from depthwise.quant import Quant

Padding: TypeAlias = tuple[Pair, ...]
NO_PADDING: Padding = ((0, 0), (0, 0))


@dataclass(frozen=True)
class Layer:
    """One depthwise layer. Pairs are (rows, columns), and a 1-D layer is a single row.

    A 3-D layer has (depth, rows, columns) in place of each pair, and its weights begin with an axis for the depth.
    """

    name: str
    size: PerAxis
    channels: int
    filter: PerAxis
    stride: PerAxis = (1, 1)
    dilation: PerAxis = (1, 1)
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
        for argument in ("filter", "stride", "dilation", "padding"):
            if self.is_3d and (given := getattr(self, argument)) == getattr(Layer, argument, None):
                object.__setattr__(self, argument, (given[0], *given))  # the default, for one more axis
            if len(getattr(self, argument)) != len(self.size):
                raise ArgumentError(f"{self!r} has {len(self.size)} sizes; give {argument} as many values")
        counts = (*self.size, *self.filter, *self.stride, *self.dilation, self.channels, self.multiplier)
        if min(counts) < 1 or min(map(min, self.padding)) < 0 or min(self.output_size) < 1:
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
        return math.prod(self.filter)

    @property
    def geometry(self) -> dict[str, Any]:
        """As `conv2d` and the reference take it."""
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    @property
    def is_1d(self) -> bool:
        return not self.is_3d and (self.size[0], self.filter[0], self.padding[0]) == (1, 1, (0, 0))

    @property
    def is_3d(self) -> bool:
        return len(self.size) == 3

    @property
    def rank(self) -> int:
        """Count the axes along which the filter moves."""
        return len(self.size) - self.is_1d

    @property
    def axes(self) -> tuple[Axis, ...]:
        before = (pads[0] for pads in self.padding)
        return tuple(map(Axis, self.size, self.output_size, self.filter, self.stride, self.dilation, before))

    @property
    def output_size(self) -> PerAxis:
        return self.output_size_with(self.padding)

    def output_size_with(self, padding: Padding) -> PerAxis:
        return tuple(
            (self.size[axis] + sum(padding[axis]) - _span(self.filter, self.dilation, axis)) // self.stride[axis] + 1
            for axis in range(len(self.size))
        )

    @property
    def elements_per_image(self) -> int:
        """Inputs plus outputs."""
        return math.prod(self.size) * self.channels + math.prod(self.output_size) * self.out_channels

    @property
    def products_per_image(self) -> int:
        """The multiply-adds that touch the image."""
        return self.out_channels * math.prod(axis.products_inside() for axis in self.axes)

    def named_by_shape(self, prefix: str, suffix: str = "") -> "Layer":
        """The same layer with a name such as `prefix_56x144_k5s2`: size, channels, filter and the rest."""

        def spell(values: PerAxis) -> str:
            return str(values[1]) if self.is_1d or len(set(values)) == 1 else "x".join(map(str, values))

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


def same_padding(size: PerAxis, filter: PerAxis, stride: PerAxis, dilation: PerAxis) -> Padding:
    return tuple(same_pads(size[axis], _span(filter, dilation, axis), stride[axis]) for axis in range(len(size)))


def _span(filter: PerAxis, dilation: PerAxis, axis: int) -> int:
    return (filter[axis] - 1) * dilation[axis] + 1
