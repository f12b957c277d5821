"""A model that `depthwise export` compiled for a CPU. It needs NumPy alone: `[y] = load()(x)`."""

# This file becomes a bundle's __init__.py, and a board's Python may be as old as 3.8.
from __future__ import annotations

import ctypes
import json
import operator
import os
import platform
import sys
import threading
import zlib
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

__all__ = ["Error", "Model", "Quantization", "TensorInfo", "load"]

FORMAT = 1
MANIFEST = "bundle.json"

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_SYSTEMS = {"darwin": "macos", "win32": "windows"}
_COPY_AGAIN = "copy the whole bundle again"


class Error(RuntimeError):
    """The bundle is damaged, or cannot run on this machine."""


class Quantization(NamedTuple):
    """An 8-bit element stands for `scale * (element - zero_point)`."""

    scale: float
    zero_point: int


class TensorInfo(NamedTuple):
    """One of the model's inputs or outputs."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    quantization: Quantization | None


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("bytes", ctypes.c_size_t))


def this_machine() -> str:
    """Return the architecture and the system, as `--target` spells them."""
    architecture = platform.machine().lower()
    architecture = _ARCHITECTURES.get(architecture, architecture) if sys.maxsize > 2**32 else "32-bit"
    return f"{architecture}-{_SYSTEMS.get(sys.platform, sys.platform)}"


def _read(name: str) -> bytes:
    try:
        with open(os.path.join(_FOLDER, name), "rb") as file:
            return file.read()
    except OSError as error:
        raise Error(f"{error.filename} cannot be read: {error.strerror}; {_COPY_AGAIN}") from None


def _tensor(name: str, shape: list[int], dtype: str, quantization: list[Any] | None) -> TensorInfo:
    return TensorInfo(name, tuple(shape), np.dtype(dtype), Quantization(*quantization) if quantization else None)


def _open_library(manifest: dict[str, Any]) -> ctypes.CDLL:
    """The system's own errors would mislead, and a truncated library would crash the process."""
    if manifest["format"] != FORMAT:
        raise Error(f"{_FOLDER} has format version {manifest['format']}, and its loader {FORMAT}; export it again")
    if manifest["target"].partition(":")[0] != (here := this_machine()):
        advice = "use a 64-bit Python" if here.startswith("32") else f"export it again with --target {here}"
        raise Error(f"{_FOLDER} is for {manifest['target']}, and this machine is {here}; {advice}")
    path = os.path.join(_FOLDER, manifest["library"])
    if zlib.crc32(_read(manifest["library"])) != manifest["library_crc32"]:
        raise Error(f"{path} is damaged, or belongs to another export; {_COPY_AGAIN}")
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise Error(f"the bundle's library cannot be loaded: {error}") from None


class Model:
    """The model, with its weights in memory. Any thread may call it, and a streaming model's calls take turns."""

    _handle = None

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and operator.index(threads) < 1:
            raise ValueError(f"threads is {threads}; give at least 1, or None for the default")
        try:
            manifest = json.loads(_read(MANIFEST))
            library, prefix, identity = _open_library(manifest), manifest["prefix"], manifest["identity"]
            self.inputs = [_tensor(**each) for each in manifest["inputs"]]
            self.outputs = [_tensor(**each) for each in manifest["outputs"]]
            self._turns: Any = threading.Lock() if manifest["is_streaming"] else nullcontext()
            self._functions = {
                name: library[f"{prefix}_{name}"]
                for name in ("open", "run", "reset", "set_threads", "get_threads", "close", "error", "identity")
            }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Error(f"{os.path.join(_FOLDER, MANIFEST)} is damaged ({error!r}); {_COPY_AGAIN}") from None
        self._functions["error"].restype = self._functions["identity"].restype = ctypes.c_char_p
        if self._functions["identity"]().decode() != identity:
            raise Error(f"{_FOLDER} was exported again after this process loaded its library; start the process again")
        self._handle, self._asked_threads = ctypes.c_void_p(), threads
        self._call("open", os.fsencode(_FOLDER), ctypes.byref(self._handle))
        if threads:
            self._call("set_threads", self._handle, min(int(threads), 2**31 - 1))

    def _call(self, function: str, *arguments: Any) -> None:
        with self._turns:
            if self._functions[function](*arguments):
                raise Error(self._functions["error"]().decode(errors="replace"))

    @property
    def threads(self) -> int:
        """The most threads that a call uses."""
        return int(self._functions["get_threads"](self._handle))

    def __call__(self, /, *inputs: Any, **named: Any) -> list[np.ndarray[Any, Any]]:
        """Return the outputs, in order, as new arrays. Inputs go by position or by name."""
        if len(inputs) > len(self.inputs) or set(named) != {each.name for each in self.inputs[len(inputs) :]}:
            wanted = ", ".join(repr(each.name) for each in self.inputs)
            given = f"{len(inputs)} by position" + "".join(f", {name!r}" for name in named)
            raise TypeError(f"the model takes {len(self.inputs)} inputs ({wanted}), and was given {given}")
        arrays = [
            _checked(inputs[index] if index < len(inputs) else named[port.name], port)
            for index, port in enumerate(self.inputs)
        ]
        results = [np.empty(port.shape, port.dtype) for port in self.outputs]
        self._call("run", self._handle, _buffers(arrays), len(arrays), _buffers(results), len(results))
        return results

    def reset(self) -> None:
        """Return a streaming model to the state that it had when it was loaded."""
        self._call("reset", self._handle)

    def __del__(self) -> None:
        if self._handle:
            self._functions["close"](self._handle)

    def __reduce__(self) -> Any:
        return load, (self._asked_threads,)

    def __repr__(self) -> str:
        return f"<Model {', '.join(f'{each.shape} {each.dtype}' for each in self.inputs)} from {_FOLDER}>"


def _checked(given: Any, port: TensorInfo) -> np.ndarray[Any, Any]:
    array = np.asarray(given)
    if array.dtype.newbyteorder("=") != port.dtype:
        scales = port.quantization
        how = f", quantized with scale {scales.scale!r} and zero point {scales.zero_point}" if scales else ""
        raise TypeError(f"input {port.name!r} has type {array.dtype}, and the model takes {port.dtype}{how}")
    if array.shape != port.shape:
        raise ValueError(f"input {port.name!r} has shape {array.shape}, and the model was exported for {port.shape}")
    return np.ascontiguousarray(array, port.dtype)


def _buffers(arrays: list[np.ndarray[Any, Any]]) -> Any:
    return (_Buffer * len(arrays))(*[_Buffer(each.ctypes.data, each.nbytes) for each in arrays])


def load(threads: int | None = None) -> Model:
    """Check the bundle and the processor, and read the weights. A call uses at most `threads` threads."""
    return Model(threads)
