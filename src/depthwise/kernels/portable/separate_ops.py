"""Runs fused operations in launches of their own, on a GPU that binds too few arrays to do them in a layer's kernel.

Each launch rounds its result to the data's type, as a separate layer would.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from depthwise import dtypes
from depthwise.dtypes import DType
from depthwise.executable import ExecutableBuilder, Ref
from depthwise.ir import GROUP, THREAD, Builder, Kernel, cast, ceil_div
from depthwise.kernels.common.fused import emit, leading_steps
from depthwise.kernels.recipe import Recipe, Sizes
from depthwise.problem.fused import Side, Steps
from depthwise.problem.layer import Layout, Problem
from depthwise.target import GpuTarget


@dataclass(frozen=True)
class SeparateOps(Recipe[GpuTarget]):
    """Applies some steps to each element of `source` and stores it in `result`, which has the same strides.

    Its sizes are the batch, the elements from one image to the next, and the pixels of an image.
    """

    target: GpuTarget
    layout: Layout
    dtype: DType
    channels: int
    pitch: int  # in NHWC, the elements from one pixel to the next
    steps: Steps
    is_in_place: bool  # it reads `result`, and has no `source`

    name = "separate_ops"

    @property
    def group_size(self) -> int:
        return min(128, self.target.max_group)

    def lower(self, sizes: tuple[int, int, int], arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        batch, _, pixels = sizes
        into.launch(self, ceil_div(batch * pixels * self.channels, self.group_size), sizes, 0, arrays)

    def build(self) -> Kernel:
        k = Builder("depthwise_separate_ops", f"{', '.join(str(op) for op, _ in self.steps)} on {self.dtype}")
        k.kernel.group_size, k.kernel.fuses = self.group_size, self.target.fuses
        result = k.pointer("result", self.dtype, writable=True)
        source = result if self.is_in_place else k.pointer("source", self.dtype)
        arrays = {each.name: k.pointer(each.name, each.dtype) for _, operands in self.steps for each in operands}
        batch, step, pixels = (k.integer(name) for name in ("batch", "image_step", "pixels"))
        flat, summed = k.let("flat", cast(GROUP, "int64") * self.group_size + THREAD), dtypes.accumulator(self.dtype)
        if self.layout == "NHWC":
            channel, pixel, image = k.unflatten(flat, channel=self.channels, pixel=pixels)
            index = k.let("index", image * step + pixel * self.pitch + channel)
        else:
            pixel, channel, image = k.unflatten(flat, pixel=pixels, channel=self.channels)
            index = k.let("index", image * step + channel * pixels + pixel)
        with k.when(image < batch):
            value = k.let("value", cast(k.load("in", source, index), summed))
            for op, operands in self.steps:
                loaded = [
                    k.load(each.name, arrays[each.name], index if each.is_image else channel) for each in operands
                ]
                value = emit(k, op, value, [k.let("operand", cast(each, summed)) for each in loaded])
            k.store(result, index, cast(value, self.dtype))
        return k.kernel


def lower_steps(
    steps: Steps, side: Side, problem: Problem, sizes: Sizes, arrays: Mapping[str, Ref], into: ExecutableBuilder
) -> None:
    """Append as few launches as can take `source` through these steps to `result`. The two may be one array."""
    if side == "input":
        shape, integers = (problem.channels, problem.x_pitch), (sizes.batch, sizes.x_image, sizes.pixels)
    else:
        shape = problem.out_channels, problem.y_pitch
        integers = sizes.batch, sizes.y_image, sizes.out_pixels
    is_in_place = arrays["source"] == arrays["result"]
    while steps:
        assert isinstance(into.target, GpuTarget)
        taken = leading_steps(steps, into.target.arrays - (1 if is_in_place else 2)) or steps[:1]
        SeparateOps(into.target, problem.layout, problem.dtype, *shape, taken, is_in_place).lower(
            integers, arrays, into
        )
        steps, is_in_place = steps[len(taken) :], True
