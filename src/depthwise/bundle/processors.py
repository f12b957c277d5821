"""The machines that a bundle can be built for, and the features that it may use and must check."""

import re
from typing import NamedTuple

from depthwise.bundle import zig
from depthwise.bundle.runtime import loader
from depthwise.errors import ArgumentError
from depthwise.runtimes.native import arm_features, jit


class _Cpuid(NamedTuple):
    """Where x86 reports a feature."""

    leaf: int
    subleaf: int
    word: int
    bit: int
    saved_registers: int = 0  # the bits of XCR0 that it needs


_EAX, _EBX, _ECX = range(3)
_YMM, _ZMM = 0x06, 0xE6
# A bundle's code uses no feature but these, so a check of them is complete.
FEATURES: dict[str, dict[str, tuple[int | str, ...]]] = {
    "aarch64": {**arm_features.FEATURES},
    "x86_64": {
        "sse3": _Cpuid(1, 0, _ECX, 0),
        "ssse3": _Cpuid(1, 0, _ECX, 9),
        "sse4.1": _Cpuid(1, 0, _ECX, 19),
        "sse4.2": _Cpuid(1, 0, _ECX, 20),
        "avx": _Cpuid(1, 0, _ECX, 28, _YMM),
        "f16c": _Cpuid(1, 0, _ECX, 29, _YMM),
        "fma": _Cpuid(1, 0, _ECX, 12, _YMM),
        "avx2": _Cpuid(7, 0, _EBX, 5, _YMM),
        "bmi2": _Cpuid(7, 0, _EBX, 8),
        "avxvnni": _Cpuid(7, 1, _EAX, 4, _YMM),
        "avx512f": _Cpuid(7, 0, _EBX, 16, _ZMM),
        "avx512dq": _Cpuid(7, 0, _EBX, 17, _ZMM),
        "avx512bw": _Cpuid(7, 0, _EBX, 30, _ZMM),
        "avx512vl": _Cpuid(7, 0, _EBX, 31, _ZMM),
        "avx512vbmi": _Cpuid(7, 0, _ECX, 1, _ZMM),
        "avx512vnni": _Cpuid(7, 0, _ECX, 11, _ZMM),
    },
}
_BASELINES = {"aarch64": "generic", "x86_64": "x86-64"}
_EXAMPLES = {
    "aarch64": "cortex-a53, cortex-a72, cortex-a76, neoverse-n1 or apple-m1",
    "x86_64": "x86-64-v2, x86-64-v3, x86-64-v4, haswell or znver4",
}


class System(NamedTuple):
    """How LLVM and Zig name an operating system, and how it names a library."""

    llvm: str
    zig: str
    library: str


SYSTEMS = {
    # This glibc is from 2012, and a library built for it runs with every later one.
    "linux": System("unknown-linux-gnu", "linux-gnu.2.17", "lib{}.so"),
    "macos": System("apple-macosx11.0", "macos", "lib{}.dylib"),
    "windows": System("w64-windows-gnu", "windows-gnu", "{}.dll"),
}


class Processor(NamedTuple):
    """The machine that a bundle is for."""

    architecture: str
    system: str
    name: str  # its instructions are scheduled for this one
    features: tuple[str, ...]

    @property
    def machine(self) -> str:
        return f"{self.architecture}-{self.system}"

    @property
    def triple(self) -> str:
        return f"{self.architecture}-{SYSTEMS[self.system].llvm}"

    @property
    def zig_target(self) -> str:
        return f"--target={self.architecture}-{SYSTEMS[self.system].zig}"

    def __str__(self) -> str:
        return f"{self.machine}:{self.name}"


def parse(target: str | None) -> Processor:
    """Read a target such as "aarch64-linux:cortex-a76". None is this machine."""
    parsed = re.fullmatch(
        r"(\w+)-(\w+)(?::([a-z0-9][a-z0-9_-]*))?", loader.this_machine() if target is None else target
    )
    if not parsed or parsed[1] not in FEATURES or parsed[2] not in SYSTEMS:
        raise ArgumentError(
            f"--target is {target or loader.this_machine()!r}; give ARCHITECTURE-SYSTEM[:PROCESSOR] as in "
            f"aarch64-linux:cortex-a76, with {' or '.join(FEATURES)} and one of {', '.join(SYSTEMS)}"
        )
    architecture, system, name = parsed.groups()
    processor = Processor(architecture, system, (name or _BASELINES[architecture]).replace("_", "-"), ())
    if target is None:
        present = jit.host_features()
        return processor._replace(
            name=jit.host_name(), features=tuple(filter(present.__contains__, FEATURES[architecture]))
        )
    return processor._replace(features=_features_of(processor))


def _features_of(processor: Processor) -> tuple[str, ...]:
    """The C compiler knows every processor, and defines a macro for each of its features."""
    architecture = processor.architecture
    try:
        macros = zig.cc(
            processor.zig_target, f"-mcpu={processor.name.replace('-', '_')}", "-dM", "-E", "-xc", "-"
        ).split()
    except zig.CompilerError as error:
        if "unknown CPU" not in str(error):
            raise
        raise ArgumentError(
            f"--target names the processor {processor.name!r}, which is unknown on {architecture}; "
            f"give its name in LLVM, such as {_EXAMPLES[architecture]}"
        ) from None
    spelling = "__ARM_FEATURE_{}" if architecture == "aarch64" else "__{}__"
    return tuple(each for each in FEATURES[architecture] if spelling.format(each.upper().replace(".", "_")) in macros)
