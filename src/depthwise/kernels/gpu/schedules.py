"""Lists the schedules for GPUs."""

from typing import Any

from depthwise.kernels.gpu.banded import GpuBanded
from depthwise.kernels.gpu.compound.staged import GpuStagedStrips
from depthwise.kernels.gpu.compound.strips import GpuStrips
from depthwise.kernels.gpu.direct import GpuDirect
from depthwise.kernels.gpu.dots import GpuDots
from depthwise.kernels.gpu.gradient_banded import GpuGradientBanded
from depthwise.kernels.gpu.gradient_shared import GpuGradientShared
from depthwise.kernels.gpu.gradient_streams import GpuGradientDirect, GpuGradientLines, GpuGradientRegisters
from depthwise.kernels.gpu.interleaved import GpuInterleaved
from depthwise.kernels.gpu.lines import GpuLines
from depthwise.kernels.gpu.patches import GpuPatches
from depthwise.kernels.gpu.registers import GpuRegisters
from depthwise.kernels.gpu.shared import GpuShared
from depthwise.kernels.gpu.spans import GpuSpans
from depthwise.kernels.gpu.stacked import GpuStacked
from depthwise.kernels.portable.gather import Gather
from depthwise.kernels.portable.im2col import Im2col
from depthwise.kernels.recipe import TunableRecipe
from depthwise.problem.layer import Task

_IN_PLANES = (GpuShared, GpuSpans, GpuDirect, GpuLines)
_ON_TENSOR_CORES = (GpuBanded, GpuInterleaved, GpuStacked)
BY_TASK: dict[Task, tuple[type[TunableRecipe[Any]], ...]] = {
    "output": (GpuRegisters, GpuPatches, *_IN_PLANES, *_ON_TENSOR_CORES, GpuDots, Gather, Im2col),
    "weight_gradient": (
        GpuGradientRegisters,
        GpuGradientShared,
        GpuGradientDirect,
        GpuGradientLines,
        GpuGradientBanded,
    ),
    "statistics": (GpuStrips, GpuStagedStrips),
    "both_gradients": (GpuStrips, GpuStagedStrips),
}
