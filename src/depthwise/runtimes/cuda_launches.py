"""Launches CUDA kernels, one at a time or as a graph, at the least cost to the host."""

import ctypes
import functools
import struct
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from cuda.bindings import driver as cu

from depthwise.ir import Kernel
from depthwise.runtimes import interrupts
from depthwise.runtimes.base import Launch, Program, Replayer, Stream
from depthwise.runtimes.cuda_driver import checked, is_gone, selected

# CUlaunchConfig's size, and where its stream lies.
_CONFIG_WORDS, _STREAM_OFFSET = 7, 32


@functools.cache
def _driver() -> ctypes.CDLL:
    """The driver itself, for launches, whose arguments the bindings would convert anew at each call."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class CudaProgram(Program):
    """Its module stays until it is discarded, since a captured graph may launch the kernel at any later time."""

    def __init__(self, context: Any, image: bytes, kernel: Kernel) -> None:
        self.context, self.group_size, self.shared_bytes = context, kernel.group_size, kernel.shared_bytes
        self.arrays = len(kernel.pointers)
        with selected(context):
            module = self.module = checked(cu.cuModuleLoadData(image), "load a kernel")
            self.function = checked(cu.cuModuleGetFunction(module, kernel.name.encode()), "find a kernel")
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(self.function, limit, kernel.shared_bytes), "reserve shared memory")

    def discard(self) -> None:
        with selected(self.context):
            cu.cuStreamSynchronize(0)
            cu.cuModuleUnload(self.module)

    def bind(self, work: int, integers: Sequence[int], cycles: float) -> Launch:
        driver, arrays = _driver(), self.arrays
        get_context, push, pop = driver.cuCtxGetCurrent, driver.cuCtxPushCurrent_v2, driver.cuCtxPopCurrent_v2
        start, context, count = driver.cuLaunchKernelEx, int(self.context), arrays + len(integers)
        # A CUlaunchConfig, the arguments, then a pointer to each. The driver copies them during the launch.
        block: Any = (ctypes.c_int64 * (_CONFIG_WORDS + 2 * count))()
        struct.pack_into("7I", block, 0, work, 1, 1, self.group_size, 1, 1, self.shared_bytes)
        first = ctypes.addressof(block) + 8 * _CONFIG_WORDS
        block[_CONFIG_WORDS + arrays :] = [*integers, *range(first, first + 8 * count, 8)]
        # The stream, no launch attributes, and the arrays.
        fill = functools.partial(struct.Struct(f"Q16x{arrays}Q").pack_into, block, _STREAM_OFFSET)
        function, table = ctypes.c_void_p(int(self.function)), ctypes.c_void_p(first + 8 * count)
        current, lock = ctypes.c_void_p(), threading.Lock()
        current_at, wanted = ctypes.byref(current), ctypes.c_void_p(context)

        def launch(stream: Stream, *addresses: int) -> None:
            with lock:
                fill(int(stream or 0), *addresses)
                if not get_context(current_at) and current.value == context:
                    status = start(block, function, table, None)
                elif not (status := push(wanted)):  # as on autograd's threads, which begin with no context
                    status = start(block, function, table, None)
                    pop(current_at)
            if status:
                checked((cu.CUresult(status),), "launch a kernel")

        return launch


class LaunchGraph:
    """Launches on fixed addresses, which the driver records at the first call and then starts all at once."""

    def __init__(self, context: Any, launch_all: Replayer) -> None:
        self._context, self._launch_all = context, launch_all
        self._recorded: Any = None

    def launch(self, stream: Stream) -> None:
        with selected(self._context):
            if self._recorded is None:
                self._record()
            checked(cu.cuGraphLaunch(self._recorded, stream or 0), "launch a graph")

    def _record(self) -> None:
        action = "record a graph"
        with interrupts.deferred(), ExitStack() as made:
            # A stream that waits for no other, in a mode that forbids other threads nothing.
            stream = checked(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)), action)
            made.callback(cu.cuStreamDestroy, stream)
            checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED), action)
            try:
                self._launch_all(int(stream))
            finally:
                ending = cu.cuStreamEndCapture(stream)
            graph = checked(ending, action)
            made.callback(cu.cuGraphDestroy, graph)
            self._recorded = checked(cu.cuGraphInstantiate(graph, 0), action)
            weakref.finalize(self, _destroy, self._context, self._recorded).atexit = False


def _destroy(context: Any, recorded: Any) -> None:
    if not is_gone():
        with selected(context):
            cu.cuGraphExecDestroy(recorded)
