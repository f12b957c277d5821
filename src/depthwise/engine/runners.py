"""Makes the runner for a call of one or more layers, and swaps in a faster kernel for a size that keeps coming."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from depthwise.engine import lower, specialize
from depthwise.engine.constants import Constants, Weights
from depthwise.engine.dispatch import Dispatcher
from depthwise.engine.specialize import Request
from depthwise.errors import DeviceError
from depthwise.kernels import TunableRecipe
from depthwise.runtimes.base import Runner

# After this many calls, a size has shown that it will repay a kernel of its own, as a feature pyramid's levels do.
HOT_CALLS = 200


class Part(NamedTuple):
    """One of the layers of a call. The last two fields are those of `lower.Stage`."""

    request: Request
    renamed: Mapping[str, str] = {}
    spare: str | None = None


class Runners:
    """Makes the runners of the functions, or of one plan on one device, which has weights and a choice of its own."""

    def __init__(
        self,
        weights: Weights | None = None,
        constants: Constants | None = None,
        select: Callable[[Request], TunableRecipe[Any]] | None = None,
        *,
        follows_tuning: bool = False,
    ) -> None:
        self.weights, self.constants, self._select = weights, constants, select
        self._known = Dispatcher[Runner](follows_tuning=follows_tuning)

    def find(self, request: Request, names: tuple[str, ...]) -> Runner:
        """Return one layer's runner, for calls that are not cached as a whole."""
        key = (request.problem, request.sizes, request.runtime, names)
        return self._known.find(key, self.make, [Part(request)], names)

    def make(self, parts: Sequence[Part], names: Sequence[str]) -> Runner:
        """Return a runner that takes the addresses of the buffers in `names`, and then that of any workspace."""
        runtime, folded = parts[0].request.runtime, self.weights.folded if self.weights else None

        def load(recipes: Sequence[TunableRecipe[Any]]) -> Runner:
            stages = [
                lower.Stage(recipe, part.request.sizes, *part[1:]) for recipe, part in zip(recipes, parts, strict=True)
            ]
            executable = lower.build(functools.partial(lower.layers, stages, names, self.weights), runtime)
            return (self.constants or Constants(runtime)).load(executable)

        requests = [part.request._replace(folded=folded, stream=None) for part in parts]
        select = self._select or specialize.select
        recipes = [select(part.request._replace(folded=folded)) for part in parts]
        if [each.problem.for_any_batch for each in recipes] == [each.problem.for_any_batch for each in requests]:
            return load(recipes)
        promoting = _Promoting(load(recipes), lambda: load(list(map(specialize.promoted, requests, recipes))))
        return Runner(promoting, None, promoting.runner.workspace_bytes)


class _Promoting:
    """Counts the calls of a size-generic runner, and changes over to one that gives the same bits sooner."""

    def __init__(self, generic: Runner, specialised: Callable[[], Runner]) -> None:
        self.runner, self.is_settled = generic, False
        self._specialised, self._calls = specialised, itertools.count(1)

    def __call__(self, *arguments: Any) -> None:
        self.runner.run(*arguments)
        if next(self._calls) == HOT_CALLS:
            self.promote()

    def promote(self) -> None:
        if not self.is_settled:
            self.is_settled = True
            with suppress(DeviceError):  # the generic kernels still work
                if (better := self._specialised()).workspace_bytes == self.runner.workspace_bytes:
                    self.runner = better


def current(runner: Runner) -> tuple[Runner, int]:
    """Return the runner that does this one's work for now, and after how many calls to `promote` it, or 0 for never.

    This is for native code, which must do the counting for the calls that it makes.
    """
    if isinstance(runner.run, _Promoting):
        return runner.run.runner, 0 if runner.run.is_settled else HOT_CALLS
    return runner, 0


def promote(runner: Runner) -> None:
    if isinstance(runner.run, _Promoting):
        runner.run.promote()


SHARED = Runners(follows_tuning=True)
