"""The CUDA back end: the driver API, in each device's primary context, which PyTorch, CuPy and JAX share."""

import ctypes
import functools
import os
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from depthwise.dtypes import DATA, HostArray
from depthwise.errors import DeviceError, OutOfMemoryError
from depthwise.ir import Kernel
from depthwise.runtimes import interrupts, nvrtc
from depthwise.runtimes.base import Address, Compiler, Device, DeviceRuntime, Launch, Memory, Program, Stream
from depthwise.target import GpuTarget

# The driver queues a copy from pageable memory up to this size without waiting for the stream.
_QUEUED_COPY_BYTES = 65536
_LARGEST_QUEUED_UPLOAD = 16 * _QUEUED_COPY_BYTES
# Launches block once the driver's queue, of about a thousand, is full.
_MOST_QUEUED = 256
_LONGEST_HOLD = 0.05
_PROCESS = os.getpid()
_NOT_CAPTURING = cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
_UNTIMED = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
# CUlaunchConfig's size, and where its stream lies.
_CONFIG_WORDS, _STREAM_OFFSET = 7, 32


@functools.cache
def _driver() -> ctypes.CDLL:
    """The driver itself, for launches, whose arguments the bindings would convert anew at each call."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _checked(result: tuple[Any, ...], action: str) -> Any:
    status = result[0]
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(f"CUDA could not {action}: the device is out of memory")
    if status and os.getpid() != _PROCESS:
        raise DeviceError("CUDA cannot be used after a fork; start the process with the 'spawn' method")
    if status:
        raise DeviceError(f"CUDA could not {action}: {status.name}")
    return result[1] if len(result) == 2 else result[1:]


def target_of(capability: int, units: int, shared_bytes: int, shared_per_unit: int, threads_per_unit: int) -> GpuTarget:
    return GpuTarget(
        units=units,
        max_group=1024,
        shared_bytes=shared_bytes,
        shared_bytes_per_unit=shared_per_unit,
        threads_per_unit=threads_per_unit,
        lanes_per_unit=64 if capability in (60, 70, 72, 75, 80) else 128,
        async_copy=capability >= 80,
        matrix_products=capability >= 80,
        dot_products=capability >= 75,
        half_arithmetic=capability >= 53,
    )


class _Allocation(Memory):
    def __init__(self, address: int, free: Callable[[int], object]) -> None:
        self.address = address
        weakref.finalize(self, free, address).atexit = False


class _CudaProgram(Program):
    """Its module stays until it is discarded, since a captured graph may launch the kernel at any later time."""

    def __init__(self, runtime: "CudaRuntime", image: bytes, kernel: Kernel) -> None:
        self.runtime, self.group_size, self.shared_bytes = runtime, kernel.group_size, kernel.shared_bytes
        self.arrays = len(kernel.pointers)
        with runtime.current():
            module = self.module = _checked(cu.cuModuleLoadData(image), "load a kernel")
            self.function = _checked(cu.cuModuleGetFunction(module, kernel.name.encode()), "find a kernel")
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(cu.cuFuncSetAttribute(self.function, limit, kernel.shared_bytes), "reserve shared memory")

    def discard(self) -> None:
        with self.runtime.current():
            cu.cuStreamSynchronize(0)
            cu.cuModuleUnload(self.module)

    def bind(self, work: int, integers: Sequence[int], cycles: float) -> Launch:
        driver, arrays = _driver(), self.arrays
        get_context, push, pop = driver.cuCtxGetCurrent, driver.cuCtxPushCurrent_v2, driver.cuCtxPopCurrent_v2
        start, context, count = driver.cuLaunchKernelEx, int(self.runtime.context), arrays + len(integers)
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
                _checked((cu.CUresult(status),), "launch a kernel")

        return launch


class CudaRuntime(DeviceRuntime):
    language = "cuda"

    def __init__(self, index: int) -> None:
        self.handle = _checked(cu.cuDeviceGet(index), "find a device")

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(cu.cuDeviceGetAttribute(key, self.handle), "describe a device"))

        name = _checked(cu.cuDeviceGetName(128, self.handle), "name a device").partition(b"\0")[0].decode()
        self.capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        description = f"{name}, compute capability {self.capability / 10}"
        self.device = Device("cuda", index, description, DATA, is_gpu=True)
        self.target = target_of(
            self.capability,
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        )
        self._has_pools = bool(attribute("MEMORY_POOLS_SUPPORTED"))
        # Freeing these waits for the whole device, so it is left for a moment when we wait anyway.
        self._dropped: deque[int] = deque()
        # Lets go of borrowed arrays once their kernels end; until then their library cannot free or donate them.
        self._keeper = ThreadPoolExecutor(1, "depthwise-cuda")

    @functools.cached_property
    def context(self) -> Any:
        return _checked(cu.cuDevicePrimaryCtxRetain(self.handle), f"open {self.device}")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the device current, and then restore the caller's."""
        _checked(cu.cuCtxPushCurrent(self.context), f"select {self.device}")
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    @property
    def default_stream(self) -> Stream:
        return 0

    def compile(self, source: str, kernel: Kernel) -> Program:
        return self.load(nvrtc.compile_source(source, self.capability), kernel)

    @property
    def compiler(self) -> Compiler:
        return nvrtc.Nvrtc(self.capability, int(_checked(cu.cuDriverGetVersion(), "name its driver")))

    def load(self, binary: bytes, kernel: Kernel) -> Program:
        return _CudaProgram(self, binary, kernel)

    def is_capturing(self, stream: Stream) -> bool:
        with self.current():
            # Asking about the default stream fails while a stream that it would wait for is being captured.
            status, capture = cu.cuStreamIsCapturing(stream or 0)
        return bool(status or capture != _NOT_CAPTURING)

    def allocate(self, nbytes: int, stream: Stream) -> Memory:
        if not self._has_pools:
            return self._allocate_shared(nbytes)

        def free(address: int) -> None:
            if os.getpid() != _PROCESS or sys.is_finalizing():
                return
            # The collector may run during someone's capture, which touching the default stream could spoil.
            with self.current():
                if cu.cuStreamIsCapturing(stream) == (cu.CUresult.CUDA_SUCCESS, _NOT_CAPTURING):
                    mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]
                    cu.cuMemFreeAsync(address, stream)
                    cu.cuThreadExchangeStreamCaptureMode(mode)
                else:
                    self._dropped.append(address)

        with self.current():
            address = _checked(cu.cuMemAllocAsync(max(nbytes, 1), stream), f"allocate {nbytes} bytes")
        return _Allocation(int(address), free)

    def _allocate_shared(self, nbytes: int) -> Memory:
        with self.current():
            while self._dropped:
                cu.cuMemFree(self._dropped.popleft())
            address = _checked(cu.cuMemAlloc(max(nbytes, 1)), f"allocate {nbytes} bytes")
        return _Allocation(int(address), self._dropped.append)

    def upload(self, data: HostArray, stream: Stream) -> Memory:
        with self.current():
            if _checked(cu.cuStreamIsCapturing(stream), "query a stream"):
                raise DeviceError(
                    "a host array cannot be used while a CUDA graph is being captured; "
                    "move the weights and bias to the device, or make a dw.plan beforehand"
                )
        memory = self.allocate(data.nbytes, stream)
        self.write(memory.address, data, stream)
        return memory

    def write(self, address: Address, data: HostArray, stream: Stream) -> None:
        with self.current():
            step = _QUEUED_COPY_BYTES if data.nbytes <= _LARGEST_QUEUED_UPLOAD else data.nbytes
            # A pinned array would be read later, when it may have changed; a pageable copy is read now.
            source = data.copy() if self._is_pinned(data) else data
            for start in range(0, data.nbytes, step):
                size = min(step, data.nbytes - start)
                copy = cu.cuMemcpyHtoDAsync(address + start, source.ctypes.data + start, size, stream)
                _checked(copy, "copy to the device")

    @staticmethod
    def _is_pinned(data: HostArray) -> bool:
        # Unlike the other queries, this one does not count ordinary memory as an error, which tools would report.
        kind = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        return bool(_checked(cu.cuPointerGetAttributes(1, [kind], data.ctypes.data), "describe an address")[0])

    def upload_shared(self, data: HostArray) -> Memory:
        memory = self._allocate_shared(data.nbytes)
        with self.current():
            _checked(cu.cuMemcpyHtoD(memory.address, data.ctypes.data, data.nbytes), "copy to the device")
            _checked(cu.cuStreamSynchronize(0), "copy to the device")
        return memory

    def download(self, address: Address, into: HostArray, stream: Stream) -> None:
        with self.current():
            _checked(cu.cuMemcpyDtoHAsync(into.ctypes.data, address, into.nbytes, stream), "copy from the device")
            _checked(cu.cuStreamSynchronize(stream), "copy from the device")

    def _mark(self, stream: Stream, flags: int = _UNTIMED) -> Any:
        event = _checked(cu.cuEventCreate(flags), "create an event")
        _checked(cu.cuEventRecord(event, stream), "record an event")
        return event

    def order(self, earlier: Stream, later: Stream) -> None:
        with self.current():
            # A capture may depend on nothing outside it, and whoever began it has waited for the device.
            if any(_checked(cu.cuStreamIsCapturing(each), "query a stream") for each in (earlier, later) if each):
                return
            event = self._mark(earlier)
            _checked(cu.cuStreamWaitEvent(later, event, 0), "order two streams")
            cu.cuEventDestroy(event)

    def retain(self, owner: object, stream: Stream) -> None:
        with self.current():
            if _checked(cu.cuStreamIsCapturing(stream), "query a stream"):
                return
            event = self._mark(stream, _UNTIMED | int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC))
        try:
            with interrupts.deferred():
                self._keeper.submit(self._hold_until, event, owner)
        except RuntimeError:  # the interpreter is exiting, and starts no more work in other threads
            self._hold_until(event, owner)

    def _hold_until(self, event: Any, owner: object) -> None:
        with self.current():
            # Otherwise waiting would spoil a capture in any other thread.
            mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]
            cu.cuEventSynchronize(event)
            cu.cuEventDestroy(event)
            cu.cuThreadExchangeStreamCaptureMode(mode)

    def time(self, calls: Sequence[Callable[[], object]]) -> float:
        # The stream is held back until every call is queued, so that the host's pace is not measured.
        with interrupts.deferred(), self.current():
            gate = _checked(cu.cuMemHostAlloc(4, cu.CU_MEMHOSTALLOC_DEVICEMAP), "allocate a flag")
            flag = ctypes.c_uint32.from_address(gate)
            for call in calls:  # anything that compiles or waits must do so before the gate is shut
                call()
            flag.value = 0
            # Calls of many launches each fill the driver's queue, and would then wait at the gate for ever.
            opener = threading.Timer(_LONGEST_HOLD, setattr, (flag, "value", 1))
            opener.start()
            try:
                on_device = _checked(cu.cuMemHostGetDevicePointer(gate, 0), "map a flag")
                _checked(cu.cuStreamWaitValue32(0, on_device, 1, 0), "hold a stream")
                start = self._mark(0, 0)
                for call in calls[:_MOST_QUEUED]:
                    call()
                stop = self._mark(0, 0)
            finally:
                opener.cancel()
                opener.join()
                flag.value = 1
                cu.cuStreamSynchronize(0)
                cu.cuMemFreeHost(gate)
            milliseconds = _checked(cu.cuEventElapsedTime(start, stop), "time its kernels")
            cu.cuEventDestroy(start)
            cu.cuEventDestroy(stop)
        return float(milliseconds) * 1e-3 / len(calls[:_MOST_QUEUED])


def discover() -> list[CudaRuntime]:
    advice = "it needs an NVIDIA GPU and its driver"
    try:
        status = cu.cuInit(0)[0]
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"no CUDA driver was found; {advice}") from error
    if status:
        raise DeviceError(f"the CUDA driver found no usable device ({status.name}); {advice}")
    nvrtc.architectures()
    return [CudaRuntime(index) for index in range(_checked(cu.cuDeviceGetCount(), "count its devices"))]
