"""Each fused activation, in units in the last place, against arbitrary-precision arithmetic."""

import functools
import math

import mpmath
import numpy as np
import pytest
from cases import Case, is_flushed
from sampling import on_devices

import depthwise as dw
from depthwise import activation as activations
from depthwise import reference, runtimes

MOST_ULPS = 5
mp = mpmath.mp.clone()
mp.prec = 100


def _sigmoid(x):
    return 1 / (1 + mp.exp(-_clip(x, -5000, 5000)))


def _clip(x, lower, upper):
    return min(max(x, lower), upper)


A = dw.Activation
# Parameters are exact in float32, so that their rounding is not counted.
EXACT = {
    A("identity"): lambda x: x,
    A("relu"): lambda x: max(x, 0),
    A("relu6"): lambda x: _clip(x, 0, 6),
    A("bounded_relu", upper=2.5): lambda x: _clip(x, 0, 2.5),
    A("clamp", lower=-1.5, upper=0.75): lambda x: _clip(x, -1.5, 0.75),
    A("leaky_relu", slope=0.375): lambda x: x if x > 0 else x * 0.375,
    A("softplus"): lambda x: x if x > 5000 else mp.log1p(mp.exp(max(x, -5000))),
    A("elu", alpha=1.5): lambda x: x if x > 0 else 1.5 * mp.expm1(max(x, -5000)),
    A("sigmoid"): _sigmoid,
    A("tanh", a=1.75, b=0.625): lambda x: 1.75 * mp.tanh(_clip(x * 0.625, -5000, 5000)),
    A("abs"): abs,
    A("square"): lambda x: x * x,
    A("sqrt"): lambda x: mp.sqrt(x) if x >= 0 else mp.nan,
    A("linear", a=0.75, b=-2.25): lambda x: x * 0.75 - 2.25,
    A("hard_swish"): lambda x: x * _clip(x + 3, 0, 6) / 6,
    A("hard_sigmoid"): lambda x: _clip((x + 3) / 6, 0, 1),
    A("silu"): lambda x: x * _sigmoid(x),
    A("gelu"): lambda x: x * mp.erfc(-_clip(x, -100, 100) / mp.sqrt(2)) / 2,
    A("gelu_tanh"): lambda x: x * _sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)),
}
CASES = {f"{each.name}-{dtype}": (each, dtype) for each in EXACT for dtype in ("float32", "float64")}


@functools.cache
def _inputs(dtype):
    """Every magnitude, with more where the functions bend and where their tails underflow."""
    info, uniform = np.finfo(dtype), np.random.default_rng(0).uniform
    last = -math.log(info.smallest_subnormal)
    magnitudes = [
        2 ** uniform(info.minexp - info.nmant, info.maxexp, 150),
        2 ** uniform(-12, 0, 150),
        uniform(0, 6, 300),
        uniform(6, 40, 200),
        uniform(40, last, 50),
        uniform(last - 25, last + 10, 50),
        3 + info.eps * np.arange(-8, 9, 2),
        [0, info.smallest_subnormal, info.smallest_normal, info.max],
    ]
    positive = np.concatenate(magnitudes).astype(dtype)
    return np.concatenate([positive, -positive])


@functools.cache
def _exact(activation, dtype):
    return [mp.mpf(EXACT[activation](mp.mpf(float(x)))) for x in _inputs(dtype)]


def _ulps(got, exact, dtype):
    with np.errstate(over="ignore"):
        rounded = np.array(float(exact)).astype(dtype)
    if not np.isfinite(rounded) or not np.isfinite(got):
        return 0.0 if np.array_equal(got, rounded, equal_nan=True) else math.inf
    info = np.finfo(dtype)
    exponent = math.frexp(max(abs(float(rounded)), float(info.smallest_normal)))[1]
    return float(abs(mp.mpf(float(got)) - exact) / mp.ldexp(1, exponent - 1 - info.nmant))


def _activated(x, activation, device):
    if x.dtype.name not in runtimes.get(device).device.dtypes:
        pytest.skip(f"{device} lacks {x.dtype}")
    return dw.conv1d(x[None, :, None], np.ones((1, 1), x.dtype), activation=activation, device=device).ravel()


@on_devices("case", CASES, cpu=len(CASES), opencl=len(CASES), cuda=len(CASES), gles=len(CASES))
def test_accuracy_over_the_whole_range(device, case, record_property):
    activation, dtype = case
    x, limits = _inputs(dtype), np.array([np.inf, -np.inf, np.nan], dtype)
    y = _activated(np.concatenate([x, limits]), activation, device)
    errors = [_ulps(got, exact, dtype) for got, exact in zip(y[:-3], _exact(*case), strict=True)]
    errors = np.where(is_flushed(device, x, np.array(_exact(*case), float)), 0.0, errors).tolist()
    record_property("ulps", max(errors))
    assert max(errors) <= MOST_ULPS, f"at {x[np.argmax(errors)]!r}"
    np.testing.assert_allclose(y[-3:], reference.activate(limits, activation), rtol=MOST_ULPS * np.finfo(dtype).eps)
    assert np.isnan(y[-1])


@pytest.mark.parametrize("activation", EXACT, ids=lambda each: each.name)
def test_reference_activation(activation):
    x = _inputs("float32")
    exact = [float(value) for value in _exact(activation, "float32")]
    np.testing.assert_allclose(reference.activate(x, activation), exact, rtol=1e-9, atol=1e-60)


def test_every_activation_is_covered():
    assert {each.name for each in EXACT} == set(activations.PARAMETERS)


@pytest.mark.parametrize(
    "activation",
    [
        "tanh",
        "leaky_relu",
        A("clamp", upper=0.5),
        A("clamp", lower=-0.5),
        A("tanh", a=-2, b=-0.5),
        A("hard_sigmoid", alpha=0.2),
        A("hard_sigmoid", alpha=0, beta=0.25),
        A("leaky_relu", slope=-2),
    ],
    ids=str,
)
def test_parameters_are_applied_after_the_bias(activation):
    Case(activation=activation).verify("cpu")


def test_other_frameworks_names():
    assert [A(name).name for name in ("swish", "Hardswish", "gelu_erf")] == ["silu", "hard_swish", "gelu"]
