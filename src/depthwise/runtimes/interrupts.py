"""Holds Ctrl-C back from code that an exception at the wrong moment would leave broken.

That includes whatever uses a `threading.Condition`, as futures, executors and timers do: its lock may stay held.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred() -> Iterator[None]:
    """Put off an interruption until the block ends. Python raises one only on the main thread."""
    handler = signal.getsignal(signal.SIGINT)
    arrived: list[FrameType | None] = []
    try:
        if callable(handler):
            signal.signal(signal.SIGINT, lambda _, frame: arrived.append(frame))
    except ValueError:  # this is another thread
        handler = None
    try:
        yield
    finally:
        if callable(handler):
            signal.signal(signal.SIGINT, handler)
            if arrived:
                handler(signal.SIGINT, arrived.pop())
