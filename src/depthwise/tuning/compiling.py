"""Compiles a layer's candidates in worker processes, while this one checks and times those that are ready."""

import functools
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from depthwise.engine import compile, workers
from depthwise.executable import ProgramSpec
from depthwise.kernels import TunableRecipe
from depthwise.problem.layer import Problem
from depthwise.runtimes import Runtime
from depthwise.runtimes.base import Compiler, Language
from depthwise.runtimes.cpu import threads
from depthwise.target import Target

_Answer: TypeAlias = tuple[TunableRecipe[Any], ProgramSpec]


def _compiled(
    kind: type[TunableRecipe[Any]],
    problem: Problem,
    planned: Target,
    options: Mapping[str, int],
    language: Language,
    target: Target,
    compiler: Compiler,
) -> ProgramSpec:
    spec = compile.without_body(compile.write(kind(problem, planned, **options), language, target))
    return replace(spec, binary=compiler.compile(spec.source, spec.kernel))


def job(recipe: TunableRecipe[Any], runtime: Runtime) -> workers.Job:
    """Return the call that builds and compiles a candidate in a worker."""
    assert runtime.compiler
    fields = (type(recipe), recipe.problem, recipe.target, dict(recipe.schedule.options))
    return functools.partial(_compiled, *fields, runtime.language, runtime.target, runtime.compiler)


def _team_size(runtime: Runtime, candidates: int) -> int:
    """Return 0 for a runtime that must compile for itself."""
    return min(candidates, runtime.compiler.most_processes, threads.usable_cores()) if runtime.compiler else 0


def prepare(runtime: Runtime, candidates: int) -> list[workers.Worker]:
    """Start the workers for so many candidates, without waiting for them."""
    return workers.prepare(_team_size(runtime, candidates))


def _feed(
    worker: workers.Worker,
    pending: deque[TunableRecipe[Any]],
    runtime: Runtime,
    answers: "queue.SimpleQueue[_Answer | None]",
    finished: list[workers.Worker],
) -> None:
    """Feed one worker, and end its answers with None. A compiler that crashes loses one candidate and one worker."""
    try:
        while worker.greet():
            recipe = pending.popleft()
            if spec := worker.run(job(recipe, runtime)):
                worker.has_worked = True
                answers.put((recipe, spec))
            elif not worker.has_worked:  # the fault may be the worker's
                pending.append(recipe)
                break
    except IndexError:
        finished.append(worker)
    except workers.BROKEN:
        pass
    finally:
        answers.put(None)


def _take(pending: deque[TunableRecipe[Any]], runtime: Runtime) -> _Answer | None:
    with suppress(Exception):  # there is none left, or it fails to build
        recipe = pending.popleft()
        return recipe, compile.write(recipe, runtime.language, runtime.target)
    return None


def compile_all(
    recipes: Sequence[TunableRecipe[Any]], runtime: Runtime, seconds_left: Callable[[], float]
) -> Generator[_Answer, None, None]:
    """Yield those that compile in time, as they do. Once this is closed, no worker is still at work on them."""
    pending, team = deque(recipes), workers.claim(_team_size(runtime, len(recipes)))
    answers: queue.SimpleQueue[_Answer | None] = queue.SimpleQueue()
    finished: list[workers.Worker] = []
    try:
        for worker in team:
            threading.Thread(target=_feed, args=[worker, pending, runtime, answers, finished], daemon=True).start()
        working = len(team)
        while (working or pending) and (left := seconds_left()) > 0:
            # Until a worker has started, or if none can, this process does the work.
            if pending and not (working and any(worker.has_greeted for worker in team)):
                if own := _take(pending, runtime):
                    yield own
            elif working:
                with suppress(queue.Empty):
                    if answer := answers.get(timeout=min(left, 1)):
                        yield answer
                    else:
                        working -= 1
    finally:
        pending.clear()
        workers.dismiss(worker for worker in team if worker not in finished)
        for worker in team:
            worker.is_busy = False
