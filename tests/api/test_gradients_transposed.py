"""Transposed convolution, against the reference and PyTorch."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import trials
from cases import Case, same_padding
from sampling import on_devices

import depthwise as dw
from depthwise import runtimes


@on_devices("seed", {seed: seed for seed in range(60)}, cpu=10, opencl=1, gles=1, cuda=20, simulated=5)
def test_random_layer_into_out(device, seed):
    case = trials.random_case(random.Random(f"transposed {seed}"))
    if case.dtype not in runtimes.get(device).device.dtypes:
        case = replace(case, dtype="float32")
    x, (_, w, bias) = case.normal(trials.source_shape(case, "transposed")), case.operands()
    expected = case.expected_transposed(x, w, bias)
    out = dw.to_device(case.blank(expected.shape), device)
    assert case.transpose(dw.to_device(x, device), w, bias, out=out) is out
    case.check(out, expected)


@pytest.mark.parametrize("device", ["cpu", "cuda", "simulated"], indirect=True)
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups", "geometry"),
    [
        ((2, 4, 5, 6), (4, 1, 4, 4), 4, {"stride": 2, "padding": 1}),
        ((2, 4, 5, 6), (4, 3, 3, 2), 4, {"stride": (2, 3), "output_padding": (1, 2), "dilation": (2, 1)}),
        ((2, 6, 5, 6), (6, 1, 3, 3), 2, {"stride": 2, "padding": (4, 0), "output_padding": 1}),
        ((4, 5, 6), (4, 1, 3, 3), 4, {"dilation": 3, "output_padding": 2}),
        ((2, 3, 17), (3, 2, 5), 3, {"stride": 3, "padding": 2, "output_padding": 2}),
        ((2, 4, 9), (4, 1, 2), 1, {"stride": 2}),
    ],
)
def test_pytorchs_arguments_give_pytorchs_result(device, x_shape, w_shape, groups, geometry):
    normal = np.random.default_rng(0).standard_normal
    operands = normal(x_shape), normal(w_shape), normal(w_shape[1] * groups)
    name, layout = ("conv_transpose2d", "NCHW") if len(w_shape) == 4 else ("conv_transpose1d", "NCL")
    expected = getattr(torch.nn.functional, name)(*map(torch.tensor, operands), groups=groups, **geometry)
    result = getattr(dw, name)(*operands, groups=groups, layout=layout, device=device, **geometry)
    np.testing.assert_allclose(result, expected.numpy(), rtol=0, atol=1e-12)


@pytest.mark.parametrize(("taps", "stride"), [((4, 3), (2, 2)), ((2, 5), (3, 1))])
def test_same_padding_multiplies_the_size_by_the_stride(taps, stride):
    size = (5 * stride[0], 6 * stride[1])
    case = Case(size, taps=taps, stride=stride, padding=same_padding(size, taps, stride, (1, 1)), activation="relu")
    x, (_, w, bias) = case.normal((2, 5, 6, 8)), case.operands()
    case.check(case.transpose(x, w, bias, padding="same", output_padding=0), case.expected_transposed(x, w, bias))


def test_empty_batch():
    assert dw.conv_transpose2d(np.ones((0, 4, 5, 2)), np.ones((3, 3, 2)), stride=2).shape == (0, 9, 11, 2)
