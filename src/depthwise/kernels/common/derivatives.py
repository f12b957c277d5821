"""Emits the IR of the activations' derivatives, which `problem/derivatives.py` defines."""

import math

from depthwise.activation import Activation
from depthwise.ir import Builder, Expr, minimum, multiply_add, rough_exp2, rough_reciprocal, select
from depthwise.kernels.common.activations import activate
from depthwise.kernels.common.elementary import Decay, precision, times_normal_tail
from depthwise.problem.derivatives import GELU_CUBIC, GELU_LINEAR, bounds

_SIGMOID = Activation("sigmoid")


def sigmoid(k: Builder, x: Expr, is_rough: bool) -> Expr:
    """Return the logistic function of a named value. The rough one takes a GPU four instructions."""
    if is_rough:
        return k.let("gate", rough_reciprocal(rough_exp2(x * -math.log2(math.e)) + 1.0))
    return activate(k, _SIGMOID, x)


def times_derivative(k: Builder, grad: Expr, activation: Activation, x: Expr, is_rough: bool) -> Expr:
    """Multiply a gradient by an activation's derivative at x. Both are named float32 or float64 values."""
    if activation.name == "identity":
        return grad
    if interval := bounds(activation):
        is_flat = x <= interval[0] if interval[1] == math.inf else (x <= interval[0]) | (x >= interval[1])
        return k.let("passed", select(is_flat, 0.0, grad))
    match activation.name:
        case "leaky_relu":
            result = select(x > 0.0, grad, grad * activation["slope"])
        case "hard_swish":
            result = select(x <= -3.0, 0.0, select(x < 3.0, grad * multiply_add(x, 1 / 3, 0.5), grad))
        case "silu":
            gate = sigmoid(k, x, is_rough)
            result = grad * multiply_add(x * gate, 1.0 - gate, gate)
        case "gelu_tanh":
            square = k.let("square", x * x)
            gate = sigmoid(k, k.let("exponent", x * multiply_add(square, GELU_CUBIC, GELU_LINEAR)), is_rough)
            result = grad * multiply_add(
                x * gate * (1.0 - gate), multiply_add(square, 3 * GELU_CUBIC, GELU_LINEAR), gate
            )
        case _:
            magnitude = k.let("magnitude", minimum(abs(x), precision(x).normal_limit))
            tail = k.let("tail", times_normal_tail(k, magnitude, 1.0))
            density = Decay(k, k.let("exponent", magnitude * magnitude * 0.5))
            result = grad * (select(x < 0.0, tail, 1.0 - tail) + density.times(x * (2 * math.pi) ** -0.5))
    return k.let("passed", result)
