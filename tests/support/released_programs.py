"""Programs that run both on release 0.1.0, which made the files in tests/data/released, and on today's code.

The stored files name this module and its classes, so they must keep their names.
"""

import math
import os
import platform
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch import nn

import depthwise as dw
import depthwise.torch as dwt
from depthwise.target import CpuTarget

QUANT = dw.Quant((0.5, 3), (0.25, 0), (2.0, -5))


def numbers(*shape, dtype="float32"):
    """Return small whole numbers, whose sums are exact in any order."""
    count = math.prod(shape)
    return ((np.arange(count) ** 2 * 7 + np.arange(count) // 3 + count) % 11 - 5).reshape(shape).astype(dtype)


def tensor(*shape):
    return torch.from_numpy(numbers(*shape)) / 4


def baseline_cpu(runtime_class):
    """Return a CPU runtime that any host can run, under the name that the stored tuning results give it."""
    architecture = "aarch64" if platform.machine().lower() in ("aarch64", "arm64") else "x86_64"
    runtime = runtime_class(CpuTarget(architecture, 16, 16, False, False, False))
    runtime.device = replace(runtime.device, description="x86_64 nehalem, 128-bit vectors")
    return runtime


def _layer(device, x=(2, 6, 7, 8), w=(3, 3, 8), biases=0, dtype="float32", function=dw.conv2d, **options):
    bias = numbers(biases, dtype="int32" if dtype == "int8" else dtype) if biases else None
    return function(numbers(*x, dtype=dtype), numbers(*w, dtype=dtype), bias, device=device, **options)


def _uint8(device):
    x, w = (numbers(*shape, dtype="int16") * 25 + 128 for shape in ((2, 6, 7, 8), (3, 3, 8)))
    quant = dw.Quant((0.5, 128), (0.25, 100), (400.0, 120), "onnx")
    return dw.conv2d(x.astype(np.uint8), w.astype(np.uint8), quant=quant, device=device)


def _input_gradient(device):
    return dw.conv2d_input_gradient(numbers(2, 4, 4, 8), numbers(3, 3, 8), (2, 9, 9, 4), stride=2, device=device)


def _weight_gradient(device):
    return dw.conv2d_weight_gradient(numbers(2, 6, 7, 8), numbers(2, 4, 5, 8), (3, 3, 8), device=device)


def _bias_gradient(device):
    x = numbers(2, 4, 6, 7)
    gradients = dw.conv2d_weight_gradient(x, x, (4, 1, 3, 3), bias=True, padding=1, layout="NCHW", device=device)
    return np.concatenate([each.ravel() for each in gradients])


def _size_generic(device):
    with mock.patch.dict(os.environ, DEPTHWISE_SPECIALIZED_SIZES="0"):
        return _layer(device, (1, 9, 21, 4), (3, 3, 4), padding=1)


def _channel_slices(device):
    out = np.zeros((2, 4, 5, 24), np.float32)
    dw.conv2d(numbers(2, 6, 7, 16)[..., 4:12], numbers(3, 3, 8), out=out[..., 8:16], device=device)
    return out


def _weights_by_channel(device):
    return dw.conv2d(numbers(2, 6, 7, 8), numbers(8, 3, 3), weight_layout="CHW", device=device)


def _autocast(device):
    with torch.autocast(device, torch.bfloat16):
        return dwt.conv2d(tensor(2, 4, 6, 7).bfloat16(), tensor(4, 1, 3, 3)).float().numpy()


def _planned_as_mali(device):
    x = numbers(2, 6, 7, 8)
    return dw.plan(x, numbers(3, 3, 8), device=device, plan_as="Mali-G78")(x)


_ON_BOTH = {
    "nhwc": partial(_layer, padding=1),
    "nchw-stride-dilation": partial(_layer, x=(2, 4, 9, 9), w=(4, 1, 3, 2), layout="NCHW", stride=2, dilation=(1, 2)),
    "odd-channels-multiplier": partial(_layer, x=(2, 5, 5, 3), w=(3, 3, 6), biases=6),
    "nlc-causal": partial(_layer, x=(2, 20, 8), w=(4, 8), function=dw.conv1d, padding="causal"),
    "ncl": partial(_layer, x=(2, 4, 20), w=(4, 1, 3), biases=4, function=dw.conv1d, layout="NCL"),
    "float16-relu6": partial(_layer, biases=8, dtype="float16", activation="relu6"),
    "leaky-relu": partial(_layer, activation=dw.Activation("leaky_relu", slope=0.25)),
    "half-open-clamp": partial(_layer, activation=dw.Activation("clamp", upper=6)),
    "weights-by-channel": _weights_by_channel,
    "int8": partial(_layer, biases=8, dtype="int8", quant=QUANT, activation="relu"),
    "uint8": _uint8,
    "transposed": partial(_layer, x=(1, 3, 4, 8), biases=8, function=dw.conv_transpose2d, stride=2, padding=1),
    "input-gradient": _input_gradient,
    "weight-gradient": _weight_gradient,
    "bias-gradient": _bias_gradient,
    "size-generic": _size_generic,
}
# Each takes a device, needs one kernel and returns an array. "gpu" is the simulated one.
TUNED_CALLS = {
    "cpu": _ON_BOTH | {"channel-slices": _channel_slices, "autocast": _autocast},
    "gpu": _ON_BOTH
    | {"half-sums": partial(_layer, dtype="float16", accumulate="float16"), "planned-as-mali": _planned_as_mali},
}


class CausalConv1d(nn.Conv1d):
    """A user's subclass, for which `convert` makes a class that has no name of its own."""

    def forward(self, x):
        return super().forward(nn.functional.pad(x, (self.kernel_size[0] - 1, 0)))


def filled(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(tensor(*parameter.shape))
    return model


def layers():
    """Return an unconverted model with each class that `convert` takes, and a layer that it leaves."""
    return filled(
        nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=1, groups=4),
            nn.Conv2d(4, 4, 1),
            nn.ConvTranspose2d(4, 4, 3, stride=2, groups=4, bias=False),
            nn.Flatten(2),
            nn.Conv1d(4, 8, 3, stride=2, padding=1, padding_mode="reflect", groups=4),
            CausalConv1d(8, 8, 4, groups=8),
            nn.ConvTranspose1d(8, 8, 2, stride=2, groups=8),
        )
    )


class Exported(nn.Module):
    """Calls each operator that an exported program may hold."""

    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=4)
        self.up = nn.ConvTranspose2d(4, 4, 2, stride=2, groups=4, bias=False)
        self.weight, self.bias = nn.Parameter(torch.empty(4, 3)), nn.Parameter(torch.empty(4))

    def forward(self, x, state):
        y = self.up(self.down(x))
        line = dwt.causal_conv1d_fn(y.flatten(2), self.weight, self.bias, activation="silu")
        return y, line, dwt.causal_conv1d_update(line[:, :, -1], state, self.weight, self.bias)
