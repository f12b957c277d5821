"""Arrays that offer only `__cuda_array_interface__`, as Numba's and PyCUDA's do."""

import operator
from typing import Any, NamedTuple, cast

import numpy as np

from depthwise import dtypes, runtimes
from depthwise.arrays import device
from depthwise.arrays.tensor import Kind, Tensor, dense_strides
from depthwise.dtypes import DType
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.problem.arguments import Shape
from depthwise.runtimes import DeviceRuntime, Runtime
from depthwise.runtimes.base import Stream


class _Producer(NamedTuple):
    array: Any
    # Where its pending work is. Calls do not run there, since the stream may not outlive their results.
    stream: int | None


def is_offered(array: Any) -> bool:
    try:
        return hasattr(array, "__cuda_array_interface__")
    except Exception:  # inspecting the array will report it
        return True


def _runtime_at(address: int, name: str) -> Runtime:
    first = runtimes.get("cuda")
    if not address:
        return first
    from depthwise.runtimes.cuda import driver

    if not (place := driver.place_of(address)):
        raise ArgumentError(f"{name} is at address {address:#x}, which is no CUDA memory; give an array on the GPU")
    runtime = runtimes.get(f"cuda:{place.device}")
    if place.context and place.context != int(cast(Any, runtime).context):
        raise ArgumentError(
            f"{name} belongs to a CUDA context of its own; make it in the device's primary context, "
            "as `import pycuda.autoprimaryctx` does"
        )
    return runtime


class _CudaInterface(Kind):
    def inspect(self, array: Any, name: str) -> Tensor:
        try:
            fields = array.__cuda_array_interface__
            address, is_read_only = operator.index(fields["data"][0] or 0), fields["data"][1]
            shape, element = tuple(map(operator.index, fields["shape"])), np.dtype(fields["typestr"])
            strides = tuple(map(operator.index, fields.get("strides") or dense_strides(shape, element.itemsize)))
            producer = _Producer(array, operator.index(fields.get("stream") or 0) or None)
        except Exception as error:
            raise ArgumentTypeError(
                f"{name} is a {type(array).__name__} whose __cuda_array_interface__ cannot be read ({error!r}); "
                "give an array whose values exist"
            ) from error
        if len(strides) != len(shape) or min(shape, default=0) < 0 or (all(shape) and not address):
            raise ArgumentError(
                f"{name} has shape {shape} and strides {strides} at address {address:#x}, which describe no array; "
                "give an array whose values exist"
            )
        if fields.get("mask") is not None:
            raise ArgumentError(f"{name} has a mask; fill its masked elements, and give an array without one")
        if not element.isnative:
            raise ArgumentTypeError(f"{name} has type {element}; on a device it must have the native byte order")
        dtype, runtime = dtypes.parse(element, name), _runtime_at(address, name)
        stream = runtime.default_stream
        return Tensor(self, array, runtime, address, shape, strides, dtype, not is_read_only, stream, owner=producer)

    def empty(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        return device.allocate(like.runtime, shape, dtype, like.stream)

    def acquire(self, tensor: Tensor, stream: Stream) -> None:
        super().acquire(tensor, stream)
        assert isinstance(tensor.runtime, DeviceRuntime) and isinstance(tensor.owner, _Producer)
        if tensor.owner.stream:
            tensor.runtime.order(tensor.owner.stream, stream)

    def release(self, tensor: Tensor, stream: Stream, was_written: bool) -> None:
        super().release(tensor, stream, was_written)
        assert isinstance(tensor.runtime, DeviceRuntime) and isinstance(tensor.owner, _Producer)
        if tensor.owner.stream:
            tensor.runtime.order(stream, tensor.owner.stream)
        # The producer knows nothing of our stream, and would reuse the memory as soon as it is dropped.
        tensor.runtime.retain(tensor.owner, stream)

    def deliver(self, result: Tensor, like: Tensor) -> Any:
        return device.DeviceArray(result)


CUDA_INTERFACE = _CudaInterface()
