"""Orders the uses that different streams make of one block of memory."""

from depthwise.runtimes import DeviceRuntime, Runtime
from depthwise.runtimes.base import Stream


class StreamOrder:
    """One thread at a time calls `begin`, queues its work, and calls `end`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._latest = runtime, runtime.default_stream

    def begin(self, stream: Stream) -> None:
        if isinstance(self._runtime, DeviceRuntime) and stream != self._latest:
            self._runtime.order(self._latest, stream)
            self._latest = stream

    def end(self) -> None:
        # A CUDA stream is a bare handle, which its owner may have destroyed by the next call.
        if isinstance(self._latest, int):
            self.begin(self._runtime.default_stream)
