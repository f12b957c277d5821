"""Any array that speaks DLPack, on the host or a CUDA device. JAX's come this way."""

import sys
from typing import Any

from depthwise import dtypes, runtimes
from depthwise.arrays import capsules, device
from depthwise.arrays.host import host_tensor
from depthwise.arrays.tensor import Kind, Tensor, numpy_view
from depthwise.dtypes import DType
from depthwise.errors import ArgumentError, ArgumentTypeError, Error
from depthwise.problem.arguments import Shape
from depthwise.runtimes import DeviceRuntime
from depthwise.runtimes.base import Stream


def _capsule(array: Any, **options: Any) -> object:
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before version 1
        return array.__dlpack__(**options)


def _is_jax(array: Any) -> bool:
    return type(array).__module__.partition(".")[0] in ("jax", "jaxlib")


class _DLPack(Kind):
    def inspect(self, array: Any, name: str) -> Tensor:
        try:
            place, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (capsules.CPU, 0)
            is_cuda = place in (capsules.CUDA, capsules.CUDA_MANAGED)
            if not is_cuda and place not in (capsules.CPU, capsules.CUDA_PINNED):
                raise ArgumentError(f"{name} is on a device of DLPack type {int(place)}; move it to the host or CUDA")
            capsule = _capsule(array, stream=capsules.DEFAULT_STREAM) if is_cuda else _capsule(array)
            address, shape, strides, dtype, writable = capsules.read(capsule, name)
        except Error:
            raise
        except Exception as error:
            advice = ", or use depthwise.jax, which takes traced and sharded arrays" * _is_jax(array)
            raise ArgumentTypeError(
                f"{name} is a {type(array).__name__} that cannot be shared through DLPack ({error}); "
                f"give an array whose values exist, on one device{advice}"
            ) from error
        if is_cuda:
            runtime = runtimes.get(f"cuda:{index}")
            stream = runtime.default_stream
            return Tensor(self, array, runtime, address, shape, strides, dtype, writable, stream, owner=capsule)
        view = numpy_view(address, shape, strides, dtypes.NUMPY[dtype], capsule)
        view.flags.writeable = writable
        return host_tensor(self, array, view, name)

    def empty(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        return device.allocate(like.runtime, shape, dtype, like.stream)

    def release(self, tensor: Tensor, stream: Stream, was_written: bool) -> None:
        super().release(tensor, stream, was_written)
        # The producer knows nothing of our stream, and would reuse the memory as soon as it is dropped.
        if isinstance(tensor.runtime, DeviceRuntime):
            tensor.runtime.retain(tensor.owner, stream)

    def deliver(self, result: Tensor, like: Tensor) -> Any:
        if hasattr(like.array, "__array_namespace__"):
            library = like.array.__array_namespace__()
        else:
            library = sys.modules.get(type(like.array).__module__.partition(".")[0])
        if library and _is_jax(like.array):
            # DLPack knows one host, and JAX may have several CPU devices.
            return library.from_dlpack(device.DeviceArray(result), device=like.array.device)
        if library and hasattr(library, "from_dlpack") and library.__name__ != "numpy":
            return library.from_dlpack(device.DeviceArray(result))
        return device.DeviceArray(result) if result.host is None else result.host


DLPACK = _DLPack()
