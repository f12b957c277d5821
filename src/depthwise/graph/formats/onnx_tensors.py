"""The data of an ONNX file's tensors, wherever it is kept."""

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.graph.formats import files
from depthwise.graph.formats.onnx_schema import TensorProto
from depthwise.graph.formats.packing import unpack
from depthwise.problem.arguments import Shape

_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()}
_NAMES |= {TensorProto.FLOAT: "float32", TensorProto.DOUBLE: "float64"}
# Where each type's elements are listed when they are not raw bytes.
_FIELDS = {
    "float32": "float_data",
    "float64": "double_data",
    "int64": "int64_data",
    **dict.fromkeys(("float16", "int8", "uint8", "int32", "bool"), "int32_data"),
}
# Integers that are taken only as weights, to be dequantized at load.
_NARROW_BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4, 16)}
# The onnx package leaves a base path in what it has loaded, and does not read one from a file.
_EXTERNAL_KEYS = {"location", "offset", "length", "checksum", "basepath"}


def type_name(code: int) -> str:
    name: str = _NAMES.get(code, f"type {code}")
    if name not in _FIELDS:
        raise files.UnsupportedError(f"on {name}")
    return name


def any_type_name(code: int) -> str:
    """As NumPy has it, if it has the type. It is empty if the type is not stated."""
    return str(_NAMES.get(code, f"type {code}")) if code else ""


def is_narrow(tensor: Any) -> bool:
    return isinstance(tensor, TensorProto) and _NAMES.get(tensor.data_type) in _NARROW_BITS


def _what(tensor: Any) -> str:
    return f"tensor {files.quoted(files.text(tensor.name))}"


def _shape(tensor: Any, named: Any = None) -> Shape:
    what = _what(tensor if named is None else named)
    files.check_count(f"axes in {what}", len(tensor.dims), limits.RANK)
    limits.check_shape(what, tuple(tensor.dims))
    return tuple(tensor.dims)


class TensorReader:
    def __init__(self, folder: Path | None, file_bytes: int) -> None:
        self._folder = folder and Path(os.path.realpath(folder))
        self.allowance = files.Allowance(file_bytes)
        self._counted: set[tuple[int, int]] = set()

    def read(self, tensor: Any) -> HostArray:
        """From a TensorProto or a SparseTensorProto."""
        if not isinstance(tensor, TensorProto):
            return self._sparse(tensor)
        return self._read(tensor, type_name(tensor.data_type), _shape(tensor))

    def read_narrow(self, tensor: Any) -> HostArray:
        """From a TensorProto that `is_narrow`."""
        shape, name = _shape(tensor), _NAMES[tensor.data_type]
        if (bits := _NARROW_BITS[name]) > 8:
            return self._read(tensor, name, shape)
        packed = self._read(tensor, "uint8", (-(-math.prod(shape) * bits // 8),))
        return unpack(packed, bits, name.startswith("int"))[: math.prod(shape)].reshape(shape)

    def _sparse(self, tensor: Any) -> HostArray:
        shape, values, indices = _shape(tensor, tensor.values), self.read(tensor.values), self.read(tensor.indices)
        self.allowance.spend(math.prod(shape) * values.itemsize)
        dense = np.zeros(shape, values.dtype)
        try:
            # Each place is given by its coordinates, or by its index among all the elements.
            places = np.ravel_multi_index(
                *((tuple(indices.T), shape) if indices.ndim == 2 else ([indices], dense.size))
            )
            dense.flat[places] = values.reshape(places.shape)
        except (ValueError, TypeError):
            raise ModelError(f"the indices of sparse {_what(tensor.values)} do not suit its shape or values") from None
        return dense

    def _read(self, tensor: Any, name: str, shape: Shape) -> HostArray:
        what = _what(tensor)
        if tensor.HasField("segment"):
            raise files.NotUnderstoodError("with a tensor in segments")
        # Any byte may turn up in place of a bool.
        count, dtype = math.prod(shape), np.dtype("uint8" if name == "bool" else name).newbyteorder("<")
        is_external = tensor.data_location == TensorProto.EXTERNAL
        if is_external or tensor.HasField("raw_data"):
            raw = self._external(what, tensor, count * dtype.itemsize) if is_external else tensor.raw_data
            if len(raw) != count * dtype.itemsize:
                raise ModelError(
                    f"{what} has shape {shape}, which takes {count * dtype.itemsize} bytes of {name}, "
                    f"and its data has {len(raw)}"
                )
            values = np.frombuffer(raw, dtype)
        else:
            listed = getattr(tensor, _FIELDS.get(name, "int32_data"))
            if len(listed) != count:
                raise ModelError(
                    f"{what} has shape {shape}, which takes {count} values, and its data has {len(listed)}"
                )
            values = np.array(listed)
            # float16 is listed by its bits.
            values = values.astype(np.uint16).view(np.float16) if name == "float16" else values
        return values.astype(name, copy=False).reshape(shape)

    def embed(self, message: Any) -> None:
        """Bring the external data of all the tensors in a protobuf message into it, so that it names no file."""
        if not isinstance(message, TensorProto):
            for field, found in message.ListFields():
                for each in () if not field.message_type else [found] if hasattr(found, "ListFields") else found:
                    self.embed(each)
        elif message.data_location == TensorProto.EXTERNAL:
            name = _NAMES.get(message.data_type, "")
            bits = next((int(digits) for digits in re.findall(r"\d+", name)), 8)
            message.raw_data = self._external(_what(message), message, -(-math.prod(_shape(message)) * bits // 8))
            message.ClearField("external_data")
            message.ClearField("data_location")

    def _external(self, what: str, tensor: Any, size: int) -> bytes:
        entries = {files.text(entry.key): files.text(entry.value) for entry in tensor.external_data[:16]}
        location = entries.get("location", "")
        name = f"the data of {what}, {files.quoted(location)},"
        if self._folder is None:
            raise ModelError(f"{name} lies in another file; give the model's path instead of its bytes")
        if unknown := sorted(entries.keys() - _EXTERNAL_KEYS):
            raise ModelError(f"{name} has the unknown key {files.quoted(unknown[0])}")
        try:
            path = Path(os.path.realpath(self._folder / location))
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
        except (OSError, ValueError):
            raise ModelError(f"{name} has a location, offset or length that makes no sense") from None
        if os.path.isabs(location) or not path.is_relative_to(self._folder):
            raise ModelError(f"{name} must lie inside the model's folder, and be named relative to it")
        if length != size:
            raise ModelError(f"{name} has {length} bytes, and the tensor's shape takes {size}")
        with files.opened(path, name) as (file, status):
            if not 0 <= offset <= status.st_size - size:
                raise ModelError(f"{name} is truncated: it has {status.st_size} bytes, not {size} from offset {offset}")
            if (identity := (status.st_dev, status.st_ino)) not in self._counted:
                self._counted.add(identity)
                self.allowance.add_file(status.st_size)
            self.allowance.spend(size)
            file.seek(offset)
            return file.read(size)
