"""Fills the table of `table.ll`, which maps the keys that native code makes to what Python has prepared."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from depthwise.engine import dispatch, runners
from depthwise.runtimes import forks
from depthwise.runtimes.base import NativeEntry
from depthwise.runtimes.cpu.threads import MAX_THREADS
from depthwise.runtimes.native import cpython, jit, loader
from depthwise.torch import memory
from depthwise.torch.memory import Form, Launch
from depthwise.torch.native import library

# The size of `%Handles`.
_MOST_ALLOCATIONS = 32


@functools.cache
def dtype_code(dtype: torch.dtype) -> int:
    code = ctypes.c_int32()
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        example = torch.empty(0, dtype=dtype, device="meta")
    library.function("aoti_torch_get_dtype", ctypes.c_void_p, ctypes.c_void_p)(
        library.handle_of(example), ctypes.byref(code)
    )
    return code.value


def _device_fields(device: torch.device) -> list[int]:
    """Return the function that gives the device's stream, and the device's type and index."""
    kind = library.function(f"aoti_torch_device_type_{device.type}")()
    if device.type == "cpu":
        return [0, kind, -1]
    return [cpython.address_of(library.function("aoti_torch_get_current_cuda_stream")), kind, device.index]


def _forms(forms: list[Form]) -> loader.Record:
    axes = [loader.record([*form.shape, *form.strides]) for form in forms]
    words = []
    for form, record in zip(forms, axes, strict=True):
        rank, sizes = len(form.shape), record.ctypes.data
        words += [rank, dtype_code(form.dtype), sizes, sizes + 8 * rank]
    return loader.record(words, axes)


def _launch_entry(
    key: loader.Record, launch: Launch, native: NativeEntry, calls_left: int, arguments: tuple[Any, ...]
) -> loader.Record:
    tensors = [index for index, argument in enumerate(arguments) if isinstance(argument, torch.Tensor)]
    allocations = launch.allocations
    assert len(allocations) <= _MOST_ALLOCATIONS
    written = [len(tensors) + index for index, form in enumerate(allocations) if form.is_written]
    forms, places = _forms(allocations), loader.record([*map(tensors.index, launch.inputs), *written])
    words = [key.ctypes.data, 0, native.function, native.table, *_device_fields(launch.device), calls_left]
    words += [len(launch.results), len(allocations), forms.ctypes.data, len(places), places.ctypes.data]
    if hazard := launch.hazard:
        words += [tensors.index(hazard.first), tensors.index(hazard.second), hazard.near.start, len(hazard.near)]
    else:
        words += [0, 0, 0, 0]
    return loader.record(words, (key, native, forms, places))


class Table:
    """It has a fixed size. An entry that is pushed out is put back by the next call that misses it."""

    def __init__(self, module: jit.Code) -> None:
        self._buckets = np.zeros((2**library.BUCKET_BITS, 1 + library.WAYS), np.int64)
        self._teams = np.zeros(MAX_THREADS + 1, np.int64)
        self._place = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(module.address("place"))
        # By bucket, the way and the entry of each key, oldest first.
        self._entries: dict[int, dict[bytes, tuple[int, loader.Record]]] = {}
        # Entries that were taken out, with their buckets, until no thread can be using them.
        self._retired: list[tuple[int, loader.Record]] = []
        library.write(module, "buckets", [self._buckets.ctypes.data])
        library.write(module, "teams", [self._teams.ctypes.data])
        cpython.immortal(self)  # a daemon thread may be in the middle of a call at exit
        dispatch.followers.append(self.clear)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self._teams.fill(0))

    def add_function(self, key: bytes, function: Callable[..., Any]) -> None:
        """Make a built-in function hand the calls with this key straight to a Python function."""
        words = np.frombuffer(key, np.int64).view(loader.Record)
        self._add(key, loader.record([words.ctypes.data, id(function)], (words, function)))

    def add_launch(self, key: bytes, launch: Launch, arguments: tuple[Any, ...]) -> bool:
        """Make native code launch the calls with this key. Returns whether the launch's runner allows that."""
        runner, calls_left = runners.current(launch.runner)
        if runner.native is None:
            return False
        if launch.device.type == "cpu":
            team = self._teams[min(torch.get_num_threads(), MAX_THREADS) :]
            self._place(team.ctypes.data, memory.stream_source(launch.device)())
        words = np.frombuffer(key, np.int64).view(loader.Record)
        self._add(key, _launch_entry(words, launch, runner.native, calls_left, arguments))
        return True

    def clear(self) -> None:
        with forks.guard:
            for bucket, entries in list(self._entries.items()):
                for key in list(entries):
                    self._remove(bucket, key)
            self._free_retired()

    def _add(self, key: bytes, entry: loader.Record) -> None:
        bucket = int(np.frombuffer(key, np.uint64, 1)[0]) >> 64 - library.BUCKET_BITS
        with forks.guard:
            entries = self._entries.setdefault(bucket, {})
            if key in entries or len(entries) == library.WAYS:
                self._remove(bucket, key if key in entries else next(iter(entries)))
            way = min(set(range(library.WAYS)) - {way for way, _ in entries.values()})
            entries[key] = (way, entry)
            self._place(self._slot(bucket, way), entry.ctypes.data)
            self._free_retired()

    def _slot(self, bucket: int, way: int) -> int:
        return self._buckets[bucket, 1 + way :].ctypes.data

    def _remove(self, bucket: int, key: bytes) -> None:
        way, entry = self._entries[bucket][key]
        self._place(self._slot(bucket, way), None)
        self._retired.append((bucket, entry))
        del self._entries[bucket][key]

    def _free_retired(self) -> None:
        self._retired = [(bucket, entry) for bucket, entry in self._retired if self._buckets[bucket, 0]]


TABLE = Table(library.MODULE) if library.MODULE else None
