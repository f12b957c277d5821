"""Brings a GPU to its working clock. One that has idled, as during a check on the host, runs several times slower."""

import time
from collections.abc import Callable, Sequence

from depthwise.runtimes import DeviceRuntime

_SECONDS = 0.1


def warm_up(runtime: DeviceRuntime, calls: Sequence[Callable[[], object]]) -> None:
    end = time.monotonic() + _SECONDS * runtime.device.is_gpu
    runtime.time(calls)
    while time.monotonic() < end:
        runtime.time(calls)
