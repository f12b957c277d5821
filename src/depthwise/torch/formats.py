"""The memory format of the result of PyTorch's own convolution, which a converted layer's must have too.

This follows `_select_conv_backend` and `determine_backend_memory_format` in ATen's Convolution.cpp. It cannot call
them, since `torch.compile` traces it.
"""

from typing import TypeAlias

import torch

from depthwise.torch.geometry import Geometry, Sizes

_NNPACK_BATCH, _NNPACK_TAPS = 16, 16
_MKLDNN_BATCH = 16

# Whether the user has left cuDNN and oneDNN enabled.
Backends: TypeAlias = tuple[bool, bool]


def _mkldnn_types() -> tuple[torch.dtype, ...]:
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return ()
    has_bfloat16, has_float16 = (
        torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    )
    return (torch.float32, *[torch.bfloat16] * has_bfloat16, *[torch.float16] * has_float16)


_MKLDNN_TYPES = _mkldnn_types()


def enabled_backends() -> Backends:
    return torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()


# This is all that `torch.compiler.assume_constant_result` does, apart from the slow import of the compiler.
enabled_backends._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _looks_channels_last(shape: Sizes, strides: Sizes) -> bool:
    """This is `Tensor::suggest_memory_format`, for a 1-D layer's tensor after `unsqueeze(2)`."""
    if len(shape) == 3:
        shape, strides = (*shape[:2], 1, shape[2]), (*strides[:2], shape[2] * strides[2], strides[2])
    if strides[1] == 0:
        return False
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def is_ambiguous(x: torch.Tensor, w: torch.Tensor) -> bool:
    """A single pixel fits both formats, and each of PyTorch's copies may then change which one its strides suggest."""
    rank = w.ndim - 2
    if any(size != 1 for size in x.shape[-rank:]):
        return False
    return any(step != 1 for step in x.stride()[-rank:]) or _looks_channels_last(w.shape, w.stride())


def _runs_on_nnpack(x: torch.Tensor, w: torch.Tensor, geometry: Geometry) -> bool:
    return (
        x.dtype == torch.float32
        and all(each == 1 for each in geometry.dilation)
        and all(pad < taps <= _NNPACK_TAPS for pad, taps in zip(geometry.padding[::2], w.shape[2:], strict=True))
        and x.shape[0] >= _NNPACK_BATCH
    )


def _has_threads() -> bool:
    return torch.get_num_threads() > 1


_has_threads._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _repays_mkldnn(x: torch.Tensor, w: torch.Tensor, geometry: Geometry) -> bool:
    """On one thread, PyTorch has code of its own for a few float32 images under a filter of one row and one column."""
    is_simple = all(each == 1 for each in (*geometry.stride, *geometry.dilation, *w.shape[-2:]))
    return not is_simple or x.dtype != torch.float32 or _has_threads() or x.shape[0] >= _MKLDNN_BATCH


def is_pytorchs_channels_last(
    x: torch.Tensor,
    w: torch.Tensor,
    shape: Sizes,
    geometry: Geometry,
    output_padding: Sizes | None,
    backends: Backends,
) -> bool:
    """For a batched x that has been through autocast. Only a transposed layer has `output_padding`."""
    # A 1-D input is made contiguous first.
    is_asked = _looks_channels_last(w.shape, w.stride()) or (x.ndim > 3 and _looks_channels_last(x.shape, x.stride()))
    if not is_asked or x.shape[0] == 0:
        return False
    cudnn, mkldnn = backends
    # Neither library takes a whole stride of extra outputs.
    fits = output_padding is None or all(
        extra < step for extra, step in zip(output_padding, geometry.stride, strict=True)
    )
    if x.is_cuda:  # only cuDNN keeps channels_last
        is_too_old = x.dtype == torch.bfloat16 and torch.cuda.get_device_properties(x.device).major < 8
        return cudnn and fits and x.dtype != torch.float64 and not is_too_old
    if x.ndim == 5:  # only oneDNN keeps channels_last_3d
        return mkldnn and fits and x.dtype in _MKLDNN_TYPES and _repays_mkldnn(x, w, geometry)
    if mkldnn and fits and x.dtype in _MKLDNN_TYPES:
        return True
    if output_padding is None and _runs_on_nnpack(x, w, geometry):
        return False
    # The groups' results are concatenated, and those of a single element for each image count as contiguous.
    return shape[1] > x.shape[1] or any(size != 1 for size in shape[2:])
