"""The activations that a fused layer takes, with PyTorch's own function and derivative for each."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from depthwise.activation import PARAMETERS, Activation

_aten = torch.ops.aten


class _Rules(NamedTuple):
    """Both functions take the activation's parameters last."""

    function: Callable[..., Tensor]
    backward: Callable[..., Tensor]


_RULES = {
    "identity": _Rules(lambda x: x, lambda grad, x: grad),
    "relu": _Rules(functional.relu, lambda grad, x: _aten.threshold_backward(grad, x, 0)),
    "relu6": _Rules(functional.relu6, lambda grad, x: _aten.hardtanh_backward(grad, x, 0, 6)),
    "clamp": _Rules(functional.hardtanh, _aten.hardtanh_backward),
    "leaky_relu": _Rules(functional.leaky_relu, lambda *arguments: _aten.leaky_relu_backward(*arguments, False)),
    "hard_swish": _Rules(functional.hardswish, _aten.hardswish_backward),
    "silu": _Rules(functional.silu, _aten.silu_backward),
    "gelu": _Rules(functional.gelu, _aten.gelu_backward),
    "gelu_tanh": _Rules(
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda grad, x: _aten.gelu_backward(grad, x, approximate="tanh"),
    ),
}
NAMES = tuple(_RULES)


def _values(activation: Activation) -> list[float]:
    return [value for _, value in activation.parameters]


def apply(activation: Activation, x: Tensor) -> Tensor:
    return _RULES[activation.name].function(x, *_values(activation))


def backward(activation: Activation, grad: Tensor, x: Tensor) -> Tensor:
    """Return the gradient of the activation's input `x`, given that of its result."""
    return _RULES[activation.name].backward(grad, x, *_values(activation))


def to_text(activation: Activation) -> str:
    """Write an activation as an operator's argument, such as "leaky_relu 0.1"."""
    return " ".join([activation.name, *map(repr, _values(activation))])


def from_text(text: str) -> Activation:
    name, *values = text.split(" ")
    return Activation(name, **dict(zip(PARAMETERS.get(name, ()), map(float, values), strict=True)))
