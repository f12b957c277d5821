"""Wall-clock timing of several contenders that share the CPU."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

_WARM_UP_SECONDS = 0.004
_BLOCK_SECONDS = 0.012
# Longer than a scheduler tick, at which other threads' CPU time is booked.
_NAP_SECONDS = 0.012
# Intel's OpenMP spins the longest, for 0.2 s.
_MOST_NAPS = 25


@dataclass(frozen=True)
class Timed:
    call: Callable[[], object]
    # Entered around each block of calls, and not timed.
    context: Callable[[], AbstractContextManager[object]] = nullcontext


def interleaved(contenders: Sequence[Timed], rounds: int, threads: int) -> list[float]:
    """Each contender's median seconds a call. They take turns, so that drift touches all alike."""
    blocks: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, times in zip(contenders, blocks, strict=True):
            if threads > 1:
                wait_for_idle_threads()
            with contender.context():
                _time_calls(contender.call, _WARM_UP_SECONDS)
                times.append(statistics.median(_time_calls(contender.call, _BLOCK_SECONDS)))
    return [statistics.median(times) for times in blocks]


def _time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    times = []
    start = time.perf_counter()
    deadline = start + seconds
    while start < deadline:
        call()
        end = time.perf_counter()
        times.append(end - start)
        start = end
    return times


def wait_for_idle_threads() -> None:
    """Workers spin for a while after their last job, and would take cores from the next contender."""
    for _ in range(_MOST_NAPS):
        used = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - used < _NAP_SECONDS / 4:
            return
