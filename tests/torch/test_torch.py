"""`depthwise.torch` against `torch.nn.functional`, on the CPU and on CUDA."""

import contextlib
import functools
import math

import pytest
from cases import on_host

import depthwise as dw
from depthwise import reference
from depthwise.engine import dispatch
from depthwise.executable import ExecutableBuilder

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode
functional = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# The shapes of x and the weights, and the options.
LAYERS = {
    "3x3": ((2, 6, 9, 10), (6, 1, 3, 3), {"padding": 1}),
    "strided": ((2, 3, 9, 10), (6, 1, 3, 2), {"stride": (2, 3), "padding": [2], "dilation": (2, 1)}),
    "same_even": ((2, 6, 9, 10), (6, 1, 2, 4), {"padding": "same"}),
    "valid_unbatched": ((6, 9, 10), (6, 1, 3, 3), {"padding": "valid"}),
    "1d": ((2, 6, 21), (6, 1, 4), {"padding": (3,), "stride": 2}),
    "1d_same_unbatched": ((6, 21), (12, 1, 4), {"padding": "same", "dilation": 3}),
    "transposed": ((2, 6, 5, 4), (6, 1, 4, 3), {"stride": 2, "padding": 1, "output_padding": (1, 0)}),
    "transposed_multiplier": ((2, 3, 5, 4), (3, 2, 3, 3), {"stride": (2, 1), "padding": (0, 3), "dilation": 2}),
    "transposed_summing": ((2, 6, 5, 4), (6, 1, 3, 2), {"stride": 2, "groups": 2}),
    "transposed_1d_long_tail": ((3, 7), (3, 2, 3), {"stride": 2, "dilation": 4, "output_padding": 3}),
}


class _Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "depthwise":
            self.calls.append((operator, arguments))
        return operator(*arguments, **options or {})


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch was built without CUDA")
    return request.param


def _operands(name, place, dtype=torch.float32, channels_last=False):
    x_shape, w_shape, options = LAYERS[name]
    generator, axis = torch.Generator().manual_seed(0), 1 - len(w_shape)
    shapes = (x_shape, w_shape, options.get("groups", w_shape[0]) * w_shape[1])
    x, w, bias = (torch.randn(shape, generator=generator).to(place, dtype) for shape in shapes)
    return x.movedim(axis, -1).contiguous().movedim(-1, axis) if channels_last else x, w, bias


def _convolve(library, name, x, w, bias):
    function = getattr(library, f"conv{'_transpose' * name.startswith('transposed')}{w.ndim - 2}d")
    return function(x, w, bias, **{"groups": x.shape[1 - w.ndim], **LAYERS[name][2]})


def _exact(tensors):
    return [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]


def _check(y, name, operands):
    expected = on_host(_convolve(functional, name, *_exact(operands)))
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
    for library, operands in ((dwt, ours), (functional, theirs)):
        # In place, as the activation after a convolution often is.
        _convolve(library, name, *operands).relu_().square().sum().backward()
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.grad.cpu(), other.grad, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("has_room", [False, True])
def test_repeated_backward_whether_or_not_the_inputs_gradient_can_be_the_scratch(place, has_room, monkeypatch):
    lending = ExecutableBuilder.lending
    monkeypatch.setattr(ExecutableBuilder, "lending", lambda into, spare: lending(into, spare if has_room else None))
    dispatch.forget()
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        shapes = (64, 8, 24, 24), (8, 1, 9, 9), (8,)  # too many taps for one kernel to make both gradients
        ours = [torch.randn(shape, generator=generator).to(place, torch.float64).requires_grad_() for shape in shapes]
        theirs, y = _exact(ours), dwt.conv2d(*ours, padding=4, groups=8)
        y.square().sum().backward()
        [gradients] = dwt.launches.GRADIENTS._prepared.entries.values()
        assert bool(gradients.runner.workspace_bytes) != has_room
        functional.conv2d(*theirs, padding=4, groups=8).square().sum().backward()
        for mine, other in zip(ours, theirs, strict=True):
            torch.testing.assert_close(mine.grad.cpu(), other.grad, rtol=1e-9, atol=1e-9)
    dispatch.forget()


@pytest.mark.parametrize("wanted", range(3))
@pytest.mark.parametrize("name", ["same_even", "transposed"])
def test_gradient_of_one_operand_alone(place, name, wanted):
    ours = _operands(name, place, torch.float64)
    theirs = _exact(ours)
    ours[wanted].requires_grad_()
    for library, operands in ((dwt, ours), (functional, theirs)):
        _convolve(library, name, *operands).sum().backward()
    torch.testing.assert_close(ours[wanted].grad.cpu(), theirs[wanted].grad)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["strided", "1d", "transposed_multiplier", "transposed_summing"])
