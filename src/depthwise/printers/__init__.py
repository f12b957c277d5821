"""IR -> text. Printers are pure: they open no device and compile nothing."""

from depthwise.ir import Kernel
from depthwise.printers.llvm import Printer
from depthwise.printers.llvm_arm import ArmPrinter
from depthwise.target import CpuTarget, Target


def print_kernel(kernel: Kernel, language: str, target: Target) -> str:
    if isinstance(target, CpuTarget):
        return (ArmPrinter if target.architecture == "aarch64" else Printer)(target).function(kernel)
    from depthwise.printers import clike, cuda, glsl, opencl  # which a start-up on the CPU need not wait for

    if language == "glsl":
        return glsl.print_glsl(kernel)
    dialect = opencl.opencl_dialect(target) if language == "opencl" else cuda.cuda_dialect(target)
    return clike.print_clike(kernel, dialect)
