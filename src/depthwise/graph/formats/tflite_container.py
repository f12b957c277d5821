"""The tensors and operators of a TFLite flatbuffer, checked against the file's bounds and each other."""

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import tflite
from flatbuffers.table import Table

from depthwise.activation import IDENTITY, Activation
from depthwise.dtypes import HostArray
from depthwise.errors import Error, ModelError
from depthwise.graph import limits
from depthwise.graph.formats import tflite_fields, tflite_sparsity
from depthwise.graph.formats.files import OBJECT_BYTES, TFLITE_IDENTIFIER, Allowance, check_count, quoted, text
from depthwise.graph.formats.packing import dequantize_blocks, unpack
from depthwise.problem.arguments import Shape


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


# The schema has TANH too, for which LiteRT's layers apply nothing, so a file that has it means two things.
ACTIVATIONS: dict[int, Activation] = {
    tflite.ActivationFunctionType.NONE: IDENTITY,
    tflite.ActivationFunctionType.RELU: Activation("relu"),
    tflite.ActivationFunctionType.RELU_N1_TO_1: Activation("clamp", lower=-1, upper=1),
    tflite.ActivationFunctionType.RELU6: Activation("relu6"),
}
ACTIVATION_NAMES = _names(tflite.ActivationFunctionType)
TYPES = {code: name.lower() for code, name in _names(tflite.TensorType).items()}
# Those whose data can be read.
READABLE = ("float32", "float16", "int8", "uint8", "int32", "int64", "bool")
# What reading a damaged flatbuffer may raise.
DAMAGE = (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_OPERATORS = _names(tflite.BuiltinOperator)
_OPTIONS = _names(tflite.BuiltinOptions)
_SCHEMA_VERSION = 3
_BUILTIN_CODE_FIELD, _EXTERNAL_BUFFER_FIELD = 3, 10
_BLOCKWISE = 2
# Integers of fewer than 8 bits, by their codes: the bits, and whether they have a sign.
_PACKED = {17: (4, True), 19: (2, True), 20: (4, False)}
_QUANTIZATION_DETAILS = {1: "custom quantization", 2: "scales in blocks", 3: "scales along several axes"}
# A table that has no fields, so that each takes its default: a bare vtable, and the offset back to it.
_EMPTY_TABLE = Table(struct.pack("<HHi", 4, 4, 4), 4)


@contextmanager
def parsing() -> Iterator[None]:
    """Flatbuffers are not verified when opened: damage shows as whatever a stray offset causes."""
    try:
        yield
    except Error:
        raise
    except DAMAGE:
        raise ModelError("the file is truncated or damaged; fetch or export it again") from None


def _vector(found: Any) -> HostArray:
    """The schema's accessors give 0 for a vector that is absent."""
    return found if isinstance(found, np.ndarray) else np.zeros(0, np.int32)


def _check_index(what: str, index: int, count: int) -> int:
    if not 0 <= index < count:
        raise ModelError(f"the file is damaged: it refers to {what} {index}, and has {count}")
    return index


def _refuse_unknown_fields(table: Any) -> None:
    if field := tflite_fields.unknown_field(table):
        raise ModelError(f"the file is damaged, or follows a newer schema than depthwise reads: it has {field}")


def _unreadable(tensor: Any, quantization: Any) -> str:
    if tflite_fields.integer(tensor, _EXTERNAL_BUFFER_FIELD):
        return "data in another file"
    return tflite_fields.unknown_field(tensor, quantization, tensor.Sparsity())


def _obstacle(tensor: Any, quantization: Any) -> str:
    if tensor.IsVariable():
        return "variable tensors"
    if (details := quantization and quantization.DetailsType()) and not _blocks(quantization):
        return _QUANTIZATION_DETAILS.get(details, f"quantization details of type {details}")
    return _unreadable(tensor, quantization)


def _blocks(quantization: Any) -> list[int] | None:
    """The tensors of scales and of zero points, and the size of a block, if the blocks lie along the last axis."""
    if not quantization or quantization.DetailsType() != _BLOCKWISE:
        return None
    return tflite_fields.only_integers(quantization.Details(), 3)


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: Shape
    # The shape, with None for sizes that may vary.
    signature: tuple[int | None, ...]
    scales: HostArray
    zero_points: HostArray
    axis: int
    # What keeps it from being read, as in "variable tensors", or nothing.
    obstacle: str
    unreadable: str  # an obstacle to handing it over too
    raw: HostArray  # bytes, of which a computed tensor has none
    is_variable: bool  # whether an operator keeps its state in it
    # Gives the values of a constant that is sparse, packed or has its scales in blocks.
    expand: Callable[[], HostArray] | None = None

    def values(self) -> HostArray | None:
        """A view of a constant's data, whose type must be one of `READABLE`."""
        if self.expand:
            with parsing():
                return self.expand()
        count, dtype = math.prod(self.shape), np.dtype(self.dtype).newbyteorder("<")
        if count and not self.raw.size:
            return None
        what = f"tensor {quoted(self.name)}"
        limits.check_shape(what, self.shape)
        if self.raw.size != count * dtype.itemsize:
            raise ModelError(
                f"{what} has shape {self.shape}, which takes {count * dtype.itemsize} bytes of {self.dtype}, "
                f"and its data has {self.raw.size}"
            )
        return (self.raw != 0 if self.dtype == "bool" else self.raw.view(dtype)).reshape(self.shape)


@dataclass(frozen=True)
class Operator:
    name: str
    is_custom: bool
    inputs: list[int]  # −1 for one that is absent
    outputs: list[int]
    options_kind: str
    stored_options: tflite_fields.WatchedTable
    # What keeps it from being run, or nothing.
    obstacle: str
    custom_options: bytes
    unknown_field: str  # one that a later schema adds, or nothing

    def options(self, kind: str, *fields: str) -> list[Any]:
        """Fields of the schema's table `kind` + "Options", by their accessors' names."""
        name = f"{kind}Options"
        table = self.stored_options if self.options_kind == name else tflite_fields.WatchedTable(_EMPTY_TABLE)
        options = table.read_by(getattr(tflite, name))
        with parsing():
            found = [getattr(options, field)() for field in fields]
        return [_vector(each) if field.endswith("AsNumpy") else each for field, each in zip(fields, found, strict=True)]


class Container:
    def __init__(self, content: bytes) -> None:
        if content[4:8] != TFLITE_IDENTIFIER:
            raise ModelError(f"this is not a TFLite model: it lacks the {TFLITE_IDENTIFIER.decode()} identifier")
        self.allowance = Allowance(len(content))
        self._content = np.frombuffer(content, np.uint8)
        with parsing():
            self._model = tflite.Model.GetRootAs(content)
            self.subgraph_count = check_count("subgraphs", self._model.SubgraphsLength())
            count = check_count("kinds of operator", self._model.OperatorCodesLength())
            self._kinds = [self._kind(self._model.OperatorCodes(index)) for index in range(count)]
            self._buffer_count = self._model.BuffersLength()
            if (version := self._model.Version()) != _SCHEMA_VERSION:
                raise ModelError(f"the file follows version {version} of the schema, not {_SCHEMA_VERSION}")
            _refuse_unknown_fields(self._model)

    def subgraph(self, index: int) -> "Subgraph":
        with parsing():
            return Subgraph(self, self._model.Subgraphs(_check_index("subgraph", index, self.subgraph_count)))

    def kind(self, index: int) -> tuple[str, bool]:
        """An operator's name, and whether it is a custom one."""
        return self._kinds[_check_index("operator code", index, len(self._kinds))]

    def buffer(self, index: int) -> HostArray:
        buffer = self._model.Buffers(_check_index("buffer", index, self._buffer_count))
        _refuse_unknown_fields(buffer)
        data = _vector(buffer.DataAsNumpy())
        return data.view(np.uint8) if data.size else self.appended(buffer.Offset(), buffer.Size())

    def appended(self, offset: int, size: int) -> HostArray:
        """Return bytes that lie after the flatbuffer, where large models keep them. Offsets 0 and 1 mean none."""
        return np.frombuffer(self._content, np.uint8, size, offset) if offset > 1 else self._content[:0]

    def text(self, raw: bytes | None) -> str:
        self.allowance.spend(len(raw or b""))
        return text(raw)

    def _kind(self, table: Any) -> tuple[str, bool]:
        _refuse_unknown_fields(table)
        # A writer may set either field alone, and `BuiltinCode` gives the old one for any code that would fit in it.
        code = max(table.DeprecatedBuiltinCode(), tflite_fields.integer(table, _BUILTIN_CODE_FIELD))
        if code == tflite.BuiltinOperator.CUSTOM:
            return self.text(table.CustomCode()) or "CUSTOM", True
        return _OPERATORS.get(code, f"builtin operator {code}"), False


class Subgraph:
    def __init__(self, container: Container, table: Any) -> None:
        self._container, self._table = container, table
        _refuse_unknown_fields(table)
        self.tensor_count = check_count("tensors", table.TensorsLength(), 8 * limits.NODES)
        self._tensors: dict[int, Tensor] = {}
        self.inputs, self.outputs = self._indices(table.InputsAsNumpy()), self._indices(table.OutputsAsNumpy())
        count = check_count("operators", table.OperatorsLength())
        self.operators = [self._operator(table.Operators(index)) for index in range(count)]

    def tensor(self, index: int) -> Tensor:
        if index not in self._tensors:
            with parsing():
                table = self._table.Tensors(_check_index("tensor", index, self.tensor_count))
                self._tensors[index] = self._tensor(table)
        return self._tensors[index]

    def _indices(self, found: Any) -> list[int]:
        indices = _vector(found)
        self._container.allowance.spend(OBJECT_BYTES * check_count("inputs or outputs", indices.size))
        return list(indices.tolist())

    def _operator(self, table: Any) -> Operator:
        inputs, outputs = self._indices(table.InputsAsNumpy()), self._indices(table.OutputsAsNumpy())
        code = table.BuiltinOptionsType()
        options = tflite_fields.WatchedTable((code and table.BuiltinOptions()) or _EMPTY_TABLE)
        unknown = tflite_fields.unknown_field(table)
        obstacle = "a second table of options" if table.BuiltinOptions2Type() else unknown
        kind = _OPTIONS.get(code, f"the options of type {code}")
        custom = (
            _vector(table.CustomOptionsAsNumpy()).tobytes()
            or self._container.appended(table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize()).tobytes()
        )
        self._container.allowance.spend(len(custom))
        name, is_custom = self._container.kind(table.OpcodeIndex())
        return Operator(name, is_custom, inputs, outputs, kind, options, obstacle, custom, unknown)

    def _tensor(self, table: Any) -> Tensor:
        name = self._container.text(table.Name())
        sizes, signature = _vector(table.ShapeAsNumpy()), _vector(table.ShapeSignatureAsNumpy())
        check_count(f"axes in tensor {quoted(name)}", sizes.size, limits.RANK)
        shape = tuple(sizes.tolist())
        varies = (signature if signature.size == sizes.size else sizes) < 0
        parameters = table.Quantization()
        scales = _vector(parameters and parameters.ScaleAsNumpy())
        zero_points = _vector(parameters and parameters.ZeroPointAsNumpy())
        self._container.allowance.spend(OBJECT_BYTES * max(scales.size, zero_points.size))
        tensor = Tensor(
            name=name,
            dtype=TYPES.get(table.Type(), f"type {table.Type()}"),
            shape=shape,
            signature=tuple(None if is_open else size for size, is_open in zip(shape, varies, strict=True)),
            scales=scales,
            zero_points=zero_points,
            # Some files give a bias its weights' axis.
            axis=parameters.QuantizedDimension() if parameters and len(shape) > 1 else 0,
            obstacle=_obstacle(table, parameters),
            unreadable=_unreadable(table, parameters),
            raw=self._container.buffer(table.Buffer()),
            is_variable=bool(table.IsVariable()),
        )
        if (packing := _PACKED.get(table.Type())) and tensor.raw.size:
            tensor = replace(tensor, dtype="int8" if packing[1] else "uint8")
        sparsity, blocks = table.Sparsity(), _blocks(parameters)
        if not (sparsity or (tensor.raw.size and (packing or blocks))):
            return replace(tensor, obstacle=tensor.obstacle or _QUANTIZATION_DETAILS[_BLOCKWISE] * bool(blocks))
        limits.check_shape(f"tensor {quoted(name)}", shape)
        expand = partial(self._expand, tensor, packing, sparsity, blocks)
        return replace(tensor, dtype="float32" if blocks else tensor.dtype, expand=expand)

    def _expand(
        self, tensor: Tensor, packing: tuple[int, bool] | None, sparsity: Any, blocks: list[int] | None
    ) -> HostArray:
        values = unpack(tensor.raw, *packing) if packing else tensor.raw.view(tensor.dtype)
        if sparsity:
            values = tflite_sparsity.expand(sparsity, tensor.shape, values)
        values = values.ravel()[: math.prod(tensor.shape) if packing else None].reshape(tensor.shape)
        if not blocks:
            return values
        scales, zeros = (
            None if index < 0 else replace(self.tensor(index), expand=None).values() for index in blocks[:2]
        )
        if scales is None:
            raise ModelError(f"tensor {quoted(tensor.name)} is quantized in blocks, and has no scales")
        return dequantize_blocks(values, scales, zeros, -1, blocks[2])
