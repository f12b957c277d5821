"""TFLite's elementwise operators, reductions and conversions."""

from functools import partial

import numpy as np

from depthwise.activation import Activation
from depthwise.dtypes import QUANTIZED
from depthwise.graph.formats.files import UnsupportedError
from depthwise.graph.formats.tflite_call import Call, Translators, quantization
from depthwise.graph.values import Quantization, Value

_ACTIVATIONS = {
    "RELU": Activation("relu"),
    "RELU6": Activation("relu6"),
    "RELU_N1_TO_1": Activation("clamp", lower=-1, upper=1),
    "RELU_0_TO_1": Activation("clamp", lower=0, upper=1),
    "LOGISTIC": Activation("sigmoid"),
    **{name.upper(): Activation(name) for name in ("tanh", "hard_swish", "elu", "abs", "square", "sqrt")},
}
# Those that have the same inputs in the graph form, and no options.
_PLAIN = {
    **{name.upper(): name for name in ("exp", "log", "prelu", "quantize", "floor", "ceil", "range")},
    **{name.upper(): name for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")},
    **{name.upper(): name for name in ("logical_and", "logical_or", "logical_not")},
    "ROUND": "rint",
    "FLOOR_DIV": "floor_divide",
    "FLOOR_MOD": "mod",
    "SELECT_V2": "where",
}
_FUSING = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
_REDUCTIONS = {"MEAN": "mean", "SUM": "sum", "REDUCE_MAX": "max", "REDUCE_MIN": "min", "REDUCE_PROD": "product"}
_LEAST_LENGTH = 1e-6


def _activation(activation: Activation, call: Call) -> Value:
    return call.result("activation", call[0], activation=activation)


def _leaky_relu(call: Call) -> Value:
    return _activation(Activation("leaky_relu", slope=call.options("LeakyRelu", "Alpha")[0]), call)


def _gelu(call: Call) -> Value:
    return _activation(Activation("gelu_tanh" if call.options("Gelu", "Approximate")[0] else "gelu"), call)


def _negative(call: Call) -> Value:
    x, y = quantization(call.declared(0)), quantization(call.output())
    # LiteRT negates the stored integers, which is to negate what they stand for only between such tensors.
    if x and y and (x.scale, x.zero_point) != (y.scale, -y.zero_point):
        raise UnsupportedError("between scales that differ, or zero points that are not opposite")
    if call.tensors.is_computed(call[0]):
        return _activation(Activation("linear", a=-1), call)
    return call.result("multiply", call[0], np.array(-1).astype(call[0].dtype or "int32"))


def _plain(operator: str, call: Call) -> Value:
    return call.result(operator, *call.inputs())


def _extreme(operator: str, call: Call) -> Value:
    return call.result(operator, call.stored_as_output(0), call.stored_as_output(1))


def _select(call: Call) -> Value:
    """Unlike SELECT_V2's, a condition with one axis chooses along the first."""
    condition, rank = call[0], len(call.declared(1).shape)
    if len(call.declared(0).shape) == 1 and rank > 1:
        condition = call.apply("unsqueeze", condition, axes=range(1, rank))
    return call.result("where", condition, call[1], call[2])


def _fusing(kind: str, call: Call) -> Value:
    if kind in ("Add", "Sub"):
        call.options(kind, "PotScaleInt16")  # which concerns 16-bit tensors alone
    return call.result(_FUSING[kind], call[0], call[1], activation=call.activation(kind))


def _refuse_8_bits(call: Call) -> None:
    """An operator that becomes several nodes has no quantization for the tensors between them."""
    if call.output().dtype in QUANTIZED:
        raise UnsupportedError(f"on {call.output().dtype}")


def _add_all(call: Call) -> Value:
    _refuse_8_bits(call)
    total, *others = call.inputs()
    for other in others:
        total = call.apply("add", total, other)
    return call.result("identity", total)


def _squared_difference(call: Call) -> Value:
    _refuse_8_bits(call)
    return call.result("subtract", call[0], call[1], activation="square")


def _reciprocal_root(call: Call) -> Value:
    _refuse_8_bits(call)
    return call.result("divide", np.float32(1), call.apply("activation", call[0], activation="sqrt"))


def _to_unit_length(call: Call) -> Value:
    _refuse_8_bits(call)
    squares = call.apply("activation", call[0], activation="square")
    length = call.apply("activation", call.apply("sum", squares, axes=-1, keepdims=True), activation="sqrt")
    divisor = call.apply("clip", length, lower=_LEAST_LENGTH)
    call.expect("L2Norm", "FusedActivationFunction")
    return call.result("divide", call[0], divisor)


def _power(call: Call) -> Value:
    exponent = call[1].array.ravel().tolist() if call[1].is_constant and call[1].shape in ((), (1,)) else None
    if call.tensors.is_computed(call[0]) and exponent in ([2], [0.5]):
        return _activation(Activation("square" if exponent == [2] else "sqrt"), call)
    return call.result("power", call[0], call[1])


def _reduction(operator: str, call: Call) -> Value:
    return call.result(operator, call[0], axes=call[1], keepdims=call.options("Reducer", "KeepDims")[0])


def _arg_max(call: Call) -> Value:
    call.expect_type("ArgMax", "OutputType", call.output().dtype)
    return call.result("arg_max", call[0], axis=call[1])


def _cast(call: Call) -> Value:
    """It converts the stored numbers, whatever they stand for."""
    call.options("Cast", "InDataType", "OutDataType")  # LiteRT too goes by the tensors' types
    if call[0].is_float and call.output().dtype in QUANTIZED and call.tensors.is_computed(call[0]):
        raise UnsupportedError(f"from {call[0].dtype} to {call.output().dtype}")
    if call[0].quantization and call.output().dtype == "float32":
        return call.result("dequantize", call[0], stored_as=Quantization(1.0))
    return call.result("cast", call[0])


TRANSLATORS: Translators = {
    **{name: partial(_activation, activation) for name, activation in _ACTIVATIONS.items()},
    **{name: partial(_plain, operator) for name, operator in _PLAIN.items()},
    **{kind.upper(): partial(_fusing, kind) for kind in _FUSING},
    **{name: partial(_reduction, operator) for name, operator in _REDUCTIONS.items()},
    **{name.upper(): partial(_extreme, name) for name in ("maximum", "minimum")},
    "LEAKY_RELU": _leaky_relu,
    "GELU": _gelu,
    "NEG": _negative,
    "ADD_N": _add_all,
    "SQUARED_DIFFERENCE": _squared_difference,
    "POW": _power,
    "SOFTMAX": lambda call: call.result("softmax", call[0], beta=call.options("Softmax", "Beta")[0]),
    "LOG_SOFTMAX": lambda call: call.result("softmax", call[0], log=True),
    "RSQRT": _reciprocal_root,
    "L2_NORMALIZATION": _to_unit_length,
    "ARG_MAX": _arg_max,
    "SELECT": _select,
    "CAST": _cast,
    "DEQUANTIZE": lambda call: call.result("cast" if call.declared(0).dtype == "float16" else "dequantize", call[0]),
}
