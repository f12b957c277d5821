"""Another library's CPU threads. Passed to a launch as its stream, a team sets how many threads work, and which."""

import ctypes
import functools
import os
import sys
from pathlib import Path

from depthwise.runtimes.cpu.threads import MAX_THREADS
from depthwise.runtimes.native import cpython

# Linux's flag of a process that was forked and has not called exec since.
_PF_FORKNOEXEC = 0x40


@functools.cache
def team(size: int, library: str) -> int:
    """Return the address of the native runner's `%Team` for so many threads of a library that is already loaded."""
    record = (ctypes.c_uint64 * 3)(min(size, MAX_THREADS), *(openmp(size, library) or (0, 0)))
    cpython.immortal(record)
    return ctypes.addressof(record)


def openmp(size: int, library: str) -> tuple[int, int] | None:
    """Return the addresses of GOMP_parallel and omp_get_thread_num, if the library's threads are OpenMP's.

    Those threads spin between the library's calls, so the pool's own workers would have to fight them for the cores.
    """
    # In a forked child, GNU OpenMP would wait for ever for its parent's threads.
    if size == 1 or _is_forked or not (linked := _openmp_of(library)):
        return None
    # Linux binds the library's calls to the global scope first, where LD_PRELOAD puts Intel's or LLVM's OpenMP.
    return (sys.platform == "linux" and _openmp_of(None)) or linked


def _openmp_of(library: str | None) -> tuple[int, int] | None:
    try:
        loaded = ctypes.CDLL(library)
        functions = (loaded.GOMP_parallel, loaded.omp_get_thread_num)
    except (OSError, AttributeError):
        return None
    parallel, thread_number = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)
    return parallel, thread_number


def _was_forked_before_import() -> bool:
    try:
        # The flags are the seventh field after the program's name, which may hold any character.
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _PF_FORKNOEXEC)


_is_forked = _was_forked_before_import()


def _forget() -> None:
    global _is_forked
    _is_forked = True
    team.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
