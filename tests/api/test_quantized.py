"""8-bit arithmetic at its edges, and the interface around it."""

import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
import trials
from cases import LAYOUTS, UNPADDED, on_host
from quantized_cases import REGIMES, QuantizedCase
from sampling import on_devices

import depthwise as dw
from depthwise import activation, dtypes, reference

VALUE, TYPE = dw.ArgumentError, dw.ArgumentTypeError
CASE = QuantizedCase()
X, W, BIAS = CASE.operands()
POINTWISE = QuantizedCase(taps=(1, 1), padding=UNPADDED)
EVERYWHERE = pytest.mark.parametrize(
    "device",
    ["cpu", *(pytest.param(each, marks=pytest.mark.full) for each in ("opencl", "gles")), "cuda", "simulated"],
    indirect=True,
)

_KINDS = itertools.product(REGIMES, dtypes.QUANTIZED, dtypes.QUANTIZED, ("tflite", "onnx"), LAYOUTS)
KINDS = {
    "-".join(kind): QuantizedCase(
        channels=20, regime=kind[0], dtype=kind[1], weight_dtype=kind[2], rounding=kind[3], layout=kind[4], variant=turn
    )
    for turn, kind in enumerate(_KINDS)
}


@on_devices("case", KINDS, cpu=32, opencl=2, gles=4, cuda=32, simulated=6)
def test_every_regime_type_and_rounding(device, case):
    case.verify(device)


def test_the_regimes_meet_every_method_of_scaling():
    scalings = [trials.layer_of(case, "quantized").problem.scaling for case in KINDS.values()]
    expected = {("float", False), *itertools.product(("narrow", "wide"), (False, True))}
    assert {(each.method, each.has_large_ratio) for each in scalings} == expected


def test_dead_channels_leave_the_others_the_cheaper_method():
    assert trials.layer_of(replace(CASE, regime="dead_channels"), "quantized").problem.scaling.method == "narrow"


def _scaled(device, sums, quant):
    """The outputs for these sums, each made by one channel's bias and one product."""
    sums = np.array(sums, np.int64)
    products = np.where(sums < 0, -1, 1)
    x, w = products.astype(np.int8).reshape(1, 1, 1, -1), np.ones((1, 1, sums.size), np.int8)
    y = dw.conv2d(x, w, (sums - products).astype(np.int32), quant=quant, device=device, weight_layout="HWC")
    return y.ravel().tolist()


@EVERYWHERE
@pytest.mark.parametrize(
    ("rounding", "ratio", "expected"),
    [
        # At a half, TFLite has only its first rounding, in which ties go up.
        ("tflite", 0.5, [-5, -3, -2, -1, 0, 1, 2, 3, 3, 5]),
        # At a quarter, 1 and 5 are rounded up twice, and the second rounding's ties go away from zero.
        ("tflite", 0.25, [-3, -2, -1, -1, 0, 1, 1, 2, 2, 3]),
        ("onnx", 0.5, [-5, -3, -2, -2, 0, 0, 2, 2, 3, 5]),
        ("onnx", 0.25, [-2, -2, -1, -1, 0, 0, 1, 1, 2, 2]),
    ],
)
def test_ties_with_known_answers(device, rounding, ratio, expected):
    quant = dw.Quant((1, 0), (ratio, 0), (1, 0), rounding)
    assert _scaled(device, [-10, -6, -5, -3, -1, 1, 3, 5, 6, 10], quant) == expected


@EVERYWHERE
@pytest.mark.parametrize("rounding", ["tflite", "onnx"])
def test_sums_at_the_limits_of_int32_with_any_ratio(device, rounding):
    ratios, sums = [1e-30, 2**-31, 2**-25, 0.75, 100, 1e30], [-(2**31), -1, 0, 1, 2**31 - 1]
    expected = [
        [0, 0, 0, 0, 0],
        [-1, 0, 0, 0, 1],
        [-64, 0, 0, 0, 64],
        [-128, -1, 0, 1, 127],
        [-128, -100, 0, 100, 127],
        [-128, -128, 0, 127, 127],
    ]
    quant = dw.Quant((1, 0), (np.repeat(ratios, len(sums)), 0), (1, 0), rounding)
    assert _scaled(device, sums * len(ratios), quant) == np.ravel(expected).tolist()


