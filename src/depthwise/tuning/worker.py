"""A process that compiles candidates. It reads pickled jobs from stdin, and ends when its parent does."""

import os
import pickle
import queue
import signal
import sys
import threading
import time
from dataclasses import replace
from typing import Any

from depthwise.engine import compile
from depthwise.storage.fingerprint import FINGERPRINT

IDLE_SECONDS = 30


def _read(jobs: "queue.SimpleQueue[Any]") -> None:
    """On a thread of its own, so that the end of the pipe is seen in the middle of a compilation."""
    try:
        while True:
            jobs.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _watch(parent: int) -> None:
    """The parent's forks hold the pipe open after it has gone."""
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
    threading.Thread(target=_watch, args=[os.getppid()], daemon=True).start()
    answer: Any = FINGERPRINT
    try:
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            kind, problem, planned, options, language, target, compiler = jobs.get(timeout=IDLE_SECONDS)
            try:
                spec = compile.without_body(compile.write(kind(problem, planned, **options), language, target))
                answer = replace(spec, binary=compiler.compile(spec.source, spec.kernel))
            except Exception:  # the candidate is dropped, whatever the reason
                answer = None
    finally:
        os._exit(0)
