"""The one route from a recipe to a loaded program, with its caches in memory and on disk.

The cache on disk has two levels. A binary is found by its source and its compiler. The source is found by the recipe
and the library's own code, which spares a later process the building of IR.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from depthwise.engine import workers
from depthwise.errors import DeviceError, GroupTooLargeError
from depthwise.executable import ProgramSpec
from depthwise.ir.accesses import without_unused_pointers
from depthwise.kernels.recipe import Recipe
from depthwise.printers import print_kernel
from depthwise.runtimes import Runtime, forks
from depthwise.runtimes.base import Compiler, Language
from depthwise.runtimes.cpu import threads
from depthwise.storage import blobs
from depthwise.storage.fingerprint import FINGERPRINT
from depthwise.target import GpuTarget, Target

_CACHED_PROGRAMS = 1024
# More would wait for this process to write their sources.
_MOST_WORKERS = 5
_STEPS_PER_EARLY_WORKER = 2 * workers.JOBS_PER_WORKER
_HEADING = re.compile(r"\A(?:(?:;|//).*\n)+")

# The programs in the cache of `program`, which cannot be asked what it holds.
_cached = WeakValueDictionary[tuple[Recipe[Any], Runtime], ProgramSpec]()
# Those that `side_by_side` has compiled, for as long as its block lasts.
_prepared: dict[tuple[Recipe[Any], Runtime], ProgramSpec] = {}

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
    spec = _cached[recipe, runtime] = _load(recipe, runtime)
    return spec


def _load(recipe: Recipe[Any], runtime: Runtime) -> ProgramSpec:
    compiler = runtime.compiler
    if compiler is None:
        return _loaded(write(recipe, runtime.language, runtime.target), runtime)
    spec = _prepared.get((recipe, runtime)) or _from_disk(recipe, runtime, compiler)
    if spec.binary:
        with suppress(DeviceError):  # a driver may refuse what it once made
            return _loaded(spec, runtime)
        spec = replace(spec, binary=None)
    if not blobs.limit():
        return _loaded(spec, runtime)
    compiled = replace(spec, binary=compiler.compile(spec.source, spec.kernel))
    try:
        keep(_loaded(compiled, runtime), runtime)
    except GroupTooLargeError:
        raise
    except DeviceError:  # some OpenCL drivers cannot read their own binaries
        return _loaded(spec, runtime)
    return compiled


def _from_disk(recipe: Recipe[Any], runtime: Runtime, compiler: Compiler) -> ProgramSpec:
    """Return a recipe's source, which is written now if it is not stored, with its binary if that is stored."""
    key = ("source", str(FINGERPRINT), runtime.language, repr(runtime.target), repr(recipe))
    spec: ProgramSpec | None = blobs.get_object(key) if FINGERPRINT else None
    if spec is None:
        blobs.put_object(key, spec := without_body(write(recipe, runtime.language, runtime.target)))
    return replace(spec, binary=blobs.get(_binary_key(compiler, spec)))


def _most_workers(runtime: Runtime) -> int:
    # An OpenCL compiler would open the device again in each process.
    if runtime.compiler is None or runtime.language == "opencl":
        return 0
    return min(threads.get_num_threads() - 1, _MOST_WORKERS)


def expect(steps: Sequence[str], runtime: Runtime) -> None:
    """Start the workers for a network whose steps are new to the cache, so that they are ready when its recipes are."""
    count = min(_most_workers(runtime), len(set(steps)) // _STEPS_PER_EARLY_WORKER)
    key = ("network", str(FINGERPRINT), repr(runtime.target), *steps)
    if count and blobs.get(key) is None:
        workers.prepare(count)
        blobs.put(key, b"met")


@contextmanager
def side_by_side(recipes: Sequence[Recipe[Any]], runtime: Runtime) -> Iterator[None]:
    """Compile many recipes on several cores, so that within the block `program` has only to load them."""
    compiler = runtime.compiler
    if compiler is None or len(recipes) < workers.JOBS_PER_WORKER or not (most_workers := _most_workers(runtime)):
        yield
        return
    specs: dict[Recipe[Any], ProgramSpec] = {}
    alike: dict[tuple[str, ...], list[Recipe[Any]]] = {}

    def jobs() -> Iterator[tuple[tuple[str, ...], workers.Job]]:
        for recipe in recipes:
            if (recipe, runtime) not in _cached:
                spec = specs[recipe] = _from_disk(recipe, runtime, compiler)
                if spec.binary is None:
                    if (key := _binary_key(compiler, spec)) not in alike:
                        yield key, functools.partial(compiler.compile, spec.source, spec.kernel)
                    alike.setdefault(key, []).append(recipe)

    # What failed in a worker is left to `program`, which reports the reason.
    for key, binary in workers.share(jobs(), most_workers).items():
        if binary:
            blobs.put(key, binary)
            specs |= {recipe: replace(specs[recipe], binary=binary) for recipe in alike[key]}
    _prepared.update({(recipe, runtime): spec for recipe, spec in specs.items()})
    try:
        yield
    finally:
        for recipe in specs:
            _prepared.pop((recipe, runtime), None)


def _loaded(spec: ProgramSpec, runtime: Runtime) -> ProgramSpec:
    runtime.program(spec)
    return spec


def _binary_key(compiler: Compiler, spec: ProgramSpec) -> tuple[str, ...]:
    return "binary", compiler.identity, *compiler.options(spec.kernel), without_heading(spec.source)


def without_heading(source: str) -> str:
    """Drop the comments at the top, since many of a network's 8-bit layers differ in nothing else."""
    return _HEADING.sub("", source)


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
