"""By default a call uses the performance cores, which each system names in its own way."""

import ctypes
import struct
import sys
from types import SimpleNamespace

import pytest

from depthwise.runtimes.cpu import cores


def _write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


def test_linux_gives_the_capacities_of_arm_cores(tmp_path):
    _write(tmp_path, {f"system/cpu/cpu{core}/cpu_capacity": each for core, each in enumerate([380, 380, 870, 1024])})
    assert [cores._on_linux(allowed, tmp_path) for allowed in ({0, 1, 2, 3}, {0, 1}, {0, 3, 4})] == [2, 2, 0]


def test_linux_lists_the_performance_cores_of_intel(tmp_path):
    """With two threads a core, it gives every core the same capacity."""
    _write(tmp_path, {f"system/cpu/cpu{core}/cpu_capacity": 1024 for core in range(12)} | {"cpu_core/cpus": "0-3,10"})
    assert [cores._on_linux(allowed, tmp_path) for allowed in (set(range(12)), {3, 4, 10}, {5, 6})] == [5, 2, 0]


def _counted(monkeypatch, platform, allowed, **functions):
    library = SimpleNamespace(**functions)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(ctypes, "CDLL", lambda name: library)
        patch.setattr(ctypes, "windll", SimpleNamespace(kernel32=library), raising=False)
        return cores.performance_cores(set(range(allowed)))


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([("Performance", 6), ("Efficiency", 4)], 6),
        ([("Super", 4), ("Efficiency", 6)], 4),
        ([("Super", 6), ("Performance", 12)], 18),
        ([("Super", 2), ("Performance", 4), ("Efficiency", 6)], 6),
        ([(None, 8), (None, 2)], 8),
        ([], 20),
    ],
)
def test_macos(monkeypatch, levels, expected):
    known = {"hw.nperflevels": struct.pack("<i", len(levels))} if levels else {}
    for level, (name, count) in enumerate(levels):
        known[f"hw.perflevel{level}.logicalcpu"] = struct.pack("<i", count)
        if name:
            known[f"hw.perflevel{level}.name"] = f"{name}\0".encode()

    def sysctlbyname(name, value, size, *_):
        if (answer := known.get(name.decode())) is None:
            return -1
        ctypes.memmove(value, answer, len(answer))
        size._obj.value = len(answer)
        return 0

    assert _counted(monkeypatch, "darwin", 20, sysctlbyname=sysctlbyname) == expected


@pytest.mark.parametrize(("classes", "expected"), [([1, 1, 0, 0, 0, 1], 3), ([0] * 6, 6), ([], 6)])
def test_windows(monkeypatch, classes, expected):
    records = b"".join(
        struct.pack("<IIIH5B13x", 32, 0, 256 + core, 0, core, core, 9, 9, each) for core, each in enumerate(classes)
    )

    def describe(buffer, length, needed, process, flags):
        needed._obj.value = len(records)
        if length:
            buffer.raw = records
        return length > 0

    assert _counted(monkeypatch, "win32", 6, GetSystemCpuSetInformation=describe) == expected
