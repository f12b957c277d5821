"""A graph's tensors, and how 8-bit ones stand for real numbers."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from depthwise import dtypes, quant
from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentTypeError, ModelError
from depthwise.problem.arguments import Shape


@dataclass(frozen=True, init=False)
class Quantization:
    """real = scale · (stored − zero_point). A constant may have one of each for every index along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None

    def __init__(self, scale: Any, zero_point: Any = 0, axis: int | None = None) -> None:
        scales = quant.parse_scales("a scale", scale)
        zeros = quant.parse_integers("a zero point", zero_point, -(2**31), 2**31 - 1)
        count = max(len(scales), len(zeros))
        if {len(scales), len(zeros)} - {1, count}:
            raise ModelError(f"a tensor has {len(scales)} scales and {len(zeros)} zero points; give as many of each")
        if count > 1 and not isinstance(axis, int | np.integer):
            raise ArgumentTypeError(f"axis is {axis!r}, and there are {count} scales; say which axis they follow")
        object.__setattr__(self, "scales", scales * (count // len(scales)))
        object.__setattr__(self, "zero_points", zeros * (count // len(zeros)))
        object.__setattr__(self, "axis", None if count == 1 or axis is None else int(axis))

    @property
    def scale(self) -> float:
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        return self.zero_points[0]


class TensorInfo(NamedTuple):
    """One of a model's inputs or outputs. A size that varies is None; so is a whole shape that cannot be foreseen."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any] | None
    quantization: Quantization | None


def along(quantization: Quantization, axis: int) -> Quantization:
    return Quantization(quantization.scales, quantization.zero_points, axis)


def check_quantization(quantization: Quantization, dtype: str, shape: Shape | None) -> None:
    """That it suits a tensor. A shape is given for constants, which alone may have several scales."""
    if dtype not in ("int8", "uint8") and (dtype != "int32" or shape is None):
        raise ModelError(f"a quantized tensor has type {dtype}; it must be int8 or uint8, or int32 for a constant")
    quant.check_range("a zero point", quantization.zero_points, dtypes.parse(dtype, "a tensor"))
    if quantization.axis is None:
        return
    if shape is None:
        raise ModelError("a computed tensor has a scale for each channel; only constants may")
    if not -len(shape) <= quantization.axis < len(shape) or shape[quantization.axis] != len(quantization.scales):
        raise ModelError(
            f"a tensor of shape {shape} has {len(quantization.scales)} scales along axis {quantization.axis}"
        )


def broadcast_scales(quantization: Quantization, rank: int) -> tuple[HostArray, HostArray]:
    """The scales and zero points, shaped to broadcast against a tensor."""
    shape = () if quantization.axis is None else (-1, *[1] * (rank - 1 - quantization.axis % rank))
    return np.array(quantization.scales, np.float32).reshape(shape), np.array(quantization.zero_points).reshape(shape)


@dataclass(eq=False)
class Value:
    """A tensor of a graph. Its shape and type are filled in once the inputs' shapes are known."""

    name: str
    dtype: str = ""
    shape: Shape = ()
    quantization: Quantization | None = None
    data: HostArray | None = None  # of a constant
    # The quantized constant that this one was dequantized from, which an 8-bit kernel can use in its place.
    stored: "Value | None" = None

    @staticmethod
    def of(data: HostArray, name: str = "", quantization: Quantization | None = None) -> "Value":
        return Value(name, data.dtype.name, data.shape, quantization, data)

    def like(self, shape: Shape) -> "Value":
        """A computed tensor of the same kind."""
        return Value(self.name, self.dtype, shape, self.quantization)

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def array(self) -> HostArray:
        assert self.data is not None
        return self.data

    def real(self) -> HostArray:
        """The numbers that a constant stands for, in float32."""
        if self.quantization is None:
            with np.errstate(over="ignore", invalid="ignore"):
                return self.array.astype(np.float32, copy=False)
        scales, zeros = broadcast_scales(self.quantization, self.rank)
        with np.errstate(over="ignore"):
            return np.asarray((self.array - zeros).astype(np.float32) * scales)

    def is_stored_as(self, other: "Value") -> bool:
        return (self.dtype, self.quantization) == (other.dtype, other.quantization)

    def __repr__(self) -> str:
        return f"<Value {self.name!r}>"
