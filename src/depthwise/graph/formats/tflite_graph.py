"""A TFLite file as a graph."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import chain
from pathlib import Path

from depthwise.dtypes import QUANTIZED, HostArray
from depthwise.errors import ModelError
from depthwise.graph.form import State, walk_operators
from depthwise.graph.formats import tflite_arithmetic, tflite_layers, tflite_shapes, tflite_variables
from depthwise.graph.formats.files import Allowance, NotUnderstoodError, UnsupportedError, printable, quoted
from depthwise.graph.formats.peers import LiteRtPart
from depthwise.graph.formats.source import Piece, Source, Step, numpy_type
from depthwise.graph.formats.tflite_call import Call, Tensors, quantization
from depthwise.graph.formats.tflite_container import Container, Operator, Subgraph, parsing
from depthwise.graph.passes.constants import fold_constants
from depthwise.graph.values import TensorInfo, Value

_TRANSLATORS = tflite_layers.TRANSLATORS | tflite_arithmetic.TRANSLATORS | tflite_shapes.TRANSLATORS


class File(Source):
    """Its first subgraph is the model. Any others belong to control flow, or give variables their first values."""

    part = LiteRtPart

    def __init__(self, content: bytes, folder: Path | None) -> None:
        """A TFLite file holds all of its data, so its folder plays no part."""
        self._content, self._container = content, Container(content)
        self._main = main = self._container.subgraph(0)
        resolved = tflite_variables.resolve(self._container, main, self._evaluate)
        operators = resolved[0].operators if resolved else dict(enumerate(main.operators))
        self._aliases, self.variables = (resolved[0].aliases, resolved[1]) if resolved else ({}, [])
        self._places, self._operators = list(operators), list(operators.values())
        self.steps = [Step([index for index in each.inputs if index != -1], each.outputs) for each in self._operators]
        self.inputs, self.outputs = main.inputs, [self._aliases.get(index, index) for index in main.outputs]
        self.output_names = [main.tensor(index).name for index in main.outputs]
        shared = Counter(index for each in self.steps for index in set(each.inputs) if main.tensor(index).is_variable)
        self._keeps_variables = not resolved
        self.is_indivisible = not resolved or max(shared.values(), default=1) > 1

    def names(self) -> dict[str, int]:
        written = chain(self.inputs, *(each.outputs for each in self.steps), (each.before for each in self.variables))
        return {self._main.tensor(index).name: self._aliases.get(index, index) for index in (*written, *self._aliases)}

    def describe(self, key: int) -> TensorInfo:
        tensor = self._main.tensor(key)
        # Writers leave out the shape of a result that they cannot foresee, which then looks like a scalar's.
        shape = tensor.signature if tensor.shape or key in self.inputs else None
        return TensorInfo(tensor.name, shape, numpy_type(tensor.dtype), quantization(tensor))

    def translate(self, piece: Piece, refused: Mapping[int, str]) -> Tensors:
        tensors = Tensors(self._main, Allowance(len(self._content)))
        for index in piece.inputs:
            tensor = self._main.tensor(index)
            if obstacle := tensor.obstacle or "sparse or packed inputs" * bool(tensor.expand):
                raise ModelError(f"input {quoted(tensor.name)} cannot be read: nothing runs with {obstacle}")
            tensors.define(index, tensors.input(tensor.signature, tensor.dtype, tensor.name, quantization(tensor)))
        for index, _, initial in piece.variables:
            tensor = self._main.tensor(index)
            tensors.define(index, tensors.state(initial, tensor.name, quantization(tensor)))
        for step in piece.steps:
            _translate_step(tensors, step, self._operators[step], step in refused)
        for index in piece.outputs:
            tensors.graph.output(_result(tensors, index))
        tensors.graph.states = tuple(
            State(tensors.values[before], _result(tensors, after), initial)
            for before, after, initial in piece.variables
        )
        return tensors

    def _evaluate(self, subgraph: Subgraph, operators: list[Operator], outputs: list[int]) -> list[HostArray] | None:
        tensors = Tensors(subgraph, self._container.allowance)
        for step, operator in enumerate(operators):
            _translate_step(tensors, step, operator, False)
        try:
            for index in outputs:
                tensors.graph.output(tensors.value(index))
        except UnsupportedError:
            return None
        if any(reason for _, _, reason in walk_operators(tensors.graph)):
            return None
        values = fold_constants(tensors.graph, []).outputs
        return [each.array for each in values] if all(each.is_constant for each in values) else None

    def runtime_fault(self, step: int) -> str:
        """A part is written anew, and would silently lose what the reader does not know."""
        return _lost(self._main, self._operators[step])

    def extract(self, piece: Piece, operators: str) -> LiteRtPart:
        from depthwise.graph.formats import tflite_pieces  # which needs LiteRT

        for subgraph in map(self._container.subgraph, range(1, self._container.subgraph_count)):
            if lost := next(filter(None, (_lost(subgraph, each) for each in subgraph.operators)), ""):
                raise ModelError(f"a branch or a loop has {lost}, which cannot be handed over to LiteRT")
        with parsing():
            own = {self._places[step]: self._operators[step] for step in piece.steps}
            content = tflite_pieces.write(self._content, self._container, own, piece)
        touched = [self._main.tensor(index) for step in piece.steps for index in chain(*self.steps[step])]
        is_quantized = any(each.dtype in (*QUANTIZED, "int16") and not each.raw.size for each in touched)
        has_state = self._keeps_variables or any(each.is_variable for each in touched)
        return LiteRtPart(content, len(piece.steps), operators, is_quantized=is_quantized, has_state=has_state)


def _lost(subgraph: Subgraph, operator: Operator) -> str:
    tensors = (subgraph.tensor(index) for index in (*operator.inputs, *operator.outputs) if index != -1)
    found = operator.unknown_field or next((each.unreadable for each in tensors if each.unreadable), "")
    return found and f"{printable(operator.name)} with {found}"


def _result(tensors: Tensors, index: int) -> Value:
    try:
        return tensors.value(index)
    except UnsupportedError as reason:
        raise ModelError(f"an output is a constant {reason}, which cannot be read") from None


def _translate_step(tensors: Tensors, step: int, operator: Operator, is_refused: bool) -> None:
    inputs = [tensors.values[index] for index in operator.inputs if index in tensors.values]
    outputs = [tensors.subgraph.tensor(index) for index in operator.outputs]
    results = tensors.operator(
        step,
        operator.name,
        inputs,
        [each.name for each in outputs],
        partial(_operator, tensors, operator, inputs, is_refused),
        lambda place: Value("", outputs[place].dtype, (), quantization(outputs[place])),
    )
    for index, value in zip(operator.outputs, results, strict=True):
        tensors.define(index, value)
        tensors.writers[value] = operator


def _operator(tensors: Tensors, operator: Operator, inputs: list[Value], is_refused: bool) -> Value | list[Value]:
    translators = tflite_layers.CUSTOM_TRANSLATORS if operator.is_custom else _TRANSLATORS
    if operator.name not in translators or is_refused:
        raise UnsupportedError
    if operator.obstacle:
        raise NotUnderstoodError(f"with {operator.obstacle}")
    tensors.check_readable(inputs)
    call = Call(tensors, operator)
    result = translators[operator.name](call)
    call.check_all_read()
    return result
