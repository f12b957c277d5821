"""Defines in NumPy the derivatives of the activations that a backward kernel can fuse.

At a kink each has the value that PyTorch gives it. Their IR is in `kernels/common/derivatives.py`.
"""

import math

import numpy as np

from depthwise import reference
from depthwise.activation import Activation
from depthwise.dtypes import HostArray

DIFFERENTIABLE = ("identity", "relu", "relu6", "clamp", "leaky_relu", "hard_swish", "silu", "gelu", "gelu_tanh")
# The tanh form of GELU is x·sigmoid(x·(GELU_LINEAR + GELU_CUBIC·x²)).
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def bounds(activation: Activation) -> tuple[float, float] | None:
    """Return the interval that an activation clamps its argument to, if that is all it does."""
    if activation.name == "clamp":
        return activation["lower"], activation["upper"]
    return {"identity": (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}.get(activation.name)


def times_derivative(grad: HostArray, activation: Activation, x: HostArray) -> HostArray:
    """Multiply a gradient by an activation's derivative at x. Where the activation is flat the result is zero."""
    if activation.name == "identity":
        return grad
    if interval := bounds(activation):
        return np.where((x <= interval[0]) | ((x >= interval[1]) & (interval[1] < math.inf)), 0, grad)
    match activation.name:
        case "leaky_relu":
            return np.where(x > 0, grad, grad * activation["slope"])
        case "hard_swish":
            return np.where(x <= -3, 0, np.where(x < 3, grad * (x / 3 + 0.5), grad))
        case "gelu":
            below = (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2
            return np.asarray(grad * (below + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)))
    linear, cubic = {"silu": (1, 0), "gelu_tanh": (GELU_LINEAR, GELU_CUBIC)}[activation.name]
    gate = reference.activate(x * (linear + cubic * x * x) if cubic else x, Activation("sigmoid"))
    return np.asarray(grad * gate * (1 + x * (1 - gate) * (linear + 3 * cubic * x * x if cubic else 1)))
