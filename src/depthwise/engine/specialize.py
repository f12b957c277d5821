"""Decides which recipe serves a call: for its own image size or for any, and tuned or by the cost model."""

import functools
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from depthwise.engine import compile
from depthwise.errors import ArgumentError
from depthwise.kernels import Schedule, Sizes, TunableRecipe
from depthwise.problem import backward
from depthwise.problem.folding import Folded
from depthwise.problem.layer import FULL_ALIGNMENT, UNIT_AXIS, Axis, Problem
from depthwise.runtimes import Runtime, forks
from depthwise.runtimes.base import Stream
from depthwise.selection import heuristics, results
from depthwise.selection.separate import Separate
from depthwise.storage import blobs
from depthwise.storage.fingerprint import FINGERPRINT
from depthwise.target import GpuTarget, Target

SIZES_VARIABLE = "DEPTHWISE_SPECIALIZED_SIZES"
# With the four pads that "same" has under a stride of 2, a layer compiles eight kernels at most.
_SPECIALISED_SIZES = 4
_REMEMBERED_LAYERS = 4096
_MOST_PROMOTED_SIZES = 32
_CACHED_CHOICES = 1024


class Request(NamedTuple):
    """A call that needs a kernel."""

    problem: Problem
    runtime: Runtime
    sizes: Sizes
    stream: Stream
    folded: Folded | None = None  # an 8-bit layer's weights
    is_fixed: bool = False  # whether it gets a kernel for its own size, whatever sizes came before


# The tuners that are at work. They belong to the process, since PyTorch makes backward passes on threads of its own.
tuners: list[Callable[[Request], None]] = []


def select(request: Request, schedule: Schedule | None = None) -> TunableRecipe[Any]:
    """Return the recipe for a call, with its program loaded."""
    return loaded_choice(request.problem if schedule else settle(request), request.runtime, schedule)


def settle(request: Request) -> Problem:
    """Return the problem to compile, which may be size-generic, once any active tuner has seen it."""
    problem = request.problem if request.is_fixed else meet(request.problem, request.runtime)
    _tune(request._replace(problem=problem))
    return problem


def _tune(request: Request) -> None:
    """Show the tuners a request. The parts of one with several results go first, so that they race at their best."""
    for part in backward.parts(request.problem) if tuners else ():
        _tune(request._replace(problem=part, sizes=request.sizes.transposed() if part.is_flipped else request.sizes))
    for tuner in tuners[::-1]:
        tuner(request)


def _has_tuned_gradient(problem: Problem, runtime: Runtime) -> bool:
    """Say whether a problem is a plain layer's two gradients, of which one has been tuned on its own."""
    is_plain = problem.computes == "both_gradients" and not (problem.prologue or problem.grad_prologue)
    return is_plain and any(results.find(part, runtime) for part in backward.parts(problem))


@functools.lru_cache(maxsize=_CACHED_CHOICES)
def loaded_choice(problem: Problem, runtime: Runtime, schedule: Schedule | None) -> TunableRecipe[Any]:
    """Return the stored tuning result if there is one and no schedule was asked for, or else the cheapest recipe."""
    if schedule is None and (tuned := results.find(problem, runtime)):
        try:
            return loaded_choice(problem, runtime, tuned.schedule)
        except Exception as error:  # a stored result is data from anywhere, and the default must still work
            message = f"the tuned {tuned.schedule!r} cannot be built on {runtime.device}, so the default is used"
            warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=2)
    if schedule is None and _has_tuned_gradient(problem, runtime):
        schedule = Schedule(Separate.name)
    return loaded_default(problem, runtime, schedule)


results.listeners.append(loaded_choice.cache_clear)


def loaded_default(problem: Problem, runtime: Runtime, schedule: Schedule | None) -> TunableRecipe[Any]:
    def attempt(target: Target) -> TunableRecipe[Any]:
        recipe = cheapest(problem, target, schedule)
        if isinstance(recipe, Separate):
            return replace(recipe, chosen=tuple(loaded_choice(part, runtime, None) for part in backward.parts(problem)))
        compile.program(recipe, runtime)
        return recipe

    return compile.within_group_limit(attempt, runtime.target)


def cheapest(problem: Problem, target: Target, schedule: Schedule | None = None) -> TunableRecipe[Any]:
    """Return the cost model's choice. It is kept on disk, since the search takes longer than loading a kernel."""
    key = ("choice", str(FINGERPRINT), repr(target), repr(problem), repr(schedule))
    stored = blobs.get_object(key) if FINGERPRINT else None
    with forks.guard:
        recipe = heuristics.choose(problem, target, stored or schedule)
    if FINGERPRINT and not stored and recipe.schedule != schedule:
        blobs.put_object(key, recipe.schedule)
    return recipe