@on_devices("seed", {seed: seed for seed in range(12)}, cpu=4, opencl=1, gles=1, cuda=4, simulated=1)
def test_multipliers_and_shifts_of_any_size(device, seed):
    rng = np.random.default_rng(seed)
    case = QuantizedCase(channels=40, regime=("usual", "large_ratios", "tiny_ratios")[seed % 3], variant=seed)
    multipliers = rng.integers(0, 2**31, 40) >> rng.choice([0, 0, 0, 5, 20, 31], 40)
    shifts = rng.integers(*((-12, 0), (-4, 40), (-40, -15))[seed % 3], 40)
    zeros = (case.quant.input[1], case.quant.weights[1][0], case.quant.output[1])
    quant = dw.Quant(*zeros, multipliers=multipliers, shifts=shifts, bounds=(-120, 99))
    x, w, bias = case.operands()
    case.check(case.convolve(x, w, bias, quant=quant, device=device), case.expected(x, w, bias, quant))


def _with_parameters(name):
    given = {"bounded_relu": {"upper": 1.3}, "clamp": {"lower": -1, "upper": 2.5}, "linear": {"a": -0.5, "b": 1}}
    return dw.Activation(name, **given.get(name, {}))


ACTIVATIONS = {
    f"{name}-{dtype}": (_with_parameters(name), dtype) for name in activation.PARAMETERS for dtype in dtypes.QUANTIZED
}


@on_devices("entry", ACTIVATIONS, cpu=38, opencl=2, gles=2, cuda=12, simulated=3)
def test_activation_of_every_stored_value(device, entry):
    chosen, dtype = entry
    case, least = replace(POINTWISE, activation=chosen, dtype=dtype), dtypes.limits(dtype)[0]
    x, w = np.arange(least, least + 256).astype(dtype).reshape(1, 4, 8, 8), np.ones((1, 1, 8), np.int8)
    source = (0.06, least + 120)
    for quant in (
        dw.Quant(source, (1, 0), source),
        dw.Quant(source, (1, 0), (0.02, least + 60), pre_activation=source, bounds=(least + 3, least + 240)),
    ):
        case.check(case.convolve(x, w, quant=quant, device=device), case.expected(x, w, None, quant), quant)


def test_activations_with_known_answers():
    x, w = np.int8([-128, -4, 0, 4, 127]).reshape(1, 5, 1), np.ones((1, 1), np.int8)
    same = dw.Quant((0.25, 0), (1, 0), (0.25, 0))
    assert dw.conv1d(x, w, quant=same, activation="relu6").ravel().tolist() == [0, 0, 0, 4, 24]
    finer = dw.Quant((0.25, 0), (1, 0), (1 / 256, -128), pre_activation=(0.25, 0))
    assert dw.conv1d(x, w, quant=finer, activation="sigmoid").ravel().tolist() == [-128, -59, 0, 59, 127]


@pytest.mark.parametrize("rounding", ["tflite", "onnx"])
@pytest.mark.parametrize(
    ("chosen", "output"),
    [
        ("sigmoid", (1 / 256, -128)),
        ("tanh", (1 / 128, 0)),
        ("hard_swish", (6.375 / 255, -113)),
        ("silu", (6.3 / 255, -117)),
        ("abs", (8 / 255, -128)),
        (dw.Activation("leaky_relu", slope=0.01), (1 / 32, -100)),
    ],
    ids=str,
)
def test_an_activations_inputs_are_not_clipped_to_its_results_range(device, chosen, output, rounding):
    x, w = np.arange(-128, 128).astype(np.int8).reshape(1, 256, 1), np.ones((1, 1), np.int8)
    y = dw.conv1d(x, w, activation=chosen, quant=dw.Quant((1 / 16, 0), (1, 0), output, rounding), device=device)
    exact = np.clip(reference.activate(x / 16, chosen) / output[0] + output[1], -128, 127)
    assert np.abs(y - exact).max() <= 1.5


def test_an_activations_inputs_are_not_clipped_where_sums_fill_32_bits():
    x, w, bias = np.int8([-128, 0, 127]).reshape(1, 3, 1), np.full((1, 1), 127, np.int8), np.int32([-(2**30)])
    quant = dw.Quant((2**-14, 0), (2**-14, 0), (1 / 256, -128))
    assert dw.conv1d(x, w, bias, activation="sigmoid", quant=quant).ravel().tolist() == [-123] * 3


@pytest.mark.parametrize("regime", REGIMES)
def test_a_table_wider_than_8_bits_in_every_regime(regime):
    case = replace(CASE, regime=regime, activation="sigmoid")
    (scale, zero), own = case.quant.input, case.quant
    quant = dw.Quant((scale / own.output[0] / 256, zero), own.weights, (1 / 256, -128), own.rounding)
    x, w, bias = case.operands()
    case.check(case.convolve(x, w, bias, quant=quant), case.expected(x, w, bias, quant))


