"""What the translation of one ONNX node works with: its inputs as the graph's values, and its attributes."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from depthwise.dtypes import QUANTIZED, HostArray
from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.graph.formats.files import UnsupportedError, check_count, printable, text
from depthwise.graph.formats.onnx_container import Operator
from depthwise.graph.formats.onnx_schema import AttributeProto
from depthwise.graph.formats.onnx_tensors import TensorReader, is_narrow
from depthwise.graph.formats.translation import Translation
from depthwise.graph.values import Value
from depthwise.problem.arguments import Shape

# Those whose output is stored as their first input is.
_MOVES = (
    *("identity", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "concatenate", "slice", "split"),
    *("gather", "expand", "tile", "pad", "resize", "max_pool", "max", "clip", "depth_to_space", "space_to_depth"),
)
# Those whose output's type is not that of an input.
_OWN_TYPES = {
    "dequantize": "float32",
    **dict.fromkeys(("arg_max", "shape"), "int64"),
    **dict.fromkeys(("equal", "less", "less_equal", "greater", "greater_equal"), "bool"),
}
# Exporters put only a few conversions between a constant and its use.
_LONGEST_CHAIN = 8


class Tensors(Translation):
    def __init__(self, initializers: dict[str, Any], reader: TensorReader, opset: int) -> None:
        super().__init__("onnx")
        self.initializers, self.reader, self.opset = initializers, reader, opset
        self.values: dict[str, Value] = {}
        self._moved_from: dict[Value, Value] = {}
        self._types: dict[Value, str] = {}

    def value(self, name: str) -> Value:
        if name not in self.values:
            self.values[name] = self.graph.constant(self.reader.read(self.initializers[name]), name=name)
        return self.values[name]

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        output = super().apply(operator, *inputs, **attributes)
        if operator in _MOVES and isinstance(inputs[0], Value):
            self._moved_from[output] = self.origin(inputs[0])
        operands = self.graph.nodes[-1].inputs[operator == "where" :]
        like = next(filter(self.is_computed, operands), operands[0])
        self._types[output] = _OWN_TYPES.get(operator) or self.type_of(like)
        return output

    def type_of(self, value: Value) -> str:
        """That of its elements, which most values are only given once shapes are known."""
        return value.dtype or self._types.get(value, "")

    def origin(self, value: Value) -> Value:
        """The value whose elements these are. Unlike most, an 8-bit one has its type already."""
        return self._moved_from.get(value, value)

    def fixed_shape(self, value: Value) -> Shape | None:
        """That of a constant, however it has been converted."""
        for _ in range(_LONGEST_CHAIN):
            if node := self.producer(value, "identity", "cast", "quantize", "dequantize"):
                value = node.inputs[0]
        return value.shape if value.is_constant else None

    def known(self, value: Value, depth: int = _LONGEST_CHAIN) -> HostArray | None:
        """A constant's elements, through the copies and casts that exporters add."""
        node = self.producer(value, "identity", "cast") if depth else None
        data = self.known(node.inputs[0], depth - 1) if node else value.data
        with np.errstate(all="ignore"):
            return data.astype(value.dtype, copy=False) if data is not None and value.dtype else data


