"""Registers `handler.ll` with XLA's foreign function interface (FFI), and gives it the tables that calls need."""

import ctypes
import functools
import hashlib
import json
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np

from depthwise import runtimes
from depthwise.engine import specialize
from depthwise.engine.runners import Part, Runners
from depthwise.errors import DeviceError
from depthwise.jax.calls import Call
from depthwise.runtimes import forks
from depthwise.runtimes.base import Runner
from depthwise.runtimes.native import cpython, jit, loader
from depthwise.storage.fingerprint import FINGERPRINT

TARGET = "depthwise_conv"
# The versions of xla/ffi/api/c_api.h whose records `handler.ll` spells out.
KNOWN_VERSIONS = ("0.3", "0.4")
# The handler's number for the CPU. A GPU's number is CUDA's.
_CPU = -1

_registered: set[tuple[int, int]] = set()


def check_version() -> None:
    header = (Path(jax.ffi.include_dir()) / "xla" / "ffi" / "api" / "c_api.h").read_text("utf-8")
    version = ".".join(re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)) or "of unknown number"
    if version not in KNOWN_VERSIONS:
        raise DeviceError(
            f"JAX {jax.__version__} has version {version} of XLA's FFI, and depthwise.jax knows only "
            f"{' and '.join(KNOWN_VERSIONS)}; upgrade depthwise, or run: pip install 'jax>=0.10,<0.12'"
        )


@functools.cache
def _module() -> jit.Code:
    return loader.loaded(Path(__file__).with_name("handler.ll").read_text())


def address(function: str) -> int:
    return loader.symbol(_module(), function)


def register() -> None:
    """Make the handlers known to XLA. JAX keeps CUDA's until its plugin is loaded, if it ever is."""
    check_version()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address("start"))(_restore, _describe_status)
    for platform, function in (("cpu", "on_cpu"), ("CUDA", "on_cuda")):
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(ctypes.c_void_p(address(function))), platform=platform)


def ffi_call(call: Call, platform: str, first: jax.Array, second: jax.Array) -> jax.Array:
    """Compile a call's kernels, and emit the call. The operands and the result have the axes of `Call.shape`."""
    devices = [_CPU] if platform == "cpu" else [each.local_hardware_id for each in jax.local_devices(backend=platform)]
    runners, schedules = zip(*(_prepare(call, device) for device in devices), strict=True)
    # Every call has a workspace, so that the handler always finds the same buffers.
    workspace = max(1, *(runner.workspace_bytes for runner in runners))
    text = json.dumps({"call": call, "schedules": sorted(set(schedules)), "workspace": workspace, "code": FINGERPRINT})
    key = content_hash(text)
    for device, runner in zip(devices, runners, strict=True):
        insert(key, device, runner)
    roles = call.roles
    results = (jax.ShapeDtypeStruct(*call.spec(roles[2])), jax.ShapeDtypeStruct((workspace,), np.uint8))
    operands = first.transpose(call.memory_axes(roles[0])), second.transpose(call.memory_axes(roles[1]))
    result = jax.ffi.ffi_call(TARGET, results)(*operands, key=np.int64(key), text=text)[0]
    return result.transpose(np.argsort(call.memory_axes(roles[2])))


def content_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") >> 1


def _prepare(call: Call, device: int) -> tuple[Runner, str]:
    """Return a call's runner on a device, and the name of its schedule."""
    request = call.request(runtimes.get("cpu" if device == _CPU else f"cuda:{device}"))
    recipe = specialize.select(request)
    names = [operand.name for operand in request.problem.operands]
    return Runners(select=lambda _: recipe).make([Part(request)], names), repr(recipe.schedule)


def insert(key: int, device: int, runner: Runner) -> None:
    """Give the handler a table. It is kept for good, since XLA does not say when it drops the programs that use it."""
    assert runner.native
    add = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address("insert"))
    with forks.guard:
        if (key, device) not in _registered:
            # The handler writes the link to the next entry.
            entry = (ctypes.c_int64 * 5)(0, key, device, runner.native.function, runner.native.table)
            cpython.immortal((entry, runner))
            add(entry)
            _registered.add((key, device))


@functools.cache
def _c_string(message: str) -> int:
    cpython.immortal(characters := ctypes.create_string_buffer(message.encode()))
    return ctypes.addressof(characters)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _outside_capture(device: int) -> AbstractContextManager[None]:
    if device == _CPU:
        return nullcontext()
    from depthwise.runtimes.cuda.driver import unseen_by_captures

    return unseen_by_captures()


def _rebuild(key: int, device: int, text: str) -> None:
    if content_hash(text) != key:
        raise DeviceError("its key does not match its description")
    described = json.loads(text)
    if described["code"] != FINGERPRINT:
        raise DeviceError("another version of depthwise made it")
    with _outside_capture(device):
        runner = _prepare(Call(*_as_tuples(described["call"])), device)[0]
    if runner.workspace_bytes > described["workspace"]:
        raise DeviceError("the kernels that are now chosen for it need more scratch memory than it has")
    insert(key, device, runner)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)  # type: ignore[untyped-decorator]
def _restore(key: int, device: int, characters: int, length: int) -> int | None:
    """Build the table of a program that another process compiled. Return None, or else an error's message."""
    try:
        _rebuild(key, device, ctypes.string_at(characters, length).decode())
    except Exception as error:  # it cannot pass through XLA's frames
        return _c_string(
            f"depthwise has no kernels for a call in this program, which was compiled elsewhere: {error}. "
            "Compile the function again, after clearing JAX's compilation cache if there is one"
        )
    return None


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)  # type: ignore[untyped-decorator]
def _describe_status(status: int) -> int:
    return _c_string(f"depthwise could not launch a kernel: the CUDA driver's status is {status}")


cpython.immortal((_restore, _describe_status))
