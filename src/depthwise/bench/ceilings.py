"""Measures the two rates that bound any kernel on a device: copying bytes, and multiply-adds."""

import time
from collections.abc import Callable

import numpy as np

from depthwise import dtypes, runtimes
from depthwise.arrays import device as device_arrays
from depthwise.engine import pieces
from depthwise.engine.programs import compile_kernel
from depthwise.kernels.common import probes
from depthwise.runtimes import DeviceRuntime, Runtime
from depthwise.runtimes.cpu import threads

_ROUNDS = 7


def _best_seconds(runtime: Runtime, call: Callable[[], object]) -> float:
    call()
    if isinstance(runtime, DeviceRuntime):
        return min(runtime.time([call] * 3) for _ in range(_ROUNDS))

    def mean(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    repeats = max(1, round(0.002 / mean(2)))
    return min(mean(repeats) for _ in range(_ROUNDS))


def copy_bandwidth(device: str, nbytes: int) -> float:
    """Bytes read plus bytes written a second, by a copy that moves about `nbytes` in all."""
    runtime = runtimes.get(device)
    probe, stream = probes.copy(runtime.target), runtime.default_stream
    work = max(1, min(nbytes, 2 * (pieces.limit(runtime.target) or nbytes)) // probe.amount)
    source, destination = (
        device_arrays.allocate(runtime, (work * probe.amount // 8,), "float32", stream) for _ in "sd"
    )
    if source.host is not None:  # untouched pages would all be one page of zeros
        source.host[...] = np.float32(1)
    launch = compile_kernel(probe.kernel, runtime)[1].bind(work, [], nbytes / 32)
    return work * probe.amount / _best_seconds(runtime, lambda: launch(stream, source.address, destination.address))


def multiply_add_rate(device: str, dtype: str) -> float:
    """The most multiply-adds a second that the device does for data of this type."""
    runtime = runtimes.get(device)
    probe, stream = probes.multiply_add(runtime.target, dtypes.parse(dtype, "dtype")), runtime.default_stream
    work = 32 * threads.get_num_threads() if not runtime.device.is_gpu else 8192
    sink = device_arrays.allocate(runtime, (probes.SINK_ELEMENTS,), "float64", stream)
    launch = compile_kernel(probe.kernel, runtime)[1].bind(work, [0], work * probe.amount)
    return work * probe.amount / _best_seconds(runtime, lambda: launch(stream, sink.address))
