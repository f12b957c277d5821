"""Asks Linux for huge pages under large results, as NumPy does for its arrays and PyTorch and XLA do not.

A large result is newly mapped at each call, and faulting it in 4 KiB at a time takes longer than computing it.
"""

import ctypes
import functools
import sys
from collections.abc import Collection
from dataclasses import replace

from depthwise.executable import Executable, Launch, ProgramSpec, Ref
from depthwise.ir import Kernel
from depthwise.runtimes.native import loader
from depthwise.runtimes.native.cpython import address_of

# glibc's malloc keeps smaller blocks for reuse.
_NEWLY_MAPPED_BYTES = 32 << 20


@functools.cache
def _program() -> ProgramSpec:
    return ProgramSpec(loader.source("huge_pages"), Kernel("ask_for_huge_pages", ""))


def requested(executable: Executable, fixed: Collection[int]) -> Executable:
    """Return the executable with a first launch for each large buffer that calls supply and kernels write."""
    large = {
        index: buffer.nbytes
        for index, buffer in enumerate(executable.buffers)
        if buffer.role in ("output", "workspace") and buffer.nbytes >= _NEWLY_MAPPED_BYTES and index not in fixed
    }
    if not large or sys.platform != "linux":
        return executable
    madvise, program = address_of(ctypes.CDLL(None).madvise), len(executable.programs)
    requests = (Launch(program, 1, (nbytes, madvise), 0, (Ref(index),)) for index, nbytes in large.items())
    return replace(executable, programs=(*executable.programs, _program()), launches=(*requests, *executable.launches))
