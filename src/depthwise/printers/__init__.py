"""IR -> text. Printers are pure: they open no device and compile nothing."""

from depthwise.ir import Kernel
from depthwise.printers.llvm import print_llvm
from depthwise.target import CpuTarget, Target


def print_kernel(kernel: Kernel, language: str, target: Target) -> str:
    if isinstance(target, CpuTarget):
        return print_llvm(kernel, target)
    from depthwise.printers import clike, cuda, glsl, opencl  # which a start-up on the CPU need not wait for

    if language == "glsl":
        return glsl.print_glsl(kernel)
    dialect = opencl.opencl_dialect(target) if language == "opencl" else cuda.cuda_dialect(target)
    return clike.print_clike(kernel, dialect)
