"""LLVM's view of the host, and machine code for it or for another machine."""

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import llvmlite
import llvmlite.binding as llvm

from depthwise.errors import DeviceError
from depthwise.runtimes import exits, forks, interrupts
from depthwise.runtimes.native import arm_features
from depthwise.target import CpuTarget

_LEVEL = 2
VERSION = f"llvmlite {llvmlite.__version__}, LLVM {llvm.llvm_version_info}, -O{_LEVEL}"
# All that a kernel may call: the heap, fused multiply-adds where the processor has none, and Windows's stack probe.
IMPORTS = ("malloc", "free", "fma", "fmaf", "__chkstk")
_IN_ORDER = ("cortex-a34", "cortex-a35", "cortex-a53", "cortex-a55", "cortex-a320", "cortex-a510", "cortex-a520")
# A processor's triple and name in LLVM, and whether it has each feature.
Host: TypeAlias = tuple[str, str, dict[str, bool]]


@contextmanager
def _in_llvm() -> Iterator[None]:
    """A fork or Ctrl-C in the middle of one of llvmlite's calls would leave its lock held for ever."""
    with interrupts.deferred(), forks.guard:
        yield


@functools.cache
def host() -> Host:
    with _in_llvm():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        try:
            features = dict(llvm.get_host_cpu_features())
        except RuntimeError:  # LLVM cannot ask on every system; the processor's name still implies most
            features = {}
        triple, name = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if _architecture(triple) == "aarch64":
        # A processor's name implies SVE even where the system has turned it off, and no schedule needs it.
        features |= arm_features.detect() | {"sve": False}
    return triple, name, features


def _architecture(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")


def host_name() -> str:
    return host()[1]


def host_features() -> set[str]:
    return {feature for feature, is_present in host()[2].items() if is_present}


def host_target() -> CpuTarget:
    return target_of(_architecture(host()[0]), host_name(), host_features())


def target_of(architecture: str, name: str, features: Collection[str]) -> CpuTarget:
    """Describe a processor to the schedules, from LLVM's names for it and for the features that it has."""
    if architecture == "aarch64":
        plain = CpuTarget(architecture, 16, 32, masked_loads=False, masked_stores=False, converts_float16=True)
        return replace(plain, quad_input="int8" if "dotprod" in features else None, is_in_order=name in _IN_ORDER)
    if architecture != "x86_64":
        raise DeviceError(f"the CPU back end runs on x86_64 and aarch64, and this is {architecture}")
    if all(f"avx512{part}" in features for part in ("f", "vl", "bw", "dq")):
        plain = CpuTarget(architecture, 64, 32, masked_loads=True, masked_stores=True, converts_float16=True)
        return replace(plain, quad_input="uint8") if "avx512vnni" in features else plain
    has_avx = "avx" in features
    return CpuTarget(
        architecture,
        32 if has_avx else 16,
        16,
        masked_loads=has_avx,
        # AMD's masked stores are microcoded before AVX-512.
        masked_stores=has_avx and not name.startswith(("znver", "bdver", "btver")),
        converts_float16="f16c" in features,
        narrower_integers=None if "avx2" in features else 16,
        quad_input="uint8" if "avxvnni" in features else None,
    )


def _machine(processor: Host | None = None) -> Any:
    own = host()  # this also starts LLVM
    triple, name, features = processor or own
    flags = ",".join(("+" if present else "-") + feature for feature, present in features.items())
    return llvm.Target.from_triple(triple).create_target_machine(cpu=name, features=flags, opt=_LEVEL, jit=True)


def _library_machine(triple: str, features: Collection[str]) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    baseline = "x86-64" if _architecture(triple) == "x86_64" else "generic"
    flags = ",".join(f"+{feature}" for feature in features)
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=baseline, features=flags, opt=_LEVEL, reloc="pic", codemodel="small"
    )


def identity() -> str:
    return f"{VERSION}, {host()[0]}, {host_name()}, {','.join(sorted(host_features()))}"


def for_system(source: str, triple: str) -> str:
    """Windows always probes a large frame, and there LLVM would take "inline-asm" for the name of the function."""
    return source.replace('"probe-stack"="inline-asm"', "") if "windows" in triple else source


def _emit(source: str, triple: str, new_machine: Callable[[], Any], as_text: bool) -> Any:
    # A context of its own, since types and constants live as long as theirs does.
    with exits.gate, _in_llvm(), llvm.create_context() as context, new_machine() as machine:
        try:
            with llvm.parse_assembly(for_system(source, triple), context) as module:
                module.verify()
                module.data_layout = str(machine.target_data)
                return machine.emit_assembly(module) if as_text else machine.emit_object(module)
        except RuntimeError as error:
            raise DeviceError(f"LLVM could not compile a kernel: {error}") from error


def object_code(source: str, processor: Host | None = None) -> bytes:
    """Compile for this process, or for the one whose `host()` is given."""
    return bytes(_emit(source, host()[0], lambda: _machine(processor), as_text=False))


def assembly(source: str) -> str:
    return str(_emit(source, host()[0], _machine, as_text=True))


def library_code(source: str, triple: str, features: Collection[str], as_text: bool = False) -> Any:
    """Compile for a shared library on any system. Beyond its architecture's baseline, it uses only these features."""
    return _emit(source, triple, lambda: _library_machine(triple, features), as_text)


def _check_imports(binary: bytes) -> None:
    """LLVM would end the process, or link a call to address 0."""
    for name in IMPORTS:
        if not llvm.address_of_symbol(name) and f"{name}\0".encode() in binary:
            raise RuntimeError(f"it calls {name}, which this system's C library lacks")


def provide(name: str, address: int) -> None:
    """Give an address to a name that code which is loaded later may import."""
    with _in_llvm():
        llvm.add_symbol(name, address)


class Code:
    """Object code, loaded and linked; valid while this object lives."""

    def __init__(self, binary: bytes) -> None:
        # Attributes are dropped in this order, and the engine must go before its context does.
        self._engine: Any = None
        with exits.gate, _in_llvm():
            self._context = llvm.create_context()
            try:
                self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", self._context), _machine())
                _check_imports(binary)
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
                self._engine.finalize_object()
            except RuntimeError as error:
                raise DeviceError(f"LLVM could not load a kernel: {error}") from error

    def address(self, function: str) -> int:
        with _in_llvm():
            return int(self._engine.get_function_address(function))

    def variable(self, name: str) -> int:
        with _in_llvm():
            return int(self._engine.get_global_value_address(name))

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        # At exit llvmlite frees nothing, and a daemon thread may have been stopped with the lock in its hands.
        if is_finalizing():
            return
        with _in_llvm():
            self.__dict__.pop("_engine", None)
            self.__dict__.pop("_context", None)
