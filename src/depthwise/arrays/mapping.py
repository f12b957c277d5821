"""A device's memory as the host sees it, which stays valid for as long as any NumPy view of it lives."""

import weakref

from depthwise import dtypes
from depthwise.arrays.tensor import Tensor, numpy_view
from depthwise.dtypes import HostArray
from depthwise.errors import DeviceError
from depthwise.runtimes import DeviceRuntime, forks


class Mapping:
    """A dense tensor, mapped until this is closed or dropped. It keeps the tensor's memory from being reused."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._context = tensor, None
        self._roots: list[weakref.ref[object]] = []
        self._address = 0 if tensor.host is None else tensor.address
        if isinstance(tensor.runtime, DeviceRuntime) and tensor.size:
            context = tensor.runtime.map(tensor.address, tensor.size * tensor.itemsize, tensor.stream)
            if context is None:
                raise DeviceError(
                    f"an array on {tensor.runtime.device} cannot be mapped; use .numpy() and dw.to_device"
                )
            self._address, self._context = context.__enter__().ctypes.data, context
            forks.never_freed_in_children(self)

    def view(self) -> HostArray:
        tensor = self._tensor
        view = numpy_view(self._address, tensor.shape, tensor.strides, dtypes.NUMPY[tensor.dtype], self)
        # NumPy gives every slice of the view this same base.
        self._roots = [*(root for root in self._roots if root() is not None), weakref.ref(view.base)]
        return view

    @property
    def is_viewed(self) -> bool:
        return any(root() is not None for root in self._roots)

    def close(self) -> None:
        context, self._context = self._context, None
        if context:
            context.__exit__(None, None, None)

    __del__ = close
