"""What both formats need of a file: its bytes, its name in errors, and a bound on what it may unpack to."""

import importlib
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

from depthwise.errors import ArgumentError, ArgumentTypeError, Error, ModelError
from depthwise.graph import limits

TFLITE_IDENTIFIER = b"TFL3"
# What a scale or an index costs once it is a Python object.
OBJECT_BYTES = 16
_LFS_POINTER = b"version https://git-lfs"
# Converters store equal tensors once, so a model may honestly unpack to more than its size.
_COPIES, _SPARE_BYTES = 4, 2**25


class UnsupportedError(Exception):
    """An operator in a form that cannot be run. The text follows its name, as in "Resize with mode cubic"."""


class NotUnderstoodError(UnsupportedError):
    """An operator with a field whose meaning is unknown or doubtful. No other runtime is trusted with it either."""


class MissingOperatorsError(ModelError):
    """A model has operators without kernels, and they cannot be handed over."""

    operators = ""
    # The names to give as `outputs` to keep what lies before those operators, if that holds a layer.
    outputs: Sequence[str] = ()


class Allowance:
    """The bytes that may yet be unpacked. Without it, many tensors could each claim a copy of one large buffer."""

    def __init__(self, file_bytes: int) -> None:
        self._stored, self._spent = file_bytes, 0

    def add_file(self, file_bytes: int) -> None:
        self._stored += file_bytes

    def spend(self, count: int) -> None:
        self._spent += count
        most = min(_COPIES * self._stored + _SPARE_BYTES, limits.FILE_BYTES)
        if self._spent > most:
            raise ModelError(f"the tensors unpack to more than {most} bytes, from {self._stored} that are stored")


def open_model(model: Path | bytes, readers: Mapping[str, str]) -> tuple[ModuleType, bytes]:
    """The module that `readers` names for the usual suffix of the content's format, and the content."""
    name = describe(model)
    if isinstance(model, Path):
        if model.suffix.lower() not in readers and not os.path.exists(model):
            raise ModelError(f"{name} does not exist; give a {' or '.join(readers)} file")
        with opened(model, name) as (file, status):
            _check_size(name, status.st_size)
            content = file.read(status.st_size)
    else:
        _check_size(name, len(content := model))
    if not content:
        raise ModelError(f"{name} is empty")
    if content.startswith(_LFS_POINTER):
        raise ModelError(f"{name} is a Git LFS pointer, not the model; fetch that with `git lfs pull`")
    # An ONNX file starts with its first field's tag. A suffix only chooses who says what is wrong with other content.
    suffix = ".tflite" if content[4:8] == TFLITE_IDENTIFIER else ".onnx" if content[:1] == b"\x08" else None
    if (suffix := suffix or Path(name).suffix.lower()) not in readers:
        raise ModelError(f"{name} is not a model file; give a {' or '.join(readers)} file")
    try:
        return importlib.import_module(readers[suffix]), content
    except ImportError as error:
        package = suffix.removeprefix(".")
        raise Error(f"reading {suffix} files needs the {package} package: pip install {package} ({error})") from None


def describe(model: Path | bytes) -> str:
    return str(model) if isinstance(model, Path) else "the model given as bytes"


def _check_size(name: str, size: int) -> None:
    if size > limits.FILE_BYTES:
        raise ModelError(f"{name} has {size} bytes; a model may have {limits.FILE_BYTES}")


@contextmanager
def opened(path: Path, name: str) -> Iterator[tuple[BinaryIO, os.stat_result]]:
    """Only a regular file is opened: a FIFO would wait for a writer, and a device may never end."""
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise ModelError(f"{name} cannot be read: {getattr(error, 'strerror', error)}") from None
    if not stat.S_ISREG(status.st_mode):
        raise ModelError(f"{name} is {'a folder, ' * stat.S_ISDIR(status.st_mode)}not a regular file")
    try:
        with path.open("rb") as file:
            yield file, status
    except OSError as error:
        raise ModelError(f"{name} cannot be read: {error.strerror}") from None


@contextmanager
def naming(model: Path | bytes) -> Iterator[None]:
    """Here an argument that cannot work came from the file."""
    try:
        yield
    except MissingOperatorsError as error:
        error.args = (f"{describe(model)}: {error}",)
        raise
    except (ArgumentError, ArgumentTypeError) as error:
        raise ModelError(f"{describe(model)}: {error}") from None


def check_count(what: str, count: int, most: int = limits.NODES) -> int:
    if count > most:
        raise ModelError(f"there are {count} {what}; there may be {most}")
    return count


def text(raw: str | bytes | None) -> str:
    return raw.decode(errors="replace") if isinstance(raw, bytes) else raw or ""


def printable(word: str, most: int = 64) -> str:
    """A file's word, made short and harmless to a terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in word[:most]) + "..." * (len(word) > most)


def quoted(name: str) -> str:
    return f"'{printable(name)}'"
