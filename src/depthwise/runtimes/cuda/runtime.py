"""The CUDA back end: the driver API, in each device's primary context, which PyTorch, CuPy and JAX share."""

import ctypes
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

from cuda.bindings import driver as cu

from depthwise.dtypes import DATA, HostArray
from depthwise.errors import DeviceError, OutOfMemoryError
from depthwise.executable import ProgramSpec
from depthwise.runtimes import interrupts
from depthwise.runtimes.base import (
    Address,
    Compiler,
    Device,
    DeviceRuntime,
    Memory,
    Program,
    Runner,
    Step,
    Stream,
)
from depthwise.runtimes.cuda import nvrtc
from depthwise.runtimes.cuda.driver import checked, is_gone, selected, unseen_by_captures
from depthwise.runtimes.cuda.launches import CudaProgram, LaunchGraph, native_runner
from depthwise.runtimes.cuda.retired import Retired
from depthwise.target import GpuTarget

# The driver queues a copy from pageable memory up to this size without waiting for the stream.
_QUEUED_COPY_BYTES = 65536
_LARGEST_QUEUED_UPLOAD = 16 * _QUEUED_COPY_BYTES
# Launches block once the driver's queue, of about a thousand, is full.
_MOST_QUEUED = 256
_LONGEST_HOLD = 0.05
# Fewer launches cost the host less than a graph's does.
_FEWEST_IN_GRAPH = 4
# The first driver whose graphs can hold a kernel that starts early.
_CAPTURES_EARLY_STARTS = 12030
_NOT_CAPTURING = cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
_UNTIMED = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)


def _driver_version() -> int:
    return int(checked(cu.cuDriverGetVersion(), "name its driver"))


def _groups_per_unit(capability: int) -> int:
    """Return the limit in the CUDA Toolkit's occupancy calculator.

    A GPU that it does not list gets the least of any.
    """
    if capability < 75 or capability in (80, 90, 100, 103):
        return 32
    return 24 if capability in (89, 101, 110, 120, 121) else 16


def target_of(capability: int, units: int, shared_bytes: int, shared_per_unit: int, threads_per_unit: int) -> GpuTarget:
    return GpuTarget(
        units=units,
        max_group=1024,
        shared_bytes=shared_bytes,
        shared_bytes_per_unit=shared_per_unit,
        threads_per_unit=threads_per_unit,
        groups_per_unit=_groups_per_unit(capability),
        lanes_per_unit=64 if capability in (60, 70, 72, 75, 80) else 128,
        async_copy=capability >= 80,
        matrix_products=capability >= 80,
        dot_products=capability >= 75,
        early_starts=capability >= 90,
        half_arithmetic=capability >= 53,
    )


class _Allocation(Memory):
    def __init__(self, address: int, free: Callable[[int], object]) -> None:
        self.address = address
        weakref.finalize(self, free, address).atexit = False


