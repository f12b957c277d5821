"""CuPy's arrays. Imported only once one has been seen."""

from collections.abc import Hashable
from typing import Any

import cupy

from depthwise import dtypes, runtimes
from depthwise.arrays.tensor import QuickKind, Tensor
from depthwise.dtypes import DType
from depthwise.errors import OutOfMemoryError
from depthwise.problem.arguments import Shape
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.runtimes.base import Stream


def _new_array(like: Any, shape: Shape, dtype: Any) -> Any:
    try:
        with like.device:
            return cupy.empty(shape, dtype)
    except MemoryError as error:
        raise OutOfMemoryError(f"cuda:{like.device.id} has no memory for an array of shape {shape}") from error


class _CuPy(QuickKind):
    def inspect(self, array: Any, name: str) -> Tensor:
        runtime, dtype = runtimes.get(f"cuda:{array.device.id}"), dtypes.parse(array.dtype, name)
        stream = self.current_stream(array)
        return Tensor(self, array, runtime, array.data.ptr, array.shape, array.strides, dtype, stream=stream)

    def empty(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        return self.inspect(_new_array(like.array, shape, dtypes.NUMPY[dtype]), "the result")

    def probe(self, array: Any) -> tuple[Hashable, int]:
        memory = array.data
        return (
            array.shape,
            array.strides,
            array.dtype,
            memory.ptr % FULL_ALIGNMENT,
            memory.device_id,
            "cupy",
        ), memory.ptr

    def quick_empty(self, like: Any, shape: Shape) -> tuple[Any, int]:
        array = _new_array(like, shape, like.dtype)
        return array, array.data.ptr

    def current_stream(self, array: Any) -> Stream:
        return cupy.cuda.get_current_stream(array.data.device_id).ptr


KIND = _CuPy()
