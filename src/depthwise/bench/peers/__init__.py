"""The other libraries that the benchmark compares with. Each is imported only when it is needed."""

import importlib
from dataclasses import dataclass
from functools import cache
from types import ModuleType

from depthwise.bench.host_timing import Timed
from depthwise.bench.workload import Workload

XNNPACK, PYTORCH, ONNX_RUNTIME, OPENVINO = "XNNPACK", "PyTorch", "ONNX Runtime", "OpenVINO"
_MODULES = {XNNPACK: "litert", PYTORCH: "pytorch", ONNX_RUNTIME: "onnx_runtime", OPENVINO: "open_vino"}
NAMES = tuple(_MODULES)
# What pip must install for each module of this package.
_PACKAGES = {
    "litert": "ai-edge-litert tflite",
    "onnx_runtime": "onnxruntime onnx",
    "open_vino": "openvino",
    "pytorch": "torch",
    "pytorch_backward": "torch",
}


class UnavailableError(Exception):
    """A peer is not installed, or cannot run a layer."""


@dataclass(frozen=True)
class Contender:
    """A peer that is ready to run a workload on the CPU, and has got it right once."""

    timed: Timed
    allocates: bool
    note: str


def prepare(name: str, workload: Workload, threads: int) -> Contender:
    if workload.layer.is_3d and name not in (PYTORCH, OPENVINO):
        raise UnavailableError("it is not compared on 3-D layers")
    module = load(_MODULES[name])
    try:
        contender: Contender = module.prepare(workload, threads)
    except UnavailableError:
        raise
    # Peers' own exceptions share no narrower base.
    except Exception as error:
        raise UnavailableError(first_line(error)) from error
    return contender


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@cache
def load(module: str) -> ModuleType:
    """A module of this package, if the library that it needs is installed."""
    try:
        return importlib.import_module(f"{__name__}.{module}")
    except ModuleNotFoundError as error:
        missing = str(error.name).partition(".")[0]
        raise UnavailableError(f"{missing} is not installed: pip install {_PACKAGES[module]}") from None
    except (ImportError, OSError) as error:
        raise UnavailableError(f"it fails to load: {first_line(error)}") from None
