"""Extreme layers: those past the limits are refused at once, and all others have small kernels."""

import itertools
import math
import random
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import trials
from cases import LAYOUTS, UNPADDED, Case
from quantized_cases import QuantizedCase
from simulator import SimulatedRuntime

import depthwise as dw
from depthwise import runtimes
from depthwise.engine import compile, specialize
from depthwise.problem import arguments, gradient_arguments
from depthwise.problem.arguments import LARGEST_COUNT, LARGEST_STEP, Spec
from depthwise.problem.layer import Axis, Scaling
from depthwise.selection import heuristics

# An ordinary layer's source has up to a few hundred thousand.
MOST_CHARACTERS = 1_000_000
JOBS = ("forward", "input_gradient", "weight_gradient", "quantized")
LARGE = {
    "255x255": Case((20, 21), 2, (255, 255), 1, padding=((127, 127), (127, 127))),
    "1x4096": Case((2, 4130), 4, (1, 4096), 1, padding=UNPADDED),
    "4096x1": Case((4130, 2), 4, (4096, 1), 1, padding=UNPADDED),
    "multiplier_1024": Case((6, 7), 3, multiplier=1024, batch=1),
}
AT_THE_LIMITS = {
    "wide_filter": Case((1, LARGEST_COUNT + 500), 2, (1, LARGEST_COUNT), padding=UNPADDED),
    "tall_filter": Case((LARGEST_COUNT + 500, 3), 2, (LARGEST_COUNT, 1), padding=UNPADDED),
    "square_filter": Case((99, 99), 8, (2**15, 2**15), padding=((2**14, 2**14),) * 2),
    "multiplier": Case((4, 4), 2, multiplier=LARGEST_COUNT),
    "odd_multiplier": Case((4, 4), 2, multiplier=LARGEST_COUNT - 35, stride=(2, 2)),
    "padding": Case((8, 8), 2, padding=((LARGEST_STEP, LARGEST_STEP),) * 2),
    "stride": Case((8, 8), 2, stride=(LARGEST_STEP,) * 2, padding=((LARGEST_STEP, LARGEST_STEP),) * 2),
    "dilation": Case((8, 8), 2, dilation=(LARGEST_STEP,) * 2, padding=((LARGEST_STEP, LARGEST_STEP),) * 2),
    "image": Case((10**6, 10**6), 16),
}


def _problem(case, job):
    """From shapes alone, since the arrays might not fit in memory."""
    geometry = (case.stride, case.padding, case.dilation, False, case.layout, "HWC", None, None)
    settings, x = arguments.parse_settings(2, *geometry), Spec(case.shape, case.dtype)
    w = Spec((*case.taps, case.channels * case.multiplier), case.dtype)
    layer = arguments.describe(settings, x, w, None)
    y = Spec(layer.out_shape, case.dtype)
    if job == "input_gradient":
        return gradient_arguments.input_gradient(settings, y, w, x.shape).problem
    if job == "weight_gradient":
        return gradient_arguments.weight_gradient(settings, x, y, w, None).problem
    if job == "quantized":
        scaling = Scaling(1, 0, -128, 127, "wide")
        return replace(layer.problem, dtype="int8", weight_dtype="int8", bias_dtype="int32", scaling=scaling)
    return layer.problem


def _written(case, job, runtime):
    return compile.write(heuristics.choose(_problem(case, job), runtime.target), runtime.language, runtime.target)


def _sample(label, names, count):
    every = list(itertools.product(names, LAYOUTS, JOBS))
    chosen = random.Random(label).sample(every, count)
    return [(each, () if each in chosen else pytest.mark.full) for each in every]


def _shaped(*shape):
    """An array that takes no memory."""
    return np.broadcast_to(np.float32(0), shape)


@pytest.mark.parametrize("call", [dw.conv2d, dw.plan, dw.conv_transpose2d])
@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        (_shaped(1, LARGEST_COUNT + 1, 2), {}, r"1073741825 taps in a filter and multiplier 1; each may be at most 2"),
        (_shaped(2**15 + 1, 2**15, 2), {}, r"taps in a filter .* at most 2\^30"),
        (_shaped(1, 1, 2, LARGEST_COUNT + 1), {}, r"multiplier 1073741825; each may be at most 2\^30"),
        (_shaped(2**14, 2**14, 2, 2**28), {}, r"must be under 2\^56 elements"),
        *(
            (_shaped(3, 3, 2), {name: LARGEST_STEP + 1}, f"{name} is 16777217; each value must be from . to 16777216")
            for name in ("padding", "stride", "dilation")
        ),
    ],
)
def test_past_a_limit_nothing_is_copied_or_compiled(call, w, options, message, monkeypatch, no_copies):
    monkeypatch.setattr(specialize, "select", lambda *_: pytest.fail("a kernel was chosen"))
    with pytest.raises(dw.ArgumentError, match=message):
        call(_shaped(1, 4, 4, 2), w, **{"padding": "same"} | options)


