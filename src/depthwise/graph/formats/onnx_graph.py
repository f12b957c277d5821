"""An ONNX file as a graph."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.graph.formats import (
    onnx_arithmetic,
    onnx_container,
    onnx_fused,
    onnx_layers,
    onnx_quantized,
    onnx_runtime_faults,
    onnx_shapes,
)
from depthwise.graph.formats.files import NotUnderstoodError, UnsupportedError, check_count, printable, quoted, text
from depthwise.graph.formats.onnx_call import Call, Tensors
from depthwise.graph.formats.onnx_schema import ModelProto, TensorProto
from depthwise.graph.formats.onnx_tensors import TensorReader, any_type_name
from depthwise.graph.formats.peers import OnnxRuntimePart
from depthwise.graph.formats.source import Piece, Source, Step, numpy_type
from depthwise.graph.values import TensorInfo, Value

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


class File(Source):
    part = OnnxRuntimePart

    def __init__(self, content: bytes, folder: Path | None) -> None:
        self._model = model = onnx_container.parse(content)
        self._initializers, self._opset = onnx_container.initializers(model), onnx_container.opset(model)
        self._reader = partial(TensorReader, folder, len(content))
        # Early versions of the format list the initializers among the inputs.
        given = [each for each in model.graph.input if text(each.name) not in self._initializers]
        self._given = {text(each.name): each.type for each in given}
        if len(self._given) < check_count("inputs", len(given)):
            raise ModelError("one of the inputs is written twice")
        self.inputs, self.outputs = list(self._given), [text(each.name) for each in model.graph.output]
        self.output_names = self.outputs
        self._operators = onnx_container.operators(model, {*self._initializers, *self.inputs})
        self.steps = [
            Step([*filter(None, each.inputs), *each.captured], [*filter(None, each.outputs)])
            for each in self._operators
        ]
        if missing := set(self.outputs).difference(self.names(), self._initializers):
            raise ModelError(f"nothing writes the output {quoted(min(missing))}")

    def names(self) -> dict[str, str]:
        return {name: name for name in chain(self.inputs, *(each.outputs for each in self.steps))}

    @cached_property
    def _types(self) -> dict[str, Any]:
        """Each tensor's TypeProto. Only a model with operators to hand over needs these, and the whole of onnx."""
        from onnx import checker, shape_inference

        model = copy.deepcopy(self._model)
        del model.graph.node[:]
        model.graph.node.extend(each.node for each in self._operators)
        # Shapes that were noted before the inputs' were changed may be out of date.
        for each in (*model.graph.value_info, *model.graph.output):
            if each.type.HasField("tensor_type"):
                each.type.tensor_type.ClearField("shape")
        with suppress(shape_inference.InferenceError, checker.ValidationError, ValueError, RuntimeError):
            model = shape_inference.infer_shapes(model, data_prop=True)
        return {
            text(each.name): each.type
            for each in (*model.graph.output, *model.graph.value_info)
            if each.type.ByteSize()
        }

    def _declared(self, name: str) -> Any:
        found = self._given[name] if name in self._given else self._types.get(name)
        return found.tensor_type if found is not None and found.HasField("tensor_type") else None

    def describe(self, key: str) -> TensorInfo:
        if (declared := self._declared(key)) is None:
            return TensorInfo(key, None, None, None)
        shape = tuple(size if isinstance(size, int) else None for size in _shape(key, declared))
        return TensorInfo(key, shape if declared.HasField("shape") else None, numpy_type(self._type(key)), None)

    def _type(self, name: str) -> str:
        if (declared := self._declared(name)) is not None:
            return any_type_name(declared.elem_type)
        found = self._given[name] if name in self._given else self._types.get(name)
        return "" if found is None else (found.WhichOneof("value") or "").removesuffix("_type")

    def translate(self, piece: Piece, refused: Mapping[int, str]) -> Tensors:
        tensors = Tensors(self._initializers, self._reader(), self._opset)
        for name in piece.inputs:
            declared = self._declared(name)
            if name in self._given and declared is not None and not declared.HasField("shape"):
                raise ModelError(f"input {quoted(name)} has no shape; export the model with one, whose sizes may vary")
            shape = () if declared is None else _shape(name, declared)
            tensors.values[name] = tensors.input(shape, self._type(name), name, None)
        for step in piece.steps:
            self._translate_step(tensors, step, refused)
        for name in piece.outputs:
            try:
                tensors.graph.output(tensors.value(name), name)
            except UnsupportedError as reason:
                raise ModelError(f"an output is a constant {reason}, which cannot be read") from None
        return tensors

    def _translate_step(self, tensors: Tensors, step: int, refused: Mapping[int, str]) -> None:
        operator = self._operators[step]
        operands = [tensors.values[name] for name in self.steps[step].inputs if name in tensors.values]

        def translate() -> Value | list[Value]:
            if operator.node.overload and all(
                each.overload != operator.node.overload for each in self._model.functions
            ):
                raise NotUnderstoodError("without its function")
            if operator.name not in _TRANSLATORS:
                inner = {printable(each.name) for each in onnx_container.nested(operator.node)} - _TRANSLATORS.keys()
                inner -= {operator.name}
                raise UnsupportedError(f"holding {' and '.join(sorted(inner))}" if inner else "")
            if step in refused:
                raise UnsupportedError
            tensors.check_readable(operands)
            call = Call(tensors, operator)
            result = _TRANSLATORS[operator.name](call)
            # The first operator set has a hint about memory on most operators.
            call.check_all_read("consumed_inputs", *_WITHOUT_EFFECT.get(operator.name, ()))
            return result

        def stand_in(place: int) -> Value:
            return Value("", self._type(name) if (name := operator.outputs[place]) else "")

        results = tensors.operator(step, operator.name, operands, operator.outputs, translate, stand_in)
        tensors.values.update((name, value) for name, value in zip(operator.outputs, results, strict=True) if name)

    def runtime_fault(self, step: int) -> str:
        return onnx_runtime_faults.find(self._operators[step].node, self._model.functions)

    def extract(self, piece: Piece, operators: str) -> OnnxRuntimePart:
        whole = self._model
        # No later version of the format means anything else by the same fields, and ONNX Runtime lags behind.
        model = ModelProto(ir_version=min(max(whole.ir_version, 4), 10), opset_import=whole.opset_import)
        model.functions.extend(whole.functions)
        graph = model.graph
        graph.name = "part"
        graph.node.extend(self._operators[step].node for step in piece.steps)
        for name in dict.fromkeys(chain(piece.outputs, *(self.steps[step].inputs for step in piece.steps))):
            if (tensor := self._initializers.get(name)) is not None:
                (graph.initializer if isinstance(tensor, TensorProto) else graph.sparse_initializer).append(tensor)
        for name in piece.inputs:
            declared = graph.input.add(name=name).type.tensor_type
            declared.CopyFrom(self._declared(name))
            for axis in declared.shape.dim if name not in self._given else ():  # inferred sizes are no promise
                axis.Clear()
        for name in piece.outputs:
            graph.output.add(name=name)
        self._reader().embed(model)
        return OnnxRuntimePart(model.SerializeToString(), len(piece.steps), operators)


def _shape(name: str, declared: Any) -> list[int | str | None]:
    check_count(f"axes in tensor {quoted(name)}", len(declared.shape.dim), limits.RANK)
    words = [text(axis.dim_param) for axis in declared.shape.dim]
    # Some exporters call every open size "?" or "None", and do not mean that they are equal.
    symbols = [word if word.isidentifier() and words.count(word) == 1 and word != "None" else None for word in words]
    return [axis.dim_value if axis.dim_value > 0 else symbols[place] for place, axis in enumerate(declared.shape.dim)]
