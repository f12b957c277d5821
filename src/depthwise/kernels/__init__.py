"""The schedules: each turns a problem into IR for one kind of machine."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, TypeAlias

from depthwise.kernels.cpu.channels import CpuChannels
from depthwise.kernels.cpu.compound_packed import CpuCompoundPacked
from depthwise.kernels.cpu.direct import CpuDirect
from depthwise.kernels.cpu.dots import CpuDots
from depthwise.kernels.cpu.gradient_direct import CpuGradientDirect
from depthwise.kernels.cpu.gradient_packed import CpuGradientPacked
from depthwise.kernels.cpu.planes import CpuPlanes
from depthwise.kernels.cpu.rows import CpuRows
from depthwise.kernels.portable.gather import Gather
from depthwise.kernels.portable.im2col import Im2col
from depthwise.kernels.recipe import GradientRecipe, Schedule, Sizes, TunableRecipe
from depthwise.problem.layer import Task
from depthwise.target import CpuTarget, Target

__all__ = ["GradientRecipe", "Schedule", "Sizes", "TunableRecipe", "all_recipes", "recipes_for"]

_Kinds: TypeAlias = tuple[type[TunableRecipe[Any]], ...]

_CPU: dict[Task, _Kinds] = {
    "output": (CpuChannels, CpuRows, CpuPlanes, CpuDirect, CpuDots, Gather, Im2col),
    "weight_gradient": (CpuGradientPacked, CpuGradientDirect),
    "statistics": (CpuCompoundPacked,),
    "both_gradients": (CpuCompoundPacked,),
}


def _for_gpus() -> dict[Task, _Kinds]:
    """Import the GPU schedules only when they are needed, since that takes a fifth of a start-up on the CPU."""
    from depthwise.kernels.gpu import schedules

    return schedules.BY_TASK


def recipes_for(target: Target, task: Task = "output") -> _Kinds:
    return (_CPU if isinstance(target, CpuTarget) else _for_gpus())[task]


def all_recipes() -> Iterator[type[TunableRecipe[Any]]]:
    yield from chain(*_CPU.values())
    yield from chain(*_for_gpus().values())
