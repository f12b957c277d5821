"""An ONNX file as a graph."""

from functools import partial
from pathlib import Path
from typing import Any

from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.graph.form import Graph
from depthwise.graph.formats import (
    onnx_arithmetic,
    onnx_container,
    onnx_fused,
    onnx_layers,
    onnx_quantized,
    onnx_shapes,
)
from depthwise.graph.formats.files import UnsupportedError, check_count, quoted, text
from depthwise.graph.formats.onnx_call import Call, Tensors
from depthwise.graph.formats.onnx_tensors import TensorReader, type_name
from depthwise.graph.values import Value

_TRANSLATORS = onnx_layers.TRANSLATORS | onnx_arithmetic.TRANSLATORS | onnx_shapes.TRANSLATORS
_TRANSLATORS |= onnx_quantized.TRANSLATORS | onnx_fused.TRANSLATORS
# Attributes that matter only to training, or to types, modes and outputs that are refused anyway.
_WITHOUT_EFFECT = {
    "BatchNormalization": ("momentum",),
    "Dropout": ("ratio", "seed"),
    "MaxPool": ("storage_order",),
    "Resize": ("cubic_coeff_a", "exclude_outside", "extrapolation_value"),
    **dict.fromkeys(("Cast", "CastLike"), ("saturate", "round_mode")),
    **dict.fromkeys(("QuantizeLinear", "com.microsoft.QuantizeLinear"), ("saturate",)),
}


def translate(content: bytes, folder: Path) -> Graph:
    model = onnx_container.parse(content)
    initializers = onnx_container.initializers(model)
    tensors = Tensors(initializers, TensorReader(folder, len(content)), onnx_container.opset(model))
    # Early versions of the format list the initializers among the inputs.
    inputs = [each for each in model.graph.input if text(each.name) not in initializers]
    check_count("inputs", len(inputs))
    for each in inputs:
        _input(tensors, text(each.name), each.type.tensor_type)
    for operator in onnx_container.operators(model, {*initializers, *tensors.values}):
        operands = [tensors.values[name] for name in operator.inputs if name in tensors.values]
        results = tensors.operator(operator.name, operands, operator.outputs, partial(_operator, tensors, operator))
        tensors.values.update((name, value) for name, value in zip(operator.outputs, results, strict=True) if name)
    for name in (text(each.name) for each in model.graph.output):
        if name not in tensors.values and name not in initializers:
            raise ModelError(f"nothing writes the output {quoted(name)}")
        try:
            tensors.graph.output(tensors.value(name), name)
        except UnsupportedError as reason:
            raise ModelError(f"an output is a constant {reason}, which cannot be read") from None
    return tensors.graph


def _input(tensors: Tensors, name: str, declared: Any) -> None:
    if name in tensors.values:
        raise ModelError(f"tensor {quoted(name)} is written twice")
    if not declared.HasField("shape"):
        raise ModelError(f"input {quoted(name)} has no shape; export the model with one, whose sizes may vary")
    try:
        dtype = type_name(declared.elem_type)
    except UnsupportedError as reason:
        raise ModelError(f"input {quoted(name)} must be float or 8-bit; nothing runs {reason}") from None
    check_count(f"axes in input {quoted(name)}", len(declared.shape.dim), limits.RANK)
    words = [text(axis.dim_param) for axis in declared.shape.dim]
    # Some exporters call every open size "?" or "None", and do not mean that they are equal.
    symbols = [word if word.isidentifier() and words.count(word) == 1 and word != "None" else None for word in words]
    shape = [axis.dim_value if axis.dim_value > 0 else symbols[place] for place, axis in enumerate(declared.shape.dim)]
    tensors.values[name] = tensors.input(shape, dtype, name, None)


def _operator(tensors: Tensors, operator: onnx_container.Operator) -> Value | list[Value]:
    if operator.name not in _TRANSLATORS:
        raise UnsupportedError
    call = Call(tensors, operator)
    result = _TRANSLATORS[operator.name](call)
    # The first operator set has a hint about memory on most operators.
    call.check_all_read("consumed_inputs", *_WITHOUT_EFFECT.get(operator.name, ()))
    return result
