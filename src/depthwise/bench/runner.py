"""Run layers on a device, and set each time beside the layer's floor."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

import depthwise as dw
from depthwise import dtypes, runtimes
from depthwise.bench import ceilings, host_timing, on_cpu, on_device, peers
from depthwise.bench.backward import on_cpu as backward_on_cpu
from depthwise.bench.backward import on_device as backward_on_device
from depthwise.bench.layer import Layer
from depthwise.bench.records import Measurement, Record
from depthwise.bench.settings import Settings
from depthwise.bench.workload import Workload
from depthwise.errors import ArgumentError
from depthwise.runtimes.cpu.threads import num_threads
from depthwise.target import CpuTarget

_GPU_COPY_BYTES = 1 << 30
_OPENCL_CPU_COPY_BYTES = 1 << 26


def resolve(settings: Settings) -> Settings:
    """The settings as they will apply: the device's full name, and no more threads than there are cores."""
    device = runtimes.get(settings.device).device
    if settings.dtype not in device.dtypes:
        raise ArgumentError(f"dtype is {settings.dtype!r}; {device} has {', '.join(device.dtypes)}")
    with num_threads(settings.threads):
        return replace(settings, device=str(device), threads=dw.get_num_threads())


def run(layers: Iterable[Layer], settings: Settings) -> list[Record]:
    """Check each layer against the reference, then time it. `layers` is consumed one at a time."""
    settings = resolve(settings)
    device = runtimes.get(settings.device).device
    measure = _method(device, settings)
    records = []
    with num_threads(settings.threads):
        multiply_add_rate = _multiply_add_rate(settings.device, settings.dtype, settings.threads)
        for layer in layers:
            workload = Workload.of(layer, settings)
            moved, products = workload.bytes_moved, settings.batch * layer.products_per_image
            bandwidth = _bandwidth(device, moved)
            if settings.backward:
                # One kernel reads x and y's gradient, writes x's, and reads the weights and writes their gradient.
                moved += settings.batch * layer.channels * math.prod(layer.size) * workload.probes.itemsize
                moved, products = moved + workload.weights.nbytes, 2 * products
            floors = (moved / bandwidth, products / multiply_add_rate)
            records.append(Record(layer, measure(workload), moved, products, *floors, settings.backward))
    return records


def _method(device: dw.Device, settings: Settings) -> Callable[[Workload], Measurement]:
    if device.backend == "cpu":
        return backward_on_cpu.measure if settings.backward else on_cpu.measure
    alone = backward_on_device.measure if settings.backward else on_device.measure
    if device.backend != "cuda":
        return alone
    try:
        from depthwise.bench import on_cuda
        from depthwise.bench.backward import on_cuda as backward_on_cuda
    except (ImportError, OSError):
        pass
    else:
        if on_cuda.is_usable():
            return backward_on_cuda.measure if settings.backward else on_cuda.measure
    absent = {peers.PYTORCH: "no build of it for CUDA is installed"} if settings.peers else {}
    return lambda workload: replace(alone(workload), absent=absent)


def _bandwidth(device: dw.Device, moved: int) -> float:
    """A CPU's layers run from whichever cache holds them; other devices' run from memory."""
    if device.backend != "cpu":
        return _memory_bandwidth(device)
    host_timing.wait_for_idle_threads()
    return ceilings.copy_bandwidth("cpu", moved)


@cache
def _memory_bandwidth(device: dw.Device) -> float:
    return ceilings.copy_bandwidth(str(device), _GPU_COPY_BYTES if device.is_gpu else _OPENCL_CPU_COPY_BYTES)


@cache
def _multiply_add_rate(device: str, dtype: str, threads: int | None) -> float:
    """Measured once in a process for each thread count, which the caller has set."""
    if dtype in dtypes.QUANTIZED:
        # Integer instructions sum two products to a lane, or four with VNNI and dotprod. dp4a sums four at half rate.
        target = runtimes.get(device).target
        products = 4 if isinstance(target, CpuTarget) and target.quad_input else 2
        return products * _multiply_add_rate(device, "float32", threads)
    return ceilings.multiply_add_rate(device, dtype)
