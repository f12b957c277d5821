"""`depthwise.torch` against `torch.nn.functional`, on the CPU and on CUDA."""

import math

import pytest
from cases import on_host

import depthwise as dw
from depthwise import reference

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# The shapes of x and the weights, and the options.
LAYERS = {
    "3x3": ((2, 6, 9, 10), (6, 1, 3, 3), {"padding": 1}),
    "strided": ((2, 3, 9, 10), (6, 1, 3, 2), {"stride": (2, 3), "padding": [2], "dilation": (2, 1)}),
    "same_even": ((2, 6, 9, 10), (6, 1, 2, 4), {"padding": "same"}),
    "valid_unbatched": ((6, 9, 10), (6, 1, 3, 3), {"padding": "valid"}),
    "1d": ((2, 6, 21), (6, 1, 4), {"padding": (3,), "stride": 2}),
    "1d_same_unbatched": ((6, 21), (12, 1, 4), {"padding": "same", "dilation": 3}),
}


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch was built without CUDA")
    return request.param


def _operands(name, place, dtype=torch.float32, channels_last=False):
    x_shape, w_shape, _ = LAYERS[name]
    generator, axis = torch.Generator().manual_seed(0), 1 - len(w_shape)
    x, w, bias = (torch.randn(shape, generator=generator).to(place, dtype) for shape in (x_shape, w_shape, w_shape[:1]))
    return x.movedim(axis, -1).contiguous().movedim(-1, axis) if channels_last else x, w, bias


def _convolve(library, name, x, w, bias):
    return getattr(library, f"conv{w.ndim - 2}d")(x, w, bias, groups=x.shape[1 - w.ndim], **LAYERS[name][2])


def _exact(tensors):
    return [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]


def _check(y, name, operands):
    expected = on_host(_convolve(torch.nn.functional, name, *_exact(operands)))
    dtype, taps = str(y.dtype).removeprefix("torch."), math.prod(LAYERS[name][1][2:])
    assert reference.error_ratio(on_host(y), expected, dtype, taps) <= 1


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_result_and_memory_format(place, name, channels_last, no_copies):
    x, w, bias = _operands(name, place, channels_last=channels_last)
    y = _convolve(dwt, name, x, w, bias)
    assert (y.device, y.dtype, y.requires_grad) == (x.device, x.dtype, False)
    assert (y.movedim(1 - w.ndim, -1) if channels_last else y).is_contiguous()
    _check(y, name, (x, w, bias))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_equal_pytorchs(place, name, channels_last):
    ours = [tensor.requires_grad_() for tensor in _operands(name, place, torch.float64, channels_last)]
    theirs = _exact(ours)
    for library, operands in ((dwt, ours), (torch.nn.functional, theirs)):
        # In place, as the activation after a convolution often is.
        _convolve(library, name, *operands).relu_().square().sum().backward()
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.grad.cpu(), other.grad, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("wanted", range(3))
def test_gradient_of_one_operand_alone(place, wanted):
    ours = _operands("same_even", place, torch.float64)
    theirs = _exact(ours)
    ours[wanted].requires_grad_()
    for library, operands in ((dwt, ours), (torch.nn.functional, theirs)):
        _convolve(library, "same_even", *operands).sum().backward()
    torch.testing.assert_close(ours[wanted].grad.cpu(), theirs[wanted].grad)