def test_an_activation_that_no_table_can_hold_asks_for_its_inputs_scale():
    x, w = np.zeros((1, 3, 1), np.int8), np.full((1, 1), 127, np.int8)
    with pytest.raises(dw.Error, match="pre_activation"):
        dw.conv1d(x, w, activation=dw.Activation("leaky_relu", slope=1e-3), quant=dw.Quant((1, 0), (4, 0), (1, 0)))


def test_weights_may_have_a_zero_point_for_each_channel(device):
    quant = dw.Quant(CASE.quant.input, (CASE.quant.weights[0], np.arange(-128, 128, 32)), CASE.quant.output)
    CASE.check(CASE.convolve(X, W, BIAS, quant=quant, device=device), CASE.expected(X, W, BIAS, quant))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_place(device, layout):
    case = replace(POINTWISE, layout=layout)
    x, w, bias = case.operands()
    resident = dw.to_device(x, device)
    assert case.convolve(resident, w, bias, out=resident) is resident
    case.check(resident, case.expected(x, w, bias))


def test_strided_views_and_other_batches():
    plan = CASE.plan(X, W, BIAS)
    for x in (X[:, ::-1], X[..., ::-1], X[:1], np.concatenate([X, X, X])):
        CASE.check(plan(x), CASE.expected(x, W, BIAS))
    assert plan(X[:0]).shape == (0, *X.shape[1:])


def test_function_reads_the_weights_as_they_are_and_a_plan_keeps_its_own(device):
    w, bias = W.copy(), BIAS.copy()
    plan = CASE.plan(X, w, bias, device=device)
    for changed in (w, bias, w):
        changed[...] = changed[::-1].copy()
        CASE.check(CASE.convolve(X, w, bias, device=device), CASE.expected(X, w, bias))
    bias[0] += 5000
    resident = [dw.to_device(each, device) for each in (X, w, bias)]
    CASE.check(CASE.convolve(*resident), CASE.expected(X, w, bias))
    CASE.check(plan(X), CASE.expected(X, W, BIAS))


def test_with_multipliers_a_list_is_the_zero_points_of_the_weights():
    quant = dw.Quant(0, [1, 2, 3], 0, multipliers=2**30, shifts=1)
    y = dw.conv2d(np.ones((1, 1, 1, 3), np.int8), np.full((1, 1, 3), 10, np.int8), quant=quant)
    assert y.ravel().tolist() == [9, 8, 7]


def test_with_multipliers_two_zero_points_are_not_taken_for_a_scale_and_one():
    with pytest.raises(VALUE, match="or two zero points"):
        dw.Quant(0, [1, 2], 0, multipliers=2**30, shifts=1)
    assert dw.Quant(0, (None, [1, 2]), 0, multipliers=2**30, shifts=1).weights == (None, (1, 2))
    assert dw.Quant(0, (1, 2), 0, multipliers=2**30, shifts=1).weights == ((1.0,), (2,))


def test_a_field_of_a_quant_can_be_replaced():
    parts = (0.5, 1), ([0.25, 0.125], 0), (2.0, -3)
    changed, expected = replace(dw.Quant(*parts), rounding="onnx"), dw.Quant(*parts, "onnx")
    assert changed == expected
    assert hash(changed) == hash(expected)


def test_quants_that_differ_only_in_a_scale_are_told_apart():
    for scale in (0.05, 0.1):
        quant = dw.Quant(CASE.quant.input, CASE.quant.weights, (scale, 0))
        CASE.check(CASE.convolve(X, W, BIAS, quant=quant), CASE.expected(X, W, BIAS, quant))
        assert {pickle.loads(pickle.dumps(quant))} == {quant}


@pytest.mark.parametrize(("rounding", "expected"), [("tflite", [-3, -2, -1, 1, 2, 3]), ("onnx", [-2, -2, 0, 0, 2, 2])])
def test_quantize_rounds_ties(rounding, expected):
    assert dw.quantize(np.arange(-2.5, 3) / 4, 0.25, rounding=rounding).tolist() == expected


def test_quantize_saturates_and_takes_nan_for_zero():
    y = dw.quantize(np.float32([-np.inf, -1e30, np.nan, 3e38, np.inf]), 1e-3, 7, "uint8")
    np.testing.assert_array_equal(y, np.uint8([0, 0, 7, 255, 255]), strict=True)


