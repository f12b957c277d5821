"""Chooses the causal convolution's kernel for tensors that lie a given way."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from depthwise.dtypes import ITEMSIZE
from depthwise.errors import ArgumentError
from depthwise.ir import Scalar
from depthwise.kernels.causal.frame import Causal, CausalRecipe, CausalSizes, Filter
from depthwise.kernels.causal.lines import CausalLines
from depthwise.kernels.causal.staged import CausalStaged
from depthwise.kernels.causal.walk import CausalWalk
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.target import GpuTarget, Target

# Filters that span more steps do not fit in a GPU thread's registers.
_WIDEST_IN_REGISTERS = 32
# In a line of fewer steps, many of a GPU's threads meet an end.
_SHORT_LINE = 128
# Idle threads work out offsets past a tensor's end, so 32 bits are trusted only well short of their limit.
_MOST_32_BIT_OFFSET = 2**30


class View(NamedTuple):
    """Says how a (batch, dim, length) tensor lies in memory."""

    strides: Sequence[int]
    address: int


def for_views(
    target: Target,
    filter: Filter,
    shape: Sequence[int],
    is_channels_last: bool,
    views: Sequence[View],
    id_type: Scalar | None,
    initial_strides: Sequence[int] | None,
) -> tuple[CausalRecipe[Target], CausalSizes]:
    """Return a pass's recipe and sizes.

    `views` are x and y; or x, its gradient and y's. Each has a stride of 1 along the innermost axis.
    """
    batch, dim, length = shape
    outer, inner = (2, 1) if is_channels_last else (1, 2)
    steps = [[view.strides[axis] * (shape[axis] > 1) for axis in (0, outer)] for view in views]
    strides = [step for pair in steps for step in pair]

    access, is_ragged = 1, False
    if isinstance(target, GpuTarget):
        access = math.gcd(FULL_ALIGNMENT, *(view.address for view in views)) // ITEMSIZE[filter.dtype]
        aligned = math.gcd(access, shape[inner], *strides)
        # Lines may begin anywhere, provided that they do so alike in every tensor.
        alike = math.gcd(access, *(step - own for pair in steps for step, own in zip(pair, steps[0], strict=True)))
        has_words = length < _SHORT_LINE and aligned * ITEMSIZE[filter.dtype] >= 4
        is_ragged = not is_channels_last and alike > aligned and not has_words
        access = alike if is_ragged else aligned

    span = filter.history + 1
    extents = [batch * pair[0] + (shape[outer] + span) * pair[1] + shape[inner] for pair in steps]
    extents.append(batch * dim * (length + 32) * 2)
    if initial_strides:
        extents += [sum(size * step for size, step in zip((batch, dim, span), initial_strides, strict=True))]
    extents.append(batch * dim * span)
    is_small = isinstance(target, GpuTarget) and max(extents) <= _MOST_32_BIT_OFFSET
    problem = Causal(
        filter,
        is_backward=len(views) == 3,
        is_channels_last=is_channels_last,
        id_type=id_type,
        has_initial=initial_strides is not None and filter.width > 1,
        access=access,
        is_ragged=is_ragged,
        index="int32" if is_small else "int64",
    )
    sizes = CausalSizes(batch, dim, length, *[*strides, 0, 0][:6], *(initial_strides or (0, 0, 0)))
    return choose(problem, target, dim, length), sizes


def _fits_in_registers(problem: Causal) -> bool:
    filter = problem.filter
    needs_more = problem.has_ids or filter.dtype == "float64"
    return not filter.is_wide or (filter.history < _WIDEST_IN_REGISTERS and not needs_more)


def choose(problem: Causal, target: Target, dim: int, length: int) -> CausalRecipe[Target]:
    filter = problem.filter
    if isinstance(target, GpuTarget) and _fits_in_registers(problem):
        if problem.is_channels_last:
            return CausalWalk.default(problem, target, dim)
        return CausalLines.default(problem, target, length < _SHORT_LINE)
    staged = CausalStaged.default(problem, target, dim)
    if isinstance(target, GpuTarget) and staged.nbytes > target.shared_bytes:
        dilated = f" and dilation is {filter.dilation}" * (filter.dilation > 1)
        raise ArgumentError(
            f"weight has width {filter.width}{dilated}, which needs {staged.nbytes} bytes of shared memory where this "
            f'GPU has {target.shared_bytes}; use conv1d with padding="causal" for such a filter'
        )
    return staged
