"""Emits the IR of each fused operation, and decides which of a layer's operations run inside its kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from depthwise.ir import Builder, Expr, multiply_add
from depthwise.kernels.common.activations import activate
from depthwise.kernels.common.derivatives import sigmoid, times_derivative
from depthwise.problem.fused import Activate, AddTensor, FusedOp, NormGradient, ScaleShift, Steps, with_operands
from depthwise.problem.layer import Problem
from depthwise.target import GpuTarget, Target


def emit(k: Builder, op: FusedOp, value: Expr, operands: Sequence[Expr], is_rough: bool = False) -> Expr:
    """Apply an operation to a float32 or float64 value. The operands have that type, and its lanes or just one.

    If it `is_rough`, SiLU uses a GPU's own exponential, and gives a NaN at minus infinity as PyTorch does.
    """
    match op:
        case ScaleShift():
            scale, shift = operands
            return k.let("scaled", multiply_add(value, scale, shift))
        case Activate(activation) if is_rough and activation.name == "silu":
            return k.let("activated", value * sigmoid(k, value, is_rough))
        case Activate(activation):
            return activate(k, activation, value)
        case AddTensor():
            return k.let("added", value + operands[0])
        case NormGradient(activation):
            scale, shift, slope, offset, y = operands
            passed = times_derivative(k, value, activation, k.let("normed", multiply_add(y, scale, shift)), is_rough)
            return k.let("norm_gradient", multiply_add(passed, scale, multiply_add(y, slope, offset)))
    raise NotImplementedError(f"there is no IR for {op}")


class Fusion(NamedTuple):
    """Lists a layer's operations in the order in which they run. `before` and `after` need launches of their own."""

    before: Steps
    prologue: Steps
    epilogue: Steps
    after: Steps


def fusion_of(problem: Problem, target: Target) -> Fusion:
    """Keep in the kernel as many operations as the device can bind the operands of."""
    prologue = with_operands(problem.prologue, "input", problem.dtype)
    epilogue = with_operands(problem.epilogue, "output", problem.dtype)
    if problem.is_compound:  # its schedules compute any statistics themselves
        return Fusion((), prologue, (), ())
    if not isinstance(target, GpuTarget):
        return Fusion((), prologue, epilogue, ())
    # A weight gradient may also bind its partial sums.
    own = len(problem.operands) - _arrays(prologue + epilogue) + (problem.computes == "weight_gradient")
    room = max(0, target.arrays - own)
    # A prologue stays whole, so that its result is rounded just once wherever one launch can hold it.
    before, prologue = ((), prologue) if _arrays(prologue) <= room else (prologue, ())
    kept = leading_steps(epilogue, room - _arrays(prologue))
    return Fusion(before, prologue, kept, epilogue[len(kept) :])


def leading_steps(steps: Steps, arrays: int) -> Steps:
    """Return as many of the first steps as have at most so many operands in all."""
    return next(steps[:count] for count in range(len(steps), -1, -1) if _arrays(steps[:count]) <= arrays)


def _arrays(steps: Steps) -> int:
    return sum(len(operands) for _, operands in steps)
