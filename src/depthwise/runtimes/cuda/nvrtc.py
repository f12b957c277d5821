"""NVRTC: CUDA C++ to machine code, with or without a GPU."""

import ctypes
import functools
from contextlib import suppress
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from depthwise.errors import DeviceError
from depthwise.ir import Kernel
from depthwise.runtimes import exits
from depthwise.runtimes.base import Compiler

# Activations track their rounding errors, which fusing behind their back would spoil.
_OPTIONS = ("--fmad=false", "-w")
# cuda-bindings loads CUDA 13's NVRTC wherever both are installed, so that one has to go.
_HOW_TO_GET_CUDA_12 = 'pip uninstall nvidia-cuda-nvrtc && pip install "cuda-bindings<13" nvidia-cuda-nvrtc-cu12'


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise DeviceError(f"NVRTC failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@functools.cache
def architectures() -> list[int]:
    """Return the compute capabilities that NVRTC compiles for, such as 90.

    cuda-bindings takes the NVRTC that is already loaded, as PyTorch's is, before it looks in the wheels.
    """
    try:
        return sorted(_checked(nvrtc.nvrtcGetSupportedArchs()))
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(
            f"NVRTC could not be loaded ({reason}); install it with: pip install nvidia-cuda-nvrtc "
            "(for a driver older than the 580 series, nvidia-cuda-nvrtc-cu12)"
        ) from error


def version() -> tuple[int, int]:
    architectures()
    major, minor = _checked(nvrtc.nvrtcVersion())
    return major, minor


def check_driver(driver: int, capability: int | None = None) -> None:
    """Refuse an NVRTC that is too new. A driver loads cubins up to its own major version, but no newer PTX."""
    own, supported = version(), (driver // 1000, driver % 1000 // 10)
    needs_ptx = capability is not None and capability > architectures()[0] and capability not in architectures()
    if own[0] > supported[0] or (needs_ptx and own > supported):
        can_go_back = own[0] > supported[0] == 12
        raise DeviceError(
            f"NVRTC is of CUDA {own[0]}.{own[1]}, and the driver runs code only up to CUDA "
            f"{supported[0]}.{supported[1]}; update the driver"
            + (f", or change to CUDA 12's NVRTC with: {_HOW_TO_GET_CUDA_12}" if can_go_back else "")
        )


def compile_source(source: str, capability: int, as_ptx: bool = False) -> bytes:
    """Return a cubin, or PTX for the driver to finish if the GPU is newer than NVRTC."""
    older = [each for each in architectures() if each <= capability]
    if not older:
        raise DeviceError(
            f"the GPU has compute capability {capability / 10}, and this NVRTC needs {architectures()[0] / 10}; "
            f"change to CUDA 12's with: {_HOW_TO_GET_CUDA_12}"
        )
    is_native = older[-1] == capability and not as_ptx
    options = [
        f"--gpu-architecture={'sm' if is_native else 'compute'}_{older[-1]}".encode(),
        *map(str.encode, _OPTIONS),
    ]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"depthwise.cu", 0, [], []))
    try:
        with exits.gate:
            status = nvrtc.nvrtcCompileProgram(program, len(options), options)[0]
        if int(status):
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC could not compile a kernel:\n{log.decode(errors='replace')[:2000]}")
        size, fetch = (
            (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN) if is_native else (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        )
        image = bytearray(_checked(size(program)))
        _checked(fetch(program, image))
        return bytes(image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _library() -> str | None:
    """Return the file of the NVRTC that is in use."""
    architectures()
    try:
        from cuda import pathfinder

        path: str | None = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except (ImportError, RuntimeError, OSError):
        return None
    return path


class Nvrtc(Compiler):
    def __init__(self, capability: int, driver: int, library: str | None = None) -> None:
        self.capability, self.driver = capability, driver
        if library:
            # NVRTC opens its built-ins by name alone, which finds a wheel's only if they are loaded already.
            builtins = [path for path in Path(library).parent.glob("*nvrtc-builtins*") if ".alt" not in path.name]
            for path in (*builtins, library):
                with suppress(OSError):
                    ctypes.CDLL(str(path))

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process must use this one's NVRTC, which may be PyTorch's rather than the first that it would find.
        return Nvrtc, (self.capability, self.driver, _library())

    @property
    def identity(self) -> str:
        return f"NVRTC {version()}, sm_{self.capability}, driver {self.driver}"

    def options(self, kernel: Kernel) -> list[str]:
        return list(_OPTIONS)

    def compile(self, source: str, kernel: Kernel) -> bytes:
        return compile_source(source, self.capability)

    def assembly(self, source: str, kernel: Kernel) -> str:
        return compile_source(source, self.capability, as_ptx=True).rstrip(b"\0").decode()
