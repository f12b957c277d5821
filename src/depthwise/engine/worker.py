"""A process that compiles kernels. It reads pickled jobs from stdin, and ends when its parent does."""

import importlib
import os
import pickle
import queue
import signal
import sys
import threading
import time
from typing import Any

from depthwise.storage.fingerprint import FINGERPRINT

IDLE_SECONDS = 30


def _read(jobs: "queue.SimpleQueue[Any]") -> None:
    """Read on a thread of its own, so that the end of the pipe is seen in the middle of a compilation."""
    try:
        while True:
            jobs.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _watch(parent: int) -> None:
    """Watch for the parent's end, since its forks hold the pipe open after it has gone."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Compilers may print, which must not reach the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read, args=[jobs], daemon=True).start()
    if hasattr(os, "fork"):
        threading.Thread(target=_watch, args=[os.getppid()], daemon=True).start()
    # The first job need not wait for LLVM to load.
    importlib.import_module("depthwise.runtimes.cpu.runtime")
    answer: Any = FINGERPRINT
    try:
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            job = jobs.get(timeout=IDLE_SECONDS)
            try:
                answer = job()
            except Exception:  # the parent drops the job or repeats it, whatever the reason
                answer = None
    finally:
        os._exit(0)
