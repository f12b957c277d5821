"""Check and time a workload on the library's own device arrays, by the runtime's kernel timer."""

import math
import statistics
from dataclasses import replace
from functools import partial

import numpy as np

import depthwise as dw
from depthwise import runtimes
from depthwise.bench.records import Measurement
from depthwise.bench.workload import Workload

# Several times the largest L2 caches.
_ROTATION_BYTES = 200 << 20
_FEWEST_BUFFERS, _MOST_BUFFERS = 2, 64
# Enough to hide what it costs to start and stop a timer.
_FEWEST_CALLS = 12


def rotation_length(workload: Workload) -> int:
    """How many inputs and outputs to take turns with, so that none is still in the cache."""
    return min(max(math.ceil(_ROTATION_BYTES / workload.bytes_moved), _FEWEST_BUFFERS), _MOST_BUFFERS)


def measure(workload: Workload) -> Measurement:
    settings = workload.settings
    runtime = runtimes.get(settings.device)
    assert isinstance(runtime, runtimes.DeviceRuntime)
    images = workload.images(settings.layout).reshape(workload.own_shape())
    x = dw.to_device(images, settings.device)
    plan = workload.plan(x)
    y = dw.to_device(np.full(plan.output_shape, workload.blank, images.dtype), settings.device)
    plan(x, out=y)
    checked = Measurement(str(plan.schedule), workload.error_ratio(y.numpy()[workload.probe_places]))
    if not checked.correct:
        return checked

    calls = [partial(plan, x, out=y)]
    for _ in range(1, rotation_length(workload) if runtime.device.is_gpu else _FEWEST_BUFFERS):
        x = dw.to_device(images, settings.device)
        calls.append(partial(plan, x, out=plan(x)))
    if runtime.device.is_gpu:
        calls *= math.ceil(_FEWEST_CALLS / len(calls))
    runtime.time(calls)
    return replace(checked, seconds=statistics.median(runtime.time(calls) for _ in range(settings.rounds)))
