"""The OpenGL ES 3.1 back end. An address is a buffer and an offset in bytes, and a device has one stream."""

import ctypes
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from depthwise import families
from depthwise.dtypes import DATA, HostArray
from depthwise.errors import DeviceError, OutOfMemoryError
from depthwise.executable import Launch, ProgramSpec
from depthwise.ir import Kernel, Type, ceil_div
from depthwise.ir.accesses import accesses
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.runtimes import exits, interrupts
from depthwise.runtimes.base import Address, Device, DeviceRuntime, Memory, Program, Runner, Step, Stream
from depthwise.runtimes.gles import api, egl
from depthwise.target import GpuTarget

_SOFTWARE = re.compile("llvmpipe|softpipe|swiftshader|software", re.IGNORECASE)
# Shaders count elements in 32 bits, and their tiles may overhang.
_LARGEST_BINDING = 2**30
# It ends a shader's loops after 65,535 turns in all. This leaves room for those of inner loops.
_LLVMPIPE_TURNS = 2**14
_MOST_SHARED_BYTES = 32768
_STAGING_BYTES = 16 << 20


@dataclass(frozen=True)
class Facts:
    """What a driver says of itself."""

    renderer: str
    version: str
    has_timer: bool
    binding_bytes: int
    binding_alignment: int
    groups: tuple[int, int]  # along the first two axes of a dispatch
    shared_bytes: int

    @staticmethod
    def read() -> "Facts":
        across, down = (api.integer(api.MAX_WORK_GROUP_COUNT, axis) for axis in (0, 1))
        facts = Facts(
            api.text(api.RENDERER),
            api.text(api.VERSION),
            "GL_EXT_disjoint_timer_query" in api.text(api.EXTENSIONS).split(),
            min(api.integer(api.MAX_STORAGE_BLOCK_SIZE), _LARGEST_BINDING) & -FULL_ALIGNMENT,
            max(api.integer(api.STORAGE_OFFSET_ALIGNMENT), FULL_ALIGNMENT),
            (across, down),
            api.integer(api.MAX_SHARED_MEMORY_SIZE),
        )
        api.check("run compute shaders")
        return facts

    @property
    def is_gpu(self) -> bool:
        return not _SOFTWARE.search(self.renderer)

    @property
    def units(self) -> int:
        """Guess the number of units from the class of device. No query gives it, and it only steers the tiles."""
        return 128 if "NVIDIA" in self.version and "Tegra" not in self.renderer else 16


class _Buffer:
    """It is made with the context current, and deleted once no address refers to it."""

    def __init__(self, context: egl.Context, nbytes: int, usage: int) -> None:
        gl, name = api.library(), c_uint()
        gl.glGenBuffers(1, byref(name))
        weakref.finalize(self, context.post, lambda: gl.glDeleteBuffers(1, byref(name))).atexit = False
        # Shaders read and write whole words, or vectors of them.
        self.name, self.nbytes = name.value, ceil_div(max(nbytes, 1), FULL_ALIGNMENT) * FULL_ALIGNMENT
        gl.glBindBuffer(api.COPY_WRITE_BUFFER, self.name)
        gl.glBufferData(api.COPY_WRITE_BUFFER, self.nbytes, None, usage)


class _Allocation(Memory):
    def __init__(self, buffer: _Buffer) -> None:
        self.address = (buffer, 0)


class _Command(NamedTuple):
    """A launch, worked out beforehand so that issuing it takes little more than the driver's own time."""

    program: "_GlesProgram"
    ranges: list[tuple[_Buffer, int, int]]
    dispatches: list[tuple[Any, int, int]]  # the shader's arguments, and its groups along two axes
    touched: set[int]
    written: set[int]


