"""Turns tuning on for whatever layers are called meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager

from depthwise.engine import dispatch, specialize
from depthwise.engine.specialize import Request
from depthwise.problem.layer import Problem
from depthwise.runtimes import Runtime
from depthwise.tuning import efforts, search
from depthwise.tuning.efforts import Effort
from depthwise.tuning.entries import Result


@contextmanager
def tuning(effort: Effort, again: bool = False) -> Iterator[list[Result]]:
    """Tune the calls that are not cached."""
    found: list[Result] = []
    done: set[tuple[Problem, Runtime]] = set()

    def tuner(request: Request) -> None:
        key = (request.problem, request.runtime)
        if key not in done and (result := search.tune(request, effort, again=again)):
            done.add(key)
            found.append(result)

    specialize.tuners.append(tuner)
    try:
        yield found
    finally:
        specialize.tuners.remove(tuner)


@contextmanager
def autotune(tune: str = "normal", *, budget: float | None = None, again: bool = False) -> Iterator[list[Result]]:
    """Tune each layer and gradient that any thread calls or plans in this block. Yields a list of the results.

    tune: "rapid", "normal" or "exhaustive"; "off" does nothing.
    budget: the seconds for each kernel.
    again: measure even where a result is stored.
    """
    effort = efforts.parse(tune, budget)
    if effort is None:
        yield []
        return
    with tuning(effort, again) as found:
        dispatch.forget()
        yield found
