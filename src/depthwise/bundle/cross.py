"""The CPU back end for a bundle's machine. It compiles kernels for a shared library, and runs none."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from depthwise.bundle.processors import Processor
from depthwise.engine import compile
from depthwise.errors import DeviceError
from depthwise.executable import ProgramSpec
from depthwise.ir import Kernel
from depthwise.runtimes.base import Compiler, Program, Runner, Step
from depthwise.runtimes.cpu.runtime import CpuRuntime
from depthwise.runtimes.native import jit, loader

# Most boards have this many cores of one kind.
_BOARD_THREADS = 4


def symbol(source: str, kernel: Kernel) -> str:
    """Return a kernel's name in the library, which only kernels with the same code share."""
    return f"{kernel.name}_{hashlib.sha256(compile.without_heading(source).encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class CrossCompiler(Compiler):
    processor: Processor

    @property
    def identity(self) -> str:
        return f"{jit.VERSION}, for a shared library, {self.processor!r}"

    def _for_library(self, source: str, kernel: Kernel) -> str:
        named = source.replace(f"define void @{kernel.name}(", f"define hidden void @{symbol(source, kernel)}(")
        return named.replace("attributes #0 = {", f'attributes #0 = {{ "tune-cpu"="{self.processor.name}"')

    def compile(self, source: str, kernel: Kernel) -> bytes:
        return bytes(
            jit.library_code(self._for_library(source, kernel), self.processor.triple, self.processor.features)
        )

    def assembly(self, source: str, kernel: Kernel) -> str:
        processor = self.processor
        return str(jit.library_code(self._for_library(source, kernel), processor.triple, processor.features, True))

    def object_of(self, spec: ProgramSpec) -> bytes:
        return spec.binary or self.compile(spec.source, spec.kernel)

    def runner_object(self) -> bytes:
        """Return the native runner and its pool, as the library itself runs them."""
        source = loader.source("table", self.processor.architecture, "pool", "cpu_runner")
        hidden = source.replace("define void @", "define hidden void @").replace("define i32 @", "define hidden i32 @")
        return bytes(jit.library_code(hidden, self.processor.triple, ()))


def _refuse(*arguments: object) -> None:
    raise DeviceError("code that was compiled for a bundle runs only in that bundle")


class CrossRuntime(CpuRuntime):
    """Its target and description are those that the machine itself would find, and so are its kernels."""

    def __init__(self, processor: Processor, is_this_machine: bool) -> None:
        super().__init__(jit.target_of(processor.architecture, processor.name, processor.features), processor.name)
        self.processor, self._is_this_machine = processor, is_this_machine

    @property
    def compiler(self) -> CrossCompiler:
        return CrossCompiler(self.processor)

    @property
    def expected_threads(self) -> int:
        return super().expected_threads if self._is_this_machine else _BOARD_THREADS

    def load(self, spec: ProgramSpec) -> Program:
        return Program()

    def runner(self, steps: Sequence[Step], buffers: int, owners: object) -> Runner:
        return Runner(_refuse)
