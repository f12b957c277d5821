"""Copies between any two views: on the host, on one device, or from one to the other."""

import functools

import numpy as np

from depthwise import dtypes
from depthwise.arrays import Tensor, device
from depthwise.arrays.host import NUMPY
from depthwise.dtypes import DType, HostArray
from depthwise.engine import pieces
from depthwise.engine.programs import compile_kernel
from depthwise.errors import ArgumentError, OutOfMemoryError
from depthwise.kernels.gpu import strided_copy
from depthwise.runtimes import DeviceRuntime, Runtime
from depthwise.runtimes.base import Program, Stream


@functools.lru_cache(maxsize=64)
def _copy_program(runtime: Runtime, itemsize: int) -> tuple[Program, int]:
    kernel = strided_copy.build(itemsize, runtime.target)
    return compile_kernel(kernel, runtime)[1], kernel.group_size


def dense_host(view: HostArray, dtype: DType) -> HostArray:
    try:
        return np.asarray(view, dtypes.NUMPY[dtype], order="C")
    except MemoryError as error:
        raise OutOfMemoryError(f"there is no memory for a dense copy of shape {view.shape}") from error


def upload(source: Tensor, runtime: DeviceRuntime, stream: Stream) -> Tensor:
    assert source.host is not None
    memory = runtime.upload(dense_host(source.host, source.dtype), stream)
    return device.tensor_in(memory, runtime, source.shape, source.dtype, stream)


def copy(source: Tensor, destination: Tensor, stream: Stream) -> None:
    """Between views of one shape: both on the host, both on one device, or dense on a device to the host."""
    runtime = source.runtime
    if not source.size:
        return
    if destination.host is None:
        _copy_on_device(source, destination, stream)
    elif not isinstance(runtime, DeviceRuntime):
        destination.host[...] = source.host
    elif destination.is_dense and destination.is_plain:
        runtime.download(source.address, destination.host, stream)
    else:
        landing = NUMPY.empty(None, source.shape, source.dtype)
        copy(source, landing, stream)
        copy(landing, destination, stream)


def _copy_on_device(source: Tensor, destination: Tensor, stream: Stream) -> None:
    for tensor in (source, destination):
        if not tensor.is_plain or len(tensor.shape) > strided_copy.RANK:
            raise ArgumentError(
                f"an array on {tensor.runtime.device} has shape {tensor.shape} and strides {tensor.strides}; "
                f"a view must have at most {strided_copy.RANK} axes, and elements aligned to their size"
            )
        pieces.check_size("a view to be copied", tensor.extent[1] - tensor.extent[0], tensor.runtime.target)
    program, group_size = _copy_program(source.runtime, source.itemsize)
    unit = (1,) * (strided_copy.RANK - len(source.shape))
    steps = [stride // source.itemsize for each in (source, destination) for stride in unit + each.strides]
    launch = program.bind(strided_copy.groups(source.size, group_size), [*unit, *source.shape, *steps], 0)
    launch(stream, source.address, destination.address)


def to_host(source: Tensor) -> Tensor:
    """A dense copy on the host."""
    result = NUMPY.empty(None, source.shape, source.dtype)
    source.kind.acquire(source, source.stream)
    if source.host is None and not source.is_dense:
        dense = source.kind.empty(source, source.shape, source.dtype)
        copy(source, dense, source.stream)
        source = dense
    copy(source, result, source.stream)
    return result
