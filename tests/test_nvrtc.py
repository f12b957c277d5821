"""Every GPU schedule compiles for three generations of NVIDIA GPU. This needs NVRTC, but no GPU."""

import itertools
import os
import random
from dataclasses import replace

import pytest
import trials
from cases import DTYPES

import depthwise as dw
from depthwise.kernels import gpu_copy
from depthwise.printers import print_kernel

# Units, the shared bytes of a group and of a unit, and a unit's threads: a T4, an A100 and an H100.
GPUS = {75: (40, 65536, 65536, 1024), 80: (108, 166912, 167936, 2048), 90: (132, 232448, 233472, 2048)}


@pytest.fixture(scope="module")
def nvrtc():
    try:
        from depthwise.runtimes import nvrtc

        nvrtc.architectures()
    except (ImportError, dw.DeviceError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"NVRTC is missing: {error}")
    return nvrtc


def _target(capability):
    from depthwise.runtimes.cuda import target_of

    return target_of(capability, *GPUS[capability])


def _assert_compiles(nvrtc, kernel, capability):
    source = print_kernel(kernel, "cuda", _target(capability))
    assert "#include" not in source
    assert kernel.shared_bytes <= _target(capability).shared_bytes
    assert nvrtc.compile_source(source, capability).startswith(b"\x7fELF")


def _samples():
    for capability, name, dtype in itertools.product(GPUS, trials.GPU_SCHEDULES, DTYPES):
        if name not in trials.TENSOR_CORE_SCHEDULES or (capability >= 80 and dtype.endswith("16")):
            yield capability, name, dtype


@pytest.mark.parametrize(("capability", "name", "dtype"), list(_samples()))
def test_schedule_compiles(nvrtc, capability, name, dtype):
    target, rng = _target(capability), random.Random(f"{capability} {name} {dtype}")
    for case in trials.cases_for(name, "plain", target, rng):
        if recipes := trials.offered(trials.layer_of(replace(case, dtype=dtype)).problem, target, name):
            _assert_compiles(nvrtc, min(recipes, key=lambda recipe: recipe.cost()).build(), capability)
            return


@pytest.mark.parametrize("capability", GPUS)
def test_copy_compiles(nvrtc, capability):
    _assert_compiles(nvrtc, gpu_copy.build(2, _target(capability)), capability)


def test_tensor_cores_need_capability_8(nvrtc):
    assert [_target(capability).matrix_products for capability in GPUS] == [False, True, True]


def test_a_compiler_error_is_a_device_error(nvrtc):
    with pytest.raises(dw.DeviceError, match="undeclared_name"):
        nvrtc.compile_source("__global__ void kernel() { undeclared_name(); }", 90)
