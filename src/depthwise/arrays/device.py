"""The library's own arrays on a device."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from depthwise import dtypes, runtimes
from depthwise.arrays import capsules
from depthwise.arrays.host import aligned_empty
from depthwise.arrays.tensor import Kind, Tensor, dense_strides
from depthwise.dtypes import DType, HostArray
from depthwise.errors import DeviceError
from depthwise.problem.arguments import Shape
from depthwise.runtimes import Device, DeviceRuntime, Runtime
from depthwise.runtimes.base import Memory, Stream


class DeviceArray:
    """A dense array that stays on a device between calls. `dw.to_device` makes one."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property
    def shape(self) -> Shape:
        return self._tensor.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.NUMPY[self._tensor.dtype]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._tensor.size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Device:
        return self._tensor.runtime.device

    def numpy(self) -> HostArray:
        """A copy on the host, once the work queued on the array is done."""
        tensor = self._tensor
        copy = aligned_empty(self.shape, self.dtype)[0]
        if tensor.host is not None:
            copy[...] = tensor.host
        elif isinstance(tensor.runtime, DeviceRuntime) and copy.size:
            tensor.runtime.download(tensor.address, copy, tensor.stream)
        return copy

    @contextmanager
    def mapped(self) -> Iterator[HostArray]:
        """A NumPy view to read and write within a `with` block, in which the array must not be used otherwise.

        It is no copy where the device shares the host's memory. The CPU and OpenCL back ends offer it.
        """
        tensor, runtime = self._tensor, self._tensor.runtime
        mapping: AbstractContextManager[HostArray] | None
        if isinstance(runtime, DeviceRuntime) and self.size:
            mapping = runtime.map(tensor.address, self.nbytes, tensor.stream)
        else:
            mapping = nullcontext(self.numpy() if tensor.host is None else tensor.host)
        if mapping is None:
            raise DeviceError(f"an array on {self.device} cannot be mapped; use .numpy() and dw.to_device")
        with mapping as memory:
            view = memory.view(self.dtype).reshape(self.shape)
            try:
                yield view
            finally:
                # A later write would reach the array on some devices, and freed memory on others.
                view.flags.writeable = False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot be viewed from the host without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        types = {"cpu": capsules.CPU, "cuda": capsules.CUDA}
        if self.device.backend not in types:
            raise BufferError(f"an array on {self.device} cannot be shared through DLPack; use .numpy()")
        return types[self.device.backend], self.device.index

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        device, tensor = self.__dlpack_device__(), self._tensor
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(f"an array on {self.device} is shared through DLPack only where it is, uncopied")
        if isinstance(tensor.runtime, DeviceRuntime) and stream not in (None, -1, 0, 1):
            tensor.runtime.order(tensor.stream, stream)
        return capsules.make(tensor, device, max_version)

    def __reduce__(self) -> tuple[Any, ...]:
        # By value: a copy of the fields would keep the address of memory that it does not own.
        return _restore, (self.numpy(), str(self.device))

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={str(self.device)!r})"


def _restore(values: HostArray, device: str) -> DeviceArray:
    runtime, dtype = runtimes.get(device), dtypes.parse(values.dtype, "the array")
    stream = runtime.default_stream
    if isinstance(runtime, DeviceRuntime):
        return DeviceArray(tensor_in(runtime.upload(values, stream), runtime, values.shape, dtype, stream))
    tensor = allocate(runtime, values.shape, dtype, stream)
    assert tensor.host is not None
    tensor.host[...] = values
    return DeviceArray(tensor)


def tensor_in(memory: Memory, runtime: Runtime, shape: Shape, dtype: DType, stream: Stream) -> Tensor:
    strides = dense_strides(shape, dtypes.ITEMSIZE[dtype])
    return Tensor(DEVICE, None, runtime, memory.address, shape, strides, dtype, stream=stream, owner=memory)


def allocate(runtime: Runtime, shape: Shape, dtype: DType, stream: Stream) -> Tensor:
    if isinstance(runtime, DeviceRuntime):
        memory = runtime.allocate(math.prod(shape) * dtypes.ITEMSIZE[dtype], stream)
        return tensor_in(memory, runtime, shape, dtype, stream)
    host, address = aligned_empty(shape, dtypes.NUMPY[dtype])
    return Tensor(DEVICE, None, runtime, address, shape, host.strides, dtype, host=host)


def allocate_lasting(runtime: Runtime, nbytes: int) -> Tensor:
    """Zeroed bytes, for use on any stream."""
    zeros = allocate(runtimes.get("cpu"), (nbytes,), "uint8", None)
    assert zeros.host is not None
    zeros.host.fill(0)
    if not isinstance(runtime, DeviceRuntime):
        return replace(zeros, runtime=runtime)
    return tensor_in(runtime.upload_shared(zeros.host), runtime, (nbytes,), "uint8", None)


class _Device(Kind):
    def inspect(self, array: Any, name: str) -> Tensor:
        tensor: Tensor = array._tensor
        return replace(tensor, array=array)

    def empty(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        return allocate(like.runtime, shape, dtype, like.stream)

    def deliver(self, result: Tensor, like: Tensor) -> Any:
        return DeviceArray(result)


DEVICE = _Device()
