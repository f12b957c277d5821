"""Links this folder's LLVM files against the PyTorch that is running.

Nearly all that they call is in PyTorch's stable C interface. That interface cannot tell the thread's modes, or whether
a tensor requires a gradient, so a few functions are found by their C++ names.
"""

import ctypes
import functools
import struct
from pathlib import Path
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.runtimes.cpu.threads import MAX_THREADS
from depthwise.runtimes.native import cpython, jit, loader

MOST_OPERATORS = 48
BUCKET_BITS, WAYS = 10, 7
# The statuses with which native code hands a call to Python. A positive one is a runner's error.
IS_DECLINED, IS_HOT = -1, -2

# For each name in the LLVM files, the symbols that may stand for it.
_OTHER_NAMES = {
    "torch.global_context": ["_ZN2at13globalContextEv"],
    "torch.is_deterministic": ["_ZNK2at7Context23deterministicAlgorithmsEv"],
    "torch.requires_grad": ["_ZNK3c1010TensorImpl13requires_gradEv"],
    "torch.is_key_included": ["_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE"],
    "torch.has_function_mode": ["_ZN2at4impl27torch_function_mode_enabledEv"],
    "torch.is_profiled": ["_ZN2at12hasCallbacksEv"],
    "torch.has_autocast": ["_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE"],
    "torch.autocast_type": ["_ZN2at8autocast18get_autocast_dtypeEN3c1010DeviceTypeE"],
    "torch.has_cudnn": ["_ZNK2at7Context16userEnabledCuDNNEv"],
    "torch.has_onednn": ["_ZNK2at7Context17userEnabledMkldnnEv"],
    "torch.wrap": ["_Z16THPVariable_WrapRKN2at10TensorBaseE"],
    # Until PyTorch had a function for this, its headers used C++'s `delete`.
    "torch.delete_optional": ["torch_delete_stable_ivalue", "_ZdlPv"],
}
_OBJECTS = {
    **{each.__name__: each for each in (bool, int, float, str, tuple, list, torch.dtype, torch.Tensor)},
    "None": None,
    "Parameter": torch.nn.Parameter,
    "increment_version": torch._C._increment_version,
}
_WATCHERS = (
    "Python",
    "PreDispatch",
    "PythonDispatcher",
    "FuncTorchDynamicLayerFrontMode",
    "VmapMode",
    "Tracer",
    "Functionalize",
)
_PLAIN_KEYS = ("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
# A TensorImpl is no longer than this, as PyTorch asserts.
_IMPLEMENTATION_WORDS = 26

# A search in PyTorch's extension module goes on through all the libraries that it needs.
_TORCH = ctypes.CDLL(torch._C.__file__)


@functools.cache
def function(name: str, *arguments: Any, result: Any = ctypes.c_int32) -> Any:
    """Return one of PyTorch's C functions, to be called with the GIL held."""
    return ctypes.PYFUNCTYPE(result, *arguments)((_OTHER_NAMES.get(name, [name])[0], _TORCH))


def _source() -> str:
    files = [Path(__file__).with_name(f"{name}.ll").read_text() for name in ("keys", "table", "boxed", "builtin")]
    kernels = [
        f"define void @boxed.{index}(ptr %stack, ptr %arguments, ptr %results, i64 %unused, ptr %too) {{\n"
        f"  musttail call void @boxed(ptr %stack, ptr %arguments, ptr %results, i64 {index}, ptr null)\n  ret void\n}}"
        for index in range(MOST_OPERATORS)
    ]
    constants = {
        "HEADER": object.__basicsize__,
        "FULL_ALIGNMENT": FULL_ALIGNMENT,
        "MAX_THREADS": MAX_THREADS,
        "MOST_OPERATORS": MOST_OPERATORS,
        "HASH_SHIFT": 64 - BUCKET_BITS,
        "WAYS": WAYS,
        "WATCHERS": len(_WATCHERS),
        "IS_DECLINED": IS_DECLINED,
        "IS_HOT": IS_HOT,
    }
    text = "\n".join(files + kernels)
    for name, value in constants.items():
        text = text.replace(name, str(value))
    return text


def _address(name: str) -> int | None:
    if name.startswith("Py"):
        return loader.python_functions(name)[0]
    found = (getattr(_TORCH, each, None) for each in _OTHER_NAMES.get(name, [name]))
    return next((cpython.address_of(each) for each in found if each), None)


def handle_of(tensor: torch.Tensor) -> int:
    """Return the address of the C++ tensor within a Python one, which the C interface takes as a handle."""
    return id(tensor) + object.__basicsize__


def _offset_of_keys() -> int | None:
    """Find where a TensorImpl has its dispatch keys, for which no function is exported."""
    # The tensors must be real, whatever modes the importer has entered.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        plain = torch.empty(1, device="cpu")
        examples = (plain, plain._neg_view(), torch.empty(1, device="meta"))
    if ctypes.c_void_p.from_address(handle_of(plain)).value != plain._cdata:
        return None
    keys = {each._cdata: torch._C._dispatch_keys(each).raw_repr() for each in examples}
    for offset in range(0, 8 * _IMPLEMENTATION_WORDS, 8):
        if all(ctypes.c_uint64.from_address(start + offset).value == bits for start, bits in keys.items()):
            return offset
    return None


def _bits(*names: str) -> int:
    return functools.reduce(int.__or__, (DispatchKeySet(getattr(DispatchKey, name)).raw_repr() for name in names))


def write(module: jit.Code, variable: str, words: list[int], first: int = 0) -> None:
    """Set some words of one of the module's global variables."""
    ctypes.memmove(module.variable(variable) + 8 * first, struct.pack(f"{len(words)}Q", *words), 8 * len(words))


def _load() -> jit.Code | None:
    text = _source()
    declared = [line.partition("@")[2].partition("(")[0] for line in text.splitlines() if line.startswith("declare")]
    imports = {name: _address(name) for name in declared if not name.startswith("llvm.")}
    if None in imports.values() or (offset := _offset_of_keys()) is None:
        return None
    imports |= {f"python.{name}": id(each) for name, each in _OBJECTS.items()}
    for name, address in imports.items():
        jit.provide(name, address or 0)
    module = loader.loaded(text)
    write(module, "plain", [offset, _bits(*_PLAIN_KEYS), _bits("CPU") & _bits("CUDA")])
    write(module, "watchers", [int(torch._C._dispatch_key_parse(name)) for name in _WATCHERS])  # type: ignore[call-overload]
    return module


# None if this build of PyTorch lacks something that the files need. Python then makes every call.
MODULE = _load()
