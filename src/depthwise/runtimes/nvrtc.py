"""NVRTC: CUDA C++ to machine code, with or without a GPU."""

import functools
from typing import Any

from cuda.bindings import nvrtc

from depthwise.errors import DeviceError


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise DeviceError(f"NVRTC failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@functools.cache
def architectures() -> list[int]:
    """The compute capabilities that it compiles for, such as 90.

    cuda-bindings takes the NVRTC that is already loaded, as PyTorch's is, before it looks in the wheels.
    """
    try:
        return sorted(_checked(nvrtc.nvrtcGetSupportedArchs()))
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(
            f'NVRTC could not be loaded ({reason}); install it with: pip install "depthwise[cuda]"'
        ) from error


def compile_source(source: str, capability: int) -> bytes:
    """A cubin; or PTX for the driver to finish, if the GPU is newer than NVRTC."""
    older = [each for each in architectures() if each <= capability]
    if not older:
        raise DeviceError(
            f"the GPU has compute capability {capability / 10}, and this NVRTC needs {architectures()[0] / 10}; "
            'install CUDA 12\'s with: pip install "cuda-bindings<13" nvidia-cuda-nvrtc-cu12'
        )
    is_native = older[-1] == capability
    # Activations track their rounding errors, which fusing behind their back would spoil.
    options = [f"--gpu-architecture={'sm' if is_native else 'compute'}_{older[-1]}".encode(), b"--fmad=false", b"-w"]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"depthwise.cu", 0, [], []))
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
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
