"""The kinds of an operator's arguments, and how to read them from the stack of PyTorch's stable C interface."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from depthwise.torch.native import library, table

_POINTER = ctypes.c_void_p
# These are the numbers of `boxed.ll`.
_TENSOR, _LIST, _STRING, _NUMBER, _OPTIONAL = range(5)


def _output(name: str, *inputs: int) -> int:
    """Call a C function whose last parameter points to its result."""
    result = ctypes.c_int64()
    library.function(name, *[_POINTER] * (len(inputs) + 1))(*inputs, ctypes.byref(result))
    return result.value


def _tensor(handle: int) -> Any:
    return library.function("torch.wrap", _POINTER, result=ctypes.py_object)(handle)


def new_handle(tensor: torch.Tensor) -> int:
    return _output("aoti_torch_new_tensor_handle", library.handle_of(tensor))


def _integers(handle: int) -> tuple[int, ...]:
    return tuple(_output("torch_list_get_item", handle, index) for index in range(_output("torch_list_size", handle)))


def _string(handle: int) -> str:
    return ctypes.string_at(_output("torch_string_c_str", handle), _output("torch_string_length", handle)).decode()


@functools.cache
def _dtype(word: int) -> torch.dtype:
    common = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    every = (each for each in vars(torch).values() if isinstance(each, torch.dtype))
    return next(each for each in (*common, *every) if table.dtype_code(each) == word & 0xFFFFFFFF)


def _is_exactly(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _are_integers(value: Any) -> bool:
    return type(value) in (list, tuple) and all(type(each) is int for each in value)


class Kind(NamedTuple):
    number: int
    # Whether a Python object is of this kind with no conversion.
    fits: Callable[[Any], bool]
    # It gives the Python object for a word of the stack.
    read: Callable[[int], Any]


_KINDS = {
    "Tensor": Kind(_TENSOR, lambda value: isinstance(value, torch.Tensor), _tensor),
    "List[int]": Kind(_LIST, _are_integers, _integers),
    "str": Kind(_STRING, _is_exactly(str), _string),
    "int": Kind(_NUMBER, _is_exactly(int), int),
    "bool": Kind(_NUMBER, _is_exactly(bool), lambda word: bool(word & 1)),
    "float": Kind(_NUMBER, _is_exactly(float), lambda word: struct.unpack("d", struct.pack("q", word))[0]),
    "ScalarType": Kind(_NUMBER, _is_exactly(torch.dtype), _dtype),
}


def kind_of(argument: torch.Argument) -> Kind:
    """Return the kind of an argument in a schema. By the time that a kernel runs, a SymInt is an int."""
    name = str(argument.real_type).replace("SymInt", "int")
    if not name.startswith("Optional["):
        return _KINDS[name]
    number, fits, read = _KINDS[name.removeprefix("Optional[").removesuffix("]")]
    return Kind(
        number + _OPTIONAL,
        lambda value: value is None or fits(value),
        lambda word: read(ctypes.c_int64.from_address(word).value) if word else None,
    )
