"""Kernels for processors that the host is not: Arm's are run under QEMU, and VNNI's are compiled.

QEMU keeps the host's ordering of memory, so the pool's own ordering is checked in its assembly.
"""

import os
import re
import shutil
from dataclasses import replace

import emulator
import numpy as np
import pytest
import trials
from cases import LAYOUTS, Case
from graph_cases import GraphCase, named
from quantized_cases import REGIMES, QuantizedCase

import depthwise as dw
from depthwise import runtimes
from depthwise.arrays import Tensor
from depthwise.engine import dispatch
from depthwise.kernels.network.cpu_dense import CpuDense
from depthwise.kernels.network.dense import DenseLayer
from depthwise.printers import print_kernel
from depthwise.problem.layer import Scaling
from depthwise.selection import heuristics
from depthwise.target import CpuTarget

NEON = CpuTarget("aarch64", 16, 32, masked_loads=False, masked_stores=False, converts_float16=True)
# QEMU refuses the instructions that a core lacks.
CORES = {"cortex-a53": replace(NEON, is_in_order=True), "cortex-a76": replace(NEON, quad_input="int8")}
VNNI = {
    "cascadelake": CpuTarget("x86_64", 64, 32, True, True, True, quad_input="uint8"),
    "alderlake": CpuTarget("x86_64", 32, 16, True, True, True, quad_input="uint8"),
}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if missing := [tool for tool in (emulator.COMPILER, emulator.QEMU) if not shutil.which(tool)]:
        advice = "install Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing[0]} is missing: {advice}")
    return emulator.build_driver(tmp_path_factory.mktemp("arm"))


@pytest.fixture
def arm(request, driver, tmp_path, monkeypatch):
    """Makes "cpu" mean the named core."""
    runtime, make = emulator.EmulatedRuntime(CORES[request.param], request.param, driver, tmp_path), Tensor.__init__

    def make_and_record(tensor, *arguments, **options):
        make(tensor, *arguments, **options)
        runtime.tensors.append(tensor)

    monkeypatch.setattr(Tensor, "__init__", make_and_record)
    monkeypatch.setitem(runtimes._by_name, "cpu", runtime)
    dispatch.forget()
    yield runtime
    dispatch.forget()


def _trials():
    """By default, every schedule runs each of its jobs once. Dot products change only the 8-bit kernels."""
    for job in (*trials.JOBS, "quantized"):
        pairs = trials.pairs("cpu", job)
        for turn, name in enumerate(dict(pairs)):
            twists = [twist for each, twist in pairs if each == name]
            for twist in twists:
                marks = () if twist == twists[(turn + len(job)) % len(twists)] else pytest.mark.full
                yield pytest.param("cortex-a53", job, name, twist, marks=marks)


@pytest.mark.parametrize(("arm", "job", "name", "twist"), list(_trials()), indirect=["arm"])
def test_schedule_on_neon(arm, job, name, twist):
    trials.run("cpu", name, twist, 20 + len(twist), job)
    assert arm.assemblies


@pytest.mark.parametrize("arm", ["cortex-a76"], indirect=True)
@pytest.mark.parametrize(
    ("twist", "seed"),
    [
        pytest.param(twist, seed, marks=pytest.mark.full if seed != turn % 4 else ())
        for turn, twist in enumerate(twist for name, twist in trials.pairs("cpu", "quantized") if name == "dots")
        for seed in range(4)
    ],
)
def test_dots_with_dotprod(arm, twist, seed):
    trials.run("cpu", "dots", twist, seed, "quantized", where=lambda recipe: recipe.depth == 4)
    assert "sdot" in arm.assemblies[-1]


@pytest.mark.parametrize(
    ("arm", "case", "instruction"),
    [
        *(("cortex-a53", Case((16, 20), 32, layout=layout, activation="relu6"), "fmla") for layout in LAYOUTS),
        ("cortex-a53", Case((16, 20), 32, dtype="float16"), "fmla"),
        ("cortex-a53", QuantizedCase((16, 20), 32), "smlal"),
        ("cortex-a53", QuantizedCase((16, 20), 32, dtype="uint8", weight_dtype="uint8", rounding="onnx"), "smlal"),
        ("cortex-a76", QuantizedCase((16, 20), 32), "sdot"),
        ("cortex-a76", QuantizedCase((16, 20), 32, (5, 5), dtype="uint8", regime="huge_sums"), "sdot"),
    ],
    indirect=["arm"],
)
def test_default_choice_on_arm_has_the_instruction_meant(arm, case, instruction):
    case.verify("cpu")
    assert re.search(rf"\s{instruction}\s+v", arm.assemblies[-1])


@pytest.mark.parametrize("arm", ["cortex-a76"], indirect=True)
@pytest.mark.parametrize(
    ("regime", "dtype", "variant"),
    [
        # The variants have an output zero point in the middle, at the bottom and anywhere.
        pytest.param(regime, dtype, variant, marks=() if (turn % 2, variant) == (side, 0) else pytest.mark.full)
        for turn, regime in enumerate(REGIMES)
        for side, dtype in enumerate(("int8", "uint8"))
        for variant in range(3)
    ],
)
def test_saturating_instructions_round_as_tflite_does(arm, regime, dtype, variant):
    QuantizedCase((12, 14), 64, dtype=dtype, regime=regime, variant=variant).verify("cpu")
    assert "\tsqrdmulh\t" in arm.assemblies[-1]


