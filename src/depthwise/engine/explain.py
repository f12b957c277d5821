"""Says in words what a kernel is, and why."""

from typing import Any

from depthwise import dtypes
from depthwise.engine import compile
from depthwise.kernels import Schedule, TunableRecipe
from depthwise.problem.layer import Problem
from depthwise.runtimes import Runtime
from depthwise.selection import heuristics, results
from depthwise.selection.entries import Winner
from depthwise.target import CpuTarget, Target

# Roughly the bytes a cycle that reach a CPU's core from its outer caches, and a GPU's unit from memory.
_CORE_BYTES, _UNIT_BYTES = 12, 12
# How much faster than its other lanes a GPU's tensor cores multiply.
_MATRIX_SPEEDUP = 12


def origin(recipe: TunableRecipe[Any], runtime: Runtime, asked: Schedule | None, fresh: Winner | None) -> str:
    """Say where the choice of a recipe that was just made came from. `fresh` is a search's, if one has just run."""
    tuned = fresh or (None if asked else results.find(recipe.problem, runtime))
    estimate = f"{heuristics.reason(recipe, asked)}, {recipe.cycles_per_output:.3g} cycles an output"
    if not tuned:
        return estimate
    if tuned.schedule.name != recipe.name or not set(tuned.schedule.options) <= set(recipe.schedule.options):
        return f"{estimate}; the tuned {tuned.schedule!r} could not be built"
    within = f"within {asked!r}, as asked" if asked else "of all schedules"
    how = f"{tuned.effort} tuning {within}" + " (a stored result)" * (fresh is None)
    return f"{how}: {tuned.best_us:.3g} µs against the default's {tuned.default_us:.3g}, at batch {tuned.batch}"


def _balance(problem: Problem, target: Target) -> float:
    """Estimate how many multiply-adds the device does in the time that it moves a byte."""
    sum_bytes = dtypes.ITEMSIZE[dtypes.accumulator(problem.dtype)]
    if isinstance(target, CpuTarget):
        return 2 * target.vector_bytes / sum_bytes / _CORE_BYTES
    has_matrices = target.matrix_products and problem.itemsize == 2
    return target.lanes_per_unit * 4 / sum_bytes * (_MATRIX_SPEEDUP if has_matrices else 1) / _UNIT_BYTES


def explain(recipe: TunableRecipe[Any], runtime: Runtime, origin: str, source: bool, assembly: bool) -> str:
    problem, spec = recipe.problem, compile.program(recipe, runtime)
    intensity, balance = problem.products_per_image / problem.bytes_per_image, _balance(problem, recipe.target)
    options = ", ".join(f"{name} {getattr(recipe, name)}" for name in recipe.options_for(problem))
    is_cpu = isinstance(recipe.target, CpuTarget)
    lines = [
        f"device: {runtime.device} ({runtime.device.description})",
        f"problem: {problem}".replace("\n", "\n  "),
        f"work: {intensity:.2f} multiply-adds for each byte read or written",
        f"bound by: {'arithmetic' if intensity > balance else 'memory'}, "
        f"as this device does an estimated {balance:.2g} multiply-adds in the time of a byte",
        f"schedule: {recipe.schedule!r}\n  {recipe.summary}",
        f"tile: {options}",
        "work-group: " + ("none; threads claim runs of tiles" if is_cpu else f"{spec.kernel.group_size} threads"),
        f"chosen for: {origin}",
    ]
    if source:
        lines += ["source:", spec.source]
    if assembly:
        text = runtime.compiler.assembly(spec.source, spec.kernel) if runtime.compiler else None
        lines += ["assembly:", text or "this device's driver does not show it"]
    return "\n".join(lines)
