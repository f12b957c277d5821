"""The 3-D functions, on layers in which no setting is the same on two axes."""

from dataclasses import replace

import numpy as np
import pytest
from cases import Case

import depthwise as dw
from depthwise import reference, runtimes
from depthwise.engine import compile

LAYOUTS = pytest.mark.parametrize("layout", ["NDHWC", "NCDHW"])
UNEVEN = Case(
    (7, 6, 11),
    3,
    (3, 2, 4),
    multiplier=2,
    stride=(2, 1, 3),
    dilation=(1, 3, 2),
    padding=((2, 0), (1, 3), (0, 4)),
    layout="NDHWC",
)
CUBE = Case((4, 5, 6), 4, (3, 3, 3), stride=(1, 1, 1), dilation=(1, 1, 1), padding=((1, 1),) * 3, layout="NDHWC")


def test_the_reference_is_a_sum_over_windows():
    x, w, bias = replace(UNEVEN, dtype="float64").operands()
    padded, y = np.pad(x, [(0, 0), *UNEVEN.padding, (0, 0)]).repeat(2, -1), UNEVEN.expected(x, w, bias)
    assert y.shape == (2, 4, 7, 3, 6)
    for oz, oy, ox in np.ndindex(*y.shape[1:4]):
        window = padded[:, 2 * oz : 2 * oz + 3, oy : oy + 4 : 3, 3 * ox : 3 * ox + 7 : 2]
        np.testing.assert_allclose(y[:, oz, oy, ox], (window * w).sum((1, 2, 3)) + bias)
    grad = UNEVEN.normal(y.shape).astype(float)
    energy = np.vdot(y - bias, grad)
    assert np.vdot(UNEVEN.expected_input_gradient(grad, w), x) == pytest.approx(energy)
    assert np.vdot(UNEVEN.expected_weight_gradients(x, grad)[0], w) == pytest.approx(energy)


@LAYOUTS
@pytest.mark.parametrize(
    "device", ["cpu", "cuda", "gles", pytest.param("opencl", marks=pytest.mark.full)], indirect=True
)
def test_a_layer_and_its_gradients(device, layout):
    case = replace(UNEVEN, layout=layout, activation="relu", ceil_mode=True)
    x, w, _ = case.operands()
    case.verify(device)
    grad = case.normal(case.expected(x, w).shape)
    case.check_input_gradient(
        case.input_gradient(grad, w, x.shape, device=device), case.expected_input_gradient(grad, w)
    )
    sums = case.weight_gradient(x, grad, w.shape, bias=True, device=device)
    case.check_weight_gradients(sums, case.expected_weight_gradients(x, grad), grad)


@LAYOUTS
def test_a_transposed_layer(layout):
    case = replace(UNEVEN, layout=layout)
    _, w, bias = case.operands()
    x = case.normal(replace(case, multiplier=1).expected(case.operands()[0], w[..., :3]).shape)
    case.check(case.transpose(x, w, bias), case.expected_transposed(x, w, bias))


@LAYOUTS
def test_a_plan_takes_any_batch_and_no_other_depth(layout):
    case = replace(CUBE, layout=layout)
    x, w, bias = case.operands()
    plan, expected = case.plan(x.shape, w, bias), case.expected(x, w, bias)
    for _ in range(20):  # native code takes over
        case.check(plan(x), expected)
    case.check(plan(x[0]), expected[0])
    assert f"{layout} float32" in plan.explain() and "depth: 4 -> 4, 3 taps" in plan.explain()
    with pytest.raises(dw.ArgumentError, match="only the batch may differ"):
        plan(np.zeros(replace(case, size=(5, 5, 6)).shape, np.float32))


@pytest.mark.parametrize(
    ("layout", "form", "arrange"),
    [
        ("NDHWC", None, lambda w: w[None]),
        ("NDHWC", None, lambda w: w.reshape(3, 2, 4, 3, 2)),
        ("NDHWC", "dhwio", lambda w: w[:, :, :, None]),
        ("NDHWC", "pytorch", lambda w: np.moveaxis(w, -1, 0)[:, None].copy()),
        ("NCDHW", None, lambda w: np.moveaxis(w, -1, 0)[:, None].copy()),
        ("NCDHW", None, lambda w: np.moveaxis(w, -1, 0)),
    ],
)
def test_forms_of_weights(layout, form, arrange):
    case = replace(UNEVEN, layout=layout)
    x, w, bias = case.operands()
    case.check(case.convolve(x, arrange(w), bias, weight_layout=form), case.expected(x, w, bias))
    matrix = dw.reshape_weights(arrange(w), bias, layout=layout, weight_layout=form)
    np.testing.assert_array_equal(matrix, np.c_[w.reshape(-1, 6).T, bias])