def test_second_derivatives():
    operands = [tensor.requires_grad_() for tensor in _operands("same_even", "cpu", torch.float64)]
    assert torch.autograd.gradgradcheck(lambda *each: _convolve(dwt, "same_even", *each), operands, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(place, dtype):
    operands = [tensor.requires_grad_() for tensor in _operands("3x3", place)]
    with torch.autocast(place, dtype):
        y = _convolve(dwt, "3x3", *operands)
        assert _convolve(dwt, "3x3", *(tensor.double() for tensor in operands)).dtype == torch.float64
    assert y.dtype == dtype
    _check(y, "3x3", [tensor.to(dtype) for tensor in operands])
    y.sum().backward()
    assert [tensor.grad.dtype for tensor in operands] == [torch.float32] * 3
    assert operands[2].grad.tolist() == [2 * 9 * 10] * 6


def test_module_parameters_as_they_are_trained(place):
    module, x = torch.nn.Conv2d(6, 6, 3, padding=1, groups=6).to(place), _operands("3x3", place)[0]
    optimiser = torch.optim.SGD(module.parameters(), lr=0.001)
    for _ in range(3):
        y = dwt.conv2d(x, module.weight, module.bias, module.stride, module.padding, module.dilation, module.groups)
        _check(y, "3x3", (x, module.weight, module.bias))
        y.sum().backward()
        optimiser.step()


def test_inference_mode_and_default_groups(place):
    with torch.inference_mode():
        operands = _operands("3x3", place, channels_last=True)
        results = [dwt.conv2d(*operands, padding=1) for _ in range(2)]
    for y in results:
        _check(y, "3x3", [tensor.clone() for tensor in operands])


def test_empty_batch(place):
    x, w, bias = _operands("3x3", place)
    y = dwt.conv2d(x[:0], w.requires_grad_(), bias)
    y.sum().backward()
    assert y.shape == (0, 6, 7, 8)
    assert not w.grad.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": 1}, "groups is 1.*6 channels"),
        ({"groups": 6.0}, "groups is 6.0"),
        ({"groups": torch.tensor([6, 6])}, "groups is tensor"),
        ({"input": torch.ones(9, 10)}, r"input has shape \(9, 10\)"),
        ({"input": [[1.0]]}, "input is a list"),
        ({"weight": torch.ones(6, 2, 3, 3)}, r"shape \(6, 2, 3, 3\)"),
        ({"weight": torch.ones(6, 1, 3, 3, device="meta")}, "weight is on meta"),
        ({"bias": torch.ones(5)}, "bias has shape"),
        ({"padding": "reflect"}, "padding is 'reflect'"),
    ],
)
def test_bad_argument(changes, message):
    with pytest.raises(dw.Error, match=message):
        dwt.conv2d(**{"input": torch.ones(2, 6, 9, 10), "weight": torch.ones(6, 1, 3, 3)} | changes)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensor_is_refused():
    with pytest.raises(dw.ArgumentTypeError, match="input is a nested tensor"):
        dwt.conv2d(torch.nested.nested_tensor([torch.ones(6, 9, 10)]), torch.ones(6, 1, 3, 3))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "size"), [(1, (5, 4)), (1, (1, 4)), (3, (1, 1)), (3, (5, 1)), (3, (1, 4))])
@pytest.mark.parametrize("is_slice", [False, True])
def test_memory_format_where_axes_have_length_one(place, memory_format, channels, size, is_slice, no_copies):
    whole = torch.empty(2, channels + 2 * is_slice, *size, device=place, memory_format=memory_format).normal_()
    x, w = whole[:, :channels], torch.randn(2 * channels, 1, 3, 3, device=place)
    y = dwt.conv2d(x, w, padding=2)
    assert y.is_contiguous(memory_format=memory_format)
    expected = torch.nn.functional.conv2d(x.cpu().double(), w.cpu().double(), padding=2, groups=channels)
    assert reference.error_ratio(on_host(y), on_host(expected), "float32", 9) <= 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["strided", "1d_same_unbatched"])
@pytest.mark.parametrize("dual", [(0,), (1,), (2,), (0, 1, 2)])
def test_forward_mode_derivatives(place, name, channels_last, dual):
    forward_ad, operands = torch.autograd.forward_ad, _operands(name, place, torch.float64, channels_last)
    with forward_ad.dual_level():
        given = [forward_ad.make_dual(t, t.cos()) if index in dual else t for index, t in enumerate(operands)]
        ours, theirs = (forward_ad.unpack_dual(_convolve(each, name, *given)) for each in (dwt, torch.nn.functional))
        torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-11)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("way", ["depthwise_torch", "function", "plan"])
def test_tracing_is_refused_since_it_would_record_no_kernel(place, way):
    x, w, bias = _operands("3x3", place)
    layer = {
        "depthwise_torch": lambda x: dwt.conv2d(x, w, bias),
        "function": lambda x: dw.conv2d(x, w, bias, layout="NCHW"),
        "plan": dw.plan(x, w, bias, layout="NCHW"),
    }[way]
    layer(x)  # so that the short path is open
    with pytest.raises(dw.ArgumentTypeError, match="being traced"):
        torch.jit.trace(lambda x: layer(x), x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_compiler_leaves_the_library_untraced(place):
    graphs, (x, w, bias) = [], _operands("3x3", place)
    torch.compiler.reset()
    layer = torch.compile(
        lambda x: dwt.conv2d(x.sin(), w, bias, padding=1).cos(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    for each in (x, 2 * x):
        assert torch.equal(layer(each), dwt.conv2d(each.sin(), w, bias, padding=1).cos())
    assert [[node.target for node in graph.graph.nodes if "call" in node.op] for graph in graphs] == [["sin"], ["cos"]]
