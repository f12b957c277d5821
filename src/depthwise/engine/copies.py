"""Copies between any two views: on the host, on one device, or from one to the other."""

import numpy as np

from depthwise import dtypes
from depthwise.arrays import Tensor, device
from depthwise.arrays.host import NUMPY
from depthwise.dtypes import DType, HostArray
from depthwise.engine import lower, split
from depthwise.engine.dispatch import Dispatcher
from depthwise.errors import ArgumentError, OutOfMemoryError
from depthwise.executable import Buffer, ExecutableBuilder, Role
from depthwise.kernels.gpu import strided_copy
from depthwise.runtimes import DeviceRuntime
from depthwise.runtimes.base import Runner, Stream
from depthwise.target import GpuTarget

_on_device = Dispatcher[Runner](256)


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
    """Copy between views of one shape: both on the host, both on one device, or dense on a device to the host."""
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
        if not tensor.is_plain or len(tensor.shape) > strided_copy.MOST_RANK:
            raise ArgumentError(
                f"an array on {tensor.runtime.device} has shape {tensor.shape} and strides {tensor.strides}; "
                f"a view must have at most {strided_copy.MOST_RANK} axes, and elements aligned to their size"
            )
        split.check_size("a view to be copied", tensor.extent[1] - tensor.extent[0], tensor.runtime.target)
    key = (source.runtime, source.shape, source.strides, destination.strides, source.itemsize)
    _on_device.find(key, _copier, source, destination).run(stream, source.address, destination.address)


def _copier(source: Tensor, destination: Tensor) -> Runner:
    unit, size = (1,) * (strided_copy.LEAST_RANK - len(source.shape)), source.itemsize
    sizes = [
        *unit,
        *source.shape,
        *(stride // size for each in (source, destination) for stride in unit + each.strides),
    ]

    def fill(into: ExecutableBuilder) -> None:
        assert isinstance(into.target, GpuTarget)
        views: list[tuple[str, Role, Tensor]] = [("source", "input", source), ("destination", "output", destination)]
        refs = {name: into.buffer(Buffer(name, role, view.extent[1], size)) for name, role, view in views}
        strided_copy.StridedCopy(into.target, size, len(unit + source.shape)).lower(sizes, refs, into)

    return source.runtime.prepare(lower.build(fill, source.runtime), {})


def to_host(source: Tensor) -> Tensor:
    """Return a dense copy on the host."""
    result = NUMPY.empty(None, source.shape, source.dtype)
    source.kind.acquire(source, source.stream)
    if source.host is None and not source.is_dense:
        dense = source.kind.empty(source, source.shape, source.dtype)
        copy(source, dense, source.stream)
        source = dense
    copy(source, result, source.stream)
    return result
