"""PyOpenCL's arrays, on their own context and queue. Imported only once one has been seen."""

from typing import Any

import pyopencl as cl
import pyopencl.array as cl_array

from depthwise import dtypes
from depthwise.arrays.tensor import Kind, Tensor
from depthwise.dtypes import DType
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.problem.arguments import Shape
from depthwise.runtimes.base import Stream
from depthwise.runtimes.opencl import runtime as opencl


class _PyOpenCL(Kind):
    def inspect(self, array: Any, name: str) -> Tensor:
        dtype, buffer = dtypes.parse(array.dtype, name), array.base_data
        if array.queue is None:
            raise ArgumentError(f"{name} has no queue; give it one with {name}.with_queue(queue)")
        if not array.dtype.isnative:
            raise ArgumentTypeError(f"{name} has type {array.dtype}; on a device it must have the native byte order")
        if array.size and not isinstance(buffer, cl.MemoryObjectHolder):
            raise ArgumentTypeError(f"{name} is held in a {type(buffer).__name__}; it must be in an OpenCL buffer")
        writable = buffer is None or not buffer.flags & cl.mem_flags.READ_ONLY
        runtime, address = opencl.runtime_of(array.queue), (buffer, int(array.offset))
        shape, strides = tuple(map(int, array.shape)), tuple(map(int, array.strides))
        tensor = Tensor(self, array, runtime, address, shape, strides, dtype, writable, array.queue)
        # PyOpenCL lays any shape over any buffer without a check.
        first, stop = (address[1] + reach for reach in tensor.extent)
        if tensor.size and (first < 0 or stop > buffer.size):
            raise ArgumentError(
                f"{name} spans bytes {first} to {stop} of a buffer of {buffer.size}; "
                "give it a shape, strides and offset that stay inside"
            )
        return tensor

    def empty(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        with opencl.translated(f"allocate an array of shape {shape}"):
            array = cl_array.empty(like.stream, shape, dtypes.NUMPY[dtype], allocator=like.array.allocator)
        return self.inspect(array, "the result")

    def acquire(self, tensor: Tensor, stream: Stream) -> None:
        super().acquire(tensor, stream)
        if tensor.array.events:
            cl.enqueue_barrier(stream, wait_for=tensor.array.events)

    def release(self, tensor: Tensor, stream: Stream, was_written: bool) -> None:
        super().release(tensor, stream, was_written)
        if was_written:
            tensor.array.add_event(cl.enqueue_marker(stream))


KIND = _PyOpenCL()
