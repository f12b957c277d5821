"""Tunes one problem within a budget."""

import os
import threading
import warnings
from contextlib import ExitStack, closing
from time import monotonic
from typing import Any

from depthwise.engine import compile, specialize
from depthwise.engine.specialize import Request
from depthwise.kernels import Schedule, TunableRecipe
from depthwise.runtimes import forks
from depthwise.selection import heuristics, results
from depthwise.selection.separate import Separate
from depthwise.tuning import compiling
from depthwise.tuning.efforts import Effort
from depthwise.tuning.entries import Result
from depthwise.tuning.harness import Harness
from depthwise.tuning.race import Race
from depthwise.tuning.shortlist import shortlist

# The shares of the budget by whose ends compiling, and the heats, must be over.
_COMPILING, _HEATS = 0.75, 0.92

# Two searches at once would spoil each other's timings.
_lock = threading.Lock()


def tune(request: Request, effort: Effort, within: Schedule | None = None, again: bool = False) -> Result | None:
    """Return the result to use, or None if nothing can be timed now.

    With `again` it is the new one, even if a stored one outranks it. A search `within` a schedule is not stored.
    """
    problem, runtime = request.problem, request.runtime
    with _lock:
        earlier = None if within else _stored(request)
        spent = (Effort(each.effort, each.budget) for each in results.matches(problem, runtime))
        if earlier and not again and any(each.covers(effort) for each in spent):
            return earlier
        if runtime.is_capturing(request.stream):
            return None
        try:
            result, is_telling = _search(request, effort, within, earlier)
        except MemoryError as error:
            warnings.warn(f"a layer was left untuned: {error}", RuntimeWarning, stacklevel=2)
            return None
        # If the time ran out before any rival was met, a later search may do better.
        if not within and is_telling:
            results.store(problem, runtime.device, result.winner)
        used = _stored(request) if earlier and not again else None
        return used if used and used.candidates > result.candidates else result


def _stored(request: Request) -> Result | None:
    winner = results.find(request.problem, request.runtime)
    return winner and Result.from_store(request.problem, winner)


def _search(request: Request, effort: Effort, within: Schedule | None, earlier: Result | None) -> tuple[Result, bool]:
    """Return the result, and whether it met a rival or had none to meet."""
    start, runtime = monotonic(), request.runtime

    def seconds_left(share: float) -> float:
        return start + share * effort.seconds - monotonic()

    compiling.prepare(runtime, effort.level.candidates)
    default = specialize.loaded_default(request.problem, runtime, within)
    with forks.guard:
        champion = heuristics.choose(request.problem, runtime.target, earlier.schedule) if earlier else None
        rivals = shortlist(default, effort.level, within, champion)
    with ExitStack() as loaded:
        harness = Harness(request, default)
        race: Race[TunableRecipe[Any]] = Race(default, harness.timer(default))
        if any(isinstance(each, Separate) for each in rivals):  # its parts are compiled already, and may be tuned
            separate = specialize.loaded_default(request.problem, runtime, Schedule(Separate.name))
            race.enter(separate, harness.timer(separate))
        kernels = [each for each in rivals if not isinstance(each, Separate)]
        with closing(compiling.compile_all(kernels, runtime, lambda: seconds_left(_COMPILING))) as compiled:
            for recipe, spec in compiled:
                harness.compiled[recipe] = spec
                try:
                    loaded.callback(runtime.program(spec).discard)
                    if not harness.is_right(recipe):
                        continue
                    race.enter(recipe, harness.timer(recipe))
                except Exception:  # however a candidate fails to build or launch, the others may do
                    continue
                if runtime.device.is_gpu:  # whose times the compilers do not disturb
                    race.measure(recipe)
        challenger = race.heats(lambda: seconds_left(_HEATS) > 0)
        winner, best, usual = race.final(challenger, lambda: seconds_left(1) > 0)
    if winner in harness.compiled:
        compile.keep(harness.compiled[winner], runtime)
    best_us, default_us = (float(f"{seconds * 1e6:.5g}") for seconds in (best, usual))
    result = Result(request.problem, effort, winner.schedule, best_us, default_us, harness.batch, len(race.times))
    return result, len(race.times) > 1 or not rivals


def _unlock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)
