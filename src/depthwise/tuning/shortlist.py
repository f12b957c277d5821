"""Which candidates the tuner tries, in the order in which a short budget should meet them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

from depthwise.kernels import Schedule, TunableRecipe
from depthwise.selection import heuristics
from depthwise.tuning.efforts import Level

_GROUP_SIZES = (64, 256, 128, 32, 512)
# Estimates differ more between schedules than within one, so each schedule's favourite gets this much more leeway.
_LEEWAY = 2


def _variants(recipe: TunableRecipe[Any], groups: int) -> Iterator[TunableRecipe[Any]]:
    """Vary a recipe, with other work-group sizes and with each switch thrown."""
    changes: list[dict[str, Any]] = [
        {"group": size} for size in _GROUP_SIZES[:groups] if "group" in recipe.option_names()
    ]
    changes += [{switch: 1 - getattr(recipe, switch)} for switch in recipe.switches]
    return (variant for change in changes if (variant := replace(recipe, **change)).invalid_reason() is None)


def shortlist(
    default: TunableRecipe[Any],
    level: Level,
    within: Schedule | None = None,
    champion: TunableRecipe[Any] | None = None,
) -> list[TunableRecipe[Any]]:
    """Return the default's rivals, which must agree with `within` if that is given.

    An earlier search's `champion` comes first, so that it is never replaced without a race.
    """
    fixed: dict[str, Any] = dict(within.options) if within else {}
    offered = heuristics.candidates(default.problem, default.target)
    if within:
        offered = [replace(recipe, **fixed) for recipe in offered if recipe.name == within.name]
    costs = {recipe: recipe.cost() for recipe in (default, *offered) if recipe.invalid_reason() is None}
    ranked, most = sorted(costs, key=costs.__getitem__), level.within * costs[default]
    families: dict[str, list[TunableRecipe[Any]]] = {}
    for recipe in ranked:
        families.setdefault(recipe.name, []).append(recipe)
    favourites = [family[0] for family in families.values() if costs[family[0]] <= _LEEWAY * most]
    plausible = [recipe for recipe in ranked if costs[recipe] <= most]
    by_turns = [each for turn in zip_longest(*families.values()) for each in turn if each and costs[each] <= most]
    groups = 2 if level.candidates < 20 else len(_GROUP_SIZES)
    variants = [variant for recipe in plausible[: level.candidates // 4] for variant in _variants(recipe, groups)]
    # Neighbours in the ranking are much alike, so some come from all the way down it.
    spread = plausible[:: max(1, 4 * len(plausible) // level.candidates)]
    mixed = chain.from_iterable(zip_longest(plausible[::2], plausible[1::2], by_turns, variants, spread))
    chosen = dict.fromkeys(
        recipe for recipe in (champion, *favourites, *mixed) if recipe and recipe.schedule != default.schedule
    )
    agreeing = [each for each in chosen if all(getattr(each, name) == value for name, value in fixed.items())]
    return agreeing[: level.candidates - 1]
