"""Small networks around a depthwise layer, and their comparison with PyTorch in float64."""

import copy

import torch
from torch import nn

CHANNELS = 4


def depthwise(taps=3, stride=1, padding=1, multiplier=1, bias=False, rank=2, **settings):
    kind = getattr(nn, f"Conv{rank}d")
    return kind(CHANNELS, CHANNELS * multiplier, taps, stride, padding, groups=CHANNELS, bias=bias, **settings)


def pointwise(channels=CHANNELS, rank=2):
    return getattr(nn, f"Conv{rank}d")(channels, CHANNELS, 1)


def norm(channels=CHANNELS, rank=2, **settings):
    """A batch norm with none of its tensors at their initial values. It reaches both bounds of a ReLU6."""
    made = getattr(nn, f"BatchNorm{rank}d")(channels, **settings)
    with torch.no_grad():
        if made.affine:
            made.weight.uniform_(2, 4)[0].neg_()
            made.bias.uniform_(-1, 2)
        if made.track_running_stats:
            made.running_mean.normal_()
            made.running_var.uniform_(0.5, 2)
    return made


def block(activation=nn.ReLU6, layer=None, rank=2, **settings):
    """The middle of MobileNetV2's block. The settings are its norms'."""
    layer = layer or depthwise(rank=rank)
    channels = layer.out_channels
    return nn.Sequential(
        norm(rank=rank, **settings),
        activation(),
        layer,
        norm(channels, rank, **settings),
        activation(),
        pointwise(channels, rank),
    )


class Network(nn.Module):
    """Holds named modules, and computes `function(self, x)`."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.function(self, x)


def image(*size, batch=3, channels_last=True):
    x = torch.randn(batch, CHANNELS, *(size or (7, 6)))
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def outcome(model, run, x):
    """Everything that one step leaves behind, by name."""
    model.zero_grad()
    x = x.detach().clone().requires_grad_(torch.is_grad_enabled())
    y = run(x)
    if y.requires_grad:
        y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y))
    gradients = {f"gradient of {name}": each.grad for name, each in (("x", x), *model.named_parameters())}
    return {"result": y.detach(), **gradients, **{name: each.clone() for name, each in model.named_buffers()}}


def errors(found, exact):
    """Each tensor's distance from its exact value, relative to that value's size or to 1."""
    assert {name for name in found if found[name] is None} == {name for name in exact if exact[name] is None}
    assert all(found[name].shape == value.shape for name, value in exact.items() if value is not None)
    return {
        name: float((found[name].cpu().double() - value).norm() / value.double().norm().clamp(min=1))
        for name, value in exact.items()
        if value is not None
    }


def compare(model, wrap, *inputs, device="cpu", dtype=torch.float64, tolerance=1e-10, exact=None):
    """Step through the inputs with `wrap(model)`, and with a copy of the model that PyTorch runs in float64."""
    model.to(dtype)
    exact = copy.deepcopy(model if exact is None else exact).double()
    run = wrap(model.to(device))
    for x in inputs:
        found = errors(outcome(model, run, x.to(device, dtype)), outcome(exact, exact, x.to(dtype).double()))
        assert all(error < tolerance for error in found.values()), found


def _zero_gammas():
    model = block()
    with torch.no_grad():
        model[0].weight[1:3] = model[3].weight[2:] = 0
    return model


def _frozen():
    model = block()
    model[0].eval().requires_grad_(False)
    model[3].eval().requires_grad_(False)
    return model


def _one_in_evaluation(index):
    model = block()
    model[index].eval()
    return model


def _frozen_layer():
    model = block()
    model[2].requires_grad_(False)
    return model


def _no_longer_tracked():
    model = block()
    model[0].track_running_stats = model[3].track_running_stats = False
    return model


def _shared_norm():
    model = block()
    model[3] = model[0]
    return model


# Each makes a `block` whose norms are used in another way.
NORM_CASES = {
    "training": block,
    "evaluation": lambda: block().eval(),
    "first in evaluation": lambda: _one_in_evaluation(0),
    "second in evaluation": lambda: _one_in_evaluation(3),
    "frozen": _frozen,
    "frozen layer": _frozen_layer,
    "no affine parameters": lambda: block(affine=False),
    "no running statistics": lambda: block(track_running_stats=False).eval(),
    "no longer tracked": _no_longer_tracked,
    "momentum and eps": lambda: block(momentum=0.7, eps=0.1),
    "zero gammas": _zero_gammas,
    "one norm twice": _shared_norm,
    "bias": lambda: block(layer=depthwise(bias=True)),
    "bias in evaluation": lambda: block(layer=depthwise(bias=True)).eval(),
}
