"""How many threads the CPU back end uses."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Integral

from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.runtimes.cpu import quota
from depthwise.runtimes.cpu.cores import performance_cores

MAX_THREADS = 256
_VARIABLE = "DEPTHWISE_NUM_THREADS"

_requested: int | None = None
# The native runner reads these at each call: `get_num_threads()`, and the same if the user chose it or else 0.
COUNTS = (ctypes.c_int64 * 2)()


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


@functools.cache
def _quota() -> int:
    return quota.cores() or MAX_THREADS


def usable_cores() -> int:
    """Return how many cores the process can keep busy, within its affinity and its container's quota."""
    return min(len(allowed_cores()), _quota())


def _from_environment() -> int | None:
    text = os.environ.get(_VARIABLE, "").strip()
    if not text:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentError(f"{_VARIABLE} is {text!r}; set it to a positive integer, or unset it")
    return int(text)


def get_num_threads() -> int:
    """Return the most threads that one CPU call uses: never more than the cores that the process may run on."""
    cores = allowed_cores()
    return min(_requested or _from_environment() or min(performance_cores(cores), _quota()), len(cores), MAX_THREADS)


def publish_counts() -> None:
    """Tell the native runner the count. Unless the user chose it, a call in another library's team uses the team's."""
    count = get_num_threads()
    COUNTS[:] = [count, count if _requested or _from_environment() else 0]


def set_num_threads(count: int | None) -> None:
    """Set the most threads that one CPU call uses. None restores the default."""
    global _requested
    if count is not None:
        if not isinstance(count, Integral) or isinstance(count, bool):
            raise ArgumentTypeError(f"count is {count!r}; give a positive integer, or None for the default")
        if count < 1:
            raise ArgumentError(f"count is {count}; give at least 1 thread, or None for the default")
    _requested = None if count is None else int(count)
    _renew()


@contextmanager
def num_threads(count: int | None) -> Iterator[None]:
    """Set the count, if one is given, and then restore what was asked for before."""
    previous = _requested
    set_num_threads(previous if count is None else count)
    try:
        yield
    finally:
        set_num_threads(previous)


def _renew() -> None:
    _quota.cache_clear()
    if COUNTS[0]:
        with suppress(ArgumentError):  # the next new layer reports a bad variable
            publish_counts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
