"""Describes the arrays that a layer's kernels read and write."""

from typing import Literal, NamedTuple, TypeAlias

from depthwise.dtypes import DType

# An array is shaped like x, like y or like the weights, or it has one value for each channel of x or of y.
Extent: TypeAlias = Literal["input", "output", "weights", "input_channels", "output_channels"]


class Operand(NamedTuple):
    """One array of a problem. The engine passes it to the kernel parameter that has the same name."""

    name: str
    dtype: DType
    extent: Extent
    is_written: bool = False

    @property
    def is_image(self) -> bool:
        """Say whether the array holds a batch of images. All images of one extent have the same strides."""
        return self.extent in ("input", "output")
