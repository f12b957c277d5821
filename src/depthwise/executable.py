"""The compiled form of a call: programs, buffers and launches, as plain data that can be stored and joined."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from depthwise.dtypes import HostArray
from depthwise.ir import Kernel
from depthwise.target import Target

Role: TypeAlias = Literal["input", "output", "constant", "workspace"]

# Each part of the workspace begins at a multiple of this, which suits every device's widest access and binding.
_SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class ProgramSpec:
    """One kernel as source code, and as a binary if the back end can load one."""

    source: str
    # It gives the name, parameters, group size and shared memory. Its body is kept only for back ends with no binaries.
    kernel: Kernel
    binary: bytes | None = None


class Buffer(NamedTuple):
    """A block of memory that launches refer to. The caller supplies all but the constants."""

    name: str
    role: Role
    nbytes: int
    alignment: int
    data: HostArray | None = None


class Ref(NamedTuple):
    """An address, as the index of a buffer and a number of bytes into it."""

    buffer: int
    offset: int = 0

    def advanced(self, nbytes: int) -> "Ref":
        return Ref(self.buffer, self.offset + nbytes)


class Launch(NamedTuple):
    """One run of a program."""

    program: int
    work: int  # GPU groups, or items of CPU work
    integers: tuple[int, ...]
    cycles: float  # a rough cost, which tells a CPU how many threads will pay
    arrays: tuple[Ref, ...]


@dataclass(frozen=True, eq=False)
class Executable:
    """The launches that compute one set of shapes on one kind of device, in order."""

    programs: tuple[ProgramSpec, ...]
    # If there is a workspace, it comes after the inputs and outputs.
    buffers: tuple[Buffer, ...]
    launches: tuple[Launch, ...]

    @property
    def workspace_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers if buffer.role == "workspace")


class ExecutableBuilder:
    """Collects the launches of recipes. Declare the inputs and outputs first, in the order that calls will use."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._buffers: list[Buffer] = []
        self._launches: list[tuple[Hashable, int, tuple[int, ...], float, Mapping[str, Ref]]] = []
        self._workspace: int | None = None
        self._scratch_in_use = 0
        self._spare: Ref | None = None

    @property
    def launch_count(self) -> int:
        return len(self._launches)

    @property
    def recipes(self) -> list[Any]:
        """Return the distinct recipes of the launches so far."""
        return list(dict.fromkeys(recipe for recipe, *_ in self._launches))

    def buffer(self, buffer: Buffer) -> Ref:
        self._buffers.append(buffer)
        return Ref(len(self._buffers) - 1)

    def constant(self, name: str, data: HostArray) -> Ref:
        return self.buffer(Buffer(name, "constant", data.nbytes, data.itemsize, data))

    @contextmanager
    def scratch(self, nbytes: int) -> Iterator[Ref]:
        """Reserve memory for the launches that are added within the block. Later launches may use it again."""
        if self._spare and nbytes <= self._buffers[self._spare.buffer].nbytes:
            spare = self._spare
            with self.lending(None):
                yield spare
            return
        if self._workspace is None:
            self._workspace = self.buffer(Buffer("workspace", "workspace", 0, _SCRATCH_ALIGNMENT)).buffer
        start, workspace = self._scratch_in_use, self._buffers[self._workspace]
        self._buffers[self._workspace] = workspace._replace(nbytes=max(workspace.nbytes, start + nbytes, 1))
        self._scratch_in_use += nbytes + -nbytes % _SCRATCH_ALIGNMENT
        yield Ref(self._workspace, start)
        self._scratch_in_use = start

    @contextmanager
    def lending(self, spare: Ref | None) -> Iterator[None]:
        """Offer a buffer as scratch memory within the block. It must be a dense output that is written later."""
        earlier, self._spare = self._spare, spare
        yield
        self._spare = earlier

    def launch(
        self, recipe: Hashable, work: int, integers: Sequence[int], cycles: float, arrays: Mapping[str, Ref]
    ) -> None:
        """Add a run of a recipe's kernel. Each of its array parameters takes the entry of `arrays` with its name."""
        self._launches.append((recipe, work, tuple(integers), cycles, arrays))

    def finish(self, compile_recipe: Callable[[Any], ProgramSpec]) -> Executable:
        """Compile each distinct recipe once, and return the whole."""
        indices: dict[Hashable, int] = {}
        programs: list[ProgramSpec] = []
        launches = []
        for recipe, work, integers, cycles, arrays in self._launches:
            if (index := indices.setdefault(recipe, len(indices))) == len(programs):
                programs.append(compile_recipe(recipe))
            refs = tuple(arrays[pointer.name] for pointer in programs[index].kernel.pointers)
            launches.append(Launch(index, work, integers, cycles, refs))
        return Executable(tuple(programs), tuple(self._buffers), tuple(launches))
