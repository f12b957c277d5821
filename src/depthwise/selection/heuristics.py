"""The default choice: the legal candidate that its schedule's cost model rates cheapest."""

from dataclasses import MISSING, fields, replace
from operator import attrgetter
from typing import Any

from depthwise import families
from depthwise.errors import ArgumentError
from depthwise.kernels import Schedule, TunableRecipe, recipes_for
from depthwise.problem import backward
from depthwise.problem.layer import Problem
from depthwise.selection.separate import Separate
from depthwise.target import CpuTarget, Target


def kinds_for(problem: Problem, target: Target) -> tuple[type[TunableRecipe[Any]], ...]:
    """Return the schedules for a problem's task. Raise an error if the problem has several results and none can run."""
    if not problem.is_compound:
        return recipes_for(target, problem.task)
    if reason := backward.invalid_reason(problem) or Separate.unsupported_reason(problem, target):
        raise ArgumentError(f"these operations cannot be fused: {reason}")
    return *recipes_for(target, problem.task), Separate


def candidates(problem: Problem, target: Target) -> list[TunableRecipe[Any]]:
    """Return every legal candidate of every schedule."""
    target = families.planned(target, problem.planned_as)
    legal: list[TunableRecipe[Any]] = []
    for kind in kinds_for(problem, target):
        if kind.unsupported_reason(problem, target) is None:
            # There are thousands, so they are told apart by what is quickest to hash.
            options = attrgetter("name", *kind.option_names())
            distinct = {options(recipe): recipe for recipe in kind.candidates(problem, target)}
            legal += [recipe for recipe in distinct.values() if recipe.invalid_reason() is None]
    return legal


def _tabled(problem: Problem, target: Target) -> TunableRecipe[Any] | None:
    if isinstance(target, CpuTarget):
        return None
    from depthwise.selection import mali

    return mali.choose(problem, target)


def choose(problem: Problem, target: Target, schedule: Schedule | None = None) -> TunableRecipe[Any]:
    target = families.planned(target, problem.planned_as)
    if schedule is None and (tabled := _tabled(problem, target)):
        return tabled
    legal = candidates(problem, target) if schedule is None else _matching(problem, target, schedule)
    return legal[0] if len(legal) == 1 else min(legal, key=lambda recipe: recipe.cost())


def reason(recipe: TunableRecipe[Any], asked: Schedule | None) -> str:
    """Say why `choose` gave this recipe."""
    if asked:
        return f"the lowest estimated cost within {asked!r}, as asked"
    is_tabled = recipe == _tabled(recipe.problem, recipe.target)
    why = (
        "Arm's table for Mali, made legal for this device"
        if is_tabled
        else "the lowest estimated cost of all schedules"
    )
    return f"{why}, planning as {recipe.problem.planned_as}" if recipe.problem.planned_as else why


def _matching(problem: Problem, target: Target, schedule: Schedule) -> list[TunableRecipe[Any]]:
    """Return one schedule's candidates, with the caller's options in place of theirs."""
    kinds = {kind.name: kind for kind in kinds_for(problem, target)}
    usable = ", ".join(name for name, kind in kinds.items() if kind.unsupported_reason(problem, target) is None)
    kind = kinds.get(schedule.name)
    reason = "this device has none of that name" if kind is None else kind.unsupported_reason(problem, target)
    if kind is None or reason:
        raise ArgumentError(f"schedule is {schedule.name!r}, but {reason}; this layer can use {usable}")
    for option, value in schedule.options:
        if option not in kind.options_for(problem):
            takes = ", ".join(kind.options_for(problem))
            raise ArgumentError(f"schedule {kind.name!r} has no option {option!r}; it takes {takes}")
        low, high = (0, 1) if option in kind.switches else (int(option not in kind.optional), 2**30)
        if not low <= value <= high:
            raise ArgumentError(f"schedule {kind.name!r} has {option}={value}; it must be from {low} to {high}")
    fixed: dict[str, Any] = dict(schedule.options)
    if all(field.name in fixed or field.default is not MISSING for field in fields(kind)[2:]):
        offered = [kind(problem, target, **fixed)]
    else:
        offered = list(dict.fromkeys(replace(recipe, **fixed) for recipe in kind.candidates(problem, target)))
        # A candidate's other options may not go with the caller's, where their defaults do.
        defaults = {field.name: field.default for field in fields(kind)[2:] if field.default is not MISSING}
        offered += [replace(recipe, **defaults | fixed) for recipe in offered if recipe.invalid_reason()]
    legal = [recipe for recipe in offered if recipe.invalid_reason() is None]
    if not legal:
        reason = offered[0].invalid_reason() if offered else "none of its tiles fits"
        raise ArgumentError(f"schedule is {schedule!r}, which cannot run this layer: {reason}")
    return legal
