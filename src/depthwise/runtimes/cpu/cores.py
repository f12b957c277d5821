"""Counts the performance cores, on processors that also have slower ones. A call would wait for those."""

import ctypes
import struct
import sys
from pathlib import Path

# The start of Windows's SYSTEM_CPU_SET_INFORMATION: its size, its type and, further on, the efficiency class.
_CPU_SET = struct.Struct("<II10xB")
_SYSCTL_BYTES = 64


def performance_cores(allowed: set[int]) -> int:
    """Return how many of the allowed cores are fast ones. Where the system tells none apart, that is all of them."""
    if sys.platform == "win32":
        count = _on_windows()
    elif sys.platform == "darwin":
        count = _on_macos()
    else:
        count = _on_linux(allowed)
    return min(count, len(allowed)) or len(allowed)


def _on_linux(allowed: set[int], devices: Path = Path("/sys/devices")) -> int:
    try:
        # Intel's hybrid processors list their performance cores, as in "0-7,16".
        if (listing := devices / "cpu_core/cpus").exists():
            runs = [run.split("-") for run in listing.read_text().split(",")]
            return sum(int(run[0]) <= core <= int(run[-1]) for run in runs for core in allowed)
        capacities = [int((devices / f"system/cpu/cpu{core}/cpu_capacity").read_text()) for core in allowed]
    except (OSError, ValueError):
        return 0
    return sum(capacity >= 0.6 * max(capacities) for capacity in capacities)


def _on_macos() -> int:
    # Level 0 is the fastest, but it may not be the only fast one: an M5 Pro's levels are "Super" and "Performance".
    levels = range(int.from_bytes(_sysctl("hw.nperflevels"), "little"))
    fast = [level for level in levels if level == 0 or _sysctl(f"hw.perflevel{level}.name").startswith(b"Performance")]
    return sum(int.from_bytes(_sysctl(f"hw.perflevel{level}.logicalcpu"), "little") for level in fast)


def _sysctl(name: str) -> bytes:
    """Return a value's bytes, or none if the system does not know the name."""
    value, size = ctypes.create_string_buffer(_SYSCTL_BYTES), ctypes.c_size_t(_SYSCTL_BYTES)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _on_windows() -> int:
    describe, size = vars(ctypes)["windll"].kernel32.GetSystemCpuSetInformation, ctypes.c_uint32(0)
    describe(None, 0, ctypes.byref(size), None, 0)
    records = ctypes.create_string_buffer(size.value)
    if not describe(records, len(records), ctypes.byref(size), None, 0):
        return 0
    classes, start = [], 0
    while start < size.value:
        length, kind, efficiency_class = _CPU_SET.unpack_from(records, start)
        if kind == 0:
            classes.append(efficiency_class)
        start += length
    # Despite its name, the highest class is the fastest.
    return classes.count(max(classes, default=0))
