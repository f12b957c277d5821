"""The CPU back end: LLVM's machine code, run without the GIL on the caller's thread and the pool."""

import struct
from collections.abc import Callable, Sequence

from depthwise.dtypes import DATA
from depthwise.ir import Kernel
from depthwise.runtimes.base import Compiler, Device, Job, Launch, Program, Replayer, Runtime, Stream
from depthwise.runtimes.cpu import threads
from depthwise.runtimes.cpu.teams import Team
from depthwise.runtimes.native import jit, pool
from depthwise.target import CpuTarget

# A thread is worth asking for about this much work, and a chunk worth claiming for this much.
CYCLES_PER_THREAD = 15000
_CYCLES_PER_CHUNK = 20000
_CHUNKS_PER_THREAD = 8
# Within a sequence the workers are awake already.
_CYCLES_PER_READY_THREAD = 8000


class _Llvm(Compiler):
    @property
    def identity(self) -> str:
        return jit.identity()

    def compile(self, source: str, kernel: Kernel) -> bytes:
        return jit.object_code(source)

    def assembly(self, source: str, kernel: Kernel) -> str:
        return jit.assembly(source)


class _CpuProgram(Program):
    def __init__(self, binary: bytes, kernel: Kernel) -> None:
        self.code = jit.Code(binary)
        self.entry = self.code.address(kernel.name)
        self.pack = struct.Struct(f"{len(kernel.pointers)}Q").pack

    def bind(self, work: int, integers: Sequence[int], cycles: float) -> Launch:
        pack, tail = self.pack, struct.pack(f"{len(integers)}q", *integers)
        state: tuple[object, Team | None, Callable[[bytes], object], bytes] = (None, None, len, b"")

        def launch(stream: Stream, *addresses: int) -> None:
            nonlocal state
            epoch, team, run, head = state
            if epoch is not threads.epoch or team is not stream:
                epoch, team, run, head = state = (threads.epoch, stream, *self.divide(work, cycles, stream))
            run(head + pack(*addresses) + tail)

        return launch

    def divide(self, work: int, cycles: float, team: Team | None) -> tuple[Callable[[bytes], object], bytes]:
        """What runs a job, and the job's header."""
        most = threads.count_beside(team.size) if team else threads.get_num_threads()
        wanted = min(most, work, int(cycles // CYCLES_PER_THREAD))
        if wanted > 1:
            if team and team.openmp:
                # The whole team is gathered, since GNU OpenMP ends the threads that a smaller one leaves out.
                run, count = pool.borrow(team.openmp, max(wanted, team.size)), wanted
            else:
                run, count = pool.reserve(wanted)
            if count > 1:
                return run, self.header(work, cycles, count)
        return pool.alone(), self.header(work, cycles, 1)

    def header(self, work: int, cycles: float, count: int) -> bytes:
        chunks = count * max(1, min(_CHUNKS_PER_THREAD, int(cycles / count // _CYCLES_PER_CHUNK)))
        return struct.pack("Q3q", self.entry, work, count, -(-work // chunks))


def packed(job: Job, most_threads: int, cycles_per_thread: int) -> bytes:
    """A job as the pool reads it."""
    assert isinstance(job.program, _CpuProgram)
    count = pool.reserve(max(1, min(most_threads, job.work, int(job.cycles // cycles_per_thread))))[1]
    arguments = job.program.pack(*job.addresses) + struct.pack(f"{len(job.integers)}q", *job.integers)
    return job.program.header(job.work, job.cycles, count) + arguments


class CpuRuntime(Runtime):
    language = "llvm"

    def __init__(self, target: CpuTarget | None = None) -> None:
        self.target = target = target or jit.host_target()
        description = f"{target.architecture} {jit.host_name()}, {target.vector_bytes * 8}-bit vectors"
        self.device = Device("cpu", 0, description, DATA, is_gpu=False)

    def compile(self, source: str, kernel: Kernel) -> Program:
        return self.load(jit.object_code(source), kernel)

    @property
    def compiler(self) -> Compiler:
        return _Llvm()

    def load(self, binary: bytes, kernel: Kernel) -> Program:
        return _CpuProgram(binary, kernel)

    def sequence(self, jobs: Sequence[Job]) -> Replayer:
        state: tuple[object, Callable[[], object]] = (None, object)

        def run(_: Stream) -> None:
            nonlocal state
            if state[0] is not threads.epoch:
                epoch, most = threads.epoch, threads.get_num_threads()
                state = epoch, pool.each([packed(job, most, _CYCLES_PER_READY_THREAD) for job in jobs])
            state[1]()

        return run


def discover() -> list[Runtime]:
    return [CpuRuntime()]
