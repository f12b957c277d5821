"""The OpenCL back end, through PyOpenCL. An address is a buffer and an offset in bytes."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import numpy as np
import platformdirs
import pyopencl as cl

from depthwise import families
from depthwise.dtypes import DATA, HostArray
from depthwise.errors import DeviceError, GroupTooLargeError, OutOfMemoryError
from depthwise.executable import Launch, ProgramSpec
from depthwise.ir import Kernel, Type
from depthwise.runtimes import exits, forks, interrupts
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
from depthwise.runtimes.opencl import checks, launches
from depthwise.runtimes.opencl.images import ConstantBuffer, Images
from depthwise.target import GpuTarget

_HOW_TO_GET_ONE = "install your GPU's OpenCL driver, or one for the CPU with: pip install pocl-binary-distribution"
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)
_READ_AND_WRITE = cl.map_flags.READ | cl.map_flags.WRITE
_OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
# A driver's threads do not survive a fork, so waiting for them in the child would hang.
_PROCESS = os.getpid()


def _pyopencl_can_cache() -> bool:
    try:
        folder = platformdirs.user_cache_path("pytools", "pytools")
        if folder.is_absolute():
            folder.mkdir(parents=True, exist_ok=True)
    except (KeyError, RuntimeError, OSError):
        return False
    return folder.is_absolute() and os.access(folder, os.W_OK)


@contextmanager
def translated(action: str) -> Iterator[None]:
    if os.getpid() != _PROCESS:
        raise DeviceError("OpenCL cannot be used after a fork; start the process with the 'spawn' method")
    try:
        with exits.gate:
            yield
    except cl.Error as error:
        kind = OutOfMemoryError if getattr(error, "code", None) in _OUT_OF_MEMORY else DeviceError
        reason = "there is not enough memory: " if kind is OutOfMemoryError else ""
        raise kind(f"OpenCL could not {action}: {reason}{error}") from error


def _in_order(queue: Any) -> Any:
    """Return the queue, made to finish its earlier commands first if it would not by itself."""
    if queue.properties & _OUT_OF_ORDER:
        cl.enqueue_barrier(queue)
    return queue


class _OwnBuffer(cl.Buffer):
    """Unlike its base, it can be referred to weakly."""


class _Buffer(Memory):
    def __init__(self, buffer: Any) -> None:
        self.address = (forks.never_freed_in_children(buffer), 0)


class _Driver(Compiler):
    # Each process opens a context, which takes time and the device's memory.
    most_processes = 4

    def __init__(self, runtime: "OpenClRuntime") -> None:
        self.runtime = runtime

    def __reduce__(self) -> tuple[Any, ...]:
        return _driver_of, (self.runtime.device.index,)

    @property
    def identity(self) -> str:
        handle = self.runtime.handle
        return (
            f"{self.runtime.device.description}, {handle.platform.version}, {handle.version}, {handle.driver_version}"
        )

    def options(self, kernel: Kernel) -> list[str]:
        options = ["-w"]
        if kernel.register_budget and "cl_nv_compiler_options" in self.runtime.handle.extensions:
            options += [f"-cl-nv-maxrregcount={kernel.register_budget}", "-DHAS_REGISTER_BUDGET"]
        return options

    def build(self, code: str | bytes, kernel: Kernel) -> Any:
        """Build a program from source, or from a binary."""
        context, devices = self.runtime.context, [self.runtime.handle]
        with translated("compile a kernel"):
            return checks.build_quietly(context, devices, code, self.options(kernel))

    def compile(self, source: str, kernel: Kernel) -> bytes:
        program = self.build(source, kernel)
        with translated("fetch a kernel's binary"):
            return bytes(max(program.binaries, key=len))  # the context's other devices have empty ones

    def assembly(self, source: str, kernel: Kernel) -> str | None:
        # NVIDIA's binaries are PTX.
        binary = self.compile(source, kernel).rstrip(b"\0")
        return binary.decode() if binary and binary.isascii() else None


@functools.lru_cache(maxsize=16)
def _driver_of(index: int) -> _Driver:
    return _Driver(discover()[index])


class _OpenClProgram(Program):
    def __init__(self, runtime: "OpenClRuntime", code: str | bytes, kernel: Kernel) -> None:
        self.runtime, self.group_size = runtime, kernel.group_size
        self.textures = [(texture, kernel.pointers.index(texture.source)) for texture in kernel.textures]
        self.itemsizes = [Type(pointer.scalar).itemsize for pointer in kernel.pointers]
        with translated("compile a kernel"):
            self.built, self.name = _Driver(runtime).build(code, kernel), kernel.name
            self.kernel = cl.Kernel(self.built, self.name)
            # A kernel that needs many registers may get smaller groups than its device allows, as on Mali.
            limit = self.kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, runtime.handle)
        if self.group_size > limit:
            raise GroupTooLargeError(
                f"a kernel has groups of {self.group_size} threads, and {runtime.device} runs it with at most {limit}; "
                "give a schedule with smaller groups",
                limit,
            )
        # Arguments are state of the kernel object, so setting them and launching must be one step.
        self.lock = threading.Lock()
        forks.never_freed_in_children(self)

    def arrays(self, addresses: Sequence[Address]) -> list[Any]:
        arguments = []
        for (buffer, offset), itemsize in zip(addresses, self.itemsizes, strict=True):
            arguments += [buffer, np.int64(offset // itemsize)]
        return arguments

    def prepared(self, launch: Launch, addresses: Sequence[Address]) -> Callable[[Stream], object]:
        """Return a launch with a kernel object of its own, which keeps the arguments from one run to the next."""
        if self.textures:
            return lambda queue: self.launch(queue, launch, addresses)
        kernel = cl.Kernel(self.built, self.name)
        for position, argument in enumerate([*self.arrays(addresses), *map(np.int64, launch.integers)]):
            kernel.set_arg(position, argument)
        return forks.never_freed_in_children(
            lambda queue: self.runtime.enqueue(queue, kernel, launch.work, self.group_size)
        )

    def launch(self, stream: Stream, launch: Launch, addresses: Sequence[Address]) -> None:
        arguments = [*self.arrays(addresses), *map(np.int64, launch.integers)]
        with translated("launch a kernel"), self.lock:
            images = [
                self.runtime.images.of(texture, addresses[source], launch.integers, _in_order(stream))
                for texture, source in self.textures
            ]
            for position, argument in enumerate(arguments + images):
                self.kernel.set_arg(position, argument)
            self.runtime.enqueue(stream, self.kernel, launch.work, self.group_size)
            _in_order(stream)


def _takes_ptx(handle: Any) -> bool:
    """Say whether it is an NVIDIA GPU with the integer instructions that kernels spell in inline PTX."""
    if "cl_nv_device_attribute_query" not in handle.extensions:
        return False
    return bool((handle.compute_capability_major_nv, handle.compute_capability_minor_nv) >= (7, 5))


class OpenClRuntime(DeviceRuntime):
    language = "opencl"

    def __init__(self, handle: Any, index: int, context: Any = None) -> None:
        self.handle, self._context, self._queue = handle, context, None
        self._lock = threading.RLock()
        forks.never_freed_in_children(self)
        self._timing = launches.Timing()
        has_float64 = "cl_khr_fp64" in handle.extensions.split()
        self.device = Device(
            "opencl",
            index,
            f"{handle.name.strip()} ({handle.platform.name.strip()})",
            tuple(dtype for dtype in DATA if has_float64 or dtype != "float64"),
            is_gpu=not handle.type & cl.device_type.CPU,
        )
        self.is_unified = bool(handle.host_unified_memory)
        self.largest_allocation = handle.max_mem_alloc_size
        limits = GpuTarget(
            units=handle.max_compute_units,
            max_group=min(handle.max_work_group_size, handle.max_work_item_sizes[0], 256),
            # Drivers keep a little of the local memory for themselves.
            shared_bytes=min(handle.local_mem_size, 49152) - 64,
            shared_bytes_per_unit=min(handle.local_mem_size, 49152) * 4,
            dot_products=_takes_ptx(handle),
            half_arithmetic="cl_khr_fp16" in handle.extensions.split(),
            largest_image=(handle.image2d_max_width, handle.image2d_max_height) if handle.image_support else None,
            # Otherwise the driver emulates each `fma`, as rusticl does in hundreds of instructions.
            fuses=bool(handle.single_fp_config & cl.device_fp_config.FMA),
            quick_products=families.quick_products(f"{handle.name} {handle.vendor}"),
        )
        # A CPU may bear the name of a maker of GPUs.
        self.target = families.adapted(limits, f"{handle.name} {handle.vendor}") if self.device.is_gpu else limits

    @functools.cached_property
    def images(self) -> Images:
        return Images(self.context, self.handle, self.record)

    def record(self, event: Any) -> None:
        if stopwatch := self._timing.stopwatch:
            stopwatch.note(event)

    def enqueue(self, queue: Stream, kernel: Any, groups: int, group_size: int) -> None:
        wants_event = (stopwatch := self._timing.stopwatch) is not None and stopwatch.wants_event
        self.record(launches.enqueue(_in_order(queue), kernel, groups * group_size, group_size, wants_event))

    def half_arithmetic_fault(self) -> str | None:
        return super().half_arithmetic_fault() or self._half_check

    @functools.cached_property
    def _half_check(self) -> str | None:
        with translated("check its half arithmetic"):
            return checks.half_arithmetic_fault(self.context, self.handle)

    @property
    def context(self) -> Any:
        with translated(f"open {self.device}"), self._lock:
            self._context = self._context or cl.Context([self.handle])
        return self._context

    @property
    def default_stream(self) -> Stream:
        with translated(f"open a queue on {self.device}"), self._lock:
            timed = cl.command_queue_properties.PROFILING_ENABLE
            self._queue = self._queue or cl.CommandQueue(self.context, self.handle, timed)  # type: ignore[assignment]
        return self._queue

    @property
    def compiler(self) -> Compiler:
        return _Driver(self)

    def load(self, spec: ProgramSpec) -> Program:
        return _OpenClProgram(self, spec.binary or spec.source, spec.kernel)

    def runner(self, steps: Sequence[Step], buffers: int, owners: object) -> Runner:
        if buffers:
            return super().runner(steps, buffers, owners)
        with translated("prepare a kernel"):
            prepared = [
                cast(_OpenClProgram, each.program).prepared(each.launch, each.fixed_addresses) for each in steps
            ]

        def run(queue: Stream, *, _owners: object = (steps, owners)) -> None:
            with translated("launch a kernel"):
                for launch in prepared:
                    launch(queue)
                _in_order(queue)

        return Runner(run)

    def advance(self, address: Address, nbytes: int) -> Address:
        return address[0], address[1] + nbytes

    def position(self, address: Address) -> tuple[int, int]:
        buffer, offset = address
        if buffer is None:
            return 0, 0
        # A sub-buffer may overlap its parent and its siblings.
        parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        if parent is not None:
            return self.position((parent, offset + buffer.get_info(cl.mem_info.OFFSET)))
        if buffer.flags & cl.mem_flags.USE_HOST_PTR:
            return 0, buffer.get_host_array((1,), np.uint8).ctypes.data + offset
        return buffer.int_ptr, offset

    def check_allocation(self, nbytes: int) -> None:
        # Some drivers make a larger buffer, and fail only when it is used.
        if nbytes > self.largest_allocation:
            raise OutOfMemoryError(
                f"an array needs {nbytes} bytes of memory, and {self.device} allocates at most "
                f"{self.largest_allocation} at once; use a smaller batch or image"
            )

    def allocate(self, nbytes: int, stream: Stream) -> Memory:
        self.check_allocation(nbytes)
        # Memory that the driver allocates for the host is the GPU's too, where they share one.
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR * self.is_unified
        with translated(f"allocate {nbytes} bytes on {self.device}"):
            return _Buffer(_OwnBuffer(self.context, flags, max(nbytes, 1)))

    def upload(self, data: HostArray, stream: Stream, kind: type[cl.Buffer] = _OwnBuffer) -> Memory:
        if not data.size:
            return self.allocate(0, None)
        self.check_allocation(data.nbytes)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR | cl.mem_flags.ALLOC_HOST_PTR * self.is_unified
        with translated(f"copy {data.nbytes} bytes to {self.device}"):
            return _Buffer(kind(self.context, flags, hostbuf=data.reshape(-1).view(np.uint8)))

    def upload_shared(self, data: HostArray) -> Memory:
        return self.upload(data, None, ConstantBuffer)

    def write(self, address: Address, data: HostArray, stream: Stream) -> None:
        source = data.reshape(-1).view(np.uint8)
        if self.is_unified:
            with self._mapped(address, data.nbytes, stream, cl.map_flags.WRITE) as view:
                view[:] = source
            return
        with translated(f"copy {data.nbytes} bytes to {self.device}"):
            cl.enqueue_copy(_in_order(stream), address[0], source, dst_offset=address[1])

    def download(self, address: Address, into: HostArray, stream: Stream) -> None:
        landing = into.reshape(-1).view(np.uint8)
        if self.is_unified:
            with self._mapped(address, into.nbytes, stream, cl.map_flags.READ) as view:
                landing[:] = view
            return
        with translated(f"copy {into.nbytes} bytes from {self.device}"):
            cl.enqueue_copy(_in_order(stream), landing, address[0], src_offset=address[1])

    def map(self, address: Address, nbytes: int, stream: Stream) -> AbstractContextManager[HostArray]:
        # The collector may end this mapping at any moment, even while `time` holds the queue back.
        return self._mapped(address, nbytes, stream, _READ_AND_WRITE, waits=False)

    @contextmanager
    def _mapped(
        self, address: Address, nbytes: int, stream: Stream, flags: Any, waits: bool = True
    ) -> Iterator[HostArray]:
        with translated(f"map {nbytes} bytes of {self.device}"):
            view: Any = cl.enqueue_map_buffer(
                _in_order(stream), address[0], flags, address[1], (nbytes,), np.dtype("u1")
            )[0]
        try:
            yield view
        finally:
            with translated(f"unmap memory of {self.device}"):
                unmapped = view.base.release(stream)
                if waits:
                    unmapped.wait()

    def order(self, earlier: Stream, later: Stream) -> None:
        with translated("order two queues"):
            marker = cl.enqueue_marker(earlier)
            earlier.flush()
            cl.enqueue_barrier(later, wait_for=[marker])

    def time(self, calls: Sequence[Callable[[], object]]) -> float:
        # The queue is held back until every call is in it: a kernel that meets an idle device reads as slower.
        with interrupts.deferred(), translated("time its kernels"):
            gate, queue = cl.UserEvent(self.context), self.default_stream
            for call in calls:  # anything that compiles or waits must do so before the gate is shut
                call()
            commands = self._watched(calls, launches.Stopwatch()).count
            cl.enqueue_barrier(queue, wait_for=[gate])
            try:
                stopwatch = self._watched(calls, launches.Stopwatch(commands))
                queue.flush()
            finally:
                gate.set_status(cl.command_execution_status.COMPLETE)
            queue.finish()
            return stopwatch.seconds() / len(calls)

    def _watched(self, calls: Sequence[Callable[[], object]], stopwatch: launches.Stopwatch) -> launches.Stopwatch:
        self._timing.stopwatch = stopwatch
        try:
            for call in calls:
                call()
        finally:
            self._timing.stopwatch = None
        return stopwatch


@functools.cache
def _handles() -> list[Any]:
    # PyOpenCL makes no kernel if it cannot open its cache, unless it is told to keep none.
    vars(cl)["_PYOPENCL_NO_CACHE"] = vars(cl).get("_PYOPENCL_NO_CACHE") or not _pyopencl_can_cache()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver was found ({error}); {_HOW_TO_GET_ONE}") from error
    handles = []
    for platform in platforms:
        try:
            handles += [handle for handle in platform.get_devices() if handle.available and handle.compiler_available]
        except cl.Error:  # one broken driver must not hide the others
            continue
    if not handles:
        raise DeviceError(
            f"no OpenCL driver has a device; {_HOW_TO_GET_ONE} "
            "(without a writable home folder, PoCL needs POCL_CACHE_DIR to name another)"
        )
    # A driver that is registered twice lists its devices twice.
    usable = list(filter(checks.compiles, dict.fromkeys(handles)))
    if not usable:
        raise DeviceError(
            "this PoCL is older than the CPU, and cannot compile for it; install your GPU's OpenCL driver, or PoCL 7 "
            "(conda-forge's pocl-cpu) and name its etc/OpenCL/vendors folder in OCL_ICD_VENDORS"
        )
    return sorted(usable, key=lambda handle: not handle.type & cl.device_type.GPU)


def discover() -> list[OpenClRuntime]:
    """GPUs come first, so that "opencl" means one wherever there is one."""
    with translated("list its devices"):
        return [OpenClRuntime(handle, index) for index, handle in enumerate(_handles())]


@functools.lru_cache(maxsize=16)
def _runtime_in(context: Any, handle: Any) -> OpenClRuntime:
    root = handle
    while root not in _handles() and root.parent_device is not None:
        root = root.parent_device
    if root not in _handles():
        raise DeviceError(f"the queue's device, {handle.name.strip()}, cannot compile kernels; see `depthwise devices`")
    return OpenClRuntime(handle, _handles().index(root), context)


def runtime_of(queue: Any) -> OpenClRuntime:
    """Return the runtime for a user's own queue."""
    return _runtime_in(queue.context, queue.device)
