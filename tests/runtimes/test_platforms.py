"""Only Linux can be run here. For other systems, this checks what their kernels call, and hides what they lack."""

import pickle
import re
import sys

import llvmlite.binding as llvm
import pytest
import trials
from cases import LAYOUTS, Case
from processes import run_python
from quantized_cases import QuantizedCase

import depthwise as dw
from depthwise import runtimes
from depthwise.printers import print_kernel
from depthwise.runtimes.gles import runtime as gles
from depthwise.runtimes.native import jit
from depthwise.selection import heuristics
from depthwise.target import CpuTarget

PROCESSORS = {
    "x86-64": CpuTarget("x86_64", 16, 16, masked_loads=False, masked_stores=False, converts_float16=False),
    "haswell": CpuTarget("x86_64", 32, 16, masked_loads=True, masked_stores=True, converts_float16=True),
    "cortex-a53": CpuTarget("aarch64", 16, 32, masked_loads=False, masked_stores=False, converts_float16=True),
}
# llvmlite adds "-elf" on Windows, since LLVM's JIT reads no other format there.
SYSTEMS = [
    ("x86_64-unknown-linux-gnu", "x86-64"),
    ("x86_64-pc-windows-msvc-elf", "haswell"),
    ("arm64-apple-darwin", "cortex-a53"),
    pytest.param("x86_64-pc-windows-msvc-elf", "x86-64", marks=pytest.mark.full),
    pytest.param("x86_64-apple-darwin", "haswell", marks=pytest.mark.full),
    pytest.param("aarch64-unknown-linux-gnu", "cortex-a53", marks=pytest.mark.full),
]
# Between them they have large frames, scratch on the heap, conversions, divisions and exact multiply-adds.
LAYERS = [
    *(
        ("forward", Case((56, 56), 64, (13, 13), layout=layout, dtype=dtype, activation=activation))
        for layout in LAYOUTS
        for dtype, activation in (("float16", "gelu"), ("bfloat16", "sqrt"), ("float64", "softplus"))
    ),
    ("weight_gradient", Case((56, 56), 64, (7, 7))),
    ("input_gradient", Case((20, 20), 16, stride=(3, 3), multiplier=2)),
    *(("quantized", QuantizedCase((20, 20), 32, rounding=rounding)) for rounding in ("onnx", "tflite")),
]
# How the JIT's code names a function: x86's absolute addresses and calls, and Arm's branches and tables.
_REFERENCE = re.compile(r'(?:movabsq\s+\$|callq\s+|\tbl\t|adrp\s+x\d+, (?=\w+@GOTPAGE))("[^"]+"|[A-Za-z_]\w*)')


@pytest.mark.parametrize(("triple", "cpu"), SYSTEMS)
def test_kernels_call_only_what_every_system_has(triple, cpu):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine, called = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=2, jit=True), set()
    for job, case in LAYERS:
        kernel = heuristics.choose(trials.layer_of(case, job).problem, PROCESSORS[cpu]).build()
        source = jit.for_system(print_kernel(kernel, "llvm", PROCESSORS[cpu]), triple)
        assembly = machine.emit_assembly(llvm.parse_assembly(source))
        outside = {name for name in _REFERENCE.findall(assembly) if f"{name}:" not in assembly}
        called |= {name.removeprefix("_" * ("darwin" in triple)) for name in outside}
    assert "malloc" in called and called <= set(jit.IMPORTS)
    assert ("__chkstk" in called) == ("windows" in triple)


def test_a_function_that_the_system_lacks_is_an_error(monkeypatch):
    monkeypatch.setattr(jit, "IMPORTS", (*jit.IMPORTS, "absent_function"))
    source = "declare void @absent_function()\ndefine void @kernel() {\ncall void @absent_function()\nret void\n}"
    with pytest.raises(dw.DeviceError, match="it calls absent_function"):
        jit.Code(jit.object_code(source))


@pytest.mark.skipif("avx" not in jit.host_features(), reason="this processor has no AVX")
def test_a_worker_compiles_for_the_processor_that_its_parent_sees(monkeypatch):
    source = "define <8 x float> @twice(<8 x float> %x) {\n%y = fadd <8 x float> %x, %x\nret <8 x float> %y\n}"
    with monkeypatch.context() as patch:
        patch.setattr(jit, "host", lambda: (llvm.get_process_triple(), "nehalem", {}))
        sent, expected = pickle.dumps(runtimes.get("cpu").compiler), jit.object_code(source)
    assert pickle.loads(sent).compile(source, None) == expected != jit.object_code(source)


@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_gles_says_that_it_needs_linux(monkeypatch, system):
    monkeypatch.setattr(sys, "platform", system)
    with pytest.raises(dw.DeviceError, match="needs Linux"):
        gles.discover()


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_commands_work_without_posix_or_unicode(tmp_path, encoding):
    """A pipe on Windows has the locale's encoding."""
    code = """
        import io, os, random, subprocess, sys  # these are ready for whatever system they find
        for name in ("fork", "register_at_fork", "sched_getaffinity", "sched_setaffinity", "geteuid", "killpg"):
            vars(os).pop(name, None)
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios", "pyopencl", "cuda"]))
        from depthwise.cli import main
        layer = ["mobilenet_v2", "--layer", "56x144_k3s2"]
        sys.stdout = io.TextIOWrapper(io.BytesIO(), os.environ["ENCODING"])
        for words in (
            ["bench", *layer, "--no-peers", "--rounds", "1"],
            ["tune", *layer, "--effort", "rapid"],
            ["explain", *layer, "--source"],
            ["cache"],
            ["devices"],
            ["bench", "--help"],
        ):
            try:
                main(words)
            except SystemExit as end:
                print(end.code, end=" ", file=sys.__stdout__)
    """
    assert run_python(code, ENCODING=encoding, DEPTHWISE_CACHE_DIR=str(tmp_path)) == "0 0 0 0 0 0"
