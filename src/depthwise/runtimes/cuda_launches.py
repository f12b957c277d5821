"""Launches CUDA kernels, one at a time or as a graph, at the least cost to the host."""

import ctypes
import functools
import struct
import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from cuda.bindings import driver as cu

from depthwise.ir import Kernel
from depthwise.runtimes import interrupts, native
from depthwise.runtimes.base import Launch, Program, Replayer, Stream
from depthwise.runtimes.cuda_driver import checked, is_gone, selected

_PYTHON_FUNCTIONS = (
    "PyLong_AsLongLong",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyObject_CallFunction",
    "Py_IncRef",
)
_DRIVER_FUNCTIONS = ("cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernelEx")
_MOST_ARGUMENTS = 127


def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _fail(status: int) -> None:
    checked((cu.CUresult(status),), "launch a kernel")


@functools.cache
def _common_fields() -> bytes:
    """How each record of `cuda_launch.ll` begins."""
    driver = _driver()
    functions = [
        *map(native.python_function, _PYTHON_FUNCTIONS),
        *(getattr(driver, each) for each in _DRIVER_FUNCTIONS),
    ]
    return struct.pack("11Q", *map(native.address_of, functions), id(None), id(_fail))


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
        count = self.arrays + len(integers)
        assert count <= _MOST_ARGUMENTS
        kernel = (int(self.context), int(self.function), self.arrays, count)
        sizes = (work, 1, 1, self.group_size, 1, 1, self.shared_bytes)
        fields = struct.pack(f"4Q7I28x{len(integers)}q", *kernel, *sizes, *integers)
        return native.builtin("cuda_launch", _common_fields() + fields, (_fail,))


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
