"""Every GPU schedule compiles for three generations of NVIDIA GPU. This needs NVRTC, but no GPU."""

import itertools
import os
import random
import re
from contextlib import nullcontext
from dataclasses import replace

import compound_calls
import fused_trials
import public_data
import pytest
import trials
from cases import DTYPES
from graph_cases import DTYPES as STORED
from graph_cases import KINDS, GraphCase
from isolated_runs import kernels_of
from simulator import HOPPER

import depthwise as dw
from depthwise.engine import lower
from depthwise.executable import ExecutableBuilder
from depthwise.graph import formats
from depthwise.kernels.common import partial_sums
from depthwise.kernels.gpu import strided_copy
from depthwise.printers import print_kernel

# Units, the shared bytes of a group and of a unit, and a unit's threads: a T4, an A100 and an H100.
GPUS = {75: (40, 65536, 65536, 1024), 80: (108, 166912, 167936, 2048), 90: (132, 232448, 233472, 2048)}


@pytest.fixture(scope="module")
def nvrtc():
    try:
        from depthwise.runtimes.cuda import nvrtc

        nvrtc.architectures()
    except (ImportError, dw.DeviceError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"NVRTC is missing: {error}")
    return nvrtc


def _target(capability):
    from depthwise.runtimes.cuda.runtime import target_of

    return target_of(capability, *GPUS[capability])


def _assert_compiles(nvrtc, kernel, capability):
    source = print_kernel(kernel, "cuda", _target(capability))
    assert "#include" not in source
    assert kernel.shared_bytes <= _target(capability).shared_bytes
    assert nvrtc.compile_source(source, capability).startswith(b"\x7fELF")


def _has(capability, name):
    """The asynchronous copies of `spans` came with capability 8.0."""
    return capability >= 80 or name != "spans"


def _samples():
    """The forward call meets every GPU and type by default, and the other jobs a few of them."""
    named = [(job, name) for job in trials.JOBS for name in trials.schedules(HOPPER, job)]
    for turn, ((job, name), capability, dtype) in enumerate(itertools.product(named, GPUS, DTYPES)):
        if _has(capability, name) and (
            not trials.needs_tensor_cores(name, job) or (capability >= 80 and dtype.endswith("16"))
        ):
            is_sampled = (
                job == "forward" or turn % 17 == 0 or (job, capability, dtype) == ("weight_gradient", 90, "bfloat16")
            )
            yield pytest.param(capability, job, name, dtype, marks=() if is_sampled else pytest.mark.full)


@pytest.mark.parametrize(("capability", "job", "name", "dtype"), list(_samples()))
def test_schedule_compiles(nvrtc, capability, job, name, dtype):
    target, rng = _target(capability), random.Random(f"{capability} {name} {dtype}")
    for case in trials.cases_for(name, "plain", target, rng, job):
        if recipes := trials.offered(trials.layer_of(replace(case, dtype=dtype), job).problem, target, name):
            _assert_compiles(nvrtc, trials.cheapest(recipes).build(), capability)
            return


@pytest.mark.parametrize(
    ("job", "name", "chain"),
    [
        pytest.param(*each, marks=() if each[0] == "forward" and each[2] == "everything" else pytest.mark.full)
        for each in fused_trials.triples(HOPPER)
    ],
)
def test_fused_operations_compile(nvrtc, job, name, chain):
    _assert_compiles(nvrtc, fused_trials.find(_target(90), job, name, chain, "plain", 1)[1].build(), 90)


@pytest.mark.parametrize(
    ("capability", "name"),
    [each for each in itertools.product(GPUS, trials.schedules(HOPPER, "quantized")) if _has(*each)],
)
def test_8_bit_schedule_compiles(nvrtc, capability, name):
    """Each GPU meets another method of scaling."""
    target, rng = _target(capability), random.Random(f"{capability} {name}")
    method = {75: "wide", 80: "float", 90: "narrow"}[capability]
    layers = (trials.layer_of(case, "quantized") for case in trials.cases_for(name, "plain", target, rng, "quantized"))
    problem = next(layer.problem for layer in layers if layer.problem.scaling.method == method)
    _assert_compiles(nvrtc, trials.cheapest(trials.offered(problem, target, name)).build(), capability)


@pytest.mark.parametrize(("capability", "dtype"), [(75, "float16"), (80, "float64"), (90, "bfloat16"), (90, "float32")])
def test_partial_sums_compile(nvrtc, capability, dtype):
    _assert_compiles(nvrtc, partial_sums.PartialSums(_target(capability), dtype, dtype).build(), capability)


@pytest.mark.parametrize("capability", GPUS)
def test_copy_compiles(nvrtc, capability):
    _assert_compiles(nvrtc, strided_copy.StridedCopy(_target(capability), 2).build(), capability)


