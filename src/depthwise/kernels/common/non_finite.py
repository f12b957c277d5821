"""Keeps NaNs and infinities to the sums that really contain them.

Fast loops multiply by zeros that stand for the padding, for outputs beyond a tile's edge or for entries off a band.
Zero times a NaN or an infinity is a NaN. So a kernel looks at its sums once they are complete, and if it finds a NaN,
it computes them again from their real terms alone. Finite data pays only for looking.
"""

from collections.abc import Iterable, Sequence

from depthwise.ir import Expr, Int, Name, all_of, is_nan, maximum, minimum, multiply_add, within
from depthwise.kernels.common.accessors import Coord
from depthwise.kernels.common.builders import ConvolutionBuilder, GradientBuilder
from depthwise.kernels.common.compound import CompoundBuilder
from depthwise.kernels.common.windows import each_tap, outputs_inside


def probed(probe: Expr, sums: Sequence[Expr]) -> Expr:
    """Return a probe that stays zero while all these sums are finite, and becomes a NaN otherwise."""
    for total in reversed(sums):
        probe = multiply_add(total, 0.0, probe)
    return probe


def exact_sum(k: ConvolutionBuilder, image: Int, channel: Int, oy: Int, ox: Int, start: Expr) -> Expr:
    """Sum one output tap by tap from global memory, with the weights rounded as tensor cores have them."""
    problem, total = k.problem, k.variable("exact", start)
    with (
        each_tap(k, "ky", problem.rows, k.height, oy) as (ky, iy),
        each_tap(k, "kx", problem.cols, k.width, ox) as (kx, ix),
    ):
        source, row = k.let_index("source", channel // problem.multiplier), k.let_index("iy", iy)
        raw = k.load("in", k.x, k.input.element(image, source, row, ix))
        weight = k.load("weight", k.w, k.weight_index(channel, ky * problem.cols.taps + kx))
        value = k.input.value("in", raw, Coord(image, k.input.for_channels(source), row, ix))
        k.assign(total, multiply_add(value, k.widen("weight", k.rounded(weight)), total))
    return total


def has_nan(k: GradientBuilder, sums: Iterable[Expr]) -> Expr:
    """Test whether any of these scalars is a NaN. Infinities of both signs also pass for one, which does no harm."""
    probe = k.variable("probe", k.zero())
    for total in sums:
        k.assign(probe, probe + total)
    return is_nan(probe)


def add_tap_terms(
    k: GradientBuilder,
    total: Name,
    image: Int,
    channel: Int,
    tap: tuple[Int, Int],
    corner: tuple[Int, Int],
    size: tuple[int, int],
    slices: tuple[Int, Int] = (0, 0),
) -> None:
    """Add to one tap's gradient its terms from a rectangle of outputs, leaving out those that do not exist.

    `tap`, `corner` and `size` are (row, column) pairs, and `slices` are those of x and of the gradient. Once the
    total is a NaN, the remaining rows are skipped.
    """
    rows, cols, (ky, kx) = k.problem.rows, k.problem.cols, tap
    (top, bottom), (left, right) = outputs_inside(rows, k.height, ky), outputs_inside(cols, k.width, kx)
    top, left = k.let_index("top", maximum(top, corner[0])), k.let_index("left", maximum(left, corner[1]))
    bottom = minimum(minimum(bottom, k.out_height), corner[0] + size[0])
    right = k.let("right", minimum(minimum(right, k.out_width), corner[1] + size[1]))
    with k.loop("oy", top, bottom) as oy, k.when(total <= total):
        part = k.variable("part", k.zero())
        with k.loop("ox", left, right) as ox:
            iy, ix = oy * rows.stride - rows.pad + ky * rows.dilation, ox * cols.stride - cols.pad + kx * cols.dilation
            value = k.input.read("in", image, channel // k.problem.multiplier, k.input.row_at(slices[0], iy), ix)
            grad = k.grad.read("grad", image, channel, k.grad.row_at(slices[1], oy), ox)
            k.assign(part, multiply_add(value, grad, part))
        k.assign(total, total + part)


def add_pixel_term(k: CompoundBuilder, total: Name, image: Int, channel: Int, tap: Int, iy: Int, ix: Int) -> None:
    """Add to the gradient of one filter's tap the term of one pixel of x, if an output reads it through that tap."""
    rows, cols = k.problem.rows, k.problem.cols
    kx, ky = k.unflatten(tap, kx=cols.taps)
    top, left = k.let("top", iy + rows.pad - ky * rows.dilation), k.let("left", ix + cols.pad - kx * cols.dilation)
    is_inside = all_of(within(top, k.out_height * rows.stride), within(left, k.out_width * cols.stride))
    with k.when(is_inside), k.when(all_of(top % rows.stride < 1, left % cols.stride < 1)):
        value = k.input.read("in", image, channel // k.problem.multiplier, iy, ix)
        grad = k.grad.read("grad", image, channel, top // rows.stride, left // cols.stride)
        k.assign(total, multiply_add(value, grad, total))
