"""Each way to spell the geometry and the weights."""

from dataclasses import replace

import numpy as np
import pytest
from cases import UNPADDED, Case, same_padding

import depthwise as dw


@pytest.mark.parametrize(
    ("case", "spelling"),
    [
        (Case(), {"padding": 1, "stride": 1, "dilation": 1}),
        (Case(), {"padding": "SAME", "layout": "nhwc"}),
        (Case(), {"padding": np.array([[1, 1], [1, 1]]), "stride": np.int64(1), "dilation": [1, 1]}),
        (Case(padding=UNPADDED), {"padding": "valid"}),
        (Case(padding=((2, 2), (0, 0))), {"padding": (2, 0)}),
        (Case(padding=((2, 2), (0, 3))), {"padding": (2, (0, 3))}),
        (Case(stride=(2, 2), padding=((1, 1), (0, 1))), {"padding": "same", "stride": 2}),
        (Case(stride=(2, 2), padding=((1, 1), (0, 1))), {"padding": "same", "ceil_mode": True}),
        (Case(taps=(2, 4), dilation=(3, 3), padding=((1, 2), (4, 5))), {"padding": "same", "dilation": 3}),
        (Case(layout="NLC", dilation=(1, 2), padding=((0, 0), (4, 0))), {"padding": "causal"}),
        (Case(layout="NCL", padding=((0, 0), (2, 0))), {"padding": "causal", "stride": (1,)}),
        (Case(layout="NCL"), {"padding": 1}),
    ],
)
def test_spelling_of_the_geometry(case, spelling):
    case.verify("cpu", **spelling)


@pytest.mark.parametrize("layout", ["NLC", "NCL"])
def test_same_padding_follows_the_length_of_each_call(layout):
    case = Case(taps=(1, 4), stride=(1, 3), layout=layout)
    _, w, bias = case.operands()
    plan = case.plan(case.shape, w, bias, padding="same")
    for length in range(1, 8):
        sized = replace(case, size=(1, length), padding=same_padding((1, length), case.taps, case.stride, (1, 1)))
        x = sized.operands()[0]
        sized.check(plan(x), sized.expected(x, w, bias))


def test_defaults_and_the_order_of_output_channels():
    x, w = np.float32([[[[1, 10]]]]), np.float32([[[1, 2, 3, 4]]])
    assert dw.conv2d(x, w).tolist() == [[[[1, 2, 30, 40]]]]
    assert dw.conv1d(x[0], w[0]).tolist() == [[[1, 2, 30, 40]]]


# From (KH, KW, C·M) or (K, C·M), with M = 2.
FORMS = {
    "HWC": lambda w: w,
    "1HWC": lambda w: w[None],
    "HWCM": lambda w: w.reshape(*w.shape[:-1], -1, 2),
    "HW1C": lambda w: w[..., None, :],
    "CHW": lambda w: np.moveaxis(w, -1, 0),
    "C1HW": lambda w: np.moveaxis(w, -1, 0)[:, None],
    "CHW1": lambda w: np.moveaxis(w, -1, 0)[..., None],
}
ALIASES = {"tflite": "1HWC", "keras": "HWCM", "pytorch": "C1HW", "onnx": "C1HW", "oihw": "C1HW", "hwio": "HW1C"}


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "NLC", "NCL"])
@pytest.mark.parametrize("name", [*FORMS, *ALIASES])
def test_weight_form(name, layout):
    case = Case(channels=5, multiplier=2, taps=(2, 3), layout=layout, has_bias=False)
    x, w, _ = case.operands()
    given = np.ascontiguousarray(FORMS[ALIASES.get(name, name)](w))
    is_usual = name in (("HWC", "1HWC", "HWCM") if case.is_channels_last else ("C1HW", "CHW"))
    for weight_layout in (name, None) if is_usual else (name,):
        case.check(case.convolve(x, given, weight_layout=weight_layout), case.expected(x, w))
        case.check(case.plan(x, given, weight_layout=weight_layout)(x), case.expected(x, w))


def test_two_readings_that_differ_need_a_name():
    x, w = np.ones((1, 6, 6, 3), np.float32), np.ones((1, 3, 3, 3), np.float32)
    with pytest.raises(dw.ArgumentError, match=r"'1HWC'.*'HWCM'.*weight_layout"):
        dw.conv2d(x, w)
    assert dw.conv2d(x, w, weight_layout="tflite").shape == (1, 4, 4, 3)
    assert dw.conv2d(x, w, weight_layout="keras").shape == (1, 6, 4, 9)


def test_the_bias_can_settle_which_reading_is_meant():
    x, w = np.ones((1, 6, 6, 3), np.float32), np.ones((1, 3, 3, 3), np.float32)
    assert [dw.conv2d(x, w, np.ones(count, np.float32)).shape[-1] for count in (3, 9)] == [3, 9]


def test_two_readings_that_agree_need_no_name():
    assert dw.conv2d(np.ones((1, 1, 1, 1)), np.arange(3.0).reshape(1, 1, 1, 3)).ravel().tolist() == [0, 1, 2]