@dataclass
class _History:
    """The image sizes that one layer has met, each as the inputs along every axis and then the outputs."""

    first: list[tuple[int, ...]] = field(default_factory=list)
    promoted: set[tuple[int, ...]] = field(default_factory=set)
    # The outputs that its generic kernels are chosen for. They are settled once, as a change would compile them again.
    typical: tuple[float, ...] | None = None


_histories: dict[tuple[Problem, Runtime], _History] = {}


def forget_sizes() -> None:
    _histories.clear()


def _most_sizes() -> int:
    text = os.environ.get(SIZES_VARIABLE, "").strip()
    if text and not text.isdecimal():
        raise ArgumentError(f"{SIZES_VARIABLE} is {text!r}; set it to a whole number, or unset it")
    return int(text or _SPECIALISED_SIZES)


def _history(problem: Problem, runtime: Runtime) -> _History:
    """Return a layer's history. None is ever dropped, since a size would then change its kernel, and so its bits."""
    depth, rows, cols = (replace(axis.with_runtime_size(), pad=0) for axis in problem.axes)
    access = replace(problem.access, alignment=FULL_ALIGNMENT, wide=False)
    key = (
        replace(
            problem.for_any_batch, depth=depth if problem.is_volume else UNIT_AXIS, rows=rows, cols=cols, access=access
        ),
        runtime,
    )
    is_full = len(_histories) >= _REMEMBERED_LAYERS
    return _histories.get(key, _History()) if is_full else _histories.setdefault(key, _History())


def _size_of(problem: Problem) -> tuple[int, ...]:
    return *(axis.nominal_size for axis in problem.axes), *(axis.nominal_outputs for axis in problem.axes)


def any_size(axis: Axis, outputs: float) -> Axis:
    # One of a few values, so that processes agree; and just past a round one, so that large tiles show their waste.
    power = min(max(round(math.log2(outputs / 1.25)), 2), 8)
    return replace(axis.with_runtime_size(), typical=5 * 2**power // 4 + 1)


def generic(problem: Problem, runtime: Runtime, out_height: float, out_width: float, out_depth: float = 1) -> Problem:
    """Return the layer for images of any size, with tiles that suit outputs of about this size."""
    access = problem.access
    if isinstance(runtime.target, GpuTarget):
        # Only the alignment that every size has, or each class of sizes would need a kernel.
        common = math.gcd(access.alignment, math.gcd(problem.x_pitch, problem.y_pitch) * problem.itemsize)
        if problem.layout == "NHWC":
            access = replace(access, alignment=common)
        else:
            access = replace(access, alignment=math.gcd(common, problem.itemsize), image_alignment=common)
    rows, cols = any_size(problem.rows, out_height), any_size(problem.cols, out_width)
    depth = any_size(problem.depth, out_depth) if problem.is_volume else UNIT_AXIS
    return replace(problem, depth=depth, rows=rows, cols=cols, access=access)


def meet(problem: Problem, runtime: Runtime) -> Problem:
    """Note a call's size. Return the problem itself for a layer's first few sizes, and its generic form after them."""
    if problem.cols.size is None:
        return problem
    history, size = _history(problem, runtime), _size_of(problem)
    if size not in history.first and len(history.first) < _most_sizes():
        history.first.append(size)
    if size in history.first or results.find(problem, runtime) or _has_tuned_gradient(problem, runtime):
        return problem
    if history.typical is None:
        known = history.first or [size]
        history.typical = tuple(
            math.exp(sum(math.log(each[axis]) for each in known) / len(known)) for axis in (3, 4, 5)
        )
    depth, height, width = history.typical
    return generic(problem, runtime, height, width, depth)


def promoted(request: Request, recipe: TunableRecipe[Any]) -> TunableRecipe[Any]:
    """Return the cheapest recipe for a call's own size that gives a generic recipe's bits, or else that recipe."""
    problem, sizes = request.problem, request.sizes
    history = _history(problem, request.runtime).promoted
    if recipe.problem == problem or not _most_sizes() or len(history - {_size_of(problem)}) >= _MOST_PROMOTED_SIZES:
        return recipe
    if isinstance(recipe, Separate):
        parts = [
            promoted(request._replace(problem=part, sizes=sizes.transposed() if part.is_flipped else sizes), own)
            for part, own in zip(backward.parts(problem), recipe.parts, strict=True)
        ]
        return replace(recipe, chosen=tuple(parts))
    with forks.guard:
        order = recipe.sum_order(sizes)
        alike = [each for each in heuristics.candidates(problem, recipe.target) if each.sum_order(sizes) == order]
        best = min(alike, key=lambda each: each.cost(), default=recipe)
    history.add(_size_of(problem))
    return best
