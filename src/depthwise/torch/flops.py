"""Lets `FlopCounterMode` count the convolution operators, which it would take to cost nothing."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from depthwise.torch.geometry import Sizes


def _count(positions: Sizes, weights: Sizes) -> int:
    """Each weight is multiplied and added once at every position of the strided side, padding included."""
    return 2 * positions[0] * math.prod(positions[2:]) * math.prod(weights)


def _convolution(x: Sizes, w: Sizes, *_: Any, out_shape: Sizes) -> int:
    return _count(out_shape, w)


def _transposed_convolution(x: Sizes, w: Sizes, *_: Any, out_shape: Sizes) -> int:
    return _count(x, w)


def _weight_gradient(x: Sizes, grad: Sizes, *_: Any, out_shape: tuple[Sizes, Sizes]) -> int:
    return _count(grad, out_shape[0])


def register() -> None:
    """The operators must have been defined."""
    register_flop_formula(torch.ops.depthwise.convolution)(_convolution)
    register_flop_formula(torch.ops.depthwise.transposed_convolution)(_transposed_convolution)
    register_flop_formula(torch.ops.depthwise.weight_gradient)(_weight_gradient)
