"""The schedules: each turns a problem into IR for one kind of machine."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from depthwise.kernels.cpu.channels import CpuChannels
from depthwise.kernels.cpu.direct import CpuDirect
from depthwise.kernels.cpu.dots import CpuDots
from depthwise.kernels.cpu.gradient_direct import CpuGradientDirect
from depthwise.kernels.cpu.gradient_packed import CpuGradientPacked
from depthwise.kernels.cpu.planes import CpuPlanes
from depthwise.kernels.cpu.rows import CpuRows
from depthwise.kernels.portable.gather import Gather
from depthwise.kernels.portable.im2col import Im2col
from depthwise.kernels.recipe import GradientRecipe, Schedule, Sizes, TunableRecipe
from depthwise.problem.layer import Computes
from depthwise.target import CpuTarget, Target

__all__ = ["GradientRecipe", "Schedule", "Sizes", "TunableRecipe", "all_recipes", "recipes_for"]

_Kinds: TypeAlias = tuple[type[TunableRecipe[Any]], ...]

_CPU: _Kinds = (CpuChannels, CpuRows, CpuPlanes, CpuDirect, CpuDots, Gather, Im2col)
_CPU_GRADIENTS: _Kinds = (CpuGradientPacked, CpuGradientDirect)


def _for_gpus(computes: Computes) -> _Kinds:
    """Import the GPU schedules only when they are needed, since that takes a fifth of a start-up on the CPU."""
    from depthwise.kernels.gpu import schedules

    return schedules.CONVOLUTIONS if computes == "output" else schedules.GRADIENTS


def recipes_for(target: Target, computes: Computes = "output") -> _Kinds:
    if isinstance(target, CpuTarget):
        return _CPU if computes == "output" else _CPU_GRADIENTS
    return _for_gpus(computes)


def all_recipes() -> Iterator[type[TunableRecipe[Any]]]:
    yield from _CPU + _CPU_GRADIENTS
    yield from _for_gpus("output") + _for_gpus("weight_gradient")
