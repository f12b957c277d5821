"""The schedules: each turns a problem into IR for one kind of machine."""

from typing import Any, TypeAlias

from depthwise.kernels.cpu_channels import CpuChannels
from depthwise.kernels.cpu_direct import CpuDirect
from depthwise.kernels.cpu_dots import CpuDots
from depthwise.kernels.cpu_gradient_direct import CpuGradientDirect
from depthwise.kernels.cpu_gradient_packed import CpuGradientPacked
from depthwise.kernels.cpu_rows import CpuRows
from depthwise.kernels.gather import Gather
from depthwise.kernels.gpu_banded import GpuBanded
from depthwise.kernels.gpu_direct import GpuDirect
from depthwise.kernels.gpu_dots import GpuDots
from depthwise.kernels.gpu_gradient_banded import GpuGradientBanded
from depthwise.kernels.gpu_gradient_shared import GpuGradientShared
from depthwise.kernels.gpu_gradient_streams import GpuGradientDirect, GpuGradientLines, GpuGradientRegisters
from depthwise.kernels.gpu_interleaved import GpuInterleaved
from depthwise.kernels.gpu_lines import GpuLines
from depthwise.kernels.gpu_registers import GpuRegisters
from depthwise.kernels.gpu_shared import GpuShared
from depthwise.kernels.im2col import Im2col
from depthwise.kernels.recipe import GradientRecipe, Recipe, Schedule, Sizes
from depthwise.target import CpuTarget, Target

__all__ = ["RECIPES", "GradientRecipe", "Recipe", "Schedule", "Sizes", "recipes_for"]

_Kinds: TypeAlias = tuple[type[Recipe[Any]], ...]

_CPU: _Kinds = (CpuChannels, CpuRows, CpuDirect, CpuDots, Gather, Im2col)
_GPU: _Kinds = (GpuRegisters, GpuShared, GpuDirect, GpuLines, GpuBanded, GpuInterleaved, GpuDots, Gather, Im2col)
_CPU_GRADIENTS: _Kinds = (CpuGradientPacked, CpuGradientDirect)
_GPU_GRADIENTS: _Kinds = (
    GpuGradientRegisters,
    GpuGradientShared,
    GpuGradientDirect,
    GpuGradientLines,
    GpuGradientBanded,
)
RECIPES: _Kinds = (*_CPU, *_GPU, *_CPU_GRADIENTS, *_GPU_GRADIENTS)


def recipes_for(target: Target, is_weight_gradient: bool = False) -> _Kinds:
    if is_weight_gradient:
        return _CPU_GRADIENTS if isinstance(target, CpuTarget) else _GPU_GRADIENTS
    return _CPU if isinstance(target, CpuTarget) else _GPU