@pytest.mark.parametrize("axis", [0, -1])
def test_quantize_undoes_dequantize_where_the_array_lives(device, axis):
    stored = np.arange(-128, 128).astype(np.int8).reshape(16, 16)
    scales, zeros = np.geomspace(1e-4, 9, 16, dtype=np.float32), np.arange(-8, 8)
    real = dw.dequantize(dw.to_device(stored, device), scales, zeros, axis=axis)
    expected = np.moveaxis((np.moveaxis(stored, axis, -1) - zeros) * scales, -1, axis).astype(np.float32)
    np.testing.assert_array_equal(on_host(real), expected, strict=True)
    again = dw.quantize(real, scales, zeros, axis=axis)
    assert isinstance(again, dw.DeviceArray) and again.device == real.device
    np.testing.assert_array_equal(on_host(again), stored, strict=True)


FIXED = {"multipliers": 2**30, "shifts": -5}
BAD_QUANTS = [
    *(({"input": (scale, 0)}, VALUE, "input scale is .*positive and finite") for scale in (0, -1, np.nan, np.inf)),
    ({"output": (1e-60, 0)}, VALUE, "output scale is 1e-60.*float32"),
    ({"weights": ([1, 1, 0, 1, 1, 1, 1, 1], 0)}, VALUE, "weights scale is 0 for channel 2"),
    ({"weights": ([1, 1, 1], 0)}, VALUE, "3 weight scales.*8 output channels"),
    ({"weights": (1, [0, 0])}, VALUE, "2 weight zero points"),
    ({"input": ([1, 1], 0)}, VALUE, "input has several scales"),
    ({"input": (1, 128)}, VALUE, "input zero point is 128, which int8 cannot hold"),
    ({"weights": (1, 200)}, VALUE, "weights zero point is 200"),
    ({"output": (1, -129)}, VALUE, "output zero point is -129"),
    ({"output": (1, 0.5)}, TYPE, "output zero point is 0.5"),
    ({"input": 0.5}, TYPE, r"input is 0.5; give the pair"),
    ({"rounding": "nearest"}, VALUE, "rounding is 'nearest'"),
    ({"multipliers": 5}, VALUE, "only one of multipliers and shifts"),
    (FIXED | {"rounding": "onnx"}, VALUE, "multipliers, which are for rounding='tflite'"),
    (FIXED | {"multipliers": -1}, VALUE, "multipliers is -1"),
    (FIXED | {"shifts": [1, 2]}, VALUE, "2 shifts"),
    ({"bounds": (5, 4)}, VALUE, "the lower first"),
    ({"bounds": (0, 255)}, VALUE, "bounds is 255"),
    ({"pre_activation": (1, 130)}, VALUE, "pre_activation zero point is 130"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), BAD_QUANTS)
def test_bad_quant(changes, kind, message):
    with pytest.raises(kind, match=message):
        CASE.convolve(X, W, BIAS, quant=dw.Quant(**dict.fromkeys(("input", "weights", "output"), (1, 0)) | changes))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"quant": None}, TYPE, "x has type int8; describe it with quant"),
        ({"x": X.astype(np.float32)}, TYPE, "x has type float32, and quant is for int8"),
        ({"w": W.astype(np.float32)}, TYPE, "w has type float32.*int8 or uint8"),
        ({"bias": BIAS.astype(np.float32)}, TYPE, "bias has type float32.*int32"),
        ({"bias": BIAS.astype(np.int64)}, TYPE, "bias has type int64.*int32"),
        ({"out": np.zeros(X.shape, np.uint8)}, TYPE, "out has type uint8"),
        ({"quant": dw.Quant(0, 0, 0, **FIXED), "activation": "relu6"}, VALUE, "needs quant's output scale"),
    ],
)
def test_bad_operand_writes_nothing(changes, kind, message):
    good = {"x": X, "w": W, "bias": BIAS, **CASE.options}
    dw.conv2d(**good)
    out = np.zeros_like(X)
    with pytest.raises(kind, match=message):
        dw.conv2d(**good | {"out": out} | changes)
    assert not out.any()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: dw.quantize(np.ones(3), 0), VALUE, "scale is 0"),
        (lambda: dw.quantize(np.ones(3), 1, -1, "uint8"), VALUE, "zero_point is -1"),
        (lambda: dw.quantize(np.ones(3), [1, 2]), VALUE, "scale has 2 values"),
        (lambda: dw.quantize(np.ones(3), 1, axis=1), VALUE, "axis is 1"),
        (lambda: dw.quantize(np.ones(3), 1, dtype="float16"), TYPE, "dtype is float16"),
        (lambda: dw.quantize(X, 1), TYPE, "x has type int8"),
        (lambda: dw.dequantize(np.ones(3), 1), TYPE, "x has type float64"),
    ],
)
def test_bad_conversion(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
