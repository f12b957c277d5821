"""The cache of one function's calls on PyTorch tensors, and the built-in function that repeats them."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from depthwise.engine import runners
from depthwise.engine.dispatch import Dispatcher
from depthwise.errors import DeviceError
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.runtimes.native import cpython, loader
from depthwise.torch import formats, modes
from depthwise.torch.memory import Launch
from depthwise.torch.native import library
from depthwise.torch.native.table import TABLE

# It takes a call's arguments and returns its results. Only a `Launch` is repeated with no Python.
Prepared: TypeAlias = Callable[..., Any]

# The first word of a key tells whose it is.
owners = itertools.count()


def hide_from_dynamo(function: Any) -> None:
    """Do as `torch.compiler.disable` does, without its cost at each call and its slow import of the compiler."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def _signature(argument: Any) -> Hashable:
    if not isinstance(argument, torch.Tensor):
        return repr(argument)  # unlike a value, its text is hashable and tells 1 from 1.0 and True
    is_recorded, misalignment = argument.requires_grad and torch.is_grad_enabled(), argument.data_ptr() % FULL_ALIGNMENT
    return (
        argument.shape,
        argument.stride(),
        argument.dtype,
        argument.device,
        argument.is_neg(),
        misalignment,
        is_recorded,
    )


def _settings() -> Hashable:
    return modes.autocast_type("cpu"), modes.autocast_type("cuda"), formats.enabled_backends()


class Calls:
    """Prepares each signature of a function once, with `describe`, which takes the arguments and validates them.

    A signature holds each tensor's shape, strides, type, device and alignment, whether it is negated and whether
    autograd would record it, the values of the other arguments, and whether algorithms must be deterministic.
    If the function `reads_settings`, it also holds autocast's types and whether cuDNN and oneDNN are enabled.
    `describe` must depend on nothing else, and must refuse a tensor that has no memory.
    """

    def __init__(self, describe: Callable[..., Prepared], *, reads_settings: bool = False) -> None:
        self._reads_settings = reads_settings
        self._describe, self._prepared = describe, Dispatcher[Prepared](4096)

    def find(self, *arguments: Any) -> Prepared:
        if not all(modes.is_dense(each) for each in arguments if isinstance(each, torch.Tensor)):
            return self._describe(*arguments)
        settings = (torch.are_deterministic_algorithms_enabled(), self._reads_settings and _settings())
        key = (settings, *map(_signature, arguments))
        return self._prepared.find(key, self._describe, *arguments)

    def in_python(self, *arguments: Any) -> Any:
        """Make a call with no native code around the runner. It serves tensors of every class."""
        return self.find(*arguments)(*arguments)

    def function(self, otherwise: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """Return the quickest function that makes these calls.

        It calls `otherwise`, if that is given, whenever a mode or tracer is watching or a tensor is not a plain one.
        The caller must have ruled out `modes.is_traced`.
        """

        def call(*arguments: Any) -> Any:
            if otherwise and (modes.is_watched() or not all(map(modes.is_plain, arguments))):
                return otherwise(*arguments)
            return self.in_python(*arguments)

        return builtin(self.find, call) if library.MODULE else call


def check_status(status: int, prepared: Prepared) -> None:
    """Act on the reason for which native code has handed a call to Python."""
    if status > 0:
        raise DeviceError(f"CUDA could not launch a kernel: the driver's error is number {status}")
    if status == library.IS_HOT and isinstance(prepared, Launch):
        runners.promote(prepared.runner)


def mark_written(arguments: Sequence[Any], written: Sequence[int]) -> None:
    """Tell autograd that the arguments with these indices have changed."""
    torch._C._increment_version([arguments[index] for index in written if arguments[index] is not None])


def builtin(
    find: Callable[..., Prepared],
    otherwise: Callable[..., Any],
    written: Sequence[int] = (),
    *,
    heeds_profiler: bool = False,
) -> Callable[..., Any]:
    """Return the function of `builtin.ll`. A `Launch` may write to the arguments with the indices in `written`."""

    def on_miss(key: bytes, status: int, *arguments: Any) -> Any:
        assert TABLE
        check_status(status, prepared := find(*arguments))
        if not isinstance(prepared, Launch):
            TABLE.add_function(key, prepared)
            return prepared(*arguments)
        mark_written(arguments, written)
        results = prepared(*arguments)
        TABLE.add_launch(key, prepared, arguments)
        return results

    assert library.MODULE
    hide_from_dynamo(on_miss)
    fields = [next(owners), id(otherwise), id(on_miss), sum(1 << index for index in written), heeds_profiler]
    cpython.immortal(record := loader.record(fields, (otherwise, on_miss)))
    return loader.builtin(library.MODULE, record, takes_keywords=True)


hide_from_dynamo(Calls.in_python)
