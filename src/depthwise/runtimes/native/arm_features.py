"""Asks the operating system which optional Arm instructions the processor has, since LLVM does not report them."""

import ctypes
import sys
from typing import NamedTuple

_AT_HWCAP = 16


class Feature(NamedTuple):
    """What each system calls one feature."""

    hwcap_bit: int  # Linux and Android
    sysctl: str  # macOS
    processor_feature: int  # Windows


# Every feature that a schedule relies on, by LLVM's name for it.
FEATURES = {"dotprod": Feature(20, "hw.optional.arm.FEAT_DotProd", 43)}


def detect() -> dict[str, bool]:
    return {name: _is_present(feature) for name, feature in FEATURES.items()}


def _is_present(feature: Feature) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(feature.processor_feature))
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        # A name that the system does not know leaves the value at 0.
        value, size = ctypes.c_int32(0), ctypes.c_size_t(4)
        libc.sysctlbyname(feature.sysctl.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
        return bool(value.value)
    libc.getauxval.restype = ctypes.c_ulong
    return bool(libc.getauxval(ctypes.c_ulong(_AT_HWCAP)) >> feature.hwcap_bit & 1)
