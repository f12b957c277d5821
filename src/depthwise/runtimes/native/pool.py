"""Sets up the memory of `pool.ll`. Its workers use CPython's portable threads and locks, and never take the GIL."""

import ctypes
import os
import sys

from depthwise.runtimes.cpu import threads
from depthwise.runtimes.native import cpython, loader

# How long an idle worker spins before it sleeps: a few tenths of a millisecond.
SPINS = 8000
# The sizes of pool.ll's records, in 64-bit words.
_POOL_WORDS, _THREAD_WORDS = 16, 32
BYTES = 8 * (_POOL_WORDS + _THREAD_WORDS * threads.MAX_THREADS)
ALIGNMENT = 128


def _reset(address: int) -> None:
    """Give the pool no workers, which is also all that a forked child has."""
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    ctypes.memset(address, 0, BYTES)
    (ctypes.c_uint64 * _POOL_WORDS).from_address(address)[1:8] = [
        *loader.python_functions("PyThread_acquire_lock", "PyThread_release_lock"),
        cpython.address_of(give_way),
        SPINS,
        *loader.python_functions("PyThread_start_new_thread", "PyThread_allocate_lock"),
        ctypes.addressof(threads.COUNTS),
    ]


def _allocate() -> int:
    storage = ctypes.create_string_buffer(BYTES + ALIGNMENT)
    cpython.immortal((storage, threads.COUNTS))
    start = -(-ctypes.addressof(storage) // ALIGNMENT) * ALIGNMENT
    _reset(start)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _reset(start))
    return start


ADDRESS = _allocate()
