"""Where a launch on PyTorch's tensors goes: the current CUDA stream, or PyTorch's own CPU threads."""

import functools
from collections.abc import Callable

import torch

from depthwise.arrays.pytorch import cuda_stream
from depthwise.runtimes.base import Stream
from depthwise.runtimes.cpu import teams


def _cpu_team() -> Stream:
    return teams.team(torch.get_num_threads(), torch._C.__file__)


def source(device: torch.device) -> Callable[[], Stream]:
    """A function that gives the device's stream at the time of a launch."""
    return functools.partial(cuda_stream, device.index) if device.type == "cuda" else _cpu_team
