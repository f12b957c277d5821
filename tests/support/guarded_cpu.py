"""A CPU on which all that the library allocates, and each kernel's own scratch, lies flush against a guard page."""

import ctypes
import mmap
import random
import struct
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from unittest import mock

from guarded import guarded_empty

from depthwise import runtimes
from depthwise.arrays import device, host
from depthwise.ir import Type
from depthwise.ir.statements import Allocate
from depthwise.printers import print_kernel
from depthwise.runtimes.base import Program, Runtime
from depthwise.runtimes.cpu.runtime import CpuRuntime
from depthwise.runtimes.native import jit

_SSE2 = ("64bit", "cmov", "sse", "sse2")
_AVX = (*_SSE2, "sse3", "ssse3", "sse4.1", "sse4.2", "avx")
# Older processors, whose own instructions are generated: LLVM's name for each, and its features.
_OLDER = {
    "sse2": ("x86-64", _SSE2),
    "avx": ("sandybridge", _AVX),
    "avx2": ("haswell", (*_AVX, "avx2", "fma", "f16c", "bmi", "bmi2")),
}
# Other processors' tiles and masks, in this one's instructions.
_OTHERS = {
    "like_neon": {"vector_bytes": 16, "registers": 32, "masked_loads": False, "masked_stores": False},
    "like_avx512": {"vector_bytes": 64, "registers": 32, "masked_loads": True, "masked_stores": True},
}


def processors():
    """Those that this one can stand in for."""
    present = jit.host()[2]
    return ["host", *(name for name, (_, needed) in _OLDER.items() if all(map(present.get, needed))), *_OTHERS]


class _Program(Program):
    """Takes its scratch as parameters, and runs its work in random parts as threads would."""

    def __init__(self, runtime, kernel):
        self.runtime = runtime
        self.arrays = [each for each in kernel.body if isinstance(each, Allocate) and runtime.guards_scratch]
        body = [each for each in kernel.body if each not in self.arrays]
        kernel = replace(kernel, pointers=[*kernel.pointers, *(each.target for each in self.arrays)], body=body)
        source = print_kernel(kernel, "llvm", runtime.target)
        assert not (runtime.guards_scratch and " alloca " in source), "some scratch is left unguarded"
        self.code = jit.Code(jit.object_code(source))
        self.function = ctypes.CFUNCTYPE(None)(self.code.address(kernel.name))
        runtime.kernels += 1

    def launch(self, stream, launch, addresses):
        work, integers = launch.work, launch.integers
        is_flush = self.runtime.end == "back" or not any(address % mmap.PAGESIZE for address in addresses)
        assert is_flush, "some array is left unguarded"
        cuts = sorted({0, work, *(self.runtime.rng.randint(0, work) for _ in range(2))})
        for begin, end in pairwise(cuts):
            scratch = [
                guarded_empty(each.count * Type(each.target.scalar).itemsize, "uint8", self.runtime.end)
                for each in self.arrays
            ]
            pointers = [*addresses, *(each.ctypes.data for each in scratch)]
            arguments = struct.pack(f"{len(pointers)}Q{len(integers)}q", *pointers, *integers)
            self.function(ctypes.c_int64(begin), ctypes.c_int64(end), arguments)


class GuardedCpu(CpuRuntime):
    """Unless it `guards_scratch`, its machine code is exactly what users run."""

    # So that kernels reach `load` whole, and stay out of the cache on disk.
    compiler = None
    runner = Runtime.runner

    def __init__(self, target, guards_scratch):
        super().__init__(target)
        self.guards_scratch, self.end, self.kernels, self.rng = guards_scratch, "back", 0, random.Random(0)

    def load(self, spec):
        return _Program(self, spec.kernel)

    def guard(self, end):
        """Choose the end for what is allocated from now on."""
        self.end = end

    def empty(self, shape, dtype):
        array = guarded_empty(shape, dtype, self.end)
        return array, array.ctypes.data


@contextmanager
def installed(processor, guards_scratch=True):
    """Makes "cpu" mean a new `GuardedCpu`, which is yielded."""
    with ExitStack() as patches:
        if processor in _OLDER:
            name, features = _OLDER[processor]
            facts = (jit.host()[0], name, dict.fromkeys(features, True))
            patches.enter_context(mock.patch.object(jit, "host", lambda: facts))
        runtime = GuardedCpu(replace(jit.host_target(), **_OTHERS.get(processor, {})), guards_scratch)
        patches.enter_context(mock.patch.dict(runtimes._by_name, cpu=runtime))
        for module in (host, device):
            patches.enter_context(mock.patch.object(module, "aligned_empty", runtime.empty))
        yield runtime
