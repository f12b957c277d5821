"""Kernels built for other processors. LLVM splits or joins their vectors to fit this one."""

import itertools
import re
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
import trials
from cases import Case, is_flushed
from quantized_cases import REGIMES, QuantizedCase

import depthwise as dw
from depthwise import dtypes, runtimes
from depthwise.engine import dispatch
from depthwise.kernels.cpu.direct import CpuDirect
from depthwise.kernels.cpu.rows import CpuRows
from depthwise.printers import print_kernel
from depthwise.problem.fused import ScaleShift
from depthwise.problem.layer import Axis, Problem
from depthwise.runtimes.cpu.runtime import CpuRuntime
from depthwise.runtimes.native import jit
from depthwise.target import CpuTarget

TARGETS = {
    "like_neon": {"vector_bytes": 16, "registers": 32, "masked_loads": False, "masked_stores": False},
    "like_avx512": {"vector_bytes": 64, "registers": 32, "masked_loads": True, "masked_stores": True},
    "like_sse2": {
        "vector_bytes": 16,
        "registers": 16,
        "masked_loads": False,
        "masked_stores": False,
        "converts_float16": False,
    },
}


@pytest.fixture
def target(request, monkeypatch):
    """Makes "cpu" mean the named target."""
    other = replace(jit.host_target(), **TARGETS.get(request.param, {}))
    # Integer vectors name their instructions, so they can be no wider than this processor's.
    other = replace(other, narrower_integers=min(other.vector_bytes, jit.host_target().integer_bytes))
    monkeypatch.setitem(runtimes._by_name, "cpu", CpuRuntime(other))
    dispatch.forget()
    yield
    dispatch.forget()


@pytest.mark.parametrize(
    ("target", "name", "twist", "seed"),
    [
        pytest.param(target, name, twist, 10 + turn, marks=pytest.mark.full if (turn + index) % 3 else ())
        for index, target in enumerate(TARGETS)
        for turn, (name, twist) in enumerate(trials.pairs("cpu"))
    ],
    indirect=["target"],
)
def test_schedule(target, name, twist, seed):
    trials.run("cpu", name, twist, seed)


@pytest.mark.parametrize(
    ("target", "job", "name", "twist"),
    [
        pytest.param(target, job, name, twist, marks=pytest.mark.full if (turn + 7 * index) % 21 else ())
        for index, target in enumerate(TARGETS)
        for job in trials.JOBS[1:]
        for turn, (name, twist) in enumerate(trials.pairs("cpu", job))
    ],
    indirect=["target"],
)
def test_schedule_for_gradients(target, job, name, twist):
    trials.run("cpu", name, twist, 10 + len(twist), job)


@pytest.mark.parametrize(
    ("target", "name", "twist"),
    [
        pytest.param(target, name, twist, marks=pytest.mark.full if (turn + index) % 5 else ())
        for index, target in enumerate(TARGETS)
        for turn, (name, twist) in enumerate(trials.pairs("cpu", "quantized"))
    ],
    indirect=["target"],
)
def test_schedule_in_8_bits(target, name, twist):
    trials.run("cpu", name, twist, 10 + len(twist), "quantized")


@pytest.mark.parametrize("depth", [1, 2, 4])
@pytest.mark.parametrize(("regime", "dtype"), list(zip(REGIMES, itertools.cycle(dtypes.QUANTIZED))))
def test_dots_of_every_depth(depth, regime, dtype):
    """Where a processor lacks a depth's instruction, plain multiplications stand in."""
    geometry = {"multiplier": 1 + (regime == "ties"), "stride": (1, 1 + (dtype == "uint8")), "taps": (3, 5)}
    case = QuantizedCase((6, 13), 19, **geometry, dtype=dtype, regime=regime)
    x, w, bias = case.operands()
    schedule = dw.Schedule("dots", lanes=8, depth=depth, columns=3, block=2, strip=4, segment=2)
    case.check(case.plan(x, w, bias, schedule=schedule)(x), case.expected(x, w, bias))


@pytest.mark.parametrize(("lanes", "depth", "taps"), [(64, 4, 3), (32, 4, 5), (64, 2, 3), (16, 4, 6)])
@pytest.mark.parametrize("dtype", dtypes.QUANTIZED)
def test_dots_of_paired_outputs(lanes, depth, taps, dtype):
    case = QuantizedCase((6, 13), 70, (3, taps), dtype=dtype, activation="relu6")
    x, w, bias = case.operands()
    schedule = dw.Schedule("dots", lanes=lanes, depth=depth, columns=4, block=1, strip=4, segment=2, paired=1)
    case.check(case.plan(x, w, bias, schedule=schedule)(x), case.expected(x, w, bias))