def _grids(work: int, most: tuple[int, int]) -> Iterator[tuple[int, int, int]]:
    """Return each dispatch's first group and extents.

    None has a spare group, for no shader may return before a barrier.
    """
    first = 0
    while first < work:
        across = min(work - first, most[0])
        down = min((work - first) // across, most[1])
        yield first, across, down
        first += across * down


class _GlesProgram(Program):
    def __init__(self, runtime: "GlesRuntime", source: str, kernel: Kernel) -> None:
        gl, self.runtime = api.library(), runtime
        self.arrays = [(kernel.pointers.index(pointer), pointer) for pointer in accesses(kernel).parameters]
        name = self.name = api.build_program(source)
        weakref.finalize(self, runtime.context.post, lambda: gl.glDeleteProgram(name)).atexit = False
        self.location = gl.glGetUniformLocation(name, b"arguments")
        api.check("compile a kernel")

    def launch(self, stream: Stream, launch: Launch, addresses: Sequence[Address]) -> None:
        self.runtime.submit([self.command(launch, addresses)])

    def command(self, launch: Launch, addresses: Sequence[Address]) -> _Command:
        grids, integers = _grids(launch.work, self.runtime.facts.groups), launch.integers
        facts, ranges, starts, written = self.runtime.facts, [], [], set()
        for position, pointer in self.arrays:
            buffer, offset = addresses[position]
            start = 0 if buffer.nbytes <= facts.binding_bytes else offset - offset % facts.binding_alignment
            ranges.append((buffer, start, min(buffer.nbytes - start, facts.binding_bytes)))
            starts.append((offset - start) // Type(pointer.scalar).itemsize)
            if pointer.writable:
                written.add(buffer.name)
        array = c_int * (1 + len(starts) + len(integers))
        dispatches = [(array(first, *starts, *integers), across, down) for first, across, down in grids]
        return _Command(self, ranges, dispatches, {each[0].name for each in ranges}, written)


class GlesRuntime(DeviceRuntime):
    language = "glsl"

    def __init__(self, context: egl.Context, facts: Facts, index: int) -> None:
        self.context, self.facts = context, facts
        dtypes = tuple(dtype for dtype in DATA if dtype != "float64")
        self.device = Device("gles", index, f"{facts.renderer} ({facts.version})", dtypes, facts.is_gpu)
        # Groups keep to the threads and the buffers that every ES 3.1 device has.
        limits = GpuTarget(
            units=facts.units,
            max_group=128,
            shared_bytes=min(facts.shared_bytes, _MOST_SHARED_BYTES),
            shared_bytes_per_unit=196608,
            arrays=4,
            array_bytes=facts.binding_bytes - facts.binding_alignment,
            narrow_stores=False,
            masks_loads=True,
            nested_barriers=False,
            loop_turns=_LLVMPIPE_TURNS if "llvmpipe" in facts.renderer else None,
            half_arithmetic=True,
            rearranges_arithmetic=True,
            quick_products=families.quick_products(facts.renderer),
        )
        self.target = families.adapted(limits, facts.renderer)
        # The buffers that shaders have used since the last barrier.
        self._touched: set[int] = set()
        self._written: set[int] = set()
        self._recording = threading.local()
        self._staging: _Buffer | None = None

    def load(self, spec: ProgramSpec) -> Program:
        return self.context.run(lambda: _GlesProgram(self, spec.source, spec.kernel))

    def advance(self, address: Address, nbytes: int) -> Address:
        return address[0], address[1] + nbytes

    def position(self, address: Address) -> tuple[int, int]:
        return id(address[0]), address[1]

    def runner(self, steps: Sequence[Step], buffers: int, owners: object) -> Runner:
        if buffers:
            return super().runner(steps, buffers, owners)
        # Each command keeps its own buffers alive.
        commands = [cast(_GlesProgram, step.program).command(step.launch, step.fixed_addresses) for step in steps]
        return Runner(lambda stream: self.submit(commands))

    def submit(self, commands: Sequence[_Command]) -> None:
        def launch() -> None:
            self._issue(commands)
            api.library().glFlush()
            api.check("launch a kernel")

        self.context.run(launch)
        if (recorded := getattr(self._recording, "commands", None)) is not None:
            recorded.extend(commands)

    def _barrier(self) -> None:
        api.library().glMemoryBarrier(api.STORAGE_BARRIER_BIT)
        self._touched.clear()
        self._written.clear()

    def _issue(self, commands: Sequence[_Command]) -> None:
        gl = api.library()
        for program, ranges, dispatches, touched, written in commands:
            if touched & self._written or written & self._touched:
                self._barrier()
            self._touched |= touched
            self._written |= written
            gl.glUseProgram(program.name)
            for binding, (buffer, start, nbytes) in enumerate(ranges):
                gl.glBindBufferRange(api.STORAGE_BUFFER, binding, buffer.name, start, nbytes)
            for arguments, across, down in dispatches:
                gl.glUniform1iv(program.location, len(arguments), arguments)
                gl.glDispatchCompute(across, down, 1)

    def _new(self, nbytes: int, data: HostArray | None = None) -> Memory:
        action = f"allocate {nbytes} bytes on {self.device}"
        if nbytes >= 2**62:
            raise OutOfMemoryError(f"OpenGL ES could not {action}: there is not enough memory")

        def create() -> _Buffer:
            buffer = _Buffer(self.context, nbytes, api.STATIC_DRAW)
            api.check(action)
            if data is not None and nbytes:
                api.library().glBufferSubData(api.COPY_WRITE_BUFFER, 0, nbytes, data.ctypes.data)
                api.check(action)
            return buffer

        return _Allocation(self.context.run(create))

    def allocate(self, nbytes: int, stream: Stream) -> Memory:
        return self._new(nbytes)

    def upload(self, data: HostArray, stream: Stream) -> Memory:
        return self.upload_shared(data)

    def upload_shared(self, data: HostArray) -> Memory:
        return self._new(data.nbytes, data)

    def write(self, address: Address, data: HostArray, stream: Stream) -> None:
        gl, (buffer, offset) = api.library(), address

        def copy() -> None:
            gl.glMemoryBarrier(api.BUFFER_UPDATE_BARRIER_BIT)
            gl.glBindBuffer(api.COPY_WRITE_BUFFER, buffer.name)
            gl.glBufferSubData(api.COPY_WRITE_BUFFER, offset, data.nbytes, data.ctypes.data)
            api.check(f"copy {data.nbytes} bytes to {self.device}")

        self.context.run(copy)

    def download(self, address: Address, into: HostArray, stream: Stream) -> None:
        gl, (buffer, offset), action = api.library(), address, f"copy {into.nbytes} bytes from {self.device}"
        source, landing = api.COPY_READ_BUFFER, api.COPY_WRITE_BUFFER

        def read() -> None:
            # Mapping the array's own buffer may make a driver move it to the host's memory for good.
            if self._staging is None or self._staging.nbytes < min(into.nbytes, _STAGING_BYTES):
                larger = _Buffer(self.context, min(into.nbytes, _STAGING_BYTES), api.STREAM_READ)
                api.check(action)
                self._staging = larger
            staging = self._staging
            gl.glBindBuffer(landing, staging.name)
            gl.glMemoryBarrier(api.BUFFER_UPDATE_BARRIER_BIT)
            gl.glBindBuffer(source, buffer.name)
            for start in range(0, into.nbytes, staging.nbytes):
                nbytes = min(staging.nbytes, into.nbytes - start)
                gl.glCopyBufferSubData(source, landing, offset + start, 0, nbytes)
                if mapped := gl.glMapBufferRange(landing, 0, nbytes, api.MAP_READ_BIT):
                    ctypes.memmove(into.ctypes.data + start, mapped, nbytes)
                is_intact = mapped and gl.glUnmapBuffer(landing)
                api.check(action)
                if not is_intact:
                    raise DeviceError(f"OpenGL ES could not {action}: the driver lost the data")

        self.context.run(read)

    def order(self, earlier: Stream, later: Stream) -> None:
        """All work is in one order already."""

    def time(self, calls: Sequence[Callable[[], object]]) -> float:
        # The launches are recorded and then issued in a burst, which leaves the calls' own time out.
        commands: list[_Command] = []
        self._recording.commands = commands
        try:
            for call in calls:
                call()
        finally:
            self._recording.commands = None
        return self.context.run(lambda: self._seconds(commands)) / len(calls)

    def _seconds(self, commands: Sequence[_Command]) -> float:
        gl, seconds = api.library(), None

        def burst() -> None:
            for command in commands:  # one after another, as a network's layers would run
                self._issue([command])
                self._barrier()

        # A software renderer's timer leaves out the compute shaders.
        if self.facts.has_timer and self.facts.is_gpu:
            burst()  # the device works on this while the timed one is issued
            seconds = api.device_seconds(burst)
        if seconds is None:
            gl.glFinish()
            start = time.perf_counter()
            burst()
            gl.glFinish()
            seconds = time.perf_counter() - start
        api.check("time its kernels")
        return seconds


def _open(display: int) -> tuple[egl.Context, Facts]:
    context = egl.Context(display)
    try:
        return context, context.run(Facts.read)
    except DeviceError:
        context.close()
        raise


def _survey() -> list[tuple[egl.Context, Facts]]:
    found: list[tuple[egl.Context, Facts]] = []
    reasons = []
    for platform in egl.PLATFORMS:
        known = {facts.renderer for _, facts in found}
        try:
            displays = egl.displays(platform)
        except DeviceError as error:
            displays = []
            reasons.append(str(error))
        for display in displays:
            try:
                context, facts = _open(display)
            except DeviceError as error:  # one broken driver must not hide the others
                reasons.append(str(error))
                continue
            if facts.renderer in known:
                context.close()
            else:
                found.append((context, facts))
        if any(facts.is_gpu for _, facts in found):
            break
    if not found:
        reason = "; ".join(dict.fromkeys(reasons)) or "EGL lists no display that needs no window"
        raise DeviceError(f"no OpenGL ES 3.1 driver was found ({reason}); {egl.HOW_TO_GET_ONE}")
    return found


def discover() -> list[GlesRuntime]:
    """GPUs come first, so that "gles" means one wherever there is one."""
    if sys.platform in ("win32", "darwin"):
        raise DeviceError("the gles back end needs Linux, with its libEGL and libGLESv2")
    egl.library()
    api.library()
    # Even EGL's last error belongs to the calling thread, and so to the user.
    with interrupts.deferred(), ThreadPoolExecutor(1) as elsewhere:
        found = elsewhere.submit(_survey).result()
    if hasattr(os, "register_at_fork") and found:
        # At a child's exit, Mesa would join threads that are not there, and NVIDIA would end the parent's context.
        os.register_at_fork(after_in_child=exits.skip_inherited_handlers)
    found.sort(key=lambda each: not each[1].is_gpu)
    return [GlesRuntime(context, facts, index) for index, (context, facts) in enumerate(found)]
