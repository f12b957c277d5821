"""`fused_conv`, and the operators and norm arithmetic that it shares with the compiler back end."""

import collections
import copy

import pytest
from test_torch import place as place

import depthwise as dw

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")
blocks = pytest.importorskip("fused_blocks")
nn = torch.nn
block, depthwise, image, norm = blocks.block, blocks.depthwise, blocks.image, blocks.norm
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def fusing(model, activation="relu6", residual=False):
    """The function of a `block`, with its first five modules in one call."""
    layer = model[2]

    def run(x):
        neighbours = {
            "input_norm": model[0],
            "input_activation": activation,
            "norm": model[3],
            "activation": activation,
        }
        settings = (layer.bias, layer.stride, layer.padding, layer.dilation)
        return model[5:](dwt.fused_conv(x, layer.weight, *settings, **neighbours, residual=x if residual else None))

    return run


def calls(run, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(x)
    return [event.name for event in profile.events()]


@pytest.mark.parametrize("case", [*blocks.NORM_CASES, "cumulative average"])
def test_norms(place, case):
    model = blocks.NORM_CASES[case]() if case in blocks.NORM_CASES else block(momentum=None)
    blocks.compare(model, fusing, image(), image() + 1, image() * 2, device=place)
    found = calls(fusing(model), image().to(place, torch.float64))
    assert "depthwise::fused_convolution" in found and "aten::batch_norm" not in found


@pytest.mark.parametrize(
    ("module", "activation"),
    [
        (nn.Identity, None),
        (nn.SiLU, "silu"),
        pytest.param(nn.ReLU, "relu", marks=pytest.mark.full),
        pytest.param(nn.GELU, "gelu", marks=pytest.mark.full),
        pytest.param(lambda: nn.GELU("tanh"), "gelu_tanh", marks=pytest.mark.full),
        pytest.param(nn.Hardswish, "hardswish", marks=pytest.mark.full),
        pytest.param(lambda: nn.LeakyReLU(0.3), dw.Activation("leaky_relu", slope=0.3), marks=pytest.mark.full),
        pytest.param(nn.Hardtanh, dw.Activation("clamp", lower=-1, upper=1), marks=pytest.mark.full),
    ],
)
def test_activations_in_another_geometry(place, module, activation):
    model = block(module, depthwise((3, 2), (2, 1), (2, 0), 2, dilation=(1, 2)))
    blocks.compare(model, lambda model: fusing(model, activation), image(channels_last=False), device=place)


@pytest.mark.parametrize(
    "absent", [(0, 3), pytest.param((0,), marks=pytest.mark.full), pytest.param((3,), marks=pytest.mark.full)]
)
def test_activations_without_norms(place, absent):
    model = block()
    for index in absent:
        model[index] = nn.Identity()

    def wrap(model):
        first, second = (None if index in absent else model[index] for index in (0, 3))
        neighbours = {"input_norm": first, "input_activation": "relu6", "norm": second, "activation": "relu6"}
        return lambda x: model[5](dwt.fused_conv(x, model[2].weight, padding=1, **neighbours))

    blocks.compare(model, wrap, 4 * image(), device=place)


def test_one_dimension(place):
    blocks.compare(block(rank=1), fusing, image(9), device=place)


@pytest.mark.parametrize(("is_training", "has_gradients"), [(True, True), (True, False), (False, False)])
def test_residual(place, is_training, has_gradients):
    model = block().train(is_training)
    exact = blocks.Network(lambda m, x: m.block[5](m.block[:5](x) + x), block=model)
    with torch.set_grad_enabled(has_gradients):
        blocks.compare(exact, lambda whole: fusing(whole.block, residual=True), image(), device=place)


def assert_as_accurate_as_pytorch(draw, wrap, resolution):
    """Some gradients nearly cancel, so each tensor's mean error is judged by PyTorch's own. Return those errors."""
    found, usual, draws = collections.Counter(), collections.Counter(), 16
    for _ in range(draws):
        model, x = draw()
        exact, theirs = copy.deepcopy(model).cpu().double(), copy.deepcopy(model)
        expected = blocks.outcome(exact, exact, x.cpu().double())
        found.update(blocks.errors(blocks.outcome(model, wrap(fusing(model, "silu")), x), expected))
        usual.update(blocks.errors(blocks.outcome(theirs, wrap(theirs), x), expected))
    assert all(found[name] < 3 * max(usual[name], draws * resolution) for name in found), (found, usual)
    return {name: total / draws for name, total in found.items()}


@pytest.mark.parametrize("where", ["input", "bias"])
def test_a_mean_far_from_zero(place, where):
    """float32 resolves 1e-3 there. A variance from the sums of x and x² would have no right digit."""

    def draw():
        model = block(nn.SiLU, depthwise(bias=where == "bias"))
        if where == "bias":
            model[2].bias.requires_grad_(False).add_(1e4)
        return model.to(place), image(12, 12).to(place) + 1e4 * (where == "input")

    found = assert_as_accurate_as_pytorch(draw, lambda run: run, 1e-3)
    assert found["result"] < 3e-3 and max(found["0.running_var"], found["3.running_var"]) < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)])
