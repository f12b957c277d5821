"""A TFLite file as a graph."""

from functools import partial
from pathlib import Path

from depthwise.errors import ModelError
from depthwise.graph.form import Graph
from depthwise.graph.formats import tflite_arithmetic, tflite_layers, tflite_shapes
from depthwise.graph.formats.files import UnsupportedError, quoted
from depthwise.graph.formats.tflite_call import Call, Tensors, quantization
from depthwise.graph.formats.tflite_container import READABLE, Container, Operator
from depthwise.graph.values import Value

_TRANSLATORS = tflite_layers.TRANSLATORS | tflite_arithmetic.TRANSLATORS | tflite_shapes.TRANSLATORS


def translate(content: bytes, folder: Path) -> Graph:
    """A TFLite file holds all of its data, so its folder plays no part."""
    tensors = Tensors(Container(content))
    subgraph = tensors.subgraph
    for index in subgraph.inputs:
        tensor = subgraph.tensor(index)
        if tensor.dtype not in READABLE:
            raise ModelError(f"input {quoted(tensor.name)} has type {tensor.dtype}; it must be float or 8-bit")
        if obstacle := tensor.obstacle or "sparse or packed inputs" * bool(tensor.expand):
            raise ModelError(f"input {quoted(tensor.name)} cannot be read: nothing runs with {obstacle}")
        tensors.define(index, tensors.input(tensor.signature, tensor.dtype, tensor.name, quantization(tensor)))
    for operator in subgraph.operators:
        inputs = [tensors.values[index] for index in operator.inputs if index in tensors.values]
        names = [subgraph.tensor(index).name for index in operator.outputs]
        results = tensors.operator(operator.name, inputs, names, partial(_operator, tensors, operator))
        for index, value in zip(operator.outputs, results, strict=True):
            tensors.define(index, value)
            tensors.writers[value] = operator
    for index in subgraph.outputs:
        try:
            tensors.graph.output(tensors.value(index))
        except UnsupportedError as reason:
            raise ModelError(f"an output is a constant {reason}, which cannot be read") from None
    return tensors.graph


def _operator(tensors: Tensors, operator: Operator) -> Value | list[Value]:
    translators = tflite_layers.CUSTOM_TRANSLATORS if operator.is_custom else _TRANSLATORS
    if operator.name not in translators:
        raise UnsupportedError
    if operator.obstacle:
        raise UnsupportedError(f"with {operator.obstacle}")
    call = Call(tensors, operator)
    result = translators[operator.name](call)
    call.check_all_read()
    return result