@pytest.mark.parametrize("device", ["cpu", "simulated", "cuda"], indirect=True)
def test_views_that_kernels_cannot_read_are_copied(device):
    x, w, bias = CUBE.operands()
    # The slices of this view are not a whole number of its rows apart.
    wider = np.zeros((2, 4, 7, 6, 4), np.float32)
    wider[:, :, :5] = x
    whole = dw.to_device(wider, device)._tensor
    view = dw.DeviceArray(whole.viewed(x.shape, whole.strides))
    CUBE.check(CUBE.convolve(view, w[::-1].copy()[::-1], bias), CUBE.expected(x, w, bias))


@LAYOUTS
def test_a_volume_beyond_a_binding_is_cut(gles, layout, monkeypatch):
    case, runtime = replace(UNEVEN, size=(19, 6, 11), channels=4, layout=layout), runtimes.get(gles)
    monkeypatch.setattr(runtime, "target", replace(runtime.target, array_bytes=12000))
    case.verify(gles)


@pytest.mark.parametrize("device", ["cpu", "simulated", "cuda"], indirect=True)
@LAYOUTS
def test_changing_sizes_share_one_kernel(device, layout, monkeypatch):
    monkeypatch.setenv("DEPTHWISE_SPECIALIZED_SIZES", "0")
    recipes, program = set(), compile.program
    monkeypatch.setattr(compile, "program", lambda recipe, runtime: recipes.add(recipe) or program(recipe, runtime))
    for size in [(3, 4, 5), (9, 4, 5), (1, 7, 2), (14, 3, 9)]:
        replace(CUBE, size=size, layout=layout).verify(device)
    assert len(recipes) == 1


def test_same_padding_puts_the_odd_unit_at_the_far_edge():
    x, w, _ = UNEVEN.operands()
    y = dw.conv3d(x, w, stride=(2, 1, 3), padding="same")
    UNEVEN.check(y, reference.conv3d(x, w, stride=(2, 1, 3), padding=((1, 1), (0, 1), (1, 1))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stride": (1, 2)}, r"stride is \(1, 2\); give an int or \(d, h, w\)"),
        ({"dilation": (0, 1, 1)}, "dilation is .* from 1 to"),
        ({"padding": ((1, 1), (1, 1))}, r"padding is .*\(front, back\)"),
        ({"padding": "causal"}, "padding is 'causal'"),
        ({"layout": "NHWC"}, "a 3-D convolution takes 'NDHWC' or 'NCDHW'"),
        ({"dilation": (2, 1, 1), "padding": 0}, "3 taps along the depth, .* x's depth is 4 .* pad by 1 more"),
        ({"dilation": (1, 3, 1), "padding": 0}, "3 taps along the height"),
        ({"weight_layout": "xyz"}, "choose one of DHWC, 1DHWC"),
        ({"x": np.zeros((2, 0, 5, 6, 4), np.float32)}, "only its batch may be empty"),
        ({"x": np.zeros((2, 4, 5, 6, 7), np.float32)}, 'did you mean layout="NCDHW"'),
    ],
)
def test_bad_arguments(changes, message):
    x, w, _ = CUBE.operands()
    with pytest.raises(dw.ArgumentError, match=message):
        dw.conv3d(**CUBE.options | {"x": x, "w": w} | changes)


def test_a_volume_given_to_conv2d_gets_a_hint():
    x, w, _ = CUBE.operands()
    with pytest.raises(dw.ArgumentError, match=r'conv3d.*layout="NDHWC"'):
        dw.conv2d(x, w)


@LAYOUTS
def test_a_volume_past_two_to_the_31_elements(cuda, layout):
    torch = pytest.importorskip("torch")
    shape = (1, 1040, 512, 512, 8) if layout == "NDHWC" else (1, 8, 1040, 512, 512)
    x, last = torch.zeros(shape, dtype=torch.bfloat16, device="cuda"), np.s_[:, -4:, -5:, -6:]
    last = last if layout == "NDHWC" else (slice(None), *last)
    case = replace(CUBE, channels=8, batch=1, layout=layout, dtype="bfloat16", weight_dtype="float32", has_bias=False)
    corner, w, _ = case.operands()
    x[last] = torch.from_numpy(corner.astype(np.float32)).to(x)
    y = case.convolve(x, w)
    case.check(y[last], case.expected(corner, w))
    sums = case.weight_gradient(x, x, w.shape)
    case.check_weight_gradients([sums], case.expected_weight_gradients(corner, corner), corner)
