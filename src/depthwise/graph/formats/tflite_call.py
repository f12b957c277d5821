"""What the translation of one TFLite operator works with: its tensors, as the graph's values."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from depthwise.activation import Activation
from depthwise.dtypes import QUANTIZED, HostArray
from depthwise.errors import ModelError
from depthwise.graph.formats.files import Allowance, NotUnderstoodError, UnsupportedError, quoted
from depthwise.graph.formats.tflite_container import (
    ACTIVATION_NAMES,
    ACTIVATIONS,
    READABLE,
    TYPES,
    Operator,
    Subgraph,
    Tensor,
)
from depthwise.graph.formats.translation import Translation, without_zeros
from depthwise.graph.values import Quantization, Value, check_quantization


def quantization(tensor: Tensor, is_constant: bool = False) -> Quantization | None:
    """Converters leave parameters on tensors that have no use for them, and write a scale of 0 for none."""
    if not (tensor.dtype in QUANTIZED or (is_constant and tensor.dtype == "int32")) or not tensor.scales.any():
        return None
    return Quantization(without_zeros(tensor.scales), tensor.zero_points if tensor.zero_points.size else 0, tensor.axis)


def _check_readable(tensor: Tensor) -> None:
    if tensor.obstacle:
        is_known = tensor.is_variable or tensor.obstacle == "scales in blocks"
        raise (UnsupportedError if is_known else NotUnderstoodError)(f"with {tensor.obstacle}")
    if tensor.dtype not in READABLE:
        raise UnsupportedError(f"on {tensor.dtype}")


class Tensors(Translation):
    """One subgraph's."""

    def __init__(self, subgraph: Subgraph, allowance: Allowance) -> None:
        super().__init__("tflite")
        self.subgraph, self._allowance = subgraph, allowance
        self.values: dict[int, Value] = {}
        self.writers: dict[Value, Operator] = {}

    def define(self, index: int, value: Value) -> None:
        tensor = self.subgraph.tensor(index)
        if index in self.values or (tensor.raw.size and value not in self.graph.inputs):
            raise ModelError(f"tensor {quoted(tensor.name)} is written twice")
        self.values[index] = value

    def value(self, index: int) -> Value:
        if index not in self.values:
            tensor = self.subgraph.tensor(index)
            _check_readable(tensor)
            if tensor.expand:  # which may take far more memory than the file does
                self._allowance.spend(math.prod(tensor.shape))
            if (data := tensor.values()) is None:
                raise ModelError(
                    f"tensor {quoted(tensor.name)} has no data and is read before it is written; "
                    "the operators are out of order, or form a cycle"
                )
            self._allowance.spend(data.nbytes)
            self.values[index] = self.graph.constant(data, quantization=quantization(tensor, True), name=tensor.name)
        return self.values[index]


class Call:
    def __init__(self, tensors: Tensors, operator: Operator) -> None:
        self.tensors, self._operator = tensors, operator
        self.apply, self.options = tensors.apply, operator.options
        self.custom_options = operator.custom_options
        self.input_count, self.output_count = len(operator.inputs), len(operator.outputs)
        self._unread = {place for place in range(self.input_count) if self.has(place)}

    def __getitem__(self, place: int) -> Value:
        return self.tensors.value(self._index(place))

    def has(self, place: int) -> bool:
        return place < len(self._operator.inputs) and self._operator.inputs[place] != -1

    def optional(self, place: int) -> Value | None:
        return self[place] if self.has(place) else None

    def inputs(self) -> list[Value]:
        return [self[place] for place in range(max(len(self._operator.inputs), 1))]

    def constant(self, place: int, what: str) -> HostArray:
        if not self[place].is_constant:
            raise UnsupportedError(f"with computed {what}")
        return self[place].array

    def declared(self, place: int) -> Tensor:
        """An input as the file describes it."""
        return self.tensors.subgraph.tensor(self._index(place))

    def output(self, place: int = 0) -> Tensor:
        if place >= self.output_count:
            raise ModelError(f"it has {self.output_count} outputs, which is too few")
        return self.tensors.subgraph.tensor(self._operator.outputs[place])

    def activation(self, kind: str) -> Activation:
        (code,) = self.options(kind, "FusedActivationFunction")
        if code not in ACTIVATIONS:
            raise NotUnderstoodError(f"with fused activation {ACTIVATION_NAMES.get(code, code)}")
        return ACTIVATIONS[code]

    def expect(self, kind: str, field: str, *allowed: int) -> None:
        """Refuse an option that contradicts the tensors, or selects a variant. Writers leave a redundant one at 0."""
        (found,) = self.options(kind, field)
        if found not in (0, *allowed):
            # Models with 16-bit activations have wider biases.
            is_known = field == "QuantizedBiasType" and self.output().dtype == "int16"
            raise (UnsupportedError if is_known else NotUnderstoodError)(f"with {field}={found}")

    def expect_type(self, kind: str, field: str, dtype: str) -> None:
        self.expect(kind, field, *(code for code, name in TYPES.items() if name == dtype))

    def check_all_read(self) -> None:
        """Whatever the translation did not look at may change the result."""
        operator = self._operator
        if fields := operator.stored_options.unread:
            raise NotUnderstoodError(f"with the unknown field {fields[0]} of {operator.options_kind}")
        if self._unread:
            raise NotUnderstoodError(f"with the unknown input {min(self._unread)}")

    def stored_as_output(self, place: int) -> Value:
        """An input of an operator that computes on the stored integers, whatever their scales say."""
        value, wanted = self[place], quantization(self.output())
        if not wanted or value.dtype != self.output().dtype or value.quantization == wanted:
            return value
        if value.is_constant:
            return self.tensors.graph.constant(value.array, quantization=wanted)
        return self.result("identity", value)

    def result(self, operator: str, *inputs: Any, output: int = 0, **attributes: Any) -> Value:
        """The node that makes one of the outputs, stored as the file says."""
        tensor = self.output(output)
        _check_readable(tensor)
        if tensor.expand:
            raise UnsupportedError("with a sparse output")
        if stored_as := quantization(tensor):
            check_quantization(stored_as, tensor.dtype, None)
        return self.apply(operator, *inputs, dtype=tensor.dtype, quantization=stored_as, **attributes)

    def _index(self, place: int) -> int:
        if not self.has(place):
            raise ModelError(f"it lacks input {place}")
        self._unread.discard(place)
        return self._operator.inputs[place]


Translators: TypeAlias = dict[str, Callable[[Call], Value | list[Value]]]
