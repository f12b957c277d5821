"""`out=x` works for an elementwise layer. Any other overlap is refused before anything is written."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from cases import UNPADDED, Case

import depthwise as dw

ALL_LAYOUTS = ["NHWC", "NCHW", "NLC", "NCL"]
POINTWISE = Case(taps=(1, 1), padding=UNPADDED, activation="relu6")


@pytest.fixture(params=["first_call", "repeated_call"])
def refuse(request):
    """Asserts a refusal; a repeated call has first succeeded on separate arrays that look the same."""

    def twin(array):
        storage = np.zeros(2**18, np.uint8)
        start = (array.ctypes.data - storage.ctypes.data) % 64
        return np.ndarray(array.shape, array.dtype, storage, start, array.strides)

    def check(call, x, out, match):
        if request.param == "repeated_call":
            call(twin(x), twin(out))
        before = out.copy()
        with pytest.raises(dw.ArgumentError, match=match):
            call(x, out)
        np.testing.assert_array_equal(out, before)

    return check


def _callers(case, x, w, bias):
    return [lambda x, out: case.convolve(x, w, bias, out=out), case.plan(x, w, bias)]


@pytest.mark.parametrize("layout", ALL_LAYOUTS[:2])
def test_in_place(device, layout):
    case = replace(POINTWISE, layout=layout)
    x, w, bias = case.operands()
    for call in (case.plan(x, w, bias, device=device), lambda x, out: case.convolve(x, w, bias, out=out)):
        for given in (x.copy(), x.copy(), np.asfortranarray(x), dw.to_device(x, device)):
            assert call(given, out=given) is given
            case.check(given, case.expected(x, w, bias))


@pytest.mark.parametrize(
    "case",
    [replace(POINTWISE, size=(128, 8192 if "L" in layout else 64), layout=layout) for layout in ALL_LAYOUTS],
    ids=ALL_LAYOUTS,
)
def test_in_place_needs_no_buffer(case, no_copies):
    x, w, bias = case.operands()
    expected = case.expected(x, w, bias)
    case.convolve(x, w, bias)
    tracemalloc.start()
    case.convolve(x, w, bias, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    case.check(x, expected)


@pytest.mark.parametrize("layout", ALL_LAYOUTS)
def test_out_is_x_with_a_larger_filter(refuse, layout):
    case = Case(layout=layout)
    x, w, bias = case.operands()
    for call in _callers(case, x, w, bias):
        refuse(call, x, x, "out overlaps x")


def test_out_is_x_with_a_larger_filter_on_a_device(device):
    case = Case()
    x, w, bias = case.operands()
    given = dw.to_device(x, device)
    with pytest.raises(dw.ArgumentError, match="out overlaps x"):
        case.convolve(given, w, bias, out=given)
    np.testing.assert_array_equal(given.numpy(), x)


@pytest.mark.parametrize("shift", [-1439, -16, 1, 16, 1439])
def test_out_is_x_shifted(refuse, shift):
    x, w, bias = POINTWISE.operands()
    flat = np.ones(3 * x.size, x.dtype)
    source, out = (flat[x.size + start :][: x.size].reshape(x.shape) for start in (0, shift))
    for call in _callers(POINTWISE, x, w, bias):
        refuse(call, source, out, "out overlaps x")


@pytest.mark.parametrize(("padding", "stride", "lengths"), [((0, 3), 1, (7, 10)), ((0, 0), 2, (10, 5))])
def test_out_starts_at_x_but_has_another_length(refuse, padding, stride, lengths):
    case = replace(POINTWISE, layout="NLC", padding=((0, 0), padding), stride=(1, stride))
    whole, w, bias = case.operands()
    x, out = (whole[:, :length] for length in lengths)
    for call in _callers(case, x, w, bias):
        refuse(call, x, out, "out overlaps x")


def test_out_is_x_transposed(refuse):
    case = replace(POINTWISE, size=(9, 9))
    x, w, bias = case.operands()
    for call in _callers(case, x, w, bias):
        refuse(call, x, x.transpose(0, 2, 1, 3), "out overlaps x")


@pytest.mark.parametrize("name", ["w", "bias"])
def test_out_holds_the_weights_or_the_bias(refuse, name):
    case = Case()
    x, w, bias = case.operands()
    out, operands = np.ones_like(x), {"w": w, "bias": bias}
    operands[name] = out.ravel()[-operands[name].size :].reshape(operands[name].shape)
    refuse(lambda x, out: case.convolve(x, **operands, out=out), x, out, f"out overlaps {name}")


def test_out_overlaps_itself():
    case = Case()
    x, w, bias = case.operands()
    out = np.lib.stride_tricks.as_strided(np.zeros_like(x), strides=(0, *x.strides[1:]))
    with pytest.raises(dw.ArgumentError, match="its elements overlap"):
        case.convolve(x, w, bias, out=out)
    assert not out.any()


@pytest.mark.parametrize(("layout", "axis"), [("NHWC", 3), ("NCHW", 1)])
def test_two_channel_slices_of_one_array_are_apart(layout, axis, no_copies):
    case = Case(layout=layout)
    x, w, bias = case.operands()
    for _ in range(2):
        source, out = np.split(np.concatenate([x, case.blank(x.shape)], axis), 2, axis)
        case.check(case.convolve(source, w, bias, out=out), case.expected(x, w, bias))
        np.testing.assert_array_equal(source, x)
