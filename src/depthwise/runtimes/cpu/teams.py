"""Another library's CPU threads. Passed to a launch as its stream, a team sets how many threads work, and which."""

import ctypes
import functools
import os
from typing import NamedTuple


class Team(NamedTuple):
    size: int
    # The addresses of GOMP_parallel and omp_get_thread_num, if the library's threads are OpenMP's. Those spin
    # between its calls, so the pool's own workers would have to fight them for the cores.
    openmp: tuple[int, int] | None


_is_forked = False


@functools.lru_cache(maxsize=64)
def team(size: int, library: str) -> Team:
    """The threads of a shared library that is already loaded."""
    try:
        loaded = ctypes.CDLL(library)
        functions = (loaded.GOMP_parallel, loaded.omp_get_thread_num)
    except (OSError, AttributeError):
        return Team(size, None)
    parallel, thread_number = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)
    return Team(size, None if _is_forked else (parallel, thread_number))


def _forget() -> None:
    """In a forked child, GNU OpenMP would wait for ever for its parent's threads."""
    global _is_forked
    _is_forked = True
    team.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
