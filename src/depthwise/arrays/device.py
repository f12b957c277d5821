"""The library's own arrays on a device."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from depthwise import dtypes, runtimes
from depthwise.arrays import capsules
from depthwise.arrays.host import aligned_empty
from depthwise.arrays.mapping import Mapping
from depthwise.arrays.tensor import Kind, Tensor, dense_strides
from depthwise.dtypes import DType, HostArray
from depthwise.errors import ArgumentError, Error
from depthwise.problem.arguments import Shape
from depthwise.runtimes import Device, DeviceRuntime, Runtime, forks
from depthwise.runtimes.base import Memory, Stream

_DLPACK_TYPES = {"cpu": capsules.CPU, "cuda": capsules.CUDA}


class _Loan:
    """Stands for memory that another library has seen, which is retired once nothing refers to this."""


class DeviceArray:
    """A dense array that stays on a device between calls. `dw.to_device` makes one."""

    _mapping: Mapping | None = None
    _is_in_block = _is_lent = False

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
        """Return a copy on the host, once the work queued on the array is done."""
        copy = aligned_empty(self.shape, self.dtype)[0]
        with forks.guard if self._mapping else nullcontext():
            tensor, host = self._tensor, self._mapping.view() if self._mapping else self._tensor.host
        if host is not None:
            copy[...] = host
        elif isinstance(tensor.runtime, DeviceRuntime) and copy.size:
            tensor.runtime.download(tensor.address, copy, tensor.stream)
        return copy

    @contextmanager
    def mapped(self) -> Iterator[HostArray]:
        """Return a NumPy view to read and write within a `with` block, in which the array cannot be passed to a call.

        It is no copy where the device shares the host's memory. The CPU and OpenCL back ends offer it.
        A view or slice that is kept after the block keeps its values, whatever later calls do.
        """
        self._mapping = Mapping(self._usable("the array"))
        view, self._is_in_block = self._mapping.view(), True
        try:
            yield view
        finally:
            view.flags.writeable = self._is_in_block = False

    def _usable(self, name: str) -> Tensor:
        """Return the tensor, for a kernel to use.

        If views of its memory were kept, they keep it, and the array moves.
        """
        if self._is_in_block:
            raise ArgumentError(f"{name} is still mapped; use it after its `with .mapped()` block has ended")
        if self._mapping:
            with forks.guard:
                if (mapping := self._mapping) and not mapping.is_viewed:
                    mapping.close()
                elif mapping and not self._is_lent:
                    self._tensor = _tensor_of(mapping.view(), self._tensor.runtime, self._tensor.stream)
                self._mapping = None
        return self._tensor

    def _lend(self) -> Tensor:
        """Return the tensor, for another library to use."""
        if not self._is_lent:
            tensor = self._tensor if self._is_in_block else self._usable("the array")
            if isinstance(tensor.runtime, DeviceRuntime):
                self._tensor = replace(tensor, owner=(loan := _Loan()))
                weakref.finalize(loan, tensor.runtime.retire, tensor, self.nbytes).atexit = False
            self._is_lent = True
        return self._tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot be viewed from the host without a copy")
        return np.asarray(self.numpy(), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device.backend != "cuda" or self._tensor.dtype == "bfloat16":
            raise AttributeError(f"a {self.dtype} array on {self.device} has no __cuda_array_interface__")
        tensor = self._lend()
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (tensor.address if self.size else 0, False),
            "strides": None if tensor.is_dense else tensor.strides,
            "stream": tensor.stream or capsules.DEFAULT_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device.backend not in _DLPACK_TYPES:
            raise BufferError(
                f"an array on {self.device} cannot be shared through DLPack; use .numpy(), or ask for device='cpu'"
            )
        return _DLPACK_TYPES[self.device.backend], self.device.index

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        runtime = self._tensor.runtime if dl_device is None else _runtime_of(dl_device)
        is_elsewhere = runtime.device != self.device
        place = self.__dlpack_device__() if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        if is_elsewhere and copy is not None and not copy:
            raise BufferError(f"copy is False, but an array on {self.device} reaches {runtime.device} only as a copy")
        if stream not in (None, -1) and not (place[0] == capsules.CUDA and isinstance(stream, int) and stream >= 0):
            raise ArgumentError(f"stream is {stream!r}; give None, or on CUDA a stream's handle or -1")
        is_copy = bool(copy) or is_elsewhere
        source = DeviceArray(_tensor_of(self.numpy(), runtime, runtime.default_stream)) if is_copy else self
        tensor = source._lend()
        if isinstance(runtime, DeviceRuntime) and stream not in (None, -1, 0, capsules.DEFAULT_STREAM):
            runtime.order(tensor.stream, stream)
        return capsules.make(tensor, place, max_version, is_copy)

    def __reduce__(self) -> tuple[Any, ...]:
        # By value: a copy of the fields would keep the address of memory that it does not own.
        return _restore, (self.numpy(), str(self.device))

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={str(self.device)!r})"


def _runtime_of(dl_device: Any) -> Runtime:
    backend = {code: name for name, code in _DLPACK_TYPES.items()}.get(dl_device[0])
    if backend is None:
        raise BufferError(f"dl_device is {dl_device!r}; give the CPU, (1, 0), or a CUDA device, (2, index)")
    try:
        return runtimes.get(f"{backend}:{dl_device[1]}")
    except Error as error:
        raise BufferError(f"dl_device is {dl_device!r}, which cannot be used: {error}") from error


def _restore(values: HostArray, device: str) -> DeviceArray:
    runtime = runtimes.get(device)
    return DeviceArray(_tensor_of(values, runtime, runtime.default_stream))


def _tensor_of(values: HostArray, runtime: Runtime, stream: Stream) -> Tensor:
    """Return a contiguous array's copy."""
    dtype = dtypes.parse(values.dtype, "the array")
    if isinstance(runtime, DeviceRuntime):
        return tensor_in(runtime.upload(values, stream), runtime, values.shape, dtype, stream)
    tensor = allocate(runtime, values.shape, dtype, stream)
    assert tensor.host is not None
    tensor.host[...] = values
    return tensor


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
    """Allocate zeroed bytes, for use on any stream."""
    zeros = allocate(runtimes.get("cpu"), (nbytes,), "uint8", None)
    assert zeros.host is not None
    zeros.host.fill(0)
    if not isinstance(runtime, DeviceRuntime):
        return replace(zeros, runtime=runtime)
    return tensor_in(runtime.upload_shared(zeros.host), runtime, (nbytes,), "uint8", None)


class _Device(Kind):
    def inspect(self, array: Any, name: str) -> Tensor:
        tensor: Tensor = array._usable(name)
        return replace(tensor, array=array)

    def empty(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        return allocate(like.runtime, shape, dtype, like.stream)

    def deliver(self, result: Tensor, like: Tensor) -> Any:
        return DeviceArray(result)


DEVICE = _Device()
