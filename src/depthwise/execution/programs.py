"""The one place where kernels, printers and runtimes meet."""

import functools
from dataclasses import dataclass
from typing import Any

from depthwise.errors import ArgumentTypeError
from depthwise.ir import Kernel
from depthwise.kernels import Recipe, Schedule, Sizes
from depthwise.printers import print_kernel
from depthwise.problem import Problem
from depthwise.runtimes import Runtime, forks
from depthwise.runtimes.base import Address, Launch, Program, Stream
from depthwise.tuning import heuristics

_CACHED_KERNELS = 1024
# Some drivers count a launch's threads in 32 bits.
_MOST_THREADS = 2**31 - 1


def compile_kernel(kernel: Kernel, runtime: Runtime) -> tuple[str, Program]:
    source = print_kernel(kernel, runtime.language, runtime.target)
    return source, runtime.compile(source, kernel)


@dataclass(frozen=True, eq=False)
class Convolution:
    """A problem's compiled kernel on one device."""

    runtime: Runtime
    recipe: Recipe[Any]
    source: str
    program: Program
    group_size: int
    cycles_per_output: float

    def bind(self, sizes: Sizes) -> Launch:
        """A function of (stream, x, w, bias, y) for calls with these sizes."""
        problem, work = self.recipe.problem, self.recipe.work(sizes)
        if sizes.batch == 1 or work * self.group_size <= _MOST_THREADS:
            outputs = sizes.batch * problem.out_channels * sizes.out_height * sizes.out_width
            return self.program.bind(work, sizes, outputs * self.cycles_per_output)
        half, advance = sizes.batch // 2, self.runtime.advance
        first, second = (self.bind(sizes._replace(batch=half)), self.bind(sizes._replace(batch=sizes.batch - half)))
        x_skip, y_skip = half * sizes.x_image * problem.itemsize, half * sizes.y_image * problem.itemsize

        def launch(stream: Stream, x: Address, w: Address, bias: Address, y: Address) -> None:
            first(stream, x, w, bias, y)
            second(stream, advance(x, x_skip), w, bias, advance(y, y_skip))

        return launch


def check_type(problem: Problem, runtime: Runtime) -> None:
    if problem.dtype not in runtime.device.dtypes:
        raise ArgumentTypeError(
            f"x has type {problem.dtype}, which {runtime.device} lacks; it has {', '.join(runtime.device.dtypes)}"
        )


@functools.lru_cache(maxsize=_CACHED_KERNELS)
def convolution(problem: Problem, runtime: Runtime, schedule: Schedule | None) -> Convolution:
    # Recipes use `cached_property`, which before Python 3.12 holds one lock for a whole class.
    with forks.guard:
        recipe = heuristics.choose(problem, runtime.target, schedule)
        kernel, cycles = recipe.build(), recipe.cost()
    source, program = compile_kernel(kernel, runtime)
    return Convolution(runtime, recipe, source, program, kernel.group_size, cycles / problem.outputs_per_image)