def _assert_conversions_are_exact(device, dtype):
    """Every 16-bit value is widened, scaled in float32 and rounded, which meets ties, subnormals and overflow."""
    scales = np.float32([1, 1 + 2**-11, 1 + 2**-8, 1 - 2**-12, 0.5, 1.5, 2**-9, 1 / 3])
    values = np.arange(2**16, dtype=np.uint16).view(dtypes.NUMPY[dtype])
    x = np.repeat(values[None, :, None], scales.size, axis=2)
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32) * scales).astype(x.dtype).astype(np.float32)
        is_kept = ~is_flushed(device, x.astype(np.float32), x.astype(np.float32) * scales)
        got = dw.conv1d(x, scales[None], device=device).astype(np.float32)
        np.testing.assert_array_equal(got[is_kept], expected[is_kept])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_every_16_bit_value_converts_exactly(target, dtype):
    _assert_conversions_are_exact("cpu", dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_converts_exactly_on_each_device(device, dtype):
    _assert_conversions_are_exact(device, dtype)


@pytest.mark.parametrize("taps", [(1, 2), (2, 1)])
def test_float16_vectors_are_interleaved_whole_after_widening(taps):
    """LLVM 22 would drop their upper halves."""
    case = Case((6, 6), 32, taps, layout="NCHW", dtype="float16")
    x, w, bias = case.operands()
    case.check(case.plan(x, w, bias, schedule="planes")(x), case.expected(x, w, bias))


def test_a_lone_16_bit_output_is_stored_under_a_mask_on_avx512():
    """LLVM would otherwise store four bytes for it. Only the assembly shows that on other processors."""
    if jit.host_target().architecture != "x86_64":
        pytest.skip("this LLVM is set up for another architecture")
    target = CpuTarget("x86_64", 64, 32, masked_loads=True, masked_stores=True, converts_float16=True)
    problem = Problem("NCHW", "bfloat16", 2, 1, Axis(14, 7, 5, 2, 1, 2), Axis(4, 1, 7, 5), "bfloat16", "channels")
    source = print_kernel(CpuDirect(problem, target, lanes=16, vectors=1).build(), "llvm", target)
    machine = llvm.Target.from_triple("x86_64-unknown-linux").create_target_machine(cpu="skylake-avx512", opt=2)
    assert re.search(r"(vpmovdw|vmovdqu16)\s.*\) \{%k\d\}$", machine.emit_assembly(llvm.parse_assembly(source)), re.M)


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_rows_last_inputs_are_loaded_under_a_mask_on_avx512(stride):
    """LLVM would read past the row, and mask only the prologue's arithmetic."""
    if jit.host_target().architecture != "x86_64":
        pytest.skip("this LLVM is set up for another architecture")
    target = CpuTarget("x86_64", 64, 32, masked_loads=True, masked_stores=True, converts_float16=True)
    axes = Axis(1, 1), Axis(None, None, 3, stride)
    problem = Problem("NCHW", "float32", 4, 3, *axes, "float32", "channels", prologue=(ScaleShift(),))
    source = print_kernel(CpuRows(problem, target, 16, 1, 7, 1, 5, 1, 1).build(), "llvm", target)
    machine = llvm.Target.from_triple("x86_64-unknown-linux").create_target_machine(cpu="znver4", opt=2)
    code = machine.emit_assembly(llvm.parse_assembly(source))
    assert len(re.findall(r"vmovups\s+\S*\(.*\), %zmm\d+ \{%k\d\} \{z\}", code)) == stride


@pytest.mark.parametrize(("dilation", "before", "strip"), [(2, 1, 2), (3, 3, 1), (5, 0, 8), (4, 11, 3)])
def test_dots_take_dilated_rows_a_phase_at_a_time(dilation, before, strip):
    case = QuantizedCase((23, 14), 19, dilation=(dilation, 2), padding=((before, 2), (2, 2)))
    x, w, bias = case.operands()
    case.check(case.plan(x, w, bias, schedule=dw.Schedule("dots", strip=strip))(x), case.expected(x, w, bias))


@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize(
    "changes",
    [{}, {"stride": (2, 1)}, {"dilation": (2, 3), "padding": ((3, 1), (0, 4))}, {"multiplier": 3, "dtype": "float16"}],
    ids=str,
)
def test_tiles_of_several_rows(rows, changes):
    case = Case((11, 13), 19, **changes)
    x, w, bias = case.operands()
    case.check(
        case.plan(x, w, bias, schedule=dw.Schedule("channels", rows=rows, columns=3))(x), case.expected(x, w, bias)
    )
