"""The interface of a back end: compile, launch and, on a device with its own memory, allocate and copy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from depthwise.dtypes import DType, HostArray
from depthwise.executable import Executable, Launch, ProgramSpec, Ref
from depthwise.ir import Kernel
from depthwise.target import GpuTarget, Target

Language: TypeAlias = Literal["llvm", "opencl", "cuda", "glsl"]
# Where an array starts: an integer address, or on OpenCL and GLES a buffer and an offset in bytes.
Address: TypeAlias = Any
# What orders a device's work: a CUDA stream's handle, an OpenCL queue, or on the CPU a team of threads or None.
Stream: TypeAlias = Any


@dataclass(frozen=True)
class Device:
    """A device that can run kernels. `str(device)` is a name that `device=` takes."""

    backend: str
    index: int
    description: str  # stored tuning results name the device by this, so its spelling must not change
    dtypes: tuple[DType, ...]
    is_gpu: bool

    def __str__(self) -> str:
        return "cpu" if self.backend == "cpu" else f"{self.backend}:{self.index}"


class Program:
    """A kernel that has been loaded on a device."""

    def launch(self, stream: Stream, launch: Launch, addresses: Sequence[Address]) -> None:
        """Queue one run of the kernel. A back end with a native runner has no need of this."""
        raise NotImplementedError

    def discard(self) -> None:
        """Free what would otherwise be kept for good. No launch may follow, from a captured graph either."""


class Step(NamedTuple):
    """A launch with its loaded program."""

    program: Program
    launch: Launch
    # For each array, its place among a call's addresses and an offset in bytes; or `FIXED` and its address.
    arrays: Sequence[tuple[int, Address]]

    @property
    def fixed_addresses(self) -> list[Address]:
        return [address for _, address in self.arrays]


FIXED = -1


class NativeEntry(NamedTuple):
    """How native code runs an executable: by calling `int function(table, stream, void **addresses)`."""

    function: int
    table: int
    owner: object  # both addresses are valid while this lives


class Runner(NamedTuple):
    """An executable that is ready to run, on any thread."""

    # It takes a stream, and then the address of each buffer that was not fixed when the runner was made.
    run: Callable[..., object]
    native: NativeEntry | None = None
    # If this is not 0, the last address is that of so many bytes of scratch memory.
    workspace_bytes: int = 0


class Compiler(ABC):
    """Turns source into a binary that can be stored. It can be pickled, to work in another process."""

    # How many processes are worth running it in at once.
    most_processes: ClassVar[int] = 16

    @property
    @abstractmethod
    def identity(self) -> str:
        """Name the compiler, the device and the driver. A binary depends only on these, its source and `options`."""

    def options(self, kernel: Kernel) -> list[str]:
        return []

    @abstractmethod
    def compile(self, source: str, kernel: Kernel) -> bytes: ...

    @abstractmethod
    def assembly(self, source: str, kernel: Kernel) -> str | None:
        """Return the compiled code as text, if the compiler shows it."""


class Runtime(ABC):
    language: ClassVar[Language]
    device: Device
    target: Target

    @property
    def default_stream(self) -> Stream:
        return None

    @property
    def compiler(self) -> Compiler | None:
        """Return the compiler, if `load` takes its binaries. Those are then cached, and compiled in parallel."""
        return None

    @abstractmethod
    def load(self, spec: ProgramSpec) -> Program:
        """Load the binary if there is one, and otherwise compile the source."""

    def program(self, spec: ProgramSpec) -> Program:
        """Return the loaded program, which is kept for as long as its specification is."""
        loaded = vars(self).setdefault("_loaded", WeakKeyDictionary[ProgramSpec, Program]())
        program: Program = loaded.get(spec) or loaded.setdefault(spec, self.load(spec))
        return program

    def prepare(self, executable: Executable, fixed: Mapping[int, Address], owners: object = None) -> Runner:
        """Load an executable. `fixed` has the addresses of some buffers, by index, and `owners` keeps them valid."""
        given = [index for index in range(len(executable.buffers)) if index not in fixed]
        programs = [self.program(spec) for spec in executable.programs]

        def locate(ref: Ref) -> tuple[int, Address]:
            if ref.buffer in fixed:
                return FIXED, self.advance(fixed[ref.buffer], ref.offset)
            return given.index(ref.buffer), ref.offset

        steps = [Step(programs[each.program], each, list(map(locate, each.arrays))) for each in executable.launches]
        needed = sum(
            executable.buffers[index].nbytes for index in given if executable.buffers[index].role == "workspace"
        )
        return self.runner(steps, len(given), owners)._replace(workspace_bytes=needed)

    def runner(self, steps: Sequence[Step], buffers: int, owners: object) -> Runner:
        """Return a runner that takes so many addresses. This one loops over the launches in Python."""

        def run(stream: Stream, *given: Address, _owners: object = owners) -> None:
            for program, launch, arrays in steps:
                addresses = [at if place == FIXED else self.advance(given[place], at) for place, at in arrays]
                program.launch(stream, launch, addresses)

        return Runner(run)

    def is_capturing(self, stream: Stream) -> bool:
        """Say whether launches are being recorded in a graph, rather than run."""
        return False

    def half_arithmetic_fault(self) -> str | None:
        """Say why float16 cannot be summed in float16 here, if so."""
        can = isinstance(self.target, GpuTarget) and self.target.half_arithmetic
        return None if can else "it has no half arithmetic"

    def advance(self, address: Address, nbytes: int) -> Address:
        return address + nbytes

    def position(self, address: Address) -> tuple[int, int]:
        """Return the space that an address is in, and its place there; this decides alignment and overlap."""
        return 0, address


class Memory:
    """An allocation on a device, freed with this object."""

    address: Address


class DeviceRuntime(Runtime):
    """A back end whose arrays live apart from the host's."""

    # In bytes. Asking for more at once is an `OutOfMemoryError`.
    largest_allocation: float = math.inf

    @abstractmethod
    def allocate(self, nbytes: int, stream: Stream) -> Memory:
        """Allocate memory for use on one stream."""

    @abstractmethod
    def upload(self, data: HostArray, stream: Stream) -> Memory:
        """Copy a contiguous array for use on one stream. The array may change as soon as this returns."""

    @abstractmethod
    def upload_shared(self, data: HostArray) -> Memory:
        """Copy a contiguous array for use on any stream. This may wait for the device."""

    @abstractmethod
    def write(self, address: Address, data: HostArray, stream: Stream) -> None:
        """Copy a contiguous array into memory, after the stream's earlier work. It may change once this returns."""

    @abstractmethod
    def download(self, address: Address, into: HostArray, stream: Stream) -> None:
        """Fill a contiguous array, once the stream's earlier work is done."""

    @abstractmethod
    def order(self, earlier: Stream, later: Stream) -> None:
        """Make later work on one stream wait for the work now on another, without blocking the host."""

    def map(self, address: Address, nbytes: int, stream: Stream) -> AbstractContextManager[HostArray] | None:
        """Let the host read and write the memory itself once earlier work is done, or return None if it cannot."""
        return None

    def retain(self, owner: object, stream: Stream) -> None:
        """Keep an object alive until the stream's work so far is done, if the driver does not."""

    def retire(self, owner: object, nbytes: int) -> None:
        """Keep some memory's owner alive until all streams' work so far is done, if the driver does not."""

    @abstractmethod
    def time(self, calls: Sequence[Callable[[], object]]) -> float:
        """Return the mean device seconds of calls that each launch one kernel on the default stream."""
