"""What happens before a call's kernel is looked up: the layer may become size-generic, and may be tuned."""

from collections.abc import Callable
from typing import NamedTuple

from depthwise.engine import shapes
from depthwise.kernels import Sizes
from depthwise.problem.folding import Folded
from depthwise.problem.layer import Problem
from depthwise.runtimes import Runtime
from depthwise.runtimes.base import Stream


class Request(NamedTuple):
    """A call that needs a kernel."""

    problem: Problem
    runtime: Runtime
    sizes: Sizes
    stream: Stream
    folded: Folded | None = None  # an 8-bit layer's weights


# Those that are at work. They belong to the process, since PyTorch makes backward passes on threads of its own.
tuners: list[Callable[[Request], None]] = []


def settle(request: Request, is_fixed: bool = False) -> Problem:
    """The problem to compile. A fixed one keeps its sizes."""
    problem = request.problem if is_fixed else shapes.meet(request.problem, request.runtime)
    for tuner in tuners[::-1]:
        tuner(request._replace(problem=problem))
    return problem
