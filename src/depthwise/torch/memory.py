"""The quickest way to an empty tensor from PyTorch's allocator."""

from collections.abc import Callable

import torch

from depthwise import errors
from depthwise.torch.geometry import Sizes


class OutOfMemoryError(errors.OutOfMemoryError, torch.OutOfMemoryError):
    """Caught by code that expects either library's error."""


def allocator(device: torch.device) -> Callable[[Sizes, Sizes, torch.dtype], torch.Tensor]:
    """A function of (shape, strides, dtype) that makes an empty tensor on the device."""

    def public(shape: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    # The form that Inductor's code calls skips the dispatcher, but knows only the current device.
    quick = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", public)
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return quick
    index, current = device.index, torch._C._cuda_getDevice
    return lambda shape, strides, dtype: (quick if current() == index else public)(shape, strides, dtype)
