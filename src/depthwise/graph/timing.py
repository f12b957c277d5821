"""Times parts of a network."""

import functools
import math
import time
from collections.abc import Sequence

from depthwise.runtimes import DeviceRuntime, Runtime
from depthwise.runtimes.base import Runner

_DEVICE_CALLS = 5


def seconds(parts: Sequence[Runner], runtime: Runtime, rounds: int) -> list[float]:
    """Return each part's best time. On a CPU they take turns, so each finds the caches as the one before left them."""
    stream = runtime.default_stream
    if isinstance(runtime, DeviceRuntime):
        return [runtime.time([functools.partial(part.run, stream)] * _DEVICE_CALLS) for part in parts]
    best = [math.inf] * len(parts)
    for _ in range(rounds):
        for index, part in enumerate(parts):
            start = time.perf_counter()
            part.run(stream)
            best[index] = min(best[index], time.perf_counter() - start)
    return best
