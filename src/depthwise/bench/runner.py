"""Run layers on a device, and set each time beside the layer's floor."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial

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

_steady_rate = cache(ceilings.multiply_add_rate)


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
        for layer in layers:
            workload = Workload.of(layer, settings)
            moved, products = workload.bytes_moved, settings.batch * layer.products_per_image
            x_bytes = settings.batch * layer.channels * math.prod(layer.size) * workload.probes.itemsize
            written = settings.batch * layer.elements_per_image * workload.probes.itemsize - x_bytes
            if settings.backward:
                # One kernel reads x and y's gradient, writes x's, and reads the weights and writes their gradient.
                written = x_bytes + workload.weights.nbytes
                moved, products = moved + written, 2 * products
            floors = partial(_floors, settings, moved - written, written, products)
            # A host's speed drifts, so the floor is the lower of those before and after.
            before, measurement, after = floors(), measure(workload), floors()
            memory, arithmetic = map(min, before, after)
            records.append(Record(layer, measurement, moved, products, memory, arithmetic, settings.backward))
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


def _floors(settings: Settings, read: int, written: int, products: int) -> tuple[float, float]:
    """Return the least seconds for a layer's bytes, and the least for its multiply-adds."""
    device, dtype = settings.device, settings.dtype
    target = runtimes.get(device).target
    if isinstance(target, CpuTarget):
        host_timing.wait_for_idle_threads()
    rate = ceilings.multiply_add_rate if isinstance(target, CpuTarget) else _steady_rate
    if dtype in dtypes.QUANTIZED:
        # Integer instructions sum two products to a lane, or four with VNNI and dotprod. dp4a sums four at half rate.
        products, dtype = products // (4 if isinstance(target, CpuTarget) and target.quad_input else 2), "float32"
    return ceilings.memory_seconds(device, read, written), products / rate(device, dtype)
