"""The one route from a recipe to a loaded program, with its caches in memory and on disk.

The cache on disk has two levels. A binary is found by its source and its compiler. The source is found by the recipe
and the library's own code, which spares a later process the building of IR.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from depthwise.errors import DeviceError, GroupTooLargeError
from depthwise.executable import ProgramSpec
from depthwise.ir.accesses import without_unused_pointers
from depthwise.kernels.recipe import Recipe
from depthwise.printers import print_kernel
from depthwise.runtimes import Runtime, forks
from depthwise.runtimes.base import Compiler, Language
from depthwise.storage import blobs
from depthwise.storage.fingerprint import FINGERPRINT
from depthwise.target import GpuTarget, Target

_CACHED_PROGRAMS = 1024

Result = TypeVar("Result")


def write(recipe: Recipe[Any], language: Language, target: Target) -> ProgramSpec:
    """Build and print a kernel. `target` is the device's own, even if the recipe was planned for another."""
    # Recipes use `cached_property`, which before Python 3.12 holds one lock for a whole class.
    with forks.guard:
        kernel = without_unused_pointers(recipe.build())
    return ProgramSpec(print_kernel(kernel, language, target), kernel)


def without_body(spec: ProgramSpec) -> ProgramSpec:
    return replace(spec, kernel=replace(spec.kernel, body=[]))


@functools.lru_cache(maxsize=_CACHED_PROGRAMS)
def program(recipe: Recipe[Any], runtime: Runtime) -> ProgramSpec:
    """Return a recipe's program, which the runtime has loaded."""
    compiler = runtime.compiler
    if compiler is None:
        return _loaded(write(recipe, runtime.language, runtime.target), runtime)
    key = ("source", str(FINGERPRINT), runtime.language, repr(runtime.target), repr(recipe))
    spec: ProgramSpec | None = blobs.get_object(key) if FINGERPRINT else None
    if spec is None:
        blobs.put_object(key, spec := without_body(write(recipe, runtime.language, runtime.target)))
    if not blobs.limit():
        return _loaded(spec, runtime)
    if binary := blobs.get(_binary_key(compiler, spec)):
        with suppress(DeviceError):  # a driver may refuse what it once made
            return _loaded(replace(spec, binary=binary), runtime)
    compiled = replace(spec, binary=compiler.compile(spec.source, spec.kernel))
    try:
        keep(_loaded(compiled, runtime), runtime)
    except GroupTooLargeError:
        raise
    except DeviceError:  # some OpenCL drivers cannot read their own binaries
        return _loaded(spec, runtime)
    return compiled


def _loaded(spec: ProgramSpec, runtime: Runtime) -> ProgramSpec:
    runtime.program(spec)
    return spec


def _binary_key(compiler: Compiler, spec: ProgramSpec) -> tuple[str, ...]:
    return "binary", compiler.identity, *compiler.options(spec.kernel), spec.source


def keep(spec: ProgramSpec, runtime: Runtime) -> None:
    """Store a program's binary on disk."""
    if runtime.compiler and spec.binary:
        blobs.put(_binary_key(runtime.compiler, spec), spec.binary)


def within_group_limit(attempt: Callable[[Target], Result], target: Target) -> Result:
    """Call `attempt`, and again with smaller groups for as long as the driver finds a kernel's too large."""
    try:
        return attempt(target)
    except GroupTooLargeError as error:
        if not isinstance(target, GpuTarget) or error.limit >= target.max_group:
            raise
        return within_group_limit(attempt, replace(target, max_group=error.limit))
