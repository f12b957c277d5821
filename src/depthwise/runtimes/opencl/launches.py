"""Enqueues kernels with no event. PyOpenCL asks for one each time, which costs NVIDIA's GPUs 2 µs between kernels."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint, c_void_p
from typing import Any, cast

import pyopencl as cl


@functools.cache
def _enqueue_function() -> Callable[..., int] | None:
    """Return the function that PyOpenCL itself calls, or None where it cannot be found, as on Windows."""
    if sys.platform == "win32":
        return None
    # On Linux a preloaded library comes first. A library's handle also finds the symbols of those that it links to.
    for path in (None, cl._cl.__file__) if sys.platform == "linux" else (cl._cl.__file__,):
        if function := getattr(ctypes.CDLL(path), "clEnqueueNDRangeKernel", None):
            function.argtypes = (c_void_p, c_void_p, c_uint, c_void_p, c_void_p, c_void_p, c_uint, c_void_p, c_void_p)
            return cast(Callable[..., int], function)
    return None


def enqueue(queue: Any, kernel: Any, threads: int, group_size: int, wants_event: bool) -> Any:
    """Enqueue a kernel, and return its event. There may be none unless it is wanted."""
    function = None if wants_event else _enqueue_function()
    sizes = byref(c_size_t(threads)), byref(c_size_t(group_size))
    # After an error nothing is enqueued, and PyOpenCL then meets and names it.
    if function is None or function(queue.int_ptr, kernel.int_ptr, 1, None, *sizes, 0, None, None):
        return cl.enqueue_nd_range_kernel(queue, kernel, (threads,), (group_size,))
    return None


class Stopwatch:
    """Times a run of commands from the first one's start to the last one's end. Only those two need an event."""

    def __init__(self, commands: int | None = None) -> None:
        """Without the number of commands, it only counts them."""
        self.count, self._marked = 0, () if commands is None else (0, commands - 1)
        self._events: list[Any] = []

    @property
    def wants_event(self) -> bool:
        return self.count in self._marked

    def note(self, event: Any) -> None:
        self._events += [event] * self.wants_event
        self.count += 1

    def seconds(self) -> float:
        return float(self._events[-1].profile.end - self._events[0].profile.start) * 1e-9 if self._events else 0.0


class Timing(threading.local):
    """Each thread's own stopwatch. Were another thread's launches counted, the wrong ones would get the events."""

    stopwatch: Stopwatch | None = None
