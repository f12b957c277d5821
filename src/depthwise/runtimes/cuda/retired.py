"""Memory that another library has let go of, and that one of its streams may still be reading.

Those streams are unknown, and may have been destroyed, so only a wait for the whole device shows that they are done.
The wait cannot be made when the memory is dropped: the collector may do that during a capture, which it would spoil.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

# One wait is shared among this many bytes, or among a thousand small arrays.
_MOST_BYTES = 256 << 20
_LEAST_CHARGE = _MOST_BYTES // 1000


class Retired:
    def __init__(self) -> None:
        # The collector may add to these at any moment, so there is no lock. The total need not be exact.
        self._owners: deque[object] = deque()
        self._bytes = 0

    def add(self, owner: object, nbytes: int) -> None:
        self._owners.append(owner)
        self._bytes += max(nbytes, _LEAST_CHARGE)

    @property
    def is_full(self) -> bool:
        return self._bytes > _MOST_BYTES

    def free(self, wait_for_device: Callable[[], bool]) -> bool:
        """Drop what was added before a wait, if that succeeds. The result says whether anything was dropped."""
        owners, nbytes, self._bytes = [], self._bytes, 0
        with suppress(IndexError):
            while True:
                owners.append(self._owners.popleft())
        is_done = False
        try:
            is_done = bool(owners) and wait_for_device()
        finally:
            if owners and not is_done:
                self._owners.extend(owners)
                self._bytes += nbytes
        return is_done
