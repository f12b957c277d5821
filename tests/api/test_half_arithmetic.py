"""accumulate="float16"."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
from cases import Case
from trials import layer_of

import depthwise as dw
from depthwise import runtimes
from depthwise.printers import print_kernel
from depthwise.runtimes.cuda.runtime import target_of
from depthwise.selection import heuristics

CASES = [
    Case(dtype="float16"),
    Case(dtype="float16", channels=7, taps=(5, 5), stride=(2, 1), activation="silu"),
    Case(dtype="float16", weight_dtype="float32", channels=3, multiplier=2, has_bias=False, activation="relu"),
    Case(dtype="float16", layout="NCHW", taps=(7, 7), padding=((3, 3), (3, 3))),
    Case((1, 50), dtype="float16", layout="NCL", taps=(1, 4)),
]


def check(case, device, **options):
    """Within the documented bound: each step rounds a partial sum, which the sum of the magnitudes bounds."""
    x, w, bias = case.operands()
    plan = case.plan(x, w, bias, device=device, accumulate="float16", **options)
    assert "multiply_add_halves" in plan.source
    linear = replace(case, activation=None)
    magnitudes = linear.expected(abs(x), abs(w), None if bias is None else abs(bias))
    steps = 2 * w[..., 0].size + 2
    assert (abs(plan(x) - case.expected(x, w, bias)) <= steps * (2.0**-11 * magnitudes + 2.0**-14)).all()


@pytest.mark.parametrize("device", [*runtimes.BACKENDS, "simulated"], indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_sums_in_halves_where_the_device_can(device, case):
    if runtimes.get(device).half_arithmetic_fault():
        with pytest.raises(dw.ArgumentError, match=r"accumulate is float16, which .* cannot do"):
            case.convolve(*case.operands(), device=device, accumulate="float16")
    else:
        check(case, device)


def test_the_sums_really_are_halves(simulated):
    x, w = np.ones((1, 1, 3, 2), np.float16), np.array([[[2048] * 2, [1] * 2, [-2048] * 2]], np.float16)
    results = [dw.conv2d(x, w, device=simulated, accumulate=each).item(0) for each in ("float32", "float16")]
    assert results == [1, 0]


def test_im2col_sums_in_halves(simulated):
    check(CASES[1], simulated, schedule="im2col")


@pytest.mark.parametrize("case", CASES)
def test_nvidias_opencl_takes_halves_unadvertised(opencl, monkeypatch, case):
    runtime = runtimes.get(opencl)
    if "NVIDIA" not in runtime.device.description:
        pytest.skip("this is not NVIDIA's OpenCL")
    monkeypatch.setattr(runtime, "half_arithmetic_fault", lambda: None)
    check(case, opencl)


def test_a_driver_that_fails_its_check_is_not_used(opencl, monkeypatch):
    runtime = runtimes.get(opencl)
    if "cl_khr_fp16" in runtime.handle.extensions or "NVIDIA" in runtime.device.description:
        pytest.skip("this driver has half arithmetic")
    monkeypatch.setattr(runtime, "target", replace(runtime.target, half_arithmetic=True))
    with pytest.raises(dw.ArgumentError, match="its driver"):
        CASES[0].convolve(*CASES[0].operands(), device=opencl, accumulate="float16")


@pytest.mark.parametrize(
    ("dtype", "accumulate"), [("float32", "float16"), ("bfloat16", "float16"), ("float16", "float64")]
)
def test_other_accumulators_are_refused(dtype, accumulate):
    case = Case(dtype=dtype)
    with pytest.raises(dw.ArgumentError, match=f"accumulate is {accumulate}, and x has type {dtype}"):
        case.convolve(*case.operands(), accumulate=accumulate)


def source_of(case, language, target, schedule=None):
    recipe = heuristics.choose(replace(layer_of(case).problem, sums_halves=True), target, schedule)
    return print_kernel(recipe.build(), language, target)


@pytest.mark.parametrize("case", CASES[:4:3])
def test_nvrtc_compiles_half_arithmetic(case):
    nvrtc = pytest.importorskip("depthwise.runtimes.cuda.nvrtc")
    assert nvrtc.compile_source(source_of(case, "cuda", target_of(75, 40, 65536, 65536, 1024)), 75)


def test_clang_compiles_the_extension_with_images(opencl, tool):
    target = replace(runtimes.get(opencl).target, largest_image=(4096, 4096), dot_products=False)
    source = source_of(CASES[0], "opencl", target, dw.Schedule("registers", weight_image=1, input_image=1))
    options = "-x cl -cl-std=CL1.2 -target spir64 -Xclang -finclude-default-header -O1 -S -emit-llvm -o - -"
    compiled = subprocess.run([tool("clang"), *options.split()], input=source, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
    assert "<2 x half>" in compiled.stdout and "read_imagef" in compiled.stdout