def test_first_and_second_derivatives(place, name, channels_last):
    operands = [tensor.requires_grad_() for tensor in _operands(name, place, torch.float64, channels_last)]
    layer = functools.partial(_convolve, dwt, name)
    assert torch.autograd.gradcheck(layer, operands, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(layer, operands, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("channels_last", [False, True])
def test_incoming_gradient_in_any_form(place, channels_last):
    ours = [tensor.requires_grad_() for tensor in _operands("3x3", place, torch.float64, channels_last)]
    theirs = _exact(ours)
    y, expected = _convolve(dwt, "3x3", *ours), _convolve(functional, "3x3", *theirs)
    for _ in range(2):  # the second round repeats the first's launches
        planes = torch.randn(2, 9, 9, 20, dtype=torch.float64, device=place)
        pixels = planes[..., :10].contiguous(memory_format=torch.channels_last)
        broadcast = [each.expand(y.shape) for each in (planes[0, 0, 0, 0], pixels[:1, :6], pixels[:, :6, :1, :1])]
        others = [planes[:, :6, :, ::2], pixels[:, 1:7], pixels.contiguous()[:, 1:7], torch._neg_view(pixels[:, 1:7])]
        for grad in broadcast + others:
            found = torch.autograd.grad(y, ours, grad, retain_graph=True)
            wanted = torch.autograd.grad(expected, theirs, grad.cpu(), retain_graph=True)
            torch.testing.assert_close(found, wanted, rtol=1e-11, atol=1e-11, check_device=False)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (2, 3, 0, 1)])
def test_weight_gradient_has_the_weights_strides(place, order):
    x, values, bias = _operands("3x3", place, torch.float64)
    w = torch.empty_permuted(values.shape, order, dtype=x.dtype, device=place).copy_(values).requires_grad_()
    found, expected = (
        torch.autograd.grad(_convolve(each, "3x3", x, w, bias).sum(), w)[0] for each in (dwt, functional)
    )
    assert found.stride() == w.stride()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize(("wanted", "saved"), [((0,), [1]), ((1,), [0]), ((2,), []), ((0, 1, 2), [0, 1])])
def test_only_what_a_gradient_reads_is_saved(wanted, saved, is_watched):
    operands, kept = _operands("3x3", "cpu"), []
    for index in wanted:
        operands[index].requires_grad_()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.data_ptr()), lambda _: None)
    with hooks, _Recorder() if is_watched else contextlib.nullcontext():
        _convolve(dwt, "3x3", *operands)
    assert kept == [operands[index].data_ptr() for index in saved]


@pytest.mark.parametrize(("wanted", "operator"), [(0, "transposed_convolution"), (1, "weight_gradient")])
def test_a_mode_sees_the_operators_and_only_those_needed(place, wanted, operator):
    operands = _operands("3x3", place)
    operands[wanted].requires_grad_()
    _convolve(dwt, "3x3", *operands).sum().backward()  # so that the short path is open
    with _Recorder() as recorder:
        _convolve(dwt, "3x3", *operands).sum().backward()
    assert [call[0].name() for call in recorder.calls] == ["depthwise::convolution", f"depthwise::{operator}"]


def test_plain_calls_bypass_the_operators(place):
    operands = [tensor.requires_grad_() for tensor in _operands("3x3", place)]
    with torch.autograd.profiler.profile() as profile:
        _convolve(dwt, "3x3", *operands).sum().backward()
    names = {event.name for event in profile.function_events}
    assert "DepthwiseConvolutionBackward" in names
    assert not any(name.startswith("depthwise::") for name in names)