@pytest.mark.parametrize("is_autocast", [True, pytest.param(False, marks=pytest.mark.full)])
def test_16_bits(place, dtype, is_autocast):
    def draw():
        return block(nn.SiLU).to(place, torch.float32 if is_autocast else dtype), (image(12, 12) + 5).to(place, dtype)

    assert_as_accurate_as_pytorch(draw, torch.autocast(place, dtype, enabled=is_autocast), torch.finfo(dtype).eps)


def test_one_value_for_each_channel():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        fusing(block())(image(1, 1, batch=1))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        fusing(block(layer=depthwise(padding=0)))(image(3, 3, batch=1))
    blocks.compare(block().eval(), fusing, image(1, 1, batch=1))


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    made = norm()
    made.register_forward_hook(lambda module, inputs, y: y + 1)
    return made


@pytest.mark.parametrize("make", [lambda: Doubled(4), hooked, lambda: nn.GroupNorm(2, 4), lambda: nn.SyncBatchNorm(4)])
def test_other_norms_are_called(make):
    model = block()
    model[0], model[3] = make(), make()
    blocks.compare(model, fusing, image())


@pytest.mark.parametrize("is_training", [True, False])
def test_second_derivatives(is_training):
    theirs = block(nn.SiLU).double().train(is_training)
    ours, x = copy.deepcopy(theirs), image().double()

    def penalty(run):
        return lambda x: torch.autograd.grad(run(x).square().sum(), x, create_graph=True)[0]

    found = blocks.outcome(ours, penalty(fusing(ours, "silu")), x)
    assert max(blocks.errors(found, blocks.outcome(theirs, penalty(theirs), x)).values()) < 1e-9


def test_transforms_and_empty_batches():
    model, x = block().double().eval(), image().double()
    torch.testing.assert_close(torch.func.jvp(fusing(model), (x,), (x,)), torch.func.jvp(model, (x,), (x,)))
    assert fusing(model)(x[:0]).shape == (0, 4, 7, 6)


def test_statistics_may_change_before_the_backward_pass():
    model, x = block().double().eval(), image().double().requires_grad_()
    expected = torch.autograd.grad(model(x).sum(), model[3].weight)
    ours, theirs = fusing(model)(x), model.train()(x)
    fusing(model)(x)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), model[3].weight), expected)
    theirs.sum().backward()


def test_only_the_inputs_of_the_norms_are_saved():
    model, x, saved = block(), image().requires_grad_(), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.add(each) or each, lambda each: each):
        dwt.fused_conv(x, model[2].weight, padding=1, input_norm=model[0], input_activation="relu6", norm=model[3])
    assert sum(each.shape == x.shape for each in saved) == 2


def test_flops_are_counted():
    from torch.utils.flop_counter import FlopCounterMode

    w, x = depthwise().weight, image().requires_grad_()
    y = dwt.fused_conv(x, w, padding=1, norm=norm())
    with FlopCounterMode(display=False) as counter:
        y.sum().backward()
    assert counter.get_total_flops() == 2 * 2 * 9 * x.numel()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"activation": "sqrt"}, dw.ArgumentError, "activation is 'sqrt'; a fused layer takes"),
        ({"norm": "batch"}, dw.ArgumentTypeError, "norm is a str"),
        ({"residual": 1.0}, dw.ArgumentTypeError, "residual is a float"),
        ({"weight": torch.ones(4, 3)}, dw.ArgumentError, r"weight has shape \(4, 3\)"),
        ({"weight": torch.ones(6, 1, 3, 3)}, dw.ArgumentError, "6"),
        ({"stride": 0}, dw.ArgumentError, "stride is 0"),
        ({"norm": nn.BatchNorm2d(5)}, RuntimeError, "4 elements"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        dwt.fused_conv(**{"input": image(), "weight": torch.ones(4, 1, 3, 3), **change})


def test_the_operators_check_their_operands(place):
    x, w, vector = image().to(place), torch.randn(4, 1, 3, 3, device=place), torch.rand(4, device=place)
    settings = ("relu6", "identity", [1, 1], [1, 1, 1, 1], [1, 1], True, False)
    forward, backward = torch.ops.depthwise.fused_convolution.default, torch.ops.depthwise.fused_gradients.default
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(
        forward, (x, w, None, vector, vector, None, None, None, x.shape, True, *settings), test_utils=checks
    )
    torch.library.opcheck(backward, (x, x, w, *[vector] * 3, x, *[vector] * 4, None, *settings), test_utils=checks)
    for shift, message in ((vector[:3], "input_shift has the shape"), (None, "input_shift is missing")):
        with pytest.raises(dw.ArgumentError, match=message):
            forward(x, w, None, vector, shift, None, None, None, x.shape, True, *settings)
