"""One description for any library's array, and what each library must supply beside it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from depthwise.dtypes import ITEMSIZE, DType, HostArray
from depthwise.problem.arguments import Shape, Spec
from depthwise.runtimes import DeviceRuntime, Runtime
from depthwise.runtimes.base import Address, Stream


@dataclass(slots=True)
class Tensor:
    """A strided view of memory. Strides count bytes."""

    kind: "Kind"
    array: Any  # the caller's object, or the one to return
    runtime: Runtime
    address: Address
    shape: Shape
    strides: tuple[int, ...]
    dtype: DType
    writable: bool = True
    stream: Stream = None
    # The same view in NumPy, if the memory is the host's.
    host: HostArray | None = None
    # What keeps the memory alive, where `array` does not.
    owner: object = None

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_plain(self) -> bool:
        """Say whether a kernel can load the elements: they are aligned, and in the machine's byte order."""
        if self.host is not None and not self.host.dtype.isnative:
            return False
        steps = (stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1)
        return math.gcd(self.runtime.position(self.address)[1], *steps) % self.itemsize == 0

    @property
    def is_dense(self) -> bool:
        return self.has_strides(dense_strides(self.shape, self.itemsize))

    def has_strides(self, strides: Sequence[int]) -> bool:
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, strides, strict=True))

    @property
    def extent(self) -> tuple[int, int]:
        """Return the bytes that the view spans, from and to, relative to its address."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches) + self.itemsize

    def viewed(self, shape: Shape, strides: tuple[int, ...]) -> "Tensor":
        """Return the same memory under other axes."""
        host = None if self.host is None else numpy_view(self.address, shape, strides, self.host.dtype, self)
        return replace(self, shape=shape, strides=strides, host=host)

    def with_axes(self, axes: Sequence[int | None]) -> "Tensor":
        """Return the given axes in that order, with a unit axis for each None."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        return self.viewed(shape, tuple(0 if axis is None else self.strides[axis] for axis in axes))


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def numpy_view(address: int, shape: Shape, strides: tuple[int, ...], dtype: np.dtype[Any], owner: object) -> HostArray:
    """Return a NumPy array over any address, which keeps `owner` alive. Only host memory may then be read."""
    interface = {
        "version": 3,
        # NumPy refuses a null address, which empty arrays may have.
        "data": (address or dtype.itemsize, False),
        "shape": shape,
        "strides": strides,
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


class Kind(ABC):
    """One library's arrays."""

    @abstractmethod
    def inspect(self, array: Any, name: str) -> Tensor:
        """Describe an array without copying it. `name` is the argument's, for errors."""

    @abstractmethod
    def empty(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        """Return a dense array where `like` lives, for use on its stream."""

    def temporary(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        """Return an array as `empty` does, for one that is dropped as soon as its kernels have been queued."""
        return self.empty(like, shape, dtype)

    def acquire(self, tensor: Tensor, stream: Stream) -> None:
        """Prepare the tensor for its first use on a stream."""
        if isinstance(tensor.runtime, DeviceRuntime) and tensor.stream != stream:
            tensor.runtime.order(tensor.stream, stream)

    def release(self, tensor: Tensor, stream: Stream, was_written: bool) -> None:
        """Hand the tensor back to its library, once all work on it has been queued."""
        if isinstance(tensor.runtime, DeviceRuntime) and tensor.stream != stream:
            tensor.runtime.order(stream, tensor.stream)

    def deliver(self, result: Tensor, like: Tensor) -> Any:
        """Return what the caller gets for a result that `empty` made."""
        return result.array


class QuickKind(Kind):
    """A library whose arrays are cheap to look at, so that a repeated call can skip validation."""

    # Whether the library wants `mark_written` called.
    is_watched = False

    # It gives the address of an array's first element.
    address_of: Callable[[Any], int]

    @abstractmethod
    def signature(self, array: Any) -> tuple[Hashable, int]:
        """Return all that `inspect` would find, with only the alignment of the address; and then the address."""

    @abstractmethod
    def maker(self, like: Tensor, shape: Shape, dtype: DType, is_temporary: bool = False) -> Callable[[], Any]:
        """Return a function that allocates a dense array where `like` lives, aligned for any kernel."""

    def stream_source(self, like: Tensor) -> Callable[[], Stream]:
        """Return a function that gives the library's current stream on the device where `like` lives."""
        return type(None)

    def mark_written(self, array: Any) -> None:
        """Tell the library that an array's contents have changed."""