@pytest.mark.parametrize(("name", "channels_last"), [("strided", True), ("1d", False)])
def test_opcheck(place, name, channels_last):
    operands = [tensor.requires_grad_() for tensor in _operands(name, place, torch.float64, channels_last)]
    with _Recorder() as recorder:
        _convolve(dwt, name, *operands).square().sum().backward()
    assert len(recorder.calls) == 3
    for operator, arguments in recorder.calls:
        given = [each.detach().requires_grad_() if torch.is_tensor(each) else each for each in arguments]
        assert set(torch.library.opcheck(operator, given).values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("name", ["strided", "transposed_multiplier", "1d_same_unbatched"])
def test_function_transforms(place, name):
    x, w, bias = _operands(name, place, torch.float64)
    xs, ws = torch.stack([x, x.cos()]), torch.stack([w, w.cos()], 1)

    def results(library):
        def loss(*operands):
            return _convolve(library, name, *operands).sin().sum()

        gradients = torch.func.grad(loss, (0, 1, 2))
        return (
            torch.vmap(gradients, (0, None, None))(xs, w, bias),
            torch.vmap(gradients, (None, 1, None))(x, ws, bias),
            torch.func.jvp(gradients, (x, w, bias), (x.cos(), w.cos(), bias.cos())),
        )

    torch.testing.assert_close(results(dwt), results(functional), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", LAYERS)
def test_meta_tensors(name):
    operands = [tensor.requires_grad_() for tensor in _operands(name, "meta", channels_last=True)]
    y, real = _convolve(dwt, name, *operands), _convolve(dwt, name, *_operands(name, "cpu", channels_last=True))
    assert (y.is_meta, y.shape, y.stride()) == (True, real.shape, real.stride())
    assert [each.shape for each in torch.autograd.grad(y.sum(), operands)] == [each.shape for each in operands]


@pytest.mark.parametrize(
    ("shape", "options", "pads"),
    [
        ((2, 3, 8, 7), {"padding": "same", "stride": 2}, (1, 1, 0, 1)),
        ((2, 3, 8, 7), {"padding": ((0, 4), (2, 1)), "stride": 2}, (2, 1, 0, 4)),
        ((2, 3, 8), {"padding": "causal", "stride": 1}, (2, 0)),
    ],
)
def test_padding_that_pytorch_lacks(place, shape, options, pads):
    rank, name = len(shape) - 2, f"conv{len(shape) - 2}d"
    x, w = (torch.randn(each).to(place, torch.float64).requires_grad_() for each in (shape, (3, 1, *[3] * rank)))
    ours = getattr(dwt, name)(x, w, **options)
    theirs = getattr(functional, name)(functional.pad(x, pads), w, stride=options["stride"], groups=3)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), (x, w))) for y in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(place, dtype):
    # Values that 16 bits hold exactly, since a kernel is free to round the weights or not.
    operands = [tensor.to(dtype).float().requires_grad_() for tensor in _operands("3x3", place)]
    with torch.autocast(place, dtype):
        y = _convolve(dwt, "3x3", *operands)
        assert _convolve(dwt, "3x3", *(tensor.double() for tensor in operands)).dtype == torch.float64
    assert y.dtype == dtype
    _check(y, "3x3", [tensor.to(dtype) for tensor in operands])
    y.sum().backward()
    assert [tensor.grad.dtype for tensor in operands] == [torch.float32] * 3
    assert operands[2].grad.tolist() == [2 * 9 * 10] * 6
    exact = _exact(operands)
    _convolve(functional, "3x3", *exact).sum().backward()
    assert reference.error_ratio(on_host(operands[1].grad), on_host(exact[1].grad), "float32", 2 * 9 * 10) <= 1
    assert _convolve(dwt, "3x3", *operands).dtype == torch.float32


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


@pytest.mark.parametrize("freed", range(3))
def test_a_tensor_freed_between_calls_is_refused(place, freed):
    operands = _operands("3x3", place)
    _convolve(dwt, "3x3", *operands)  # so that the short path is open
    operands[freed].untyped_storage().resize_(0)
    with pytest.raises(dw.ArgumentTypeError, match="no storage"):
        _convolve(dwt, "3x3", *operands)


@pytest.mark.parametrize("name", ["strided", "1d", "transposed_multiplier", "transposed_summing"])
def test_flops_are_counted(name):
    operands = [tensor.requires_grad_() for tensor in _operands(name, "meta")]
    with FlopCounterMode(display=False) as theirs:
        _convolve(functional, name, *operands)
    with FlopCounterMode(display=False) as ours:
        y = _convolve(dwt, name, *operands)
        assert ours.get_total_flops() == theirs.get_total_flops()
        y.sum().backward()
    assert ours.get_total_flops() == 3 * theirs.get_total_flops()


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


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": 4}, "groups is 4"),
        ({"groups": 3, "weight": torch.ones(6, 2, 3, 3)}, "groups is 3"),
        ({"weight": torch.ones(12, 1, 3, 3)}, "begin with input's 6 channels"),
        ({"output_padding": 1}, "output_padding is 1"),
        ({"padding": "same"}, "padding is 'same'"),
        ({"padding": 6}, "no outputs"),
        ({"bias": torch.ones(3)}, "bias has shape"),
    ],
)
def test_bad_transposed_argument(changes, message):
    with pytest.raises(dw.Error, match=message):
        dwt.conv_transpose2d(**{"input": torch.ones(2, 6, 9, 10), "weight": torch.ones(6, 1, 3, 3)} | changes)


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
        ours, theirs = (forward_ad.unpack_dual(_convolve(each, name, *given)) for each in (dwt, functional))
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
@pytest.mark.parametrize("name", ["strided", "1d_same_unbatched", "transposed_multiplier", "transposed_1d_long_tail"])
def test_one_graph_serves_every_size(place, name):
    graphs, (x, w, bias) = [], _operands(name, place, torch.float64, channels_last=True)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    layer = torch.compile(lambda *each: _convolve(dwt, name, *each), backend=backend, fullgraph=True)
    for cut in (0, 1):
        longer = torch.cat([x.movedim(1 - w.ndim, -1)] * 2, -2)[..., cut:, :].contiguous().movedim(-1, 1 - w.ndim)
        given = [longer.requires_grad_(), w.requires_grad_(), bias.requires_grad_()]
        torch._dynamo.mark_dynamic(given[0], x.ndim - 1)
        results = (layer(*given), _convolve(functional, name, *given))
        torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), given)) for y in results))
    assert len(graphs) == 1
