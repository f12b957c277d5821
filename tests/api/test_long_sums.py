"""8-bit depthwise layers whose sums leave int32."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytest
import trials
from quantized_cases import QuantizedCase, uniform
from sampling import on_devices, sampled

import depthwise as dw
from depthwise import reference, runtimes

ROUNDINGS = ("tflite", "onnx")
TOP = 2**31 - 1


@dataclass(frozen=True)
class LongCase(QuantizedCase):
    """Every third channel has a bias at an end of int32, beside a rounding boundary. The others are ordinary."""

    @cached_property
    def quant(self):
        rng = np.random.default_rng(self.variant)
        ratios = np.exp(rng.uniform(-8, -5, self.filters))
        ratios[1::6] = 1.7
        ratios[::3] = (rng.integers(0, 100, ratios[::3].size) + 0.5) / 2**31
        middle = 0 if self.dtype == "int8" else 128
        return dw.Quant((1, uniform(rng, self.dtype)), (ratios, 0), (1, middle + 3), self.rounding)

    def parameters(self, seed=0):
        w, bias = super().parameters(seed)
        bias[::3] = np.resize([TOP, -TOP, TOP - 999], bias[::3].size)
        return w, bias


def _method(case):
    return trials.layer_of(case, "quantized").problem.scaling.method


def _every_schedule(device, count):
    cases = {
        f"{name}-{layout}-{rounding}": (name, layout, rounding)
        for name in trials.schedules(trials.TARGETS[device], "quantized")
        for layout in ("NHWC", "NCHW", "NCL")
        for rounding in ROUNDINGS
        if trials.offered(trials.layer_of(_case(layout), "quantized").problem, trials.TARGETS[device], name)
    }
    return sampled(device, cases, count)


def _case(layout, rounding="tflite"):
    dtype = "int8" if rounding == "tflite" else "uint8"
    return LongCase(channels=20, layout=layout, rounding=rounding, dtype=dtype)


_COUNTS = {"cpu": 8, "opencl": 1, "gles": 2, "cuda": 99, "simulated": 3}


@pytest.mark.parametrize(
    ("device", "entry"), [each for pair in _COUNTS.items() for each in _every_schedule(*pair)], indirect=["device"]
)
def test_every_schedule_scales_long_sums_exactly(device, entry):
    name, *kind = entry
    case = _case(*kind)
    assert _method(case) == {"tflite": "long_wide", "onnx": "long_float"}[case.rounding]
    trials.skip_without_tensor_cores(runtimes.get(device).target, name)
    x, w, bias = case.operands()
    with trials.forced(name, trials.cheapest):
        y = case.plan(x, w, bias, device=device)(x)
    case.check(y, case.expected(x, w, bias))


def test_activation_table_after_long_sums():
    case = replace(_case("NHWC"), activation="hard_swish")
    x, w, bias = case.operands()
    case.check(case.convolve(x, w, bias), case.expected(x, w, bias))


@on_devices("rounding", {each: each for each in ROUNDINGS}, cpu=2, opencl=0, gles=0, cuda=2, simulated=0)
def test_known_answers_on_both_sides_of_a_tie(device, rounding):
    """At this ratio, ±2^31 is ±64.5 steps, and the products take the sums across it."""
    x = np.int8([-100, -4, 4, 100]).repeat(2).reshape(1, 4, 2)
    w, bias = np.int8([[100, -100]]), np.int32([TOP, -TOP])
    quant = dw.Quant((1, 0), (64.5 / 2**31, 0), (1, 0), rounding)
    expected = [[64, -64], [64, -64], [65, -65], [65, -65]]
    assert dw.conv1d(x, w, bias, quant=quant, device=device)[0].tolist() == expected
    assert reference.quantized_conv2d(x[None], w[None], bias, quant)[0, 0].tolist() == expected


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_dead_channel_at_the_end_of_int32_leaves_the_layer_its_kernel(rounding):
    case = QuantizedCase(regime="dead_channels", rounding=rounding)
    x, w, bias = case.operands()
    ordinary = case.plan(x, w, bias)
    bias[::3] = np.resize([TOP, -TOP - 1], bias[::3].size)
    plan = case.plan(x, w, bias)
    assert plan.source == ordinary.source
    case.check(plan(x), case.expected(x, w, bias))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_products_alone_may_fill_32_bits(rounding):
    x, w = np.full((2, 66_000, 1), 255, np.uint8), np.full((66_000, 1), 255, np.uint8)
    x[1, 1000:] = 0
    y = dw.conv1d(x, w, quant=dw.Quant((1, 0), (1, 0), (2**25, 0), rounding))
    assert y.ravel().tolist() == [128, 2]


def test_filter_whose_sums_range_beyond_32_bits_is_refused():
    x = np.zeros((1, 70_000, 1), np.uint8)
    with pytest.raises(dw.ArgumentError, match=r"w has 70000 taps.*channel 0.*overflows 32 bits; give at most 66050"):
        dw.conv1d(x, np.full((70_000, 1), 255, np.uint8), quant=dw.Quant((1, 0), (1, 0), (2**25, 0)))
