"""The CPU back end: LLVM's machine code, run without the GIL on the caller's thread and the pool."""

import functools
from collections.abc import Mapping, Sequence

from depthwise.dtypes import DATA
from depthwise.errors import DeviceError
from depthwise.executable import Executable, Launch, ProgramSpec
from depthwise.ir import Kernel
from depthwise.runtimes.base import Address, Compiler, Device, Program, Runner, Runtime, Step
from depthwise.runtimes.cpu import huge_pages, threads
from depthwise.runtimes.native import jit, loader, pool, runner
from depthwise.target import CpuTarget

# A thread is worth asking for about this much work, and a chunk worth claiming for this much.
CYCLES_PER_THREAD = 15000
_CYCLES_PER_CHUNK = 20000
# Among this many launches or more, the workers are awake already, and less work repays them.
_MANY_LAUNCHES, _CYCLES_PER_READY_THREAD = 4, 8000


class _Llvm(Compiler):
    def __init__(self) -> None:
        # A worker process may see another processor than its parent, if that runs under an emulator or Valgrind.
        self.host = jit.host()

    @property
    def identity(self) -> str:
        return jit.identity()

    def compile(self, source: str, kernel: Kernel) -> bytes:
        return jit.object_code(source, self.host)

    def assembly(self, source: str, kernel: Kernel) -> str:
        return jit.assembly(source)


class _CpuProgram(Program):
    def __init__(self, spec: ProgramSpec) -> None:
        self.code = jit.Code(spec.binary or jit.object_code(spec.source))
        self.entry = self.code.address(spec.kernel.name)


def sharing(launch: Launch, launches: int) -> tuple[int, int]:
    """Return the most threads and the most chunks that repay a launch, which is one of so many."""
    per_thread = _CYCLES_PER_READY_THREAD if launches >= _MANY_LAUNCHES else CYCLES_PER_THREAD
    cycles = min(launch.cycles, 2**62)
    return min(launch.work, int(cycles // per_thread), threads.MAX_THREADS), int(cycles // _CYCLES_PER_CHUNK)


def _describe(launches: int, step: Step) -> tuple[int, int, int]:
    assert isinstance(step.program, _CpuProgram)
    return step.program.entry, *sharing(step.launch, launches)


def _fail(status: int) -> None:
    raise DeviceError("the CPU's runner was given the wrong number of addresses")


class CpuRuntime(Runtime):
    language = "llvm"

    def __init__(self, target: CpuTarget | None = None, name: str | None = None) -> None:
        self.target = target = target or jit.host_target()
        description = f"{target.architecture} {name or jit.host_name()}, {target.vector_bytes * 8}-bit vectors"
        self.device = Device("cpu", 0, description, DATA, is_gpu=False)

    @property
    def compiler(self) -> Compiler:
        return _Llvm()

    @property
    def expected_threads(self) -> int:
        """Return the number of threads that a network is planned for."""
        return threads.get_num_threads()

    def load(self, spec: ProgramSpec) -> Program:
        return _CpuProgram(spec)

    def prepare(self, executable: Executable, fixed: Mapping[int, Address], owners: object = None) -> Runner:
        return super().prepare(huge_pages.requested(executable, fixed), fixed, owners)

    def runner(self, steps: Sequence[Step], buffers: int, owners: object) -> Runner:
        threads.publish_counts()
        module = loader.code("table", jit.host_target().architecture, "pool", "cpu_runner", "python_entry")
        backend = runner.Backend(module, pool.ADDRESS, functools.partial(_describe, len(steps)), _fail)
        return runner.make(backend, steps, buffers, owners)


def discover() -> list[Runtime]:
    return [CpuRuntime()]
