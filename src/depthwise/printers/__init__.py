"""IR -> text. Printers are pure: they open no device and compile nothing."""

from depthwise.ir import Kernel
from depthwise.printers.clike import print_clike
from depthwise.printers.cuda import cuda_dialect
from depthwise.printers.glsl import print_glsl
from depthwise.printers.llvm import print_llvm
from depthwise.printers.opencl import opencl_dialect
from depthwise.target import CpuTarget, Target


def print_kernel(kernel: Kernel, language: str, target: Target) -> str:
    if isinstance(target, CpuTarget):
        return print_llvm(kernel, target)
    if language == "glsl":
        return print_glsl(kernel)
    return print_clike(kernel, opencl_dialect(target) if language == "opencl" else cuda_dialect(target))
