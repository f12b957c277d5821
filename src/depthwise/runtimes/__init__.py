"""The back ends. Each is imported, and its devices opened, only when it is first asked for."""

import importlib
import re
import threading

from depthwise.errors import ArgumentError, ArgumentTypeError, DeviceError
from depthwise.runtimes import forks
from depthwise.runtimes.base import Device, DeviceRuntime, Runtime

__all__ = ["Device", "DeviceRuntime", "Runtime", "devices", "get", "missing_backends"]

# Each is a folder here whose `runtime` module has a `discover()`, and all but the first are extras of the same name.
BACKENDS = ("cpu", "opencl", "cuda", "gles")
_PACKAGES = {"cpu": "llvmlite", "opencl": "pyopencl", "cuda": "cuda-bindings nvidia-cuda-nvrtc"}

_found: dict[str, list[Runtime]] = {}
_by_name: dict[str, Runtime] = {}
# Only the CPU can be used after a fork, so only its import must not be cut in two by one.
_locks = {backend: forks.guard if backend == "cpu" else threading.RLock() for backend in BACKENDS}


def _discover(backend: str) -> list[Runtime]:
    if backend not in _found:
        with _locks[backend]:
            if backend not in _found:
                try:
                    module = importlib.import_module(f"{__name__}.{backend}.runtime")
                except ImportError as error:
                    hint = f"; install it with: pip install {_PACKAGES[backend]}" if backend in _PACKAGES else ""
                    raise DeviceError(f"the {backend} back end is not installed ({error}){hint}") from error
                _found[backend] = module.discover()
    return _found[backend]


def get(device: "str | Device") -> Runtime:
    """Return the runtime of a device, such as "cpu", "opencl" or "cuda:1"."""
    if not isinstance(device, str | Device) and type(device).__module__ != "torch":
        raise ArgumentTypeError(f"device is {device!r}; give a name such as 'cpu', 'opencl:0' or 'cuda:0'")
    name = str(device)
    if name not in _by_name:
        parsed = re.fullmatch(r"([a-z]+)(?::([0-9]{1,6}))?", name)
        if not parsed or parsed[1] not in BACKENDS:
            raise ArgumentError(
                f"device is {name!r}; give one of {', '.join(BACKENDS)}, with an optional index as in 'opencl:0'"
            )
        runtimes, index = _discover(parsed[1]), int(parsed[2] or 0)
        if index >= len(runtimes):
            names = ", ".join(str(runtime.device) for runtime in runtimes)
            raise ArgumentError(f"device is {name!r}, but that back end has only {names}")
        _by_name[name] = runtimes[index]
    return _by_name[name]


def _survey() -> tuple[list[Device], dict[str, str]]:
    present, missing = [], {}
    for backend in BACKENDS:
        try:
            present += [runtime.device for runtime in _discover(backend)]
        except DeviceError as error:
            missing[backend] = str(error)
    return present, missing


def devices() -> list[Device]:
    """Return every device that can run kernels here."""
    return _survey()[0]


def missing_backends() -> dict[str, str]:
    """Say why each back end without a device has none, and how to get one."""
    return _survey()[1]
