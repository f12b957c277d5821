"""The operators that ONNX Runtime's optimiser leaves in the files that it saves."""

from depthwise.activation import IDENTITY, Activation
from depthwise.errors import ModelError
from depthwise.graph.formats import onnx_arithmetic, onnx_layers
from depthwise.graph.formats.files import UnsupportedError
from depthwise.graph.formats.onnx_call import Call, Translators
from depthwise.graph.values import Value

# The activation's name, and its parameters in the file's order.
_ACTIVATIONS = {
    **{name: (name.lower(), ()) for name in ("Relu", "Sigmoid", "Tanh", "Softplus")},
    "LeakyRelu": ("leaky_relu", ("slope",)),
    "Elu": ("elu", ("alpha",)),
    "HardSigmoid": ("hard_sigmoid", ("alpha", "beta")),
    "Clip": ("clamp", ("lower", "upper")),
}


def _activation(call: Call, numbers: list[float]) -> Activation:
    if not (kind := call.word("activation", "")):
        return IDENTITY
    if kind not in _ACTIVATIONS:
        raise UnsupportedError(f"with the activation {kind}")
    name, keys = _ACTIVATIONS[kind]
    if len(numbers) != len(keys):
        raise ModelError(f"it has {len(numbers)} parameters for {kind}, which takes {len(keys)}")
    return Activation(name, **dict(zip(keys, numbers, strict=True)))


def _convolution(call: Call) -> Value:
    y = onnx_layers.convolution(call, call.real(0), call.real(1), call.optional(2))
    y = call.apply("add", y, call.real(3)) if call.optional(3) else y
    return call.apply("activation", y, activation=_activation(call, call.numbers("activation_params") or []))


def _gemm(call: Call) -> Value:
    numbers = [call.number(name) for name in ("activation_alpha", "activation_beta") if call.has(name)]
    return call.apply("activation", onnx_layers.float_gemm(call), activation=_activation(call, numbers))


TRANSLATORS: Translators = {
    "com.microsoft.FusedConv": _convolution,
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.QuickGelu": lambda call: onnx_arithmetic.swish(call, call.number("alpha", 1.702)),
}