def test_limits_hold_for_gradients_and_8_bits():
    x, w = _shaped(1, 4, 4, 2), (2**15 + 1, 2**15, 2)
    with pytest.raises(dw.ArgumentError, match=r"weight_shape is .* at most 2\^30"):
        dw.conv2d_weight_gradient(x, x, w, padding="same")
    with pytest.raises(dw.ArgumentError, match=r"at most 2\^30"):
        dw.conv2d_input_gradient(x, _shaped(*w), x.shape, padding="same")
    tracemalloc.start()
    try:
        with pytest.raises(dw.ArgumentError, match=r"at most 2\^30"):
            dw.conv2d(x.astype("int8"), np.broadcast_to(np.int8(0), w), quant=dw.Quant((1, 0), (1, 0), (1, 0)))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_result_too_large_for_memory_is_an_error():
    with pytest.raises(dw.OutOfMemoryError):
        dw.conv2d(np.ones((1, 4, 4, 2), "float32"), np.ones((3, 3, 2), "float32"), padding=LARGEST_STEP)


@pytest.mark.parametrize("device", ["cpu", "opencl", pytest.param("gles", marks=pytest.mark.full)], indirect=True)
@pytest.mark.parametrize("name", [*LARGE, *AT_THE_LIMITS])
def test_kernels_stay_small(device, name):
    """At the limits, any step that took time or memory for each tap would never end."""
    runtime, case = runtimes.get(device), (LARGE | AT_THE_LIMITS)[name]
    for layout, job in itertools.product(LAYOUTS, JOBS):
        assert len(_written(replace(case, layout=layout), job, runtime).source) < MOST_CHARACTERS


@pytest.mark.parametrize(
    ("device", "name", "layout", "job"),
    [
        pytest.param(device, *each, marks=marks)
        for device, count in (("cpu", 12), ("opencl", 2), ("gles", 2))
        for each, marks in _sample(device, LARGE, count)
    ],
    indirect=["device"],
)
def test_large_layers_are_right(device, name, layout, job):
    case = replace(LARGE[name], layout=layout)
    if job == "quantized":
        case = QuantizedCase.like(case, random.Random(0), regime="usual")
    x, w, _ = case.operands()
    turns = getattr(runtimes.get(device).target, "loop_turns", None)
    if turns and math.prod(case.taps) > turns and job != "weight_gradient":
        with pytest.raises(dw.ArgumentError, match="this device's loops allow"):
            case.verify(device)
    elif job in ("forward", "quantized"):
        case.verify(device)
    else:
        grad = case.normal(trials.layer_of(case).out_shape)
        if job == "input_gradient":
            result = case.input_gradient(grad, w, x.shape, device=device)
            case.check_input_gradient(result, case.expected_input_gradient(grad, w))
        else:
            results = case.weight_gradient(x, grad, w.shape, bias=True, device=device)
            case.check_weight_gradients(results, case.expected_weight_gradients(x, grad), grad)


@pytest.mark.parametrize(
    ("name", "layout", "job"),
    [pytest.param(*each, marks=marks) for each, marks in _sample("nvrtc", LARGE | AT_THE_LIMITS, 4)],
)
def test_nvrtc_compiles_large_layers(name, layout, job):
    nvrtc = pytest.importorskip("depthwise.runtimes.cuda.nvrtc")
    hopper = SimpleNamespace(target=SimulatedRuntime().target, language="cuda")
    source = _written(replace((LARGE | AT_THE_LIMITS)[name], layout=layout), job, hopper).source
    assert len(source) < MOST_CHARACTERS and nvrtc.compile_source(source, 90).startswith(b"\x7fELF")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("size", "taps"), [((1, 900), (1, 64)), ((126, 126), (63, 63)), ((106, 60), (51, 5))])
def test_a_cpus_opencl_driver_gets_short_8_bit_kernels(opencl, size, taps, layout):
    runtime = runtimes.get(opencl)
    if runtime.device.is_gpu:
        pytest.skip("this OpenCL device is a GPU")
    source = _written(Case(size, 16, taps, padding=UNPADDED, layout=layout), "quantized", runtime).source
    assert 0 < source.count(") + acc_") < 1200


def test_products_are_counted_as_a_loop_would():
    rng = random.Random(0)
    for _ in range(3000):
        size, outputs, taps, stride, dilation = (rng.randint(1, most) for most in (40, 20, 12, 9, 9))
        pad = rng.randint(-10, 40)
        places = (output * stride + tap * dilation - pad for output in range(outputs) for tap in range(taps))
        counted = sum(0 <= place < size for place in places)
        assert Axis(size, outputs, taps, stride, dilation, pad).products_inside() == counted
