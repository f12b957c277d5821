"""CuPy's arrays. Imported only once one has been seen."""

import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import cupy

from depthwise import dtypes, runtimes
from depthwise.arrays.tensor import QuickKind, Tensor
from depthwise.dtypes import DType
from depthwise.errors import OutOfMemoryError
from depthwise.problem.arguments import Shape
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.runtimes.base import Stream


def _new_array(device: Any, shape: Shape, dtype: Any, is_temporary: bool) -> Any:
    try:
        with device:
            if is_temporary and cupy.cuda.get_current_stream().is_capturing():
                # The graph then owns the memory. CuPy's pool would give it to another array while the graph uses it.
                return cupy.ndarray(shape, dtype, cupy.cuda.malloc_async(math.prod(shape) * dtype.itemsize))
            return cupy.empty(shape, dtype)
    except MemoryError as error:
        raise OutOfMemoryError(f"cuda:{device.id} has no memory for an array of shape {shape}") from error


def _current_stream(index: int) -> Stream:
    return cupy.cuda.get_current_stream(index).ptr


class _CuPy(QuickKind):
    address_of = operator.attrgetter("data.ptr")

    def inspect(self, array: Any, name: str) -> Tensor:
        runtime, dtype = runtimes.get(f"cuda:{array.device.id}"), dtypes.parse(array.dtype, name)
        stream = _current_stream(array.device.id)
        return Tensor(self, array, runtime, array.data.ptr, array.shape, array.strides, dtype, stream=stream)

    def empty(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        return self.inspect(self.maker(like, shape, dtype)(), "the result")

    def temporary(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        return self.inspect(self.maker(like, shape, dtype, is_temporary=True)(), "a temporary")

    def signature(self, array: Any) -> tuple[Hashable, int]:
        memory = array.data
        return (
            array.shape,
            array.strides,
            array.dtype,
            memory.ptr % FULL_ALIGNMENT,
            memory.device_id,
            "cupy",
        ), memory.ptr

    def maker(self, like: Tensor, shape: Shape, dtype: DType, is_temporary: bool = False) -> Callable[[], Any]:
        return functools.partial(_new_array, like.array.device, shape, dtypes.NUMPY[dtype], is_temporary)

    def stream_source(self, like: Tensor) -> Callable[[], Stream]:
        return functools.partial(_current_stream, like.array.device.id)


KIND = _CuPy()
