"""Starts the native workers of `pool.ll`. They use CPython's portable locks, and never take the GIL."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from depthwise.runtimes.cpu.threads import MAX_THREADS
from depthwise.runtimes.native import cpython, jit, loader
from depthwise.runtimes.native.cpython import address_of, python_function

# How long an idle worker spins before it sleeps: a few tenths of a millisecond.
_SPINS = 8000
# The sizes of pool.ll's records, in 64-bit words.
_POOL_WORDS, _THREAD_WORDS = 16, 32
_ALIGNMENT = 128


@functools.cache
def _code() -> jit.Code:
    own_part = Path(__file__).with_name(f"{jit.host_target().architecture}.ll")
    return loader.code("pool.ll", "ARCHITECTURE", own_part.read_text())


@functools.cache
def alone() -> Callable[[bytes], None]:
    """A function that runs a job on the calling thread."""
    return jit.FUNCTION(_code().address("run_alone"))


class _Pool:
    def __init__(self) -> None:
        words = _POOL_WORDS + _THREAD_WORDS * MAX_THREADS
        storage = ctypes.create_string_buffer(8 * words + _ALIGNMENT)
        cpython.immortal(storage)
        self.address = -(-ctypes.addressof(storage) // _ALIGNMENT) * _ALIGNMENT
        self.words = (ctypes.c_uint64 * words).from_address(self.address)
        self.acquire = python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        release = python_function("PyThread_release_lock", None, ctypes.c_void_p)
        self.words[1:5] = [address_of(self.acquire), address_of(release), address_of(give_way), _SPINS]
        run = jit.FUNCTION(_code().address("run"))
        self.run = functools.partial(run, ctypes.c_void_p(self.address))
        self.threads = 1

    def grow(self, threads: int) -> None:
        start = python_function("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
        allocate_lock = python_function("PyThread_allocate_lock", ctypes.c_void_p)
        while self.threads < threads:
            lock = allocate_lock()
            if not lock:
                return
            # Held from the start: a worker sleeps by taking it, and is woken by its release.
            self.acquire(lock, 1)
            first = _POOL_WORDS + _THREAD_WORDS * self.threads
            self.words[first + 1 : first + 3] = [lock, self.address]
            serve = _code().address("serve")
            if start(serve, self.address + 8 * first) == -1:
                return
            self.threads += 1


_pool: _Pool | None = None
_lock = threading.Lock()


def reserve(threads: int) -> tuple[Callable[[bytes], None], int]:
    """A function that runs a job on the pool, and how many of the wanted threads the system allowed."""
    global _pool
    with _lock:
        _pool = _pool or _Pool()
        _pool.grow(threads)
        return _pool.run, min(threads, _pool.threads)


def native_each() -> tuple[int, int]:
    """The addresses of `run_each` and of its first argument."""
    reserve(1)
    assert _pool
    return _code().address("run_each"), _pool.address


def each(jobs: Sequence[bytes]) -> Callable[[], None]:
    """A function that runs jobs in order, in one call. Their threads must have been reserved."""
    (run, address), table = native_each(), (ctypes.c_char_p * len(jobs))(*jobs)
    return functools.partial(jit.FUNCTION(run), ctypes.c_void_p(address), table, ctypes.c_int64(len(jobs)))


def borrow(openmp: tuple[int, int], size: int) -> Callable[[bytes], None]:
    """A function that runs a job on an OpenMP team of this size. No worker of the pool's own is started."""
    global _pool
    with _lock:
        _pool = _pool or _Pool()
        addresses = map(ctypes.c_void_p, (_pool.address, *openmp))
        return functools.partial(jit.FUNCTION(_code().address("run_on_team")), *addresses, size)


def _forget() -> None:
    """A forked child has none of its parent's workers."""
    global _pool, _lock
    _pool, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
