"""Pointwise, dense and fully connected layers: what they compute, and how their sums begin and end."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from depthwise import dtypes
from depthwise.activation import IDENTITY, Activation
from depthwise.dtypes import DType, HostArray
from depthwise.ir import Expr, cast
from depthwise.kernels.common.activations import activate
from depthwise.kernels.network.base import Opener, Operation, Writer, open_axis
from depthwise.kernels.recipe import TargetT
from depthwise.problem.folding import LOW_BITS, MOST_TERMS, Folded, Row
from depthwise.problem.layer import UNIT_AXIS, Axis, Scaling


@dataclass(frozen=True)
class DenseLayer:
    """On NHWC images. A pointwise layer has unit axes, and counts each pixel as an image."""

    dtype: DType
    channels: int
    filters: int
    rows: Axis = UNIT_AXIS
    cols: Axis = UNIT_AXIS
    activation: Activation = IDENTITY
    scaling: Scaling | None = None
    # Of 8-bit weights less their zero points.
    weight_dtype: DType = "float32"
    # The channels of a tensor that is added before the activation: as many as the filters, fewer, or none.
    skip_channels: int = 0
    # x is NCHW.
    is_planar: bool = False

    @property
    def is_pointwise(self) -> bool:
        return self.rows == self.cols == UNIT_AXIS

    @property
    def terms(self) -> int:
        return self.rows.taps * self.cols.taps * self.channels

    @property
    def carries(self) -> bool:
        """Whether its 8-bit sums can range beyond 32 bits, so that each is kept as a `LongSum` all along."""
        return self.scaling is not None and self.scaling.is_long and self.terms > MOST_TERMS

    @property
    def pixels(self) -> int:
        """In one image of y."""
        return self.rows.nominal_outputs * self.cols.nominal_outputs


@dataclass(frozen=True)
class Dense(Operation[TargetT]):
    """A kernel of (x, w, bias, skip, y). In 8 bits the bias is the table that `folding` makes."""

    layer: DenseLayer

    def opened(self, argument: Opener) -> Self:
        if (layer := self.layer).is_pointwise:
            return self
        return replace(
            self, layer=replace(layer, rows=open_axis(layer.rows, argument), cols=open_axis(layer.cols, argument))
        )

    @abstractmethod
    def arrange(self, w: HostArray, bias: HostArray) -> tuple[HostArray, HostArray]:
        """Float weights of shape (KH, KW, C, filters), and the bias, as the kernel reads them."""

    @abstractmethod
    def arrange_folded(self, w: HostArray, folded: Folded) -> tuple[HostArray, HostArray]:
        """The same for 8 bits, where `w` is `folded.weights` in that shape."""

    def rows_for_stored(self, folded: Folded, input_zero: int) -> HostArray:
        """Those of `folded`. A sum that carries begins with the lower word of its bias alone."""
        rows = folded.rows_for_stored(input_zero)
        if self.layer.carries:
            high, rows[Row.BIAS] = np.divmod(rows[Row.BIAS], 1 << LOW_BITS)
            rows[Row.BASE] += high
        return rows


class DenseWriter(Writer):
    def __init__(self, operation: Dense[TargetT], weight_dtype: DType) -> None:
        super().__init__(operation)
        layer = self.layer = operation.layer
        self.accumulator = dtypes.accumulator(layer.dtype)
        self.x, self.w = self.pointer("x", layer.dtype), self.pointer("w", weight_dtype)
        self.bias, self.skip = self.pointer("bias", self.accumulator), self.pointer("skip", layer.dtype)
        self.y = self.pointer("y", layer.dtype, writable=True)

    def finish(self, total: Expr) -> Expr:
        """A float sum, activated and rounded for storing."""
        return cast(activate(self, self.layer.activation, self.let("total", total)), self.layer.dtype)
