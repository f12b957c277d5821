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
from depthwise.target import CpuTarget, Target

__all__ = ["GradientRecipe", "Schedule", "Sizes", "TunableRecipe", "all_recipes", "recipes_for"]

_Kinds: TypeAlias = tuple[type[TunableRecipe[Any]], ...]

_CPU: _Kinds = (CpuChannels, CpuRows, CpuPlanes, CpuDirect, CpuDots, Gather, Im2col)
_CPU_GRADIENTS: _Kinds = (CpuGradientPacked, CpuGradientDirect)


def _for_gpus(is_weight_gradient: bool) -> _Kinds:
    """Importing them takes a fifth of a start-up on the CPU."""
    from depthwise.kernels.gpu import schedules

    return schedules.GRADIENTS if is_weight_gradient else schedules.CONVOLUTIONS


def recipes_for(target: Target, is_weight_gradient: bool = False) -> _Kinds:
    if isinstance(target, CpuTarget):
        return _CPU_GRADIENTS if is_weight_gradient else _CPU
    return _for_gpus(is_weight_gradient)


def all_recipes() -> Iterator[type[TunableRecipe[Any]]]:
    yield from _CPU + _CPU_GRADIENTS
    yield from _for_gpus(False) + _for_gpus(True)
