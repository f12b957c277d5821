"""What every call of the CUDA driver needs: a current context, and its status turned into an error."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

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


class Place(NamedTuple):
    device: int
    context: int  # 0 for the memory of a pool, which belongs to no context


def place_of(address: int) -> Place | None:
    """Return where some memory was allocated, if CUDA knows it."""
    names = ("MEMORY_TYPE", "DEVICE_ORDINAL", "CONTEXT")
    keys = [getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]
    kind, device, context = checked(cu.cuPointerGetAttributes(len(keys), keys, address), "describe an address")
    return Place(int(device), int(context)) if kind else None


def is_gone() -> bool:
    """Say whether a finalizer must leave the driver alone."""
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
    """Keep calls from spoiling a graph that any thread is capturing. The collector may make them at such a time."""
    mode = cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)[1]
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
