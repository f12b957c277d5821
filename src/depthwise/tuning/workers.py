"""Compiles candidates in other processes, since LLVM holds one lock and building IR holds the GIL.

They are new interpreters: `multiprocessing` would need a `__main__` guard, or else a fork, which CUDA forbids.
They stay for a little while, to serve a model's next layer.
"""

import atexit
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, TypeAlias

from depthwise.engine import compile
from depthwise.executable import ProgramSpec
from depthwise.kernels import TunableRecipe
from depthwise.runtimes import Runtime
from depthwise.runtimes.cpu import threads
from depthwise.storage.fingerprint import FINGERPRINT
from depthwise.tuning.worker import IDLE_SECONDS

_Answer: TypeAlias = tuple[TunableRecipe[Any], ProgramSpec]
_BROKEN = (OSError, EOFError, ValueError, pickle.UnpicklingError)


class _Worker:
    def __init__(self) -> None:
        # NumPy's BLAS would start a thread for each core in each process.
        variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-c", "from depthwise.tuning.worker import serve; serve()"]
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

    def compile(self, recipe: TunableRecipe[Any], runtime: Runtime) -> ProgramSpec | None:
        assert self.process.stdin
        job = (type(recipe), recipe.problem, recipe.target, dict(recipe.schedule.options))
        self.process.stdin.write(pickle.dumps((*job, runtime.language, runtime.target, runtime.compiler)))
        self.process.stdin.flush()
        spec: ProgramSpec | None = self.receive()
        self.last_used = monotonic()
        return spec

    def work(
        self, pending: deque[TunableRecipe[Any]], runtime: Runtime, answers: "queue.SimpleQueue[_Answer | None]"
    ) -> None:
        """Ends its answers with None. A compiler that crashes takes one candidate and one worker with it."""
        try:
            # The library may have been upgraded since this process imported it.
            self.has_greeted = self.has_greeted or self.receive() == FINGERPRINT
            while self.has_greeted:
                recipe = pending.popleft()
                if spec := self.compile(recipe, runtime):
                    self.has_worked = True
                    answers.put((recipe, spec))
                elif not self.has_worked:  # the fault may be the worker's
                    pending.append(recipe)
                    break
        except IndexError:
            self.is_busy = False
        except _BROKEN:
            pass
        finally:
            answers.put(None)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in (self.process.stdin, self.process.stdout):
            with suppress(OSError):
                if pipe:
                    pipe.close()


_workers: list[_Worker] = []


def _dismiss(is_unwanted: Callable[[_Worker], bool]) -> None:
    for worker in [each for each in _workers if is_unwanted(each)]:
        _workers.remove(worker)
        worker.stop()


def stop() -> None:
    _dismiss(lambda worker: True)


def prepare(runtime: Runtime, jobs: int) -> list[_Worker]:
    """Start workers, without waiting for them. There are none for a runtime that must compile for itself."""
    _dismiss(lambda worker: not worker.is_fresh)
    compiler = runtime.compiler
    if compiler is None or not sys.executable or getattr(sys, "frozen", False):
        return []
    count = min(jobs, compiler.most_processes, threads.usable_cores())
    with suppress(OSError):
        while len(_workers) < count:
            _workers.append(_Worker())
    return _workers[:count]


def _take(pending: deque[TunableRecipe[Any]], runtime: Runtime) -> _Answer | None:
    with suppress(Exception):  # there is none left, or it fails to build
        recipe = pending.popleft()
        return recipe, compile.write(recipe, runtime.language, runtime.target)
    return None


def compile_all(
    recipes: Sequence[TunableRecipe[Any]], runtime: Runtime, seconds_left: Callable[[], float]
) -> Generator[_Answer, None, None]:
    """Those that compile in time, as they do. Once this is closed, no worker is still at work."""
    pending, team = deque(recipes), prepare(runtime, len(recipes))
    answers: queue.SimpleQueue[_Answer | None] = queue.SimpleQueue()
    try:
        for worker in team:
            worker.is_busy = True
            threading.Thread(target=worker.work, args=[pending, runtime, answers], daemon=True).start()
        working = len(team)
        while (working or pending) and (left := seconds_left()) > 0:
            # Until a worker has started, or if none can, this process does the work.
            if pending and not (working and any(worker.has_greeted for worker in team)):
                if own := _take(pending, runtime):
                    yield own
            elif working:
                with suppress(queue.Empty):
                    if answer := answers.get(timeout=min(left, 1)):
                        yield answer
                    else:
                        working -= 1
    finally:
        pending.clear()
        _dismiss(lambda worker: worker.is_busy)


atexit.register(stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.clear)
