"""The state of a streaming model, which stays on the device, in the workspace of the latest call."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from depthwise.dtypes import HostArray
from depthwise.graph import transfers
from depthwise.graph.compiled import Compiled, Workspace


class Stream:
    """Calls take turns, since each reads what the one before it left."""

    def __init__(self, initial: Sequence[HostArray]) -> None:
        self._initial, self._lock = initial, threading.Lock()
        self.compiled: Compiled | None = None
        self._space: Workspace | None = None

    def call(self, compiled: Compiled, run: Callable[[Workspace, Any], list[Any]], inputs: Any) -> list[Any]:
        with self._lock:
            return run(self._space if self._space and compiled is self.compiled else self._move(compiled), inputs)

    def _move(self, compiled: Compiled) -> Workspace:
        """Carry the state over to other shapes, or to another device."""
        space = compiled.take()
        transfers.write_states(space, transfers.read_states(self._space) if self._space else self._initial)
        if self.compiled and self._space:
            self.compiled.idle.append(self._space)
        self.compiled, self._space = compiled, space
        return space

    def reset(self) -> None:
        with self._lock:
            if self._space:
                transfers.write_states(self._space, self._initial)
