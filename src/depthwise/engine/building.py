"""From a recipe to a loaded program, through the cache on disk.

The cache has two levels. A binary is found by its source and compiler. The source is found by the problem and the
library's own code, which spares a later process the search among candidates and the building of IR.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from depthwise.errors import DeviceError
from depthwise.ir import Kernel
from depthwise.kernels import Schedule, TunableRecipe
from depthwise.printers import print_kernel
from depthwise.problem.layer import Problem
from depthwise.runtimes import Runtime, forks
from depthwise.runtimes.base import Compiler, Language, Program
from depthwise.selection import heuristics
from depthwise.storage import blobs
from depthwise.storage.fingerprint import FINGERPRINT
from depthwise.target import Target


class Written(NamedTuple):
    """A recipe's kernel as text."""

    source: str
    kernel: Kernel
    cycles: float  # estimated, for one image
    binary: bytes | None = None  # if another process has compiled it

    def portable(self) -> "Written":
        """Without the body, which a runtime that loads binaries does not read."""
        return self._replace(kernel=replace(self.kernel, body=[]))


def write(recipe: TunableRecipe[Any], language: Language, target: Target) -> Written:
    """`target` is the device's own, where the recipe may have been planned as another."""
    # Recipes use `cached_property`, which before Python 3.12 holds one lock for a whole class.
    with forks.guard:
        kernel, cycles = recipe.build(), recipe.cost()
    return Written(print_kernel(kernel, language, target), kernel, cycles)


def choose_and_write(
    problem: Problem, runtime: Runtime, schedule: Schedule | None
) -> tuple[TunableRecipe[Any], Written]:
    def choose(schedule: Schedule | None) -> TunableRecipe[Any]:
        with forks.guard:
            return heuristics.choose(problem, runtime.target, schedule)

    if not (runtime.compiler and FINGERPRINT):
        return (recipe := choose(schedule)), write(recipe, runtime.language, runtime.target)
    key = ("source", FINGERPRINT, runtime.language, repr(runtime.target), repr(problem), repr(schedule))
    if stored := blobs.get_object(key):
        chosen, written = stored
        return choose(chosen), written
    written = write(recipe := choose(schedule), runtime.language, runtime.target).portable()
    blobs.put_object(key, (recipe.schedule, written))
    return recipe, written


def _binary_key(compiler: Compiler, source: str, kernel: Kernel) -> tuple[str, ...]:
    return "binary", compiler.identity, *compiler.options(kernel), source


def keep(written: Written, runtime: Runtime) -> None:
    """Store what another process has compiled."""
    if runtime.compiler and written.binary:
        blobs.put(_binary_key(runtime.compiler, written.source, written.kernel), written.binary)


def program(source: str, kernel: Kernel, runtime: Runtime) -> Program:
    compiler = runtime.compiler
    if compiler is None or not blobs.limit():
        return runtime.compile(source, kernel)
    key = _binary_key(compiler, source, kernel)
    if binary := blobs.get(key):
        with suppress(DeviceError):  # a driver may refuse what it once made
            return runtime.load(binary, kernel)
    binary = compiler.compile(source, kernel)
    try:
        loaded = runtime.load(binary, kernel)
    except DeviceError:  # some OpenCL drivers cannot read their own binaries
        return runtime.compile(source, kernel)
    blobs.put(key, binary)
    return loaded