def test_tensor_cores_need_capability_8(nvrtc):
    assert [_target(capability).matrix_products for capability in GPUS] == [False, True, True]


@pytest.mark.parametrize(
    ("capability", "threads", "groups"),
    [(70, 2048, 32), (75, 1024, 16), (80, 2048, 32), (86, 1536, 16), (89, 1536, 24), (90, 2048, 32), (120, 1536, 24)],
)
def test_launch_bounds_ask_for_no_more_than_a_multiprocessor_holds(nvrtc, capability, threads, groups):
    from depthwise.runtimes.cuda.runtime import target_of

    target = target_of(capability, 40, 65536, 65536, threads)
    kernel = strided_copy.StridedCopy(target, 4).build()
    for size, budget in itertools.product((32, 64, 96, 256, 1024), (32, 64, 128)):
        source = print_kernel(replace(kernel, group_size=size, register_budget=budget), "cuda", target)
        resident = int(re.search(rf"__launch_bounds__\({size}, (\d+)\)", source)[1])
        assert resident == max(1, min(groups, threads // size, 65536 // (size * budget)))


@pytest.mark.parametrize(
    ("version", "driver", "capability", "advice"),
    [
        ((13, 0), 12080, None, "12.8; update the driver, or .* pip uninstall nvidia-cuda-nvrtc && pip install"),
        ((12, 9), 11080, 80, "11.8; update the driver$"),
        ((13, 2), 13000, 95, "13.0; update the driver$"),
        ((13, 2), 13000, 90, None),
        ((13, 0), 13020, 95, None),
        ((12, 9), 13000, 90, None),
    ],
)
def test_an_nvrtc_that_is_too_new_for_the_driver_is_refused(nvrtc, monkeypatch, version, driver, capability, advice):
    """No NVRTC knows compute capability 9.5, so the driver would be given PTX."""
    monkeypatch.setattr(nvrtc, "version", lambda: version)
    with pytest.raises(dw.DeviceError, match=advice) if advice else nullcontext():
        nvrtc.check_driver(driver, capability)


def test_a_compiler_error_is_a_device_error(nvrtc):
    with pytest.raises(dw.DeviceError, match="undeclared_name"):
        nvrtc.compile_source("__global__ void kernel() { undeclared_name(); }", 90)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        pytest.param(kind, dtype, marks=() if (turn + place) % 4 == 0 else pytest.mark.full)
        for turn, kind in enumerate(KINDS)
        for place, dtype in enumerate(STORED)
    ],
)
def test_network_operator_compiles(nvrtc, kind, dtype):
    graph = GraphCase(kind, dtype, 0).graph
    for kernel in kernels_of(graph, graph.input_shapes, _target(90)):
        _assert_compiles(nvrtc, kernel, 90)


@pytest.mark.full
@pytest.mark.parametrize("name", [row["file"] for row in public_data.rows("models").values()])
def test_every_kernel_of_a_model_compiles(nvrtc, name, data):
    graph = formats.read(data / "models" / name)
    shapes = [tuple(size if isinstance(size, int) else 1 for size in shape) for shape in graph.input_shapes]
    for kernel in kernels_of(graph, shapes, _target(90)):
        _assert_compiles(nvrtc, kernel, 90)


def _compound_trials():
    """Each schedule meets every twist, on the three generations in turn. By default it meets one."""
    names = [(task, name) for task in compound_calls.TASKS for name in compound_calls.schedules(HOPPER, task)]
    for turn, (task, name) in enumerate(names):
        for place, twist in enumerate(compound_calls.TWISTS):
            marks = () if place == turn else pytest.mark.full
            yield pytest.param(task, name, twist, list(GPUS)[place % len(GPUS)], marks=marks)


@pytest.mark.parametrize(("task", "name", "twist", "capability"), list(_compound_trials()))
def test_kernels_with_several_results(nvrtc, task, name, twist, capability):
    call, recipe = compound_calls.find(_target(capability), task, name, twist, 0)
    into = ExecutableBuilder(recipe.target)
    lower.layers([lower.Stage(recipe, call.sizes)], list(call.arrays), None, into)
    for each in into.recipes:
        _assert_compiles(nvrtc, each.build(), capability)


@pytest.mark.parametrize("capability", GPUS)
def test_a_kernel_that_may_start_early_waits_before_it_touches_memory(nvrtc, capability):
    target = _target(capability)
    kernel = partial_sums.PartialSums(target, "float32", None).build()
    ptx = nvrtc.compile_source(print_kernel(kernel, "cuda", target), capability, as_ptx=True).decode()
    order = re.findall(r"griddepcontrol\.wait|(?:ld|st)\.global", ptx)
    assert order.count("griddepcontrol.wait") == (order[0] == "griddepcontrol.wait") == (capability >= 90)
