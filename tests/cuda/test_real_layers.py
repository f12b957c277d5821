"""Networks' layers with enough images to fill a GPU, where a race would show as runs that differ."""

from dataclasses import replace

import pytest
import trials
from cases import LAYOUTS, Case

import depthwise as dw


def _square(size, channels, taps, stride=1):
    pads = (taps // 2, taps // 2)
    return Case((size, size), channels, (taps, taps), batch=17, stride=(stride, stride), padding=(pads, pads))


LAYERS = {
    "112_3x3_stride_2": _square(112, 32, 3, stride=2),
    "7_3x3": _square(7, 960, 3),
    "14_5x5": _square(14, 480, 5),
    "56_7x7": _square(56, 96, 7),
    "56_31x31": _square(56, 32, 31),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LAYERS)
def test_right_and_repeatable(cuda, name, layout, dtype):
    case = replace(LAYERS[name], layout=layout, dtype=dtype)
    x, w, bias = case.operands()
    plan, given = case.plan(x, w, bias, device=cuda), dw.to_device(x, cuda)
    results = [plan(given, out=dw.to_device(case.blank(plan.output_shape), cuda)).numpy() for _ in range(5)]
    assert len({y.tobytes() for y in results}) == 1, plan.schedule
    images = [0, 7, 16]
    case.check(results[0][images], case.expected(x[images], w, bias), plan.schedule)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_are_right_and_repeatable(cuda, name, layout, dtype):
    case = replace(LAYERS[name], layout=layout, dtype=dtype, weight_dtype="float32")
    (x, w, _), grad = case.operands(), case.normal(trials.layer_of(case).out_shape)
    given_x, given_grad = dw.to_device(x, cuda), dw.to_device(grad, cuda)
    runs = [
        (case.input_gradient(given_grad, w, x.shape), *case.weight_gradient(given_x, given_grad, w.shape, bias=True))
        for _ in range(5)
    ]
    assert len({b"".join(each.numpy().tobytes() for each in run) for run in runs}) == 1
    images = [0, 16]
    case.check_input_gradient(runs[0][0].numpy()[images], case.expected_input_gradient(grad[images], w))
    case.check_weight_gradients(runs[0][1:], case.expected_weight_gradients(x, grad), grad)
