"""Launches CUDA kernels, from the native runner or as a graph, at the least cost to the host."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from cuda.bindings import driver as cu

from depthwise.ir import Kernel
from depthwise.runtimes import interrupts
from depthwise.runtimes.base import Program, Runner, Step, Stream
from depthwise.runtimes.cuda.driver import checked, is_gone, selected, unseen_by_captures
from depthwise.runtimes.native import cpython, loader, runner

_DRIVER_FUNCTIONS = ("cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernelEx")


def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _fail(status: int) -> None:
    checked((cu.CUresult(status),), "launch a kernel")


@functools.cache
def _driver_record(context: int, starts_early: bool) -> loader.Record:
    driver = _driver()
    functions = (cpython.address_of(getattr(driver, name)) for name in _DRIVER_FUNCTIONS)
    return loader.record([*functions, context, int(starts_early)])


def _describe(step: Step) -> tuple[int, int, int]:
    program = cast(CudaProgram, step.program)
    return int(program.function), program.group_size, program.shared_bytes


def native_runner(context: Any, starts_early: bool, steps: Sequence[Step], buffers: int, owners: object) -> Runner:
    module, driver = loader.code("table", "cuda_runner", "python_entry"), _driver_record(int(context), starts_early)
    return runner.make(runner.Backend(module, driver.ctypes.data, _describe, _fail), steps, buffers, (driver, owners))


class CudaProgram(Program):
    """Its module stays until it is discarded, since a captured graph may launch the kernel at any later time."""

    def __init__(self, context: Any, image: bytes, kernel: Kernel) -> None:
        self.context, self.group_size, self.shared_bytes = context, kernel.group_size, kernel.shared_bytes
        with selected(context):
            module = self.module = checked(cu.cuModuleLoadData(image), "load a kernel")
            self.function = checked(cu.cuModuleGetFunction(module, kernel.name.encode()), "find a kernel")
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(self.function, limit, kernel.shared_bytes), "reserve shared memory")

    def discard(self) -> None:
        with selected(self.context):
            cu.cuStreamSynchronize(0)
            cu.cuModuleUnload(self.module)


class LaunchGraph:
    """Launches on fixed addresses that the driver starts all at once, in order.

    The graph is built node by node, since a capture would make other threads' synchronising fail.
    """

    def __init__(self, context: Any, steps: Sequence[Step]) -> None:
        self._context = context
        with interrupts.deferred(), selected(context), unseen_by_captures():
            graph = checked(cu.cuGraphCreate(0), "build a graph")
            earlier: list[Any] = []
            try:
                for step in steps:
                    earlier = [_add_node(graph, earlier, step)]
                self._ready = checked(cu.cuGraphInstantiate(graph, 0), "build a graph")
            finally:
                cu.cuGraphDestroy(graph)
            weakref.finalize(self, _destroy, context, self._ready).atexit = False

    def launch(self, stream: Stream) -> None:
        with selected(self._context):
            checked(cu.cuGraphLaunch(self._ready, stream or 0), "launch a graph")


def _add_node(graph: Any, earlier: list[Any], step: Step) -> Any:
    program, node = cast(CudaProgram, step.program), cu.CUDA_KERNEL_NODE_PARAMS()
    # The driver copies the arguments.
    arguments = np.array([*step.fixed_addresses, *step.launch.integers], np.int64)
    table = np.array([arguments.ctypes.data + 8 * place for place in range(len(arguments))], np.uint64)
    node.func, node.sharedMemBytes, node.kernelParams = program.function, program.shared_bytes, table.ctypes.data
    node.gridDimX, node.blockDimX = step.launch.work, program.group_size
    node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
    return checked(cu.cuGraphAddKernelNode(graph, earlier, len(earlier), node), "build a graph")


def _destroy(context: Any, ready: Any) -> None:
    if not is_gone():
        with selected(context), unseen_by_captures():
            cu.cuGraphExecDestroy(ready)
