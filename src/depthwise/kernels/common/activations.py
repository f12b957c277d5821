"""Emits the IR of every activation. Each keeps a NaN, and takes its limit at an infinity."""

import math
from collections.abc import Callable
from fractions import Fraction

from depthwise.activation import Activation
from depthwise.ir import Builder, Expr, fma, maximum, minimum, multiply_add, select, sqrt
from depthwise.kernels.common.elementary import Decay, log_one_plus, precision, split, times_normal_tail

_SQRT_8_OVER_PI = Fraction("1.595769121605730711759784239737527473903434524")


def _magnitude(k: Builder, x: Expr) -> Expr:
    return k.let("magnitude", minimum(abs(x), precision(x).decay_limit))


def _clamp(k: Builder, x: Expr, lower: float, upper: float) -> Expr:
    raised = x if lower == -math.inf else k.let("above", maximum(x, lower))
    return raised if upper == math.inf else minimum(raised, upper)


def _softplus(k: Builder, x: Expr) -> Expr:
    return maximum(x, 0.0) + log_one_plus(k, k.let("decay", Decay(k, _magnitude(k, x)).value()))


def _elu(k: Builder, x: Expr, alpha: float) -> Expr:
    return select(x < 0.0, Decay(k, _magnitude(k, x)).minus_one() * alpha, x)


def _sigmoid(k: Builder, x: Expr) -> Expr:
    decay = k.let("decay", Decay(k, _magnitude(k, x)).value())
    return select(x < 0.0, decay, 1.0) / (decay + 1.0)


def _tanh(k: Builder, x: Expr, a: float, b: float) -> Expr:
    # In this order no step is subnormal unless the result is, which matters where such numbers are flushed.
    doubled = k.let("doubled", x * (2.0 * b) if abs(b) < 2.0**126 else x * b * 2.0)
    drop = k.let("drop", Decay(k, _magnitude(k, doubled)).minus_one())
    return select(doubled < 0.0, drop, abs(drop)) * a / (drop + 2.0)


def _hard_swish(k: Builder, x: Expr) -> Expr:
    above = k.let("above", maximum(x, -3.0))
    return above * (minimum(above + 3.0, 6.0) * (1 / 6))


def _hard_sigmoid(k: Builder, x: Expr, alpha: float, beta: float) -> Expr:
    # Adding the root first keeps the result accurate beside it, where alpha·x + beta cancels.
    has_root = abs(beta) < abs(alpha) * 2**20
    line = (x + beta / alpha) * alpha if has_root else fma(x, alpha, beta)
    return _clamp(k, k.let("line", line), 0.0, 1.0)


def _logistic_gate(x: Expr, magnitude: Expr, decay: Decay) -> Expr:
    """Compute x·sigmoid(u) for an odd u(x), given e^-|u|, as relu(x) less what the gate holds back."""
    return maximum(x, 0.0) - decay.times(magnitude / (decay.value() + 1.0))


def _silu(k: Builder, x: Expr) -> Expr:
    magnitude = _magnitude(k, x)
    return _logistic_gate(x, magnitude, Decay(k, magnitude))


def _gelu(k: Builder, x: Expr) -> Expr:
    magnitude = k.let("magnitude", minimum(abs(x), precision(x).normal_limit))
    return maximum(x, 0.0) - times_normal_tail(k, magnitude, magnitude)


def _gelu_tanh(k: Builder, x: Expr) -> Expr:
    # u = a·(linear + cubic·a²). The exponential magnifies u's rounding errors, so they are carried along.
    linear, linear_low = split(_SQRT_8_OVER_PI, x)
    cubic, cubic_low = split(_SQRT_8_OVER_PI * Fraction("0.044715"), x)
    a = k.let("magnitude", minimum(abs(x), (precision(x).decay_limit / cubic) ** (1 / 3) - 0.25))
    square = k.let("square", a * a)
    term = k.let("term", square * cubic)
    term_low = fma(square, cubic, -term) + multiply_add(fma(a, a, -square), cubic, square * cubic_low)
    slope = k.let("slope", term + linear)
    slope_low = (minimum(term, linear) - (slope - maximum(term, linear))) + (term_low + linear_low)
    u = k.let("exponent", a * slope)
    return _logistic_gate(x, a, Decay(k, u, multiply_add(a, slope_low, fma(a, slope, -u))))


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "relu": lambda k, x: maximum(x, 0.0),
    "relu6": lambda k, x: _clamp(k, x, 0.0, 6.0),
    "bounded_relu": lambda k, x, upper: _clamp(k, x, 0.0, upper),
    "clamp": _clamp,
    "leaky_relu": lambda k, x, slope: select(x < 0.0, x * slope, x),
    "softplus": _softplus,
    "elu": _elu,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "abs": lambda k, x: abs(x),
    "square": lambda k, x: x * x,
    "sqrt": lambda k, x: sqrt(x),
    "linear": lambda k, x, a, b: fma(x, a, b),
    "hard_swish": _hard_swish,
    "hard_sigmoid": _hard_sigmoid,
    "silu": _silu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}


def activate(k: Builder, activation: Activation, total: Expr) -> Expr:
    """Apply an activation to a named float32 or float64 value."""
    if activation.name == "identity":
        return total
    return k.let("activated", _FUNCTIONS[activation.name](k, total, **dict(activation.parameters)))
