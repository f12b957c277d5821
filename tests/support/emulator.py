"""A CPU runtime that cross-compiles its kernels for aarch64, and runs each launch under QEMU."""

import ctypes
import struct
import subprocess
from pathlib import Path

import llvmlite.binding as llvm

from depthwise.runtimes.base import Program, Runtime
from depthwise.runtimes.cpu.runtime import CpuRuntime
from depthwise.runtimes.native import loader

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
ARM = "aarch64-unknown-linux-gnu"
_PAGE = 4096


def compiled(source, triple, cpu, features=""):
    """The assembly and the object code of an LLVM module."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    machine = target.create_target_machine(cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small")
    return machine.emit_assembly(llvm.parse_assembly(source)), machine.emit_object(llvm.parse_assembly(source))


def compiled_pool():
    """The pool, with the native runner."""
    return compiled(loader.source("table", "aarch64", "pool", "cpu_runner").replace("private ", ""), ARM, "cortex-a53")


def build_driver(folder):
    """The objects that every kernel is linked with."""
    (folder / "pool.o").write_bytes(compiled_pool()[1])
    driver = Path(__file__).with_name("arm_driver.c")
    subprocess.run([COMPILER, "-O1", "-c", driver, "-o", folder / "driver.o"], check=True)
    return [folder / "pool.o", folder / "driver.o"]


class _EmulatedProgram(Program):
    def __init__(self, runtime, executable):
        self.runtime, self.executable = runtime, executable

    def launch(self, stream, launch, addresses):
        work, integers = launch.work, launch.integers
        spans, places, image = [self.runtime.span_of(each) for each in addresses], {}, bytearray(_PAGE)
        for start, stop in dict.fromkeys(spans):
            # Each array keeps its alignment.
            image += bytes((start - len(image)) % _PAGE)
            places[start, stop] = len(image)
            image += ctypes.string_at(start, stop - start)
        offsets = [places[span] + address - span[0] for span, address in zip(spans, addresses, strict=True)]
        words = (work, len(offsets), len(integers), *offsets, *integers)
        struct.pack_into(f"<{len(words)}q", image, 0, *words)
        memory = self.executable.with_suffix(".memory")
        memory.write_bytes(image)
        subprocess.run([QEMU, "-cpu", self.runtime.cpu, self.executable, memory], check=True, timeout=120)
        after = memory.read_bytes()
        for (start, stop), place in places.items():
            ctypes.memmove(start, after[place : place + stop - start], stop - start)


class EmulatedRuntime(CpuRuntime):
    """A launch is given bare addresses, so `tensors` must be kept filled with every tensor that is made."""

    # Otherwise kernels would come from the host's compiler, through the cache on disk.
    compiler = None
    runner = Runtime.runner

    def __init__(self, target, cpu, driver, folder):
        super().__init__(target)
        self.cpu, self.driver, self.folder = cpu, driver, folder
        self.tensors, self.assemblies = [], []

    def span_of(self, address):
        """The bounds of the largest tensor around an address, which for a view is its whole buffer."""
        spans = [tuple(each.address + reach for reach in each.extent) for each in self.tensors if each.size]
        around = [span for span in spans if span[0] <= address < span[1]]
        return max(around, key=lambda span: span[1] - span[0], default=(address, address))

    def load(self, spec):
        assembly, code = compiled(spec.source, ARM, self.cpu)
        self.assemblies.append(assembly)
        executable = self.folder / f"kernel_{len(self.assemblies)}"
        executable.with_suffix(".o").write_bytes(code)
        objects = [*self.driver, executable.with_suffix(".o"), f"-Wl,--defsym=kernel={spec.kernel.name}"]
        subprocess.run([COMPILER, "-static", "-pthread", *objects, "-o", executable], check=True)
        return _EmulatedProgram(self, executable)
