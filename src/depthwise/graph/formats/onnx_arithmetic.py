"""ONNX's elementwise operators, reductions and casts."""

import math
from functools import partial, reduce

import numpy as np

from depthwise.activation import Activation
from depthwise.dtypes import QUANTIZED
from depthwise.graph import limits
from depthwise.graph.formats import onnx_gelu
from depthwise.graph.formats.files import UnsupportedError
from depthwise.graph.formats.onnx_call import Call, Translators
from depthwise.graph.formats.onnx_tensors import type_name
from depthwise.graph.values import Quantization, Value

# The activation's name, and for each of its parameters the attribute and that one's default.
_ACTIVATIONS: dict[str, tuple[str, dict[str, tuple[str, float]]]] = {
    **{name: (name.lower(), {}) for name in ("Sigmoid", "Tanh", "Softplus", "Abs", "Sqrt", "HardSwish")},
    "LeakyRelu": ("leaky_relu", {"slope": ("alpha", 0.01)}),
    "Elu": ("elu", {"alpha": ("alpha", 1.0)}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": ("alpha", 0.2), "beta": ("beta", 0.5)}),
    "com.microsoft.Gelu": ("gelu", {}),
}
# Those that have the same inputs in the graph form, and no attributes.
_PLAIN = {
    **{name: name.lower() for name in ("Add", "Exp", "Log", "Erf", "Floor", "Ceil", "Equal", "Less", "Greater")},
    **{name: name.lower() for name in ("Where", "Range")},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Not")},
    "Sub": "subtract",
    "Div": "divide",
    "Round": "rint",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
}
_REDUCTIONS = {"Mean": "mean", "Sum": "sum", "Max": "max", "Min": "min", "Prod": "product"}
_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def _activated(call: Call, x: Value, name: str, **parameters: float) -> Value:
    return call.apply("activation", x, activation=Activation(name, **parameters))


def activation(kind: str, call: Call, x: Value | None = None) -> Value:
    name, attributes = _ACTIVATIONS[kind]
    return _activated(call, x or call.real(0), name, **{key: call.number(*each) for key, each in attributes.items()})


def _relu(call: Call) -> Value:
    if call.tensors.type_of(call[0]) in QUANTIZED:
        return call.apply("clip", call[0], lower=call.meaning(0.0))
    return _activated(call, call[0], "relu")


def _prelu(call: Call) -> Value:
    shape = call.tensors.fixed_shape(call[1])
    # Before broadcasting was specified, exporters meant a list of slopes for the channels, not for the last axis.
    if call.opset < 7 and (shape is None or (len(shape) == 1 and shape != (1,))):
        raise UnsupportedError("with a list of slopes before operator set 7")
    return _plain("prelu", call)


def _clip(call: Call) -> Value:
    if call.opset < 11:
        return call.apply("clip", call[0], lower=call.number("min", -math.inf), upper=call.number("max", math.inf))
    lower, upper = (bound and call.meaning(bound) for bound in (call.optional(1), call.optional(2)))
    return call.apply("clip", call[0], lower=lower, upper=upper)


def _gelu(call: Call) -> Value:
    if (approximation := call.word("approximate", "none")) not in ("none", "tanh"):
        raise UnsupportedError(f"with the approximation {approximation}")
    return _activated(call, call.real(0), "gelu_tanh" if approximation == "tanh" else "gelu")


def swish(call: Call, alpha: float) -> Value:
    x = call.real(0)
    if alpha == 1:
        return _activated(call, x, "silu")
    return call.apply("multiply", x, call.apply("multiply", x, np.float32(alpha), activation="sigmoid"))


def _selu(call: Call) -> Value:
    y = _activated(call, call.real(0), "elu", alpha=call.number("alpha", _SELU_ALPHA))
    return _activated(call, y, "linear", a=call.number("gamma", _SELU_GAMMA))


def _mish(call: Call) -> Value:
    return call.apply("multiply", call[0], _activated(call, _activated(call, call.real(0), "softplus"), "tanh"))


def _negative(call: Call) -> Value:
    if call.tensors.is_computed(call[0]):
        return _activated(call, call.real(0), "linear", a=-1)
    return call.apply("multiply", call[0], np.int8(-1))


def _plain(operator: str, call: Call) -> Value:
    return call.apply(operator, *map(call.real, range(call.input_count)))


def _multiply(call: Call) -> Value:
    if x := onnx_gelu.argument(call.tensors, call[0], call[1]):
        return _activated(call, x, "gelu")
    return _plain("multiply", call)


def _of_all(operator: str, call: Call) -> Value:
    others = map(call.real, range(1, call.input_count))
    return call.apply("identity", reduce(partial(call.apply, operator), others, call.real(0)))


def _power(call: Call) -> Value:
    x, known = call.real(0), call.tensors.known(call[1])
    exponent = known.item() if known is not None and known.shape in ((), (1,)) else None
    if not call.tensors.is_computed(x) or exponent not in (0.5, 2, 3):
        return call.apply("power", x, call.real(1), dtype=call.tensors.type_of(x) or None)
    y = _activated(call, x, "sqrt" if exponent == 0.5 else "square")
    return call.apply("multiply", y, x) if exponent == 3 else y


def reduction(operator: str, call: Call, x: Value, axes: Value | list[int] | None) -> Value:
    keepdims, skips_empty = bool(call.integer("keepdims", 1)), call.integer("noop_with_empty_axes", 0)
    if call.is_empty(axes):
        return call.apply("identity", x) if skips_empty else call.apply(operator, x, keepdims=keepdims)
    if isinstance(axes, Value) and call.tensors.fixed_shape(axes) is None and not skips_empty:
        # Axes that are computed at load may turn out to be none, which means all. Otherwise this range is empty.
        first = call.apply("multiply", call.apply("product", call.apply("shape", axes)), limits.RANK)
        axes = call.apply(
            "concatenate", call.apply("reshape", axes, shape=-1), call.apply("range", first, call.rank(x), 1)
        )
    return call.apply(operator, x, axes=axes, keepdims=keepdims)


def _reduction(operator: str, call: Call) -> Value:
    return reduction(operator, call, call[0] if operator == "max" else call.real(0), call.listed("axes", 1))


def _length(call: Call) -> Value:
    squares = _activated(call, call.real(0), "square")
    return _activated(call, reduction("sum", call, squares, call.listed("axes", 1)), "sqrt")


def softmax(call: Call, x: Value, opset: int, log: bool = False) -> Value:
    axis = call.integer("axis", 1 if opset < 13 else -1)
    if opset >= 13 or axis == -1:
        return call.apply("softmax", x, axis=axis, log=log)
    # Early operator sets take all the axes from `axis` on as one.
    y = call.apply("softmax", call.apply("flatten", x, axis=axis), log=log)
    return call.apply("reshape", y, shape=call.apply("shape", x))


def _arg_max(call: Call) -> Value:
    keepdims, takes_last = bool(call.integer("keepdims", 1)), bool(call.integer("select_last_index", 0))
    return call.apply("arg_max", call[0], axis=call.integer("axis", 0), keepdims=keepdims, takes_last=takes_last)


def _cast_to(call: Call, dtype: str) -> Value:
    """It converts the stored numbers, whatever they stand for."""
    origin = call.tensors.origin(call[0])
    if origin.dtype == dtype and dtype in QUANTIZED:
        return call.apply("identity", call[0])
    is_dequantized = origin.quantization and "float" in dtype
    x = call.apply("dequantize", call[0], stored_as=Quantization(1.0)) if is_dequantized else call[0]
    return call.apply("cast", x, dtype=dtype)


def _cast_like(call: Call) -> Value:
    if not (dtype := call.tensors.type_of(call[1])):
        raise UnsupportedError("with a type that is not stated")
    return _cast_to(call, dtype)


def _reciprocal(call: Call) -> Value:
    x = call.real(0)
    return call.apply("divide", np.ones((), call.tensors.type_of(x) or "float32"), x)


TRANSLATORS: Translators = {
    **{kind: partial(activation, kind) for kind in _ACTIVATIONS},
    **{kind: partial(_plain, operator) for kind, operator in _PLAIN.items()},
    **{f"Reduce{kind}": partial(_reduction, operator) for kind, operator in _REDUCTIONS.items()},
    "Relu": _relu,
    "PRelu": _prelu,
    "Clip": _clip,
    "Gelu": _gelu,
    "Swish": lambda call: swish(call, call.number("alpha", 1)),
    "Selu": _selu,
    "Mish": _mish,
    "Neg": _negative,
    "Mul": _multiply,
    "Sum": partial(_of_all, "add"),
    "Max": partial(_of_all, "maximum"),
    "Min": partial(_of_all, "minimum"),
    "Mean": lambda call: call.apply("divide", _of_all("add", call), np.float32(call.input_count)),
    "Reciprocal": _reciprocal,
    "Pow": _power,
    "Mod": lambda call: _plain("fmod" if call.integer("fmod", 0) else "mod", call),
    "Softmax": lambda call: softmax(call, call.real(0), call.opset),
    "LogSoftmax": lambda call: softmax(call, call.real(0), call.opset, log=True),
    "ReduceL2": _length,
    "ArgMax": _arg_max,
    "Cast": lambda call: _cast_to(call, type_name(call.integer("to"))),
    "CastLike": _cast_like,
}
