"""Tensors whose values are not simply at their address, and tensors whose gradient a call would drop."""

import numpy as np
import pytest
from test_torch import place as place

import depthwise as dw

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")
assert_close = torch.testing.assert_close

IMAGE, FILTER, LINE, STATE = (2, 4, 5, 5), (4, 1, 3, 3), (2, 4, 6), (2, 4, 3)
NCHW = {"layout": "NCHW", "padding": 1}


def _layer(x, w, bias):
    layer = dwt.convert(torch.nn.Conv2d(4, 4, 3, padding=1, groups=4))
    return torch.func.functional_call(layer, {"weight": w, "bias": bias}, x)


def _update(x, state, w, bias, positions, indices):
    return dwt.causal_conv1d_update(x, state, w, bias, None, positions, indices), state.clone()


def _update_with_gradients(x, state, w, *rest):
    return _update(x, state, w.detach().requires_grad_(), *rest)


# Each function, and its arguments: the shapes of floats, or the values of integers.
UPDATE = (LINE, STATE, (4, 4), (4,), [4, 2], [1, 0])
CALLS = {
    "dw": (lambda x, w, bias: dw.conv2d(x, w, bias, **NCHW), (IMAGE, FILTER, (4,))),
    "dw_gradient": (lambda x, grad: dw.conv2d_weight_gradient(x, grad, FILTER, **NCHW), (IMAGE, IMAGE)),
    "plan": (lambda x, w: dw.plan(x, w, **NCHW)(x), (IMAGE, FILTER)),
    "dwt": (lambda x, w, bias: dwt.conv2d(x, w, bias, padding=1), (IMAGE, FILTER, (4,))),
    "layer": (_layer, (IMAGE, FILTER, (4,))),
    "causal": (dwt.causal_conv1d_fn, (LINE, (4, 4), (4,), [[0, 0, 1, 1, 1, 2]] * 2, STATE)),
    "update": (_update, UPDATE),
    "update_with_gradients": (_update_with_gradients, UPDATE),
}


def _offset_view(values):
    flat = values.new_zeros(values.numel() + 16)
    return flat[16:].view(values.shape).copy_(values)


def _arguments(name, place):
    torch.manual_seed(0)
    made = [torch.randn(each) if isinstance(each, tuple) else torch.tensor(each) for each in CALLS[name][1]]
    return [_offset_view(each.to(place)) for each in made]


def _escaped(tensor):
    kept = []
    torch.func.grad(lambda one: kept.append(tensor + one.detach().to(tensor.dtype)) or one)(torch.zeros(()))
    return kept[0]


@pytest.mark.parametrize("bytes_left", [0, 68])
@pytest.mark.parametrize("name", CALLS)
def test_a_view_into_freed_storage_is_refused(place, name, bytes_left):
    function, forms = CALLS[name]
    for index in range(len(forms)):
        arguments = _arguments(name, place)
        arguments[index].untyped_storage().resize_(bytes_left)
        for _ in range(2):  # before and after the short path is open
            with pytest.raises(dw.ArgumentError, match="has no memory"):
                function(*arguments)
            function(*_arguments(name, place))


def test_freed_outputs_are_refused(place):
    x, w, _ = _arguments("dw", place)
    line, plan = _arguments("causal", place)[:2], dw.plan(x, w, **NCHW)
    for shape, write in [
        (IMAGE, lambda out: dw.conv2d(x, w, out=out, **NCHW)),
        (IMAGE, lambda out: plan(x, out)),
        (STATE, lambda out: dwt.causal_conv1d_fn(*line, return_final_states=True, final_states_out=out)),
    ]:
        write(out := _offset_view(x.new_zeros(shape)))
        out.untyped_storage().resize_(0)
        with pytest.raises(dw.ArgumentError, match="out has no memory"):
            write(out)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["dwt", "causal"])
def test_storage_freed_before_the_backward_pass_is_refused(place, name, create_graph):
    for freed in range(3):
        x, w, *rest = _arguments(name, place)
        y = CALLS[name][0](x.requires_grad_(), w.requires_grad_(), *rest)
        grad = _offset_view(y.detach())
        torch.autograd.grad(y, (x, w), grad, retain_graph=True)
        (x, w, grad)[freed].untyped_storage().resize_(0)
        with pytest.raises(dw.ArgumentError, match="has no memory"):
            torch.autograd.grad(y, (x, w), grad, create_graph=create_graph)