class CudaRuntime(DeviceRuntime):
    language = "cuda"

    def __init__(self, index: int) -> None:
        self.handle = checked(cu.cuDeviceGet(index), "find a device")

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(cu.cuDeviceGetAttribute(key, self.handle), "describe a device"))

        name = checked(cu.cuDeviceGetName(128, self.handle), "name a device").partition(b"\0")[0].decode()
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
        self._starts_early = self.target.early_starts and _driver_version() >= _CAPTURES_EARLY_STARTS
        # Freeing these waits for the whole device, so it is left for a moment when we wait anyway.
        self._dropped: deque[int] = deque()
        self._retired = Retired()
        # Lets go of borrowed arrays once their kernels end; until then their library cannot free or donate them.
        self._keeper = ThreadPoolExecutor(1, "depthwise-cuda")

    @functools.cached_property
    def context(self) -> Any:
        return checked(cu.cuDevicePrimaryCtxRetain(self.handle), f"open {self.device}")

    def current(self) -> AbstractContextManager[None]:
        return selected(self.context)

    @property
    def default_stream(self) -> Stream:
        return 0

    @property
    def compiler(self) -> Compiler:
        nvrtc.check_driver(driver := _driver_version(), self.capability)
        return nvrtc.Nvrtc(self.capability, driver)

    def load(self, spec: ProgramSpec) -> Program:
        return CudaProgram(self.context, spec.binary or self.compiler.compile(spec.source, spec.kernel), spec.kernel)

    def runner(self, steps: Sequence[Step], buffers: int, owners: object) -> Runner:
        native = native_runner(self.context, self._starts_early, steps, buffers, owners)
        if buffers or len(steps) < _FEWEST_IN_GRAPH:
            return native
        graph = LaunchGraph(self.context, steps)
        return native._replace(run=lambda stream: (native.run if self.is_capturing(stream) else graph.launch)(stream))

    def is_capturing(self, stream: Stream) -> bool:
        with self.current():
            # Asking about the default stream fails while a stream that it would wait for is being captured.
            status, capture = cu.cuStreamIsCapturing(stream or 0)
        return bool(status or capture != _NOT_CAPTURING)

    def retire(self, owner: object, nbytes: int) -> None:
        self._retired.add(owner, nbytes)

    def _free_retired(self, stream: Stream) -> bool:
        with self.current():
            return not self.is_capturing(stream) and self._retired.free(lambda: not cu.cuCtxSynchronize()[0])

    def allocate(self, nbytes: int, stream: Stream) -> Memory:
        if self._retired.is_full:
            self._free_retired(stream)
        try:
            return self._allocate(nbytes, stream)
        except OutOfMemoryError:
            if not self._free_retired(stream):
                raise
        return self._allocate(nbytes, stream)

    def _allocate(self, nbytes: int, stream: Stream) -> Memory:
        if not self._has_pools:
            return self._allocate_shared(nbytes)

        def free(address: int) -> None:
            if is_gone():
                return
            # The collector may run during someone's capture, which touching the default stream could spoil.
            with self.current():
                if cu.cuStreamIsCapturing(stream) == (cu.CUresult.CUDA_SUCCESS, _NOT_CAPTURING):
                    with unseen_by_captures():
                        cu.cuMemFreeAsync(address, stream)
                else:
                    self._dropped.append(address)

        with self.current():
            address = checked(cu.cuMemAllocAsync(max(nbytes, 1), stream), f"allocate {nbytes} bytes")
        return _Allocation(int(address), free)

    def _allocate_shared(self, nbytes: int) -> Memory:
        with self.current():
            while self._dropped:
                cu.cuMemFree(self._dropped.popleft())
            address = checked(cu.cuMemAlloc(max(nbytes, 1)), f"allocate {nbytes} bytes")
        return _Allocation(int(address), self._dropped.append)

    def upload(self, data: HostArray, stream: Stream) -> Memory:
        with self.current():
            if checked(cu.cuStreamIsCapturing(stream), "query a stream"):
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
                checked(copy, "copy to the device")

    @staticmethod
    def _is_pinned(data: HostArray) -> bool:
        # Unlike the other queries, this one does not count ordinary memory as an error, which tools would report.
        kind = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        return bool(checked(cu.cuPointerGetAttributes(1, [kind], data.ctypes.data), "describe an address")[0])

    def upload_shared(self, data: HostArray) -> Memory:
        memory = self._allocate_shared(data.nbytes)
        with self.current():
            checked(cu.cuMemcpyHtoD(memory.address, data.ctypes.data, data.nbytes), "copy to the device")
            checked(cu.cuStreamSynchronize(0), "copy to the device")
        return memory

    def download(self, address: Address, into: HostArray, stream: Stream) -> None:
        with self.current():
            checked(cu.cuMemcpyDtoHAsync(into.ctypes.data, address, into.nbytes, stream), "copy from the device")
            checked(cu.cuStreamSynchronize(stream), "copy from the device")

    def _mark(self, stream: Stream, flags: int = _UNTIMED) -> Any:
        event = checked(cu.cuEventCreate(flags), "create an event")
        checked(cu.cuEventRecord(event, stream), "record an event")
        return event

    def order(self, earlier: Stream, later: Stream) -> None:
        with self.current():
            # A capture may depend on nothing outside it, and whoever began it has waited for the device.
            if any(checked(cu.cuStreamIsCapturing(each), "query a stream") for each in (earlier, later) if each):
                return
            event = self._mark(earlier)
            checked(cu.cuStreamWaitEvent(later, event, 0), "order two streams")
            cu.cuEventDestroy(event)

    def retain(self, owner: object, stream: Stream) -> None:
        with self.current():
            if checked(cu.cuStreamIsCapturing(stream), "query a stream"):
                return
            event = self._mark(stream, _UNTIMED | int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC))
        try:
            with interrupts.deferred():
                self._keeper.submit(self._hold_until, event, owner)
        except RuntimeError:  # the interpreter is exiting, and starts no more work in other threads
            self._hold_until(event, owner)

    def _hold_until(self, event: Any, owner: object) -> None:
        with self.current(), unseen_by_captures():
            cu.cuEventSynchronize(event)
            cu.cuEventDestroy(event)

    def time(self, calls: Sequence[Callable[[], object]]) -> float:
        # The stream is held back until every call is queued, so that the host's pace is not measured.
        with interrupts.deferred(), self.current():
            gate = checked(cu.cuMemHostAlloc(4, cu.CU_MEMHOSTALLOC_DEVICEMAP), "allocate a flag")
            flag = ctypes.c_uint32.from_address(gate)
            for call in calls:  # anything that compiles or waits must do so before the gate is shut
                call()
            flag.value = 0
            # Calls of many launches each fill the driver's queue, and would then wait at the gate for ever.
            opener = threading.Timer(_LONGEST_HOLD, setattr, (flag, "value", 1))
            opener.start()
            try:
                on_device = checked(cu.cuMemHostGetDevicePointer(gate, 0), "map a flag")
                checked(cu.cuStreamWaitValue32(0, on_device, 1, 0), "hold a stream")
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
            milliseconds = checked(cu.cuEventElapsedTime(start, stop), "time its kernels")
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
    nvrtc.check_driver(_driver_version())
    return [CudaRuntime(index) for index in range(checked(cu.cuDeviceGetCount(), "count its devices"))]
