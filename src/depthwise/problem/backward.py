"""Splits a problem that has several results into simpler ones, for when no single kernel computes it faster."""

from dataclasses import replace

from depthwise.problem.derivatives import DIFFERENTIABLE
from depthwise.problem.fused import Activate, ChannelStatistics, NormGradient, ScaleShift
from depthwise.problem.layer import NOMINAL_LENGTH, Axis, Problem


def invalid_reason(problem: Problem) -> str | None:
    """Say why a problem with several results has no meaning, or return None."""
    if not problem.is_plain or problem.is_flipped or problem.scaling or problem.sums_halves:
        return "statistics and joint gradients are for float layers that are not transposed"
    if problem.computes == "output":
        return None if problem.epilogue == (ChannelStatistics(),) else "statistics must be the whole epilogue"
    kinds = [type(op) for op in problem.prologue]
    if problem.epilogue or kinds not in ([], [ScaleShift], [Activate], [ScaleShift, Activate]):
        return "gradients pass through at most a scale and shift and then an activation, and through no epilogue"
    if [type(op) for op in problem.grad_prologue] not in ([], [NormGradient]):
        return "y's gradient may go through one norm's gradient, and nothing else"
    for op in problem.prologue + problem.grad_prologue:
        if isinstance(op, Activate | NormGradient) and op.activation.name not in DIFFERENTIABLE:
            return f"the derivative of {op.activation.name} is not fused; those of {', '.join(DIFFERENTIABLE)} are"
    return None


def backward_axis(axis: Axis) -> Axis:
    """Return the walk from y's gradient to x's, which is chosen for as many pixels as x typically has."""
    typical = axis.typical if axis.typical == NOMINAL_LENGTH else (axis.typical - 1) * axis.stride + 1
    return replace(axis.transposed(), typical=typical)


def input_gradient(problem: Problem) -> Problem:
    """Return the transposed layer that takes y's gradient back to the result of the prologue."""
    access = replace(problem.access, x_pitch=problem.access.y_pitch, y_pitch=problem.access.x_pitch)
    return replace(
        problem,
        computes="output",
        channels=problem.filters,
        multiplier=1,
        fan_in=problem.multiplier,
        depth=backward_axis(problem.depth),
        rows=backward_axis(problem.rows),
        cols=backward_axis(problem.cols),
        is_flipped=True,
        bias_dtype=None,
        prologue=(),
        access=access,
    )


def parts(problem: Problem) -> tuple[Problem, ...]:
    """Return the layers that remain once one step of a problem has a launch of its own. They may be split again.

    The norm's gradient goes first, since a kernel would repeat it for each tile whose window covers a pixel.
    """
    if problem.task == "statistics":
        return (replace(problem, epilogue=()),)
    if problem.grad_prologue:
        return (replace(problem, grad_prologue=()),)
    if problem.task == "both_gradients":
        return replace(problem, computes="weight_gradient", may_round_weights=False), input_gradient(problem)
    return ()