@pytest.mark.parametrize("disguise", [lambda tensor: torch._neg_view(-tensor), _escaped], ids=["negated", "escaped"])
@pytest.mark.parametrize("name", CALLS)
def test_values_are_read_as_pytorch_reads_them(place, name, disguise):
    function, forms = CALLS[name]
    expected = function(*_arguments(name, place))
    for index in [*range(len(forms))] * 2:
        arguments = _arguments(name, place)
        arguments[index] = disguise(arguments[index])
        assert_close(function(*arguments), expected)


@pytest.mark.parametrize("name", CALLS)
def test_a_view_of_zeros_without_memory(place, name):
    x, *rest = _arguments(name, place)
    expected = CALLS[name][0](x.zero_(), *rest)
    zeros = torch._efficientzerotensor((2, *x.shape), device=place)[1]
    assert_close(CALLS[name][0](zeros, *_arguments(name, place)[1:]), expected)


def test_a_subclass_whose_operators_are_its_own_is_refused():
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
            return NotImplemented

    x, w, _ = _arguments("dw", "cpu")
    with pytest.raises(dw.ArgumentTypeError, match=r"x is no plain dense tensor.*Doubled"):
        dw.conv2d(torch.Tensor._make_subclass(Doubled, x), w, **NCHW)


@pytest.mark.parametrize("name", ["dw", "dw_gradient", "plan"])
def test_a_gradient_is_never_dropped(place, name):
    function, forms = CALLS[name]
    expected = function(*_arguments(name, place))
    for index in range(len(forms)):
        arguments = _arguments(name, place)
        arguments[index].requires_grad_()
        with torch.no_grad():
            assert_close(function(*arguments), expected)
        with pytest.raises(dw.ArgumentError, match=r"requires a gradient.*depthwise\.torch.*detach.*no_grad"):
            function(*arguments)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_plans_and_models_drop_no_gradient_in_either_mode():
    graph, forward_ad = dw.Graph(), torch.autograd.forward_ad
    graph.output(graph.apply("conv2d", graph.input(IMAGE), np.ones((3, 3, 1, 5), np.float32)))
    x, w, _ = _arguments("dw", "cpu")
    for function in (dw.Model(graph), dw.plan(x, w, **NCHW)):
        function(x)
        with pytest.raises(dw.ArgumentError, match="requires a gradient"):
            function(x.detach().requires_grad_())
        with forward_ad.dual_level(), pytest.raises(dw.ArgumentError, match="requires a gradient"):
            function(forward_ad.make_dual(x, x))


def _with_fake_results(call):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        call()


INTERCEPTIONS = {
    "fake_tensors": _with_fake_results,
    "functionalize": lambda call: torch.func.functionalize(lambda _: call())(torch.ones(1)),
    "grad": lambda call: torch.func.grad(lambda scale: (scale * call()).sum())(torch.ones(1)),
    "make_fx": lambda call: torch.fx.experimental.proxy_tensor.make_fx(lambda: call())(),
}


@pytest.mark.parametrize("interception", INTERCEPTIONS)
def test_a_repeated_call_is_refused_where_its_result_would_hold_no_values(interception):
    graph = dw.Graph()
    graph.output(graph.apply("conv2d", graph.input(IMAGE), np.ones((3, 3, 1, 5), np.float32)))
    x, w, _ = _arguments("dw", "cpu")
    model, plan = dw.Model(graph), dw.plan(x, w, **NCHW)
    for call in (lambda: dw.conv2d(x, w, **NCHW), lambda: plan(x), lambda: model(x)[0]):
        expected = [call() for _ in range(3)][-1]
        with pytest.raises(dw.ArgumentTypeError, match=r"no plain dense tensor|being traced"):
            INTERCEPTIONS[interception](call)
        assert_close(call(), expected)


def test_a_parameter_can_be_quantized():
    """Integers carry no gradient in PyTorch either, so none is dropped."""
    weight = torch.nn.Parameter(torch.tensor([-1.0, 0.26, 100.0]))
    assert dw.quantize(weight, 0.25).tolist() == [-4, 1, 127]


def test_writing_a_parameter_under_no_grad_is_seen_by_autograd(place):
    x, w, _ = _arguments("dw", place)
    out, plan = torch.nn.Parameter(torch.zeros_like(x)), dw.plan(x, w, **NCHW)
    writes = [lambda: plan(x, out), lambda: dw.conv2d_input_gradient(x, w, IMAGE, out=out, **NCHW)]
    for write in writes * 2:
        version = out._version
        with torch.no_grad():
            write()
        assert out._version > version
