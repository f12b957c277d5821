"""The interface of a back end: compile, launch and, on a device with its own memory, allocate and copy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from depthwise.dtypes import DType, HostArray
from depthwise.errors import DeviceError
from depthwise.ir import Kernel
from depthwise.target import GpuTarget, Target

Language: TypeAlias = Literal["llvm", "opencl", "cuda", "glsl"]
# Where an array starts: an integer address, or on OpenCL and GLES a buffer and an offset in bytes.
Address: TypeAlias = Any
# What orders a device's work: a CUDA stream's handle or an OpenCL queue. The CPU and GLES have None.
Stream: TypeAlias = Any
# Runs a kernel, given a stream and then the address of each of its arrays.
Launch: TypeAlias = Callable[..., object]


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


class Program(ABC):
    """A compiled kernel."""

    @abstractmethod
    def bind(self, work: int, integers: Sequence[int], cycles: float) -> Launch:
        """Fix all but the arrays. `cycles` is a rough cost, which tells a CPU whether threads will pay."""

    def discard(self) -> None:  # noqa: B027
        """Free what would otherwise be kept for good. No launch may follow, from a captured graph either."""


class Job(NamedTuple):
    """A launch whose arrays are fixed too."""

    program: Program
    work: int
    integers: Sequence[int]
    cycles: float
    addresses: Sequence[Address]


# Runs some jobs in order, on a stream.
Replayer: TypeAlias = Callable[[Stream], object]


class Shortcut(NamedTuple):
    """A CPU launch that is repeated with no Python between."""

    epoch: object  # it is valid while this is `threads.epoch`
    # Of x and out, which may be None. It gives the result, or None if they are unlike those that it was made for.
    call: Callable[[Any, Any], Any]


NO_SHORTCUT = Shortcut(None, lambda x, out: None)


class Compiler(ABC):
    """Turns source into a binary that can be stored. It can be pickled, to work in another process."""

    # How many processes are worth running it in at once.
    most_processes: ClassVar[int] = 16

    @property
    @abstractmethod
    def identity(self) -> str:
        """The compiler, the device and the driver: with the source and `options`, all that a binary depends on."""

    def options(self, kernel: Kernel) -> list[str]:
        return []

    @abstractmethod
    def compile(self, source: str, kernel: Kernel) -> bytes: ...

    @abstractmethod
    def assembly(self, source: str, kernel: Kernel) -> str | None:
        """The compiled code as text, if the compiler shows it."""


class Runtime(ABC):
    language: ClassVar[Language]
    device: Device
    target: Target

    @property
    def default_stream(self) -> Stream:
        return None

    @abstractmethod
    def compile(self, source: str, kernel: Kernel) -> Program: ...

    @property
    def compiler(self) -> Compiler | None:
        """A runtime that has one can also `load` its binaries, which are then cached and compiled in parallel."""
        return None

    def load(self, binary: bytes, kernel: Kernel) -> Program:
        """The kernel's body may be absent."""
        raise DeviceError(f"{self.device} loads no binaries")

    def sequence(self, jobs: Sequence[Job]) -> Replayer:
        """Prepare jobs of this runtime's own programs to be run many times, by one thread at a time."""
        launches = [(job.program.bind(job.work, job.integers, job.cycles), job.addresses) for job in jobs]

        def run(stream: Stream) -> None:
            for launch, addresses in launches:
                launch(stream, *addresses)

        return run

    def is_capturing(self, stream: Stream) -> bool:
        """Whether launches are being recorded in a graph, rather than run."""
        return False

    def half_arithmetic_fault(self) -> str | None:
        """Why float16 cannot be summed in float16 here, if so."""
        can = isinstance(self.target, GpuTarget) and self.target.half_arithmetic
        return None if can else "it has no half arithmetic"

    def advance(self, address: Address, nbytes: int) -> Address:
        return address + nbytes

    def position(self, address: Address) -> tuple[int, int]:
        """The space that an address is in, and its place there; this decides alignment and overlap."""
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
        """Memory for use on one stream."""

    @abstractmethod
    def upload(self, data: HostArray, stream: Stream) -> Memory:
        """A contiguous array's copy for use on one stream. The array may change as soon as this returns."""

    @abstractmethod
    def upload_shared(self, data: HostArray) -> Memory:
        """A contiguous array's copy for use on any stream; this may wait for the device."""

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
        """Memory's own bytes, for the host to read and write once earlier work is done; None if it cannot."""
        return None

    def retain(self, owner: object, stream: Stream) -> None:
        """Keep an object alive until the stream's work so far is done, if the driver does not."""

    def retire(self, owner: object, nbytes: int) -> None:
        """Keep some memory's owner alive until all streams' work so far is done, if the driver does not."""

    @abstractmethod
    def time(self, calls: Sequence[Callable[[], object]]) -> float:
        """The mean device seconds of calls that each launch one kernel on the default stream."""
