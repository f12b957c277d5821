"""CPU: a depthwise layer and the pointwise one after it, a few rows at a time, so that what is between stays in cache.

It is the two layers' own kernels, one after the other, so its results are theirs to the bit.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from depthwise.ir import WORK_BEGIN, WORK_END, Kernel, ceil_div, minimum
from depthwise.ir.accesses import without_unused_pointers
from depthwise.kernels.cpu.channels import CpuChannels
from depthwise.kernels.cpu.dots import CpuDots
from depthwise.kernels.network.base import Operation, Writer
from depthwise.kernels.network.cpu_dense import CpuDense
from depthwise.kernels.recipe import Sizes, TunableRecipe
from depthwise.target import CpuTarget


class Strips(NamedTuple):
    """How a recipe numbers one image's items: [pass over the image][strip of rows][item in the strip]."""

    passes: int
    rows: int
    items: int


def strips_of(recipe: TunableRecipe[Any], sizes: Sizes) -> Strips | None:
    """None if its items are not strips of adjacent rows."""
    items = recipe.work(sizes._replace(batch=1))
    if isinstance(recipe, CpuChannels) and recipe.row_phases == 1:
        return Strips(items // recipe.strips(sizes.out_height), recipe.item_rows, 1)
    if isinstance(recipe, CpuDots) and recipe.phases.count == 1:
        return Strips(1, recipe.strip, items // ceil_div(sizes.out_height, recipe.strip))
    return None


@dataclass(frozen=True)
class CpuPair(Operation[CpuTarget]):
    """It has both layers' arrays but the one between them. The second layer's names begin with `pointwise_`."""

    depthwise: TunableRecipe[Any]
    sizes: Sizes  # of one image
    pointwise: CpuDense
    strips: int  # of the depthwise layer's, in an item

    name = "pair"

    @property
    def _order(self) -> Strips:
        order = strips_of(self.depthwise, self.sizes)
        assert order
        return order

    @property
    def rows(self) -> int:
        return self.strips * self._order.rows

    def work(self, count: int) -> int:
        return count * ceil_div(self.sizes.out_height, self.rows)

    def cycles(self, count: int) -> float:
        pixels = count * self.sizes.out_height * self.sizes.out_width
        return self.pointwise.cycles(pixels) + pixels * self.pointwise.layer.channels * self.depthwise.problem.taps / 8

    def build(self) -> Kernel:
        k, sizes, order, layer = Writer(self), self.sizes, self._order, self.pointwise.layer
        first, second = (without_unused_pointers(each.build()) for each in (self.depthwise, self.pointwise))
        own, pointwise = (
            {
                each.name: k.pointer(prefix + each.name, each.scalar, writable=each.writable)
                for each in kernel.pointers
                if each.name != inner
            }
            for kernel, prefix, inner in ((first, "", "y"), (second, "pointwise_", "x"))
        )
        row, all_strips = sizes.out_width * layer.channels, ceil_div(sizes.out_height, order.rows)
        between = k.allocate("between", layer.dtype, self.rows * row, "scratch")
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            turn, image = k.unflatten(item, turn=ceil_div(sizes.out_height, self.rows))
            top, strip = k.let("top", turn * self.rows), k.let("strip", turn * self.strips)
            strips = k.let("strips", minimum(all_strips - strip, self.strips))
            # The depthwise kernel is shown where its whole output would begin.
            arrays = own | {
                "x": k.offset("x_image", own["x"], image * sizes.x_image),
                "y": k.offset("whole", between, 0 - top * row),
            }
            with k.loop("pass", 0, order.passes) as each:
                begin = k.let("begin", (each * all_strips + strip) * order.items)
                k.inline(first, begin, begin + strips * order.items, arrays, self.depthwise.arguments(sizes))
            pixel = k.let("pixel", (image * sizes.out_height + top) * sizes.out_width)
            pixels = k.let("pixels", minimum(sizes.out_height - top, self.rows) * sizes.out_width)
            arrays = pointwise | {"x": between}
            if "skip" in pointwise:
                arrays["skip"] = k.offset("skip_rows", pointwise["skip"], pixel * layer.skip_channels)
            arrays["y"] = k.offset("y_rows", pointwise["y"], pixel * layer.filters)
            k.inline(second, 0, self.pointwise.items(pixels), arrays, [pixels])
        return k.kernel