@pytest.mark.parametrize("arm", ["cortex-a76"], indirect=True)
@pytest.mark.parametrize(("dtype", "stride", "dilation"), [("float32", 1, 1), ("float16", 2, 1), ("float32", 1, 2)])
def test_rows_of_a_tall_tile_are_complete_when_they_are_stored(arm, dtype, stride, dilation):
    case = Case((13, 11), 12, dtype=dtype, stride=(stride,) * 2, dilation=(dilation,) * 2)
    with trials.forced("channels", trials.cheapest, lambda recipe: recipe.rows == 3 and recipe.finishes_rows_early):
        case.verify("cpu")
    assert arm.assemblies


@pytest.mark.parametrize("arm", ["cortex-a53"], indirect=True)
def test_subnormal_numbers_are_kept_on_arm_though_the_threads_flush_them(arm):
    x, w = np.full((1, 8, 8, 4), 2.0**-70, np.float32), np.full((3, 3, 4), 2.0**-70, np.float32)
    assert (dw.conv2d(x, w) == np.float32(9 * 2.0**-140)).all()


_NETWORK_SAMPLE = ("pointwise-int8-0", "dense-float32-1", "planar-uint8-0", "softmax-float16-1", "arithmetic-int8-0")


@pytest.mark.parametrize(
    ("arm", "entry"),
    [
        pytest.param(core, entry, id=f"{core}-{name}", marks=() if name in _NETWORK_SAMPLE else pytest.mark.full)
        for core in CORES
        for name, entry in named(2).items()
        if core == "cortex-a53" or entry[:2] in (("pointwise", "int8"), ("dense", "int8"), ("planar", "int8"))
    ],
    indirect=["arm"],
)
def test_network_operator_on_arm(arm, entry):
    case = GraphCase(*entry)
    case.check(*dw.Model(case.graph)(*case.inputs))
    if entry[:2] == ("pointwise", "int8"):
        assert ("sdot" if arm.target.quad_input else "smlal") in arm.assemblies[-1]


@pytest.mark.parametrize("cpu", VNNI)
@pytest.mark.parametrize(("weight_dtype", "instruction"), [("int8", "vpdpbusd"), ("int16", "vpdpwssd")])
def test_vnni_pointwise_kernels_have_the_instruction_meant(cpu, weight_dtype, instruction):
    layer = DenseLayer("int8", 64, 96, scaling=Scaling(3, 0, -128, 127, "narrow"), weight_dtype=weight_dtype)
    source = print_kernel(CpuDense.chosen(VNNI[cpu], layer, 196).build(), "llvm", VNNI[cpu])
    assert instruction in emulator.compiled(source, "x86_64-unknown-linux-gnu", cpu)[0]


def test_pool_acquires_and_releases_on_arm():
    bodies = dict(re.findall(r"^(serve|run_on_workers):(.*?)^\.Lfunc_end", emulator.compiled_pool()[0], re.M | re.S))
    # A worker takes its job with an acquiring exchange, and publishes its results with a releasing store.
    assert {"ldaxr", "stlr"} <= set(bodies["serve"].split())
    # The caller hands the job over with a releasing exchange, and waits with an acquiring load.
    assert {"stlxr", "ldar", "stlr"} <= set(bodies["run_on_workers"].split())


@pytest.mark.parametrize("cpu", VNNI)
@pytest.mark.parametrize(("weight_dtype", "depth", "instruction"), [("int8", 4, "vpdpbusd"), ("uint8", 2, "vpdpwssd")])
def test_vnni_kernels_have_the_instruction_meant(cpu, weight_dtype, depth, instruction):
    target = VNNI[cpu]
    problem = trials.layer_of(QuantizedCase((16, 20), 64, weight_dtype=weight_dtype), "quantized").problem
    recipe = trials.cheapest([each for each in trials.offered(problem, target, "dots") if each.depth == depth])
    assembly = emulator.compiled(print_kernel(recipe.build(), "llvm", target), "x86_64-unknown-linux-gnu", cpu)[0]
    assert re.search(rf"{instruction}\s.*%{'z' if target.vector_bytes == 64 else 'y'}mm", assembly)


@pytest.mark.parametrize(
    ("case", "job"),
    [
        (Case((28, 28), 32, (7, 7), stride=(2, 2), multiplier=2), "forward"),
        (Case((28, 28), 32, (7, 7), dtype="float16"), "forward"),
        (QuantizedCase((28, 28), 32, (5, 5)), "quantized"),
    ],
)
def test_inner_loops_on_arm_keep_their_vectors_in_registers(case, job):
    recipe = heuristics.choose(trials.layer_of(case, job).problem, CORES["cortex-a76"])
    assembly = emulator.compiled(print_kernel(recipe.build(), "llvm", recipe.target), emulator.ARM, "cortex-a76")[0]
    busiest = max(assembly.split("\n.LBB"), key=lambda block: len(re.findall(r"\t(fmla|sdot)\t", block)))
    assert re.search(r"\t(fmla|sdot)\t", busiest) and not re.search(r"\tst\w+\tq.*\[(sp|x29)", busiest)


@pytest.mark.parametrize(("cpu", "instruction"), [("cortex-a53", "smlal"), ("cortex-a76", "sdot")])
def test_pointwise_kernels_on_arm_multiply_by_element_and_narrow_with_saturation(cpu, instruction):
    layer = DenseLayer("int8", 64, 96, scaling=Scaling(3, 0, -128, 127, "narrow"), weight_dtype="int8")
    source = print_kernel(CpuDense.chosen(CORES[cpu], layer, 196).build(), "llvm", CORES[cpu])
    assembly = emulator.compiled(source, emulator.ARM, cpu)[0]
    products = re.findall(rf"\t{instruction}\t.*", assembly)
    assert products and all(each.endswith("[0]") for each in products) and "\tsqrshrn\t" in assembly
