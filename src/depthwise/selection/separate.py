"""The schedule that computes a problem's several results by simpler kernels, one after another."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from depthwise.ir import Kernel
from depthwise.kernels import Sizes, TunableRecipe
from depthwise.kernels.portable.norm_pass import NormPass
from depthwise.problem import backward
from depthwise.problem.layer import Problem
from depthwise.target import GpuTarget, Target

# The cost of a convolution leaves out its launch, for which a GPU takes so many cycles for each image of a batch.
_LAUNCH = 80


@dataclass(frozen=True)
class Separate(TunableRecipe[Target]):
    """It has no kernel of its own. The engine lowers its `norm_pass` and its `parts`, which may be split again."""

    # The recipes of `backward.parts`, where the engine has chosen them with the stored tuning results.
    chosen: tuple[TunableRecipe[Any], ...] = ()

    name = "separate"
    summary = "simpler kernels, one after another"
    layouts = ("NHWC", "NCHW")

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: Target) -> str | None:
        is_plain = problem.computes == "both_gradients" and not (problem.prologue or problem.grad_prologue)
        return None if is_plain else NormPass.unsupported_reason(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: Target) -> Iterator[Self]:
        yield cls(problem, target)

    @classmethod
    def option_names(cls) -> list[str]:
        return []

    @cached_property
    def parts(self) -> tuple[TunableRecipe[Any], ...]:
        from depthwise.selection import heuristics

        return self.chosen or tuple(heuristics.choose(each, self.target) for each in backward.parts(self.problem))

    @property
    def norm_pass(self) -> NormPass | None:
        problem = self.problem
        has_step = problem.task == "statistics" or problem.prologue or problem.grad_prologue
        return NormPass(problem, self.target) if has_step else None

    def invalid_reason(self) -> str | None:
        return None

    def cost(self) -> float:
        launch = _LAUNCH * (len(self.parts) - 1) * isinstance(self.target, GpuTarget)
        return launch + sum(each.cost() for each in (*self.parts, self.norm_pass) if each)

    def work(self, sizes: Sizes) -> int:
        raise NotImplementedError("only the parts of a separate schedule are launched")

    def build(self) -> Kernel:
        raise NotImplementedError("only the parts of a separate schedule have kernels")
