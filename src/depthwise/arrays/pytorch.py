"""PyTorch's tensors, on the CPU or CUDA. Imported only once one has been seen."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from depthwise import dtypes, runtimes
from depthwise.arrays.host import host_tensor
from depthwise.arrays.pytorch_storage import has_memory, resolved
from depthwise.arrays.tensor import QuickKind, Tensor, numpy_view
from depthwise.dtypes import DType
from depthwise.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from depthwise.problem.arguments import Shape
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.runtimes.base import Stream

_NAMES: dict[torch.dtype, DType] = {getattr(torch, name): name for name in dtypes.ITEMSIZE}


def _public_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# The private form, which PyTorch's own compiler calls, is twenty times as fast.
cuda_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)


def _new_tensor(shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        raise OutOfMemoryError(f"{device} has no memory for an array of shape {shape}: {error}") from error


def _refuse_tracing(name: str) -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise ArgumentTypeError(
            f"{name} is being traced by torch.jit.trace, which would leave the convolution out; "
            "trace torch.nn.functional's instead"
        )
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        raise ArgumentTypeError(
            f"{name} is being traced by make_fx or torch.export, which would leave the convolution out; "
            "use depthwise.torch instead"
        )


def _refuse_gradient(array: torch.Tensor, name: str) -> None:
    is_dual = forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None  # type: ignore[no-untyped-call]
    if is_dual or (array.requires_grad and torch.is_grad_enabled()):
        raise ArgumentError(
            f"{name} requires a gradient, which this call would drop; use depthwise.torch to keep it, or give "
            f"a tensor from detach(){'' if is_dual else ', or call under torch.no_grad()'}"
        )


class _Torch(QuickKind):
    is_watched, address_of = True, staticmethod(torch.Tensor.data_ptr)

    def inspect(self, array: Any, name: str) -> Tensor:
        _refuse_tracing(name)
        if array.dtype not in _NAMES:
            raise dtypes.unsupported(name, array.dtype)
        if not (array.is_cuda or array.is_cpu) or (array.is_cuda and torch.version.hip):
            raise ArgumentError(f"{name} is on {array.device}; move it to the CPU or an NVIDIA GPU")
        dtype, plain = _NAMES[array.dtype], resolved(array, name)
        _refuse_gradient(plain, name)
        strides = tuple(step * dtypes.ITEMSIZE[dtype] for step in plain.stride())
        address, shape, writable = plain.data_ptr(), tuple(plain.shape), plain is array
        if array.is_cuda:
            runtime, stream = runtimes.get(f"cuda:{array.get_device()}"), cuda_stream(array.get_device())
            return Tensor(self, array, runtime, address, shape, strides, dtype, writable, stream, owner=plain)
        view = numpy_view(address, shape, strides, dtypes.NUMPY[dtype], plain)
        view.flags.writeable = writable
        return host_tensor(self, array, view, name)

    def empty(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        return self.inspect(self.maker(like, shape, dtype)(), "the result")

    def release(self, tensor: Tensor, stream: Stream, was_written: bool) -> None:
        super().release(tensor, stream, was_written)
        if was_written:
            self.mark_written(tensor.array)

    def signature(self, array: Any) -> tuple[Hashable, int]:
        if _len_torch_dispatch_stack() or _are_functorch_transforms_active():
            return object(), 0  # a new result may have no memory, which only `inspect` would notice
        try:
            if has_memory(array) and forward_ad._current_level < 0:
                address, needs_gradient = array.data_ptr(), array.requires_grad and torch.is_grad_enabled()
                form: Any = (type(array), array.shape, array.stride(), array.dtype, array.device, array.is_neg())
                return (form, needs_gradient, address % FULL_ALIGNMENT), address
        except RuntimeError:  # it has no strides
            pass
        return object(), 0  # left for `inspect` to resolve or explain

    def maker(self, like: Tensor, shape: Shape, dtype: DType, is_temporary: bool = False) -> Callable[[], Any]:
        return functools.partial(_new_tensor, shape, getattr(torch, dtype), like.array.device)

    def stream_source(self, like: Tensor) -> Callable[[], Stream]:
        is_cuda = like.array.is_cuda
        return functools.partial(cuda_stream, like.array.get_device()) if is_cuda else super().stream_source(like)

    def mark_written(self, array: Any) -> None:
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)


KIND = _Torch()
