"""The gradient functions on every back end, against the reference."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import trials
from cases import DTYPES, LAYOUTS, UNPADDED, Case, as_torch, on_host, same_padding
from sampling import on_devices

import depthwise as dw
from depthwise import runtimes
from depthwise.engine.placement import Placement

EVERY_DEVICE = pytest.mark.parametrize("device", ["cpu", "opencl", "gles", "cuda", "simulated"], indirect=True)


def operands(case, seed=0):
    x, w, _ = case.operands(seed)
    return x, w, case.normal(trials.layer_of(case).out_shape, seed)


def check_both(case, x, w, grad, place=np.asarray, **options):
    """`place` turns x and the gradient into what the functions are given."""
    case.check_input_gradient(
        case.input_gradient(place(grad), w, x.shape, **options), case.expected_input_gradient(grad, w)
    )
    results = case.weight_gradient(place(x), place(grad), w.shape, bias=case.has_bias, **options)
    results = results if case.has_bias else [results]
    assert all(str(each.dtype).endswith(case.weight_dtype or case.dtype) for each in results)
    case.check_weight_gradients(results, case.expected_weight_gradients(x, grad), grad)


def verify(case, device):
    if case.dtype not in runtimes.get(device).device.dtypes:
        case = replace(case, dtype="float32")
    check_both(case, *operands(case), lambda array: dw.to_device(array, device))


@on_devices("seed", {seed: seed for seed in range(120)}, cpu=12, opencl=1, gles=1, cuda=30, simulated=5)
def test_random_geometry(device, seed):
    rng = random.Random(f"gradients {seed}")
    twist = rng.choice(["plain", "plain", "plain", "float32_weights", "wide_image", "long_filter", "large_batch"])
    verify(trials.random_case(rng, twist), device)


EDGES = {
    "stride_and_dilation_share_a_factor": Case((17, 19), stride=(2, 4), dilation=(2, 6)),
    "stride_and_dilation_share_none": Case((17, 19), stride=(2, 3), dilation=(3, 2)),
    "stride_beyond_the_filter": Case((11, 12), taps=(2, 1), stride=(3, 5), padding=UNPADDED),
    "stride_beyond_the_image": Case((4, 5), stride=(9, 40), ceil_mode=True),
    "pads_beyond_the_filter": Case((4, 5), padding=((7, 0), (2, 9))),
    "last_window_in_the_padding": Case((6, 6), taps=(2, 2), stride=(3, 3), padding=UNPADDED, ceil_mode=True),
    "windows_that_miss_the_image": Case((2, 2), taps=(2, 2), dilation=(7, 7), padding=((4, 4), (4, 4))),
    "filter_as_large_as_the_image": Case((14, 14), taps=(14, 14), padding=UNPADDED),
    "one_pixel": Case((1, 1), channels=1, batch=1),
    "multiplier_64": Case(channels=1, multiplier=64, stride=(2, 2)),
    "float32_from_bfloat16": Case(dtype="bfloat16", weight_dtype="float32"),
    **{dtype: Case(dtype=dtype, stride=(2, 2)) for dtype in DTYPES},
}
EDGE_CASES = {f"{name}-{layout}": replace(case, layout=layout) for name, case in EDGES.items() for layout in LAYOUTS}


@on_devices("case", EDGE_CASES, cpu=10, opencl=1, gles=1, cuda=30, simulated=5)
def test_edge_of_the_geometry(device, case):
    verify(case, device)


@pytest.mark.parametrize("length", [37, 38])
@pytest.mark.parametrize(("name", "pads"), [("causal", (3, 0)), ("valid", (0, 0)), ("same", None)])
def test_named_padding(name, pads, length):
    pads = pads or same_padding([length], [4], [2], [1])[0]
    case = Case((1, length), taps=(1, 4), stride=(1, 2), padding=((0, 0), pads), layout="NLC")
    check_both(case, *operands(case), padding=name)


# From (KH, KW, C·M), with 4 channels and multiplier 2.
FORMS = {
    "1HWC": lambda w: w[None],
    "HWCM": lambda w: w.reshape(3, 2, 4, 2),
    "HW1C": lambda w: w[:, :, None],
    "CHW": lambda w: w.transpose(2, 0, 1),
    "C1HW": lambda w: w.transpose(2, 0, 1)[:, None],
    "CHW1": lambda w: w.transpose(2, 0, 1)[..., None],
    "CMHW": lambda w: w.transpose(2, 0, 1).reshape(4, 2, 3, 2),
}


@pytest.mark.parametrize("device", ["cpu", "cuda", "simulated"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS)
def test_weight_form(device, layout, form):
    case = Case(channels=4, multiplier=2, taps=(3, 2), layout=layout, has_bias=False)
    x, w, grad = operands(case)
    given, options = FORMS[form](w).copy(), {"weight_layout": form, "device": device}
    case.check_input_gradient(
        case.input_gradient(grad, given, x.shape, **options), case.expected_input_gradient(grad, w)
    )
    expected = FORMS[form](case.expected_weight_gradients(x, grad)[0])
    case.check_weight_gradients([case.weight_gradient(x, grad, given.shape, **options)], [expected], grad)


@EVERY_DEVICE
def test_host_arrays_visit_a_device_without_a_batch_axis(device):
    case = Case(batch=1)
    x, w, grad = operands(case)
    grad_x = case.input_gradient(grad[0], w, x.shape[1:], device=device)
    results = case.weight_gradient(x[0], grad[0], w.shape, bias=True, device=device)
    assert all(type(each) is np.ndarray for each in (grad_x, *results))
    case.check_input_gradient(grad_x, case.expected_input_gradient(grad, w)[0])
    case.check_weight_gradients(results, case.expected_weight_gradients(x, grad), grad)


@EVERY_DEVICE
@pytest.mark.parametrize("is_on_host", [True, False])
def test_empty_batch_gives_zeros(device, is_on_host):
    case = Case(batch=0)
    x, w, grad = operands(case)
    if not is_on_host:
        x, grad = dw.to_device(x, device), dw.to_device(grad, device)
    for _ in range(2):
        assert case.input_gradient(grad, w, x.shape, device=device).shape == x.shape
        grad_w, grad_bias = map(on_host, case.weight_gradient(x, grad, w.shape, bias=True, device=device))
        assert (grad_w.shape, grad_bias.shape) == (w.shape, (8,))
        assert not grad_w.any() and not grad_bias.any()


def _unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


VIEWS = {
    "batch_slice": lambda array: np.repeat(array, 2, 0)[::2],
    "reversed_batch": lambda array: array[::-1].copy()[::-1],
    "last_axis_slice": lambda array: np.concatenate([array, array * np.nan], -1)[..., : array.shape[-1]],
    "every_other": lambda array: np.repeat(array, 2, 2)[:, :, ::2],
    "transposed": np.asfortranarray,
    "unaligned": _unaligned,
    "big_endian": lambda array: array.astype(">f4"),
}


@pytest.mark.parametrize("device", ["cpu", "cuda", "simulated"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("view", VIEWS)
def test_view(device, layout, view):
    case = Case(layout=layout)
    for seed in range(2):  # the second call may be replayed
        check_both(case, *operands(case, seed), VIEWS[view], device=device)


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kept", [(), (0,), (1, 2, 3)], ids=["scalar", "each_image", "one_image"])
def test_broadcast_gradient(device, layout, kept):
    case = Case(layout=layout)
    x, w, grad = operands(case)
    small = grad[tuple(slice(None if axis in kept else 1) for axis in range(4))]
    whole = np.broadcast_to(small, grad.shape)
    check_both(
        case, x, w, whole, lambda a: as_torch(small, device).expand(a.shape) if a is whole else as_torch(a, device)
    )


@pytest.mark.parametrize("library", ["numpy", "torch", "torch_on_cuda"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_repeated_call_is_replayed_into_new_arrays(library, has_bias, monkeypatch, request):
    device = request.getfixturevalue("cuda") if library == "torch_on_cuda" else "cpu"
    place = np.asarray if library == "numpy" else lambda array: as_torch(array, device)
    case, runs = Case(batch=40, dtype="bfloat16", weight_dtype="float32", has_bias=has_bias), []
    for seed in range(4):
        x, w, grad = operands(case, seed)
        results = case.weight_gradient(place(x), place(grad), w.shape, bias=has_bias)
        runs.append((results if has_bias else [results], x, grad))
        if seed:  # the very first call may only learn that the class is a quick one
            monkeypatch.setattr(Placement, "run", lambda *_: pytest.fail("it was not cached"))
    for results, x, grad in runs:
        assert all(str(each.dtype).endswith("float32") for each in results)
        case.check_weight_gradients(results, case.expected_weight_gradients(x, grad), grad)


@pytest.mark.parametrize("device", ["cpu", "cuda", "simulated"], indirect=True)
def test_gradients_are_the_adjoints_of_the_convolution(device):
    case = Case((11, 13), 3, (3, 4), multiplier=2, stride=(2, 3), dilation=(2, 1), ceil_mode=True, dtype="float64")
    x, w, grad = operands(case)
    product = np.vdot(case.convolve(x, w, device=device), grad)
    assert np.vdot(case.input_gradient(grad, w, x.shape, device=device), x) == pytest.approx(product, rel=1e-12)
    assert np.vdot(case.weight_gradient(x, grad, w.shape, device=device), w) == pytest.approx(product, rel=1e-12)


@pytest.mark.parametrize("device", ["cpu", pytest.param("opencl", marks=pytest.mark.full), "cuda"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_same_bits_on_every_run_and_thread_count(device, layout):
    case = Case((28, 28), 48, batch=24, layout=layout)
    x, w, grad = (dw.to_device(each, device) for each in operands(case))
    seen = set()
    for threads in (1, 2, 2, 1):
        dw.set_num_threads(threads)
        results = (case.input_gradient(grad, w, x.shape), *case.weight_gradient(x, grad, w.shape, bias=True))
        seen.add(b"".join(each.numpy().tobytes() for each in results))
    assert len(seen) == 1


@pytest.mark.parametrize("device", ["cpu", "cuda", "simulated"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_and_infinity_stay_in_their_channels(device, layout, dtype):
    case = Case((14, 14), 8, (7, 7), padding=((3, 3), (3, 3)), layout=layout, dtype=dtype)
    x, w, grad = operands(case)
    pixels, grads = (each if case.is_channels_last else np.moveaxis(each, 1, -1) for each in (x, grad))
    pixels[0, 0, 0, 2], grads[1, 13, 13, 5] = np.nan, np.inf
    case.check_input_gradient(
        case.input_gradient(grad, w, x.shape, device=device), case.expected_input_gradient(grad, w)
    )
    results = case.weight_gradient(x, grad, w.shape, bias=True, device=device)
    expected, clean = case.expected_weight_gradients(x, grad), [0, 1, 3, 4, 6, 7]
    assert not np.isfinite(results[0].astype(np.float64)[~np.isfinite(expected[0])]).any()
    case.check_weight_gradients([each[..., clean] for each in results], [each[..., clean] for each in expected], grad)


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_sums_stay_accurate(device, layout, dtype):
    """All the terms are equal, so one running sum in float32 would round the same way at each, and be 0.1% out."""
    case = Case((112, 112), 4, batch=64, padding=UNPADDED, layout=layout, dtype=dtype, weight_dtype="float32")
    x, w, grad = operands(case)
    x[...], grad[...] = 1.1, 0.7
    total = 64 * 110 * 110 * float(grad.flat[0])
    expected = np.full(w.shape, total * float(x.flat[0])), np.full(4, total)
    case.check_weight_gradients(case.weight_gradient(x, grad, w.shape, bias=True, device=device), expected, grad)


def test_lists_take_the_type_of_the_array_beside_them():
    result = dw.conv1d_weight_gradient([[1], [2], [3]], np.float32([[1], [10]]), (2, 1))
    assert (result.dtype, result.tolist()) == (np.float32, [[21], [32]])
    assert dw.conv1d_input_gradient([[1], [10]], [[1], [2]], (3, 1)).tolist() == [[1], [12], [20]]


@pytest.mark.parametrize("seed", range(40))
def test_reference_agrees_with_pytorch(seed):
    case = replace(trials.random_case(random.Random(seed)), dtype="float64")
    x, w, grad = operands(case)
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, w, np.zeros(w.shape[-1]))]
    image, given = (each.movedim(-1, 1) if case.is_channels_last else each for each in (leaves[0], torch.tensor(grad)))
    geometry = (case.padding, case.stride, case.dilation)
    padding, stride, dilation = (each[-case.rank :] for each in geometry)
    # A stride's more padding holds any window that ceil_mode adds; the surplus outputs are then cut.
    pads = [pad for (before, after), s in zip(padding[::-1], stride[::-1], strict=True) for pad in (before, after + s)]
    convolve = (torch.conv1d, torch.conv2d)[case.rank - 1]
    weights = leaves[1].movedim(-1, 0)[:, None]
    y = convolve(torch.nn.functional.pad(image, pads), weights, leaves[2], stride, 0, dilation, case.channels)
    theirs = torch.autograd.grad(y[tuple(map(slice, given.shape))], leaves, given)
    ours = (case.expected_input_gradient(grad, w), *case.expected_weight_gradients(x, grad))
    for got, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, wanted.numpy(), rtol=0, atol=1e-11)
