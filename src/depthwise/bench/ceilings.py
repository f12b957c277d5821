"""Measures the two rates that bound any kernel on a device: moving bytes, and multiply-adds."""

import functools
import math
import time
from collections.abc import Callable
from itertools import product

import numpy as np

from depthwise import dtypes, runtimes
from depthwise.arrays import device as device_arrays
from depthwise.engine import lower, split
from depthwise.executable import Buffer
from depthwise.kernels.common import probes
from depthwise.kernels.recipe import Recipe
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.runtimes import DeviceRuntime, Runtime
from depthwise.runtimes.cpu import threads
from depthwise.target import CpuTarget, GpuTarget, Target

_ROUNDS = 7
# So many copies in rotation, each of so many bytes. NVIDIA's OpenGL ES is slower on one large copy than on small ones.
_GPU_COPIES, _CPU_COPIES = ((1, 1 << 30), (2, 200 << 20)), ((1, 1 << 26),)
_LINES_PER_ITEM = 10


def _best_seconds(runtime: Runtime, calls: list[Callable[[], object]]) -> float:
    """Return the least time of one call. A device goes through the calls in turn, and a CPU has only one."""
    call = calls[0]
    call()
    if isinstance(runtime, DeviceRuntime):
        return min(runtime.time(calls * 3) for _ in range(_ROUNDS))

    def mean(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    repeats = max(1, round(0.002 / mean(2)))
    return min(mean(repeats) for _ in range(_ROUNDS))


def _seconds(probe: Recipe[Target], work: int, runtime: Runtime, turns: int = 1, **nbytes: int) -> float:
    stream = runtime.default_stream
    rotation = [
        [device_arrays.allocate(runtime, (size // 4,), "float32", stream) for size in nbytes.values()]
        for _ in range(turns)
    ]
    if (source := rotation[0][0].host) is not None:  # untouched pages would all be one page of zeros
        source[...] = np.float32(1)
    buffers = [Buffer(name, "output", size, FULL_ALIGNMENT) for name, size in nbytes.items()]
    run = runtime.prepare(lower.single(probe, work, buffers, runtime), {}).run
    return _best_seconds(
        runtime, [functools.partial(run, stream, *(each.address for each in turn)) for turn in rotation]
    )


@functools.cache
def _copy_bandwidth(device: str) -> float:
    """Return the bytes read plus the bytes written a second, by the fastest copy that no cache holds."""
    runtime = runtimes.get(device)
    assert isinstance(runtime.target, GpuTarget)
    probe, rates = probes.CopyProbe(runtime.target), []
    for turns, nbytes in _GPU_COPIES if runtime.device.is_gpu else _CPU_COPIES:
        work = min(nbytes, 2 * (split.limit(runtime.target) or nbytes)) // probe.bytes_per_item
        moved = work * probe.bytes_per_item
        rates.append(moved / _seconds(probe, work, runtime, turns, source=moved // 2, destination=moved // 2))
    return max(rates)


def memory_seconds(device: str, read: int, written: int) -> float:
    """Return the least time in which a device reads and writes so many bytes.

    A CPU's layers run from whichever cache holds them, so it is measured at this very size, in each way that a kernel
    might use. Other devices' layers run from memory.
    """
    runtime = runtimes.get(device)
    if not isinstance(runtime.target, CpuTarget):
        return (read + written) / _copy_bandwidth(device)
    reads = min(max(round(_LINES_PER_ITEM * read / (read + written)), 1), _LINES_PER_ITEM - 1)
    writes, item_bytes = _LINES_PER_ITEM - reads, _LINES_PER_ITEM * probes.LINE_BYTES
    work = math.ceil((read + written) / item_bytes)
    nbytes = {"source": work * reads * probes.LINE_BYTES, "destination": work * writes * probes.LINE_BYTES}
    times = []
    for count, prefetches in product({1, threads.get_num_threads()}, (False, True)):
        with threads.num_threads(count):
            times.append(
                _seconds(probes.StreamProbe(runtime.target, reads, writes, prefetches), work, runtime, **nbytes)
            )
    return min(times) * (read + written) / (work * item_bytes)


def multiply_add_rate(device: str, dtype: str) -> float:
    """Return the most multiply-adds a second that the device does for data of this type."""
    runtime = runtimes.get(device)
    probe = probes.MultiplyAddProbe(runtime.target, dtypes.parse(dtype, "dtype"))
    work = 32 * threads.get_num_threads() if not runtime.device.is_gpu else 8192
    return work * probe.products_per_item / _seconds(probe, work, runtime, sink=probes.SINK_BYTES)
