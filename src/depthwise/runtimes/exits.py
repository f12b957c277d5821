"""Keeps the process from ending while a daemon thread is inside a driver or a compiler, which would crash it."""

import atexit
import ctypes
import os
import threading
import time
from contextlib import suppress

# After this long, the thread is taken to be waiting for something that will never come.
_PATIENCE_SECONDS = 30


class _Gate:
    """Entered around native calls. Once the process is ending, any other thread that comes to it ends there."""

    def __init__(self) -> None:
        self.inside: list[int] = []
        self.survivor: int | None = None

    def __enter__(self) -> None:
        # In this order, a thread either is seen by `close` or sees that it was called.
        self.inside.append(thread := threading.get_ident())
        if self.survivor not in (None, thread):
            self.inside.remove(thread)
            raise SystemExit

    def __exit__(self, *_: object) -> None:
        self.inside.remove(threading.get_ident())

    def close(self) -> None:
        self.survivor, deadline = threading.get_ident(), time.monotonic() + _PATIENCE_SECONDS
        while set(self.inside) - {self.survivor} and time.monotonic() < deadline:
            time.sleep(0.005)

    def forget_others(self) -> None:
        self.inside = [thread for thread in self.inside if thread == threading.get_ident()]
        self.survivor = None


def skip_inherited_handlers() -> None:
    """Make C's `exit` end this process before it reaches the handlers that are registered so far. It needs glibc."""
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        # The last to be registered runs first: fflush(NULL), and then _exit(status).
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


gate = _Gate()
atexit.register(gate.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=gate.forget_others)
