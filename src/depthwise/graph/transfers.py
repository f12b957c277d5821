"""Brings a call's arrays into a workspace, and its results out as the same kind of array."""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from depthwise.arrays import Tensor, device
from depthwise.arrays.host import NUMPY
from depthwise.dtypes import HostArray
from depthwise.engine import copies
from depthwise.errors import DeviceError
from depthwise.graph.compiled import Workspace
from depthwise.runtimes import DeviceRuntime


class _Lease:
    """Stands for a result's memory, which goes back to the spares once nothing refers to this."""


def _flat(tensor: Tensor) -> Tensor:
    """A dense tensor as words or smaller, which every device can copy whatever its rank and type."""
    if tensor.dtype == "int64":
        return replace(tensor, shape=(2 * tensor.size,), strides=(4,), dtype="int32")
    return tensor.viewed((tensor.size,), (tensor.itemsize,))


def _copy(source: Tensor, destination: Tensor, stream: Any) -> None:
    runtime = destination.runtime
    if source.host is not None and isinstance(runtime, DeviceRuntime):
        runtime.write(destination.address, copies.dense_host(source.host, source.dtype), stream)
    elif destination.host is None and source.is_dense and destination.is_dense:
        copies.copy(_flat(source), _flat(destination), stream)
    else:
        copies.copy(source, destination, stream)


def _result(like: Tensor, held: Tensor, spares: deque[Tensor]) -> Tensor:
    if like.kind is not device.DEVICE or like.host is not None:
        return like.kind.empty(like, held.shape, held.dtype)
    fresh = spares.pop() if spares else like.kind.empty(like, held.shape, held.dtype)
    lease = _Lease()
    weakref.finalize(lease, spares.append, fresh).atexit = False
    return replace(fresh, owner=lease)


def read_states(space: Workspace) -> list[HostArray]:
    stream = space.runtime.default_stream
    space.order.begin(stream)
    found = [NUMPY.empty(None, each.shape, each.dtype) for each in space.states]
    for held, copy in zip(space.states, found, strict=True):
        copies.copy(held, copy, stream)
    return [each.array for each in found]


def write_states(space: Workspace, values: Sequence[HostArray]) -> None:
    stream = space.runtime.default_stream
    space.order.begin(stream)
    for given, held in zip(values, space.states, strict=True):
        _copy(NUMPY.inspect(given, "a state"), held, stream)


def from_host(values: HostArray, like: Tensor) -> Any:
    """Return a copy of a NumPy array as the kind of array that `like` is, and where it lives."""
    source = NUMPY.inspect(values, "a tensor")
    result = like.kind.empty(like, source.shape, source.dtype)
    if values.size:
        result.kind.acquire(result, like.stream)
        _copy(source, result, like.stream)
        result.kind.release(result, like.stream, was_written=True)
    return like.kind.deliver(result, like)


def call_on_host(space: Workspace, inputs: Sequence[HostArray]) -> list[HostArray]:
    """For NumPy arrays that are known to fit, on the CPU."""
    for held, given in zip(space.input_views, inputs, strict=False):
        held[...] = given
    space.run(None)
    return [held.copy() for held in space.output_views]


def call(space: Workspace, inputs: Sequence[Tensor]) -> list[Any]:
    runtime = space.runtime
    like = next((each for each in inputs if each.host is None), inputs[0])
    stream = like.stream if like.host is None else runtime.default_stream
    if runtime.is_capturing(stream):
        if like.host is not None:
            raise DeviceError(
                "a model cannot take host arrays while a CUDA graph is being captured; move them to the device"
            )
        space.is_captured = True
    space.order.begin(stream)
    for given, held in zip(inputs, space.inputs, strict=True):
        given.kind.acquire(given, stream)
        _copy(given, held, stream)
        given.kind.release(given, stream, was_written=False)
    space.run(stream)
    results = []
    for held, spares in zip(space.outputs, space.spares, strict=True):
        result = _result(like, held, spares)
        result.kind.acquire(result, stream)
        _copy(held, result, stream)
        result.kind.release(result, stream, was_written=True)
        results.append(like.kind.deliver(result, like))
    space.order.end()
    return results