class Call:
    def __init__(self, tensors: Tensors, operator: Operator) -> None:
        self.tensors, self._operator = tensors, operator
        self.apply, self.opset = tensors.apply, tensors.opset
        self.input_count, self.output_count = len(operator.inputs), len(operator.outputs)
        self.named_outputs = sum(map(bool, operator.outputs))
        self._unread = set(operator.attributes)
        self._unread_inputs = {place for place, name in enumerate(operator.inputs) if name}

    def __getitem__(self, place: int) -> Value:
        if (value := self.optional(place)) is None:
            raise ModelError(f"it lacks input {place}")
        return value

    def optional(self, place: int) -> Value | None:
        self.skip(place)
        name = self._name(place)
        return self.tensors.value(name) if name else None

    def skip(self, place: int) -> None:
        """Say that an input has no effect on the result."""
        self._unread_inputs.discard(place)

    def check_all_read(self, *without_effect: str) -> None:
        """An attribute or input that the translation did not look at may change the result."""
        if unknown := sorted(self._unread.difference(without_effect)):
            raise UnsupportedError(f"with the attribute {printable(unknown[0])}")
        if self._unread_inputs:
            raise UnsupportedError(f"with the unknown input {min(self._unread_inputs)}")

    def rank(self, x: Value) -> Value:
        return self.apply("squeeze", self.apply("shape", self.apply("shape", x)))

    def declared_rank(self, place: int, default: int) -> int:
        """The number of an input's axes, if it is one of the model's own."""
        graph = self.tensors.graph
        return len(graph.input_shapes[graph.inputs.index(self[place])]) if self[place] in graph.inputs else default

    def inputs(self) -> list[Value]:
        return [self[place] for place in range(max(self.input_count, 1))]

    def real(self, place: int) -> Value:
        """An operand of arithmetic. ONNX's works on an 8-bit tensor's integers, and the graph's on what they mean."""
        value = self[place]
        if self.tensors.is_computed(value) and (dtype := self.tensors.type_of(value)) in QUANTIZED:
            raise UnsupportedError(f"on {dtype}")
        return value

    def meaning(self, stored: Value | float) -> Any:
        """The real number that a number of the first input's type stands for."""
        stored_as = self.tensors.origin(self[0]).quantization
        if stored_as is None:
            return stored
        number = self.tensors.known(stored) if isinstance(stored, Value) else stored
        if number is None:  # ONNX Runtime's quantizer leaves a Pad's value for the graph to quantize
            return self.apply("dequantize", stored, stored_as=stored_as)
        return (np.asarray(number, np.float64) - stored_as.zero_point) * stored_as.scale

    def has(self, name: str) -> bool:
        return name in self._operator.attributes

    def integer(self, name: str, default: int | None = None) -> int:
        found = self._attribute(name, "INT", default is None)
        return int(found.i if found else default or 0)

    def number(self, name: str, default: float | None = None) -> float:
        found = self._attribute(name, "FLOAT", default is None)
        return float(found.f if found else default or 0)

    def word(self, name: str, default: str) -> str:
        found = self._attribute(name, "STRING")
        return printable(text(found.s)) if found else default

    def integers(self, name: str, most: int = 2 * limits.RANK) -> list[int] | None:
        if found := self._attribute(name, "INTS"):
            check_count(f"values in {name}", len(found.ints), most)
        return list(found.ints) if found else None

    def numbers(self, name: str, most: int = limits.RANK) -> list[float] | None:
        if found := self._attribute(name, "FLOATS"):
            check_count(f"values in {name}", len(found.floats), most)
        return list(found.floats) if found else None

    def tensor(self, name: str) -> HostArray | None:
        found = self._attribute(name, "TENSOR")
        return self.tensors.reader.read(found.t) if found else None

    def sparse_tensor(self, name: str) -> HostArray:
        return self.tensors.reader.read(self._attribute(name, "SPARSE_TENSOR", True).sparse_tensor)

    def is_narrow(self, place: int) -> bool:
        """Whether an input is an initializer of integers that only `stored` reads."""
        return is_narrow(self.tensors.initializers.get(self._name(place)))

    def stored(self, place: int) -> HostArray | None:
        """A constant input that is about to be dequantized, and so may hold integers of any width."""
        if self.is_narrow(place):
            self.skip(place)
            return self.tensors.reader.read_narrow(self.tensors.initializers[self._name(place)])
        if (value := self.optional(place)) is None:
            return None
        if (known := self.tensors.known(value)) is None:
            raise UnsupportedError("of a computed tensor in blocks, or in other than 8 bits")
        return known

    def _name(self, place: int) -> str:
        return self._operator.inputs[place] if place < self.input_count else ""

    def listed(self, name: str, place: int, most: int = 2 * limits.RANK) -> Value | list[int] | None:
        """Integers that are an attribute in early operator sets, and an input in later ones."""
        return self.integers(name, most) if self.has(name) else self.optional(place)

    def is_empty(self, listed: Value | list[int] | None) -> bool:
        """Say whether such integers are absent, or known to be none."""
        return not listed or (isinstance(listed, Value) and self.tensors.fixed_shape(listed) == (0,))

    def require(self, name: str, only: int) -> None:
        """Refuse the variants that an integer attribute selects."""
        if (found := self.integer(name, only)) != only:
            raise UnsupportedError(f"with {name}={found}")

    def require_inference(self) -> None:
        """Early operator sets train unless they are told otherwise."""
        if not self.integer("is_test", int(self.opset >= 7)):
            raise UnsupportedError("in training mode")

    def _attribute(self, name: str, kind: str, is_required: bool = False) -> Any:
        self._unread.discard(name)
        found = self._operator.attributes.get(name)
        if found is None and is_required:
            raise ModelError(f"it lacks the attribute {name}")
        if found is not None and found.type != getattr(AttributeProto, kind):
            raise ModelError(f"its attribute {name} must have the type {kind}")
        return found


Translators: TypeAlias = dict[str, Callable[[Call], Value | list[Value]]]
