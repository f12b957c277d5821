"""Arm's optional instructions are found by asking each system in its own way."""

import ctypes
import sys
from types import SimpleNamespace

import pytest

from depthwise.runtimes.native import jit

# AT_HWCAP of a Cortex-A53 and of a Cortex-A76.
HWCAPS = {False: 0x8FF, True: 0x119FFF}


def _linux(has_dot_products):
    return {"getauxval": lambda kind: HWCAPS[has_dot_products] if kind.value == 16 else 0}


def _macos(has_dot_products):
    def sysctlbyname(name, value, *_):
        value._obj.value = has_dot_products and name == b"hw.optional.arm.FEAT_DotProd"

    return {"sysctlbyname": sysctlbyname}


def _windows(has_dot_products):
    return {"IsProcessorFeaturePresent": lambda number: has_dot_products and number == 43}


@pytest.mark.parametrize("has_dot_products", [False, True])
@pytest.mark.parametrize(
    ("platform", "triple", "functions"),
    [
        ("linux", "aarch64-unknown-linux-gnu", _linux),
        ("darwin", "arm64-apple-darwin", _macos),
        ("win32", "aarch64-pc-windows-msvc", _windows),
    ],
)
def test_the_system_says_whether_there_are_dot_products(monkeypatch, platform, triple, functions, has_dot_products):
    library = SimpleNamespace(**functions(has_dot_products))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(ctypes, "CDLL", lambda name: library)
        patch.setattr(ctypes, "windll", SimpleNamespace(kernel32=library), raising=False)
        patch.setattr(jit.llvm, "get_process_triple", lambda: triple)
        patch.setattr(jit.llvm, "get_host_cpu_features", lambda: {"neon": True, "crc": True})
        patch.setattr(jit, "host", jit.host.__wrapped__)
        target, identity = jit.host_target(), jit.identity()
    assert target.quad_input == ("int8" if has_dot_products else None)
    assert ("dotprod" in identity) == has_dot_products
