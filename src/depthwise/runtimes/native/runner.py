"""Writes the table of `table.ll`, and makes a `Runner` of it and a back end's native runner."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from depthwise.executable import Launch
from depthwise.runtimes.base import NativeEntry, Runner, Step
from depthwise.runtimes.native import jit, loader

# The size of `%Arguments`.
_MOST_ARGUMENTS = 128
_PYTHON_FUNCTIONS = (
    "PyLong_AsLongLong",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyObject_CallFunction",
    "Py_IncRef",
)


class Backend(NamedTuple):
    """Everything in which the native runners differ."""

    module: jit.Code  # it includes table.ll and python_entry.ll
    environment: int  # the table's first word
    # It gives a launch's kernel, and the two numbers whose meaning the runner defines.
    describe: Callable[[Step], tuple[int, int, int]]
    fail: Callable[[int], None]  # it raises the error for a status


def launch_words(launch: Launch, first: int, second: int, arrays: Sequence[tuple[int, int]]) -> list[int]:
    """Return a launch's part of the table, after the address of its kernel."""
    assert len(arrays) + len(launch.integers) <= _MOST_ARGUMENTS
    places = [word for array in arrays for word in array]
    return [launch.work, first, second, len(arrays), len(launch.integers), *places, *launch.integers]


def make(backend: Backend, steps: Sequence[Step], buffers: int, owners: object) -> Runner:
    """Return a runner that takes the addresses of so many buffers."""
    assert buffers < _MOST_ARGUMENTS
    words = [backend.environment, len(steps)]
    for step in steps:
        kernel, first, second = backend.describe(step)
        words += [kernel, *launch_words(step.launch, first, second, step.arrays)]
    table = loader.record(words, (backend, {step.program for step in steps}, owners))
    native = NativeEntry(loader.symbol(backend.module, "run"), table.ctypes.data, table)
    fields = [*loader.python_functions(*_PYTHON_FUNCTIONS), id(None), id(backend.fail), native.table, 1 + buffers]
    return Runner(loader.builtin(backend.module, loader.record(fields, table)), native)
