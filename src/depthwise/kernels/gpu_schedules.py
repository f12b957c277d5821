"""The schedules for GPUs."""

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
from depthwise.kernels.gpu_stacked import GpuStacked
from depthwise.kernels.im2col import Im2col

_ON_TENSOR_CORES = (GpuBanded, GpuInterleaved, GpuStacked)
CONVOLUTIONS = (GpuRegisters, GpuShared, GpuDirect, GpuLines, *_ON_TENSOR_CORES, GpuDots, Gather, Im2col)
GRADIENTS = (GpuGradientRegisters, GpuGradientShared, GpuGradientDirect, GpuGradientLines, GpuGradientBanded)
