"""The schedules: each turns a problem into IR for one kind of machine."""

from typing import Any

from depthwise.kernels.cpu_channels import CpuChannels
from depthwise.kernels.cpu_direct import CpuDirect
from depthwise.kernels.cpu_rows import CpuRows
from depthwise.kernels.gpu_banded import GpuBanded
from depthwise.kernels.gpu_direct import GpuDirect
from depthwise.kernels.gpu_interleaved import GpuInterleaved
from depthwise.kernels.gpu_lines import GpuLines
from depthwise.kernels.gpu_registers import GpuRegisters
from depthwise.kernels.gpu_shared import GpuShared
from depthwise.kernels.recipe import Recipe, Schedule, Sizes
from depthwise.target import CpuTarget, Target

__all__ = ["Recipe", "Schedule", "Sizes", "recipes_for"]

_CPU: tuple[type[Recipe[Any]], ...] = (CpuChannels, CpuRows, CpuDirect)
_GPU: tuple[type[Recipe[Any]], ...] = (GpuRegisters, GpuShared, GpuDirect, GpuLines, GpuBanded, GpuInterleaved)


def recipes_for(target: Target) -> tuple[type[Recipe[Any]], ...]:
    return _CPU if isinstance(target, CpuTarget) else _GPU
