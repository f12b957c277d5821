"""Bad arguments to the gradients and to transposed convolution: each error uses the caller's names."""

import re

import numpy as np
import pytest

import depthwise as dw

X, W, GRAD = (np.ones(shape, np.float32) for shape in ((2, 8, 9, 4), (3, 3, 4), (2, 6, 7, 4)))
VALUE, TYPE = dw.ArgumentError, dw.ArgumentTypeError


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"grad": None}, TYPE, "grad is None; give an array"),
        ({"grad": GRAD.astype(np.int32)}, TYPE, "grad "),
        ({"grad": GRAD[:, 1:]}, VALUE, "grad has shape (2, 5, 7, 4), but the convolution's result has (2, 6, 7, 4)"),
        ({"stride": 2}, VALUE, "give the shapes, stride, padding, dilation and layout of the forward call"),
        ({"w": W.astype(np.float64)}, TYPE, "w has type float64 and grad has float32"),
        ({"w": np.ones((3, 3, 5), np.float32)}, VALUE, "input_shape is (2, 8, 9, 4)"),
        ({"input_shape": X}, TYPE, "input_shape is of type ndarray; give a tuple"),
        ({"input_shape": iter(X.shape)}, TYPE, "input_shape is of type tuple_iterator"),
        ({"input_shape": (8, 9)}, VALUE, "input_shape is (8, 9); layout 'NHWC' takes 4 axes"),
        ({"input_shape": (2, 8.0, 9, 4)}, TYPE, "input_shape is (2, 8.0, 9, 4); its sizes must be integers"),
        ({"input_shape": (-1, 8, 9, 4)}, VALUE, "input_shape is (-1, 8, 9, 4); its sizes must not be negative"),
        ({"input_shape": (2, 0, 9, 4)}, VALUE, "input_shape is (2, 0, 9, 4); only its batch may be empty"),
        ({"input_shape": (2, 2, 9, 4)}, VALUE, "but the input's height is 2"),
        ({"out": np.empty_like(GRAD)}, VALUE, "out has shape (2, 6, 7, 4); the result's is (2, 8, 9, 4)"),
        ({"out": np.empty(X.shape)}, TYPE, "it must have grad's, float32"),
        ({"grad": X, "out": X, "padding": 1}, VALUE, "out overlaps grad"),
        ({"layout": "x"}, VALUE, "layout is 'x'"),
    ],
)
def test_input_gradient(changes, error, message):
    with pytest.raises(error, match=re.escape(message)) as caught:
        dw.conv2d_input_gradient(**{"grad": GRAD, "w": W, "input_shape": X.shape} | changes)
    assert not re.search(r"(^| )x\b", str(caught.value))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"grad": "ones"}, TYPE, "grad is 'ones'; give an array"),
        ({"grad": GRAD[0]}, VALUE, "grad has shape (6, 7, 4), but the convolution's result has (2, 6, 7, 4)"),
        ({"grad": GRAD.astype(np.float16)}, TYPE, "grad has type float16 and x has float32"),
        ({"weight_shape": W}, TYPE, "weight_shape is of type ndarray; give a tuple"),
        ({"weight_shape": 3}, TYPE, "weight_shape is of type int; give a tuple"),
        ({"weight_shape": (3, 3)}, VALUE, "weight_shape is (3, 3); it must be non-empty, with the axes HWC"),
        ({"weight_shape": (3, 3, 5)}, VALUE, "weight_shape is (3, 3, 5): weights have 5 channels"),
        ({"weight_shape": (9, 3, 4)}, VALUE, "weight_shape has 9 taps along the height"),
        ({"bias": np.ones(4)}, TYPE, "bias is of type ndarray; give True"),
        ({"bias": 0}, TYPE, "bias is of type int; give True"),
        ({"dtype": "float16"}, TYPE, "dtype is float16 and x has float32; ask for float32"),
        ({"dtype": "int8"}, TYPE, "dtype "),
        ({"stride": 1.0}, TYPE, "stride is 1.0"),
    ],
)
def test_weight_gradient(changes, error, message):
    good = {"x": X, "grad": GRAD, "weight_shape": W.shape}
    dw.conv2d_weight_gradient(**good)  # so that there is a call to replay by mistake
    with pytest.raises(error, match=re.escape(message)):
        dw.conv2d_weight_gradient(**good | changes)


def test_arrays_on_different_devices(simulated):
    grad = dw.to_device(GRAD, simulated)
    with pytest.raises(VALUE, match=f"the call runs on cpu, but grad is on {simulated}"):
        dw.conv2d_weight_gradient(X, grad, W.shape)
    with pytest.raises(VALUE, match=f"device is 'cpu', but grad is on {simulated}"):
        dw.conv2d_input_gradient(grad, W, X.shape, device="cpu")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"output_padding": -1}, VALUE, "output_padding is -1"),
        ({"output_padding": (1, 1, 1)}, VALUE, "output_padding is (1, 1, 1); give an int or (h, w)"),
        ({"groups": 3}, VALUE, "groups is 3; it must divide x's 4 channels"),
        ({"groups": 0}, VALUE, "groups is 0"),
        ({"groups": 2.0}, TYPE, "groups is 2.0; give an int"),
        ({"groups": 2, "w": np.ones((3, 3, 8), np.float32)}, VALUE, "one filter for each of x's 4 channels"),
        ({"groups": 2, "bias": np.ones(4, np.float32)}, VALUE, "bias has shape (4,); it must be (2,)"),
        ({"padding": 5}, VALUE, "padding cuts (5, 5) from a result whose height is 10"),
    ],
)
def test_transposed(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        dw.conv_transpose2d(**{"x": X, "w": W} | changes)


def test_transposed_layer_is_not_causal():
    with pytest.raises(VALUE, match="padding is 'causal', which a transposed layer lacks"):
        dw.conv_transpose1d(X[0], W[0], padding="causal")
