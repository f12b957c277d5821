"""Processes that compile beside this one, since LLVM holds one lock and building IR holds the GIL.

They are new interpreters: `multiprocessing` would need a `__main__` guard, or else a fork, which CUDA forbids.
They stay for a little while, to serve the next layer or model.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from depthwise.engine.worker import IDLE_SECONDS
from depthwise.runtimes import forks
from depthwise.storage.fingerprint import FINGERPRINT

# A call that can be pickled, as can its result.
Job: TypeAlias = Callable[[], Any]
Key = TypeVar("Key")

# What talking to a worker raises once it has crashed or been stopped.
BROKEN = (OSError, EOFError, ValueError, pickle.UnpicklingError)
# Starting a worker takes about as long as compiling this many kernels.
JOBS_PER_WORKER = 6


class Worker:
    def __init__(self) -> None:
        # NumPy's BLAS would start a thread for each core in each process.
        variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-c", "from depthwise.engine.worker import serve; serve()"]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=os.environ | variables
        )
        self.has_greeted = self.has_worked = self.is_busy = False
        self.last_used = monotonic()

    @property
    def is_fresh(self) -> bool:
        return self.process.poll() is None and monotonic() < self.last_used + IDLE_SECONDS / 2

    def receive(self) -> Any:
        assert self.process.stdout
        return pickle.load(self.process.stdout)

    def greet(self) -> bool:
        """Wait for it to start, and say whether it has this process's library, which an upgrade may have replaced."""
        self.has_greeted = self.has_greeted or self.receive() == FINGERPRINT
        return self.has_greeted

    def run(self, job: Job) -> Any:
        """Return the job's result, or None if it raised an exception."""
        assert self.process.stdin
        self.process.stdin.write(pickle.dumps(job))
        self.process.stdin.flush()
        result = self.receive()
        self.last_used = monotonic()
        return result

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in (self.process.stdin, self.process.stdout):
            with suppress(OSError):
                if pipe:
                    pipe.close()


_workers: list[Worker] = []


def dismiss(workers: Iterable[Worker]) -> None:
    for worker in list(workers):
        with suppress(ValueError):
            _workers.remove(worker)
        worker.stop()


def stop() -> None:
    dismiss(_workers)


def prepare(count: int) -> list[Worker]:
    """Return up to so many idle workers, starting those that are missing without waiting for them."""
    # In an application that embeds Python, the executable is the application itself.
    if not os.path.basename(sys.executable or "").lower().startswith("python") or getattr(sys, "frozen", False):
        return []
    with forks.guard:
        dismiss(each for each in _workers if not (each.is_busy or each.is_fresh))
        idle = [each for each in _workers if not each.is_busy]
        with suppress(OSError):
            while len(idle) < count:
                idle.append(worker := Worker())
                _workers.append(worker)
        return idle[:count]


def claim(count: int) -> list[Worker]:
    """Return up to so many workers, which no other thread gets until their `is_busy` is cleared."""
    with forks.guard:
        for worker in (team := prepare(count)):
            worker.is_busy = True
    return team


def share(jobs: Iterable[tuple[Key, Job]], most_workers: int) -> dict[Key, Any]:
    """Run jobs here and in workers, which begin while later jobs are still being made. Return the results by key.

    A job that failed in a worker has None for its result. No worker that is still starting is waited for.
    """
    pending, answers = SimpleQueue[tuple[Key, Job] | None](), SimpleQueue[tuple[Key, Any]]()
    results: dict[Key, Any] = {}
    count = hired = 0
    try:
        for count, job in enumerate(jobs, 1):
            pending.put(job)
            # The workers of other threads count too, since they use the same cores.
            if count % JOBS_PER_WORKER == 0 and sum(each.is_busy for each in _workers) < most_workers:
                for worker in claim(1):
                    hired += 1
                    with suppress(RuntimeError):  # the system refused a thread
                        threading.Thread(target=_feed, args=[worker, pending, answers], daemon=True).start()
        with suppress(Empty):
            while own := pending.get_nowait():
                results[own[0]] = own[1]()
        return results | dict(answers.get() for _ in range(count - len(results)))
    finally:
        with suppress(Empty):
            while pending.get_nowait():
                pass
        for _ in range(hired):
            pending.put(None)


def _feed(worker: Worker, pending: SimpleQueue[tuple[Key, Job] | None], answers: SimpleQueue[tuple[Key, Any]]) -> None:
    with suppress(*BROKEN):
        while worker.greet():
            if (taken := pending.get()) is None:
                worker.is_busy = False
                return
            result = None
            try:
                result = worker.run(taken[1])
            finally:
                answers.put((taken[0], result))
    dismiss([worker])


atexit.register(stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.clear)
