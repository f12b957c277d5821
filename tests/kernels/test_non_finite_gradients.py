"""A NaN or an infinity reaches exactly the weight gradients of the taps that read it, in every schedule."""

import random
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import trials
from cases import Case, on_host

import depthwise as dw
from depthwise import runtimes

JOB = "weight_gradient"
# Their sizes leave tiles hanging over the edges, and each has taps in the padding.
CASES = {
    "3x3": Case((7, 13), 12),
    "strided": Case((11, 9), 6, (5, 4), 3, 2, (2, 2), padding=((2, 1), (3, 2)), has_bias=False),
    "dilated": Case((13, 11), 12, batch=19, dilation=(2, 3), padding=((2, 2), (3, 3))),
    "large_filter": Case((10, 13), 12, (9, 11), padding=((4, 4), (5, 5))),
    "line": Case((1, 45), 12, (1, 5), padding=((0, 0), (3, 1))),
}


def spoil_corners(case, x, grad):
    """Give each channel one value that is not finite, in the first or the last corner of x or of the gradient."""
    places = product((np.nan, np.inf, -np.inf), (x, grad), (0, -1))
    for channel, (value, images, end) in zip(range(case.channels), places, strict=False):
        own = channel * (case.multiplier if images is grad else 1)
        (images if case.is_channels_last else np.moveaxis(images, 1, -1))[(end,) * (1 + case.rank) + (own,)] = value


def _trials(device, sampled):
    target = trials.TARGETS[device]
    for name, (label, case), is_last in product(trials.schedules(target, JOB), CASES.items(), (True, False)):
        layout = ("NLC" if is_last else "NCL") if label == "line" else ("NHWC" if is_last else "NCHW")
        case = replace(case, layout=layout, dtype="bfloat16" if name == "banded" else "float32")
        if trials.offered(trials.layer_of(case, JOB).problem, target, name):
            is_sampled = label in sampled or (name == "lines" and device == "simulated")
            marks = () if is_sampled else pytest.mark.full
            yield pytest.param(device, name, case, id=f"{device}-{name}-{label}-{layout}", marks=marks)


@pytest.mark.parametrize(
    ("device", "name", "case"),
    [
        *_trials("cpu", ["3x3", "strided"]),
        *_trials("opencl", []),
        *_trials("gles", ["3x3"]),
        *_trials("cuda", CASES),
        *_trials("simulated", ["strided"]),
    ],
    indirect=["device"],
)
def test_only_the_taps_that_read_it(device, name, case):
    trials.skip_without_tensor_cores(runtimes.get(device).target, name, JOB)
    x, w, _ = case.operands()
    grad = case.normal(trials.layer_of(case).out_shape)
    spoil_corners(case, x, grad)
    expected = case.expected_weight_gradients(x, grad)
    assert np.isfinite(expected[0]).any(axis=tuple(range(case.rank))).all(), "every channel should keep some taps"
    with trials.forced(name, random.Random(repr(case)).choice) as taken:
        results = case.weight_gradient(dw.to_device(x, device), dw.to_device(grad, device), w.shape, bias=case.has_bias)
    case.check_weight_gradients(
        [on_host(each) for each in (results if case.has_bias else [results])], expected, grad, taken
    )
