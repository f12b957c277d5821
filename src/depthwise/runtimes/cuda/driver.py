"""What every call of the CUDA driver needs: a current context, and its status turned into an error."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from depthwise.errors import DeviceError, OutOfMemoryError

_PROCESS = os.getpid()


def checked(result: tuple[Any, ...], action: str) -> Any:
    status = result[0]
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(f"CUDA could not {action}: the device is out of memory")
    if status and os.getpid() != _PROCESS:
        raise DeviceError("CUDA cannot be used after a fork; start the process with the 'spawn' method")
    if status:
        raise DeviceError(f"CUDA could not {action}: {status.name}")
    return result[1] if len(result) == 2 else result[1:]


def is_gone() -> bool:
    """Whether a finalizer must leave the driver alone."""
    return os.getpid() != _PROCESS or sys.is_finalizing()


@contextmanager
def selected(context: Any) -> Iterator[None]:
    """Make a context current, and then restore the caller's."""
    checked(cu.cuCtxPushCurrent(context), "select a device")
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@contextmanager
def unseen_by_captures() -> Iterator[None]:
    """For calls that would otherwise spoil a graph that any thread is capturing. The collector may make them then."""
    mode = cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)[1]
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
