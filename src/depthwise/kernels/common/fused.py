"""The IR of each fused operation. Every schedule gets it from here, through the accessors."""

from collections.abc import Sequence

from depthwise.ir import Builder, Expr, multiply_add
from depthwise.kernels.common.activations import activate
from depthwise.problem.fused import Activate, AddTensor, FusedOp, ScaleShift


def emit(k: Builder, op: FusedOp, value: Expr, operands: Sequence[Expr]) -> Expr:
    """Apply an operation to a float32 or float64 value. The operands have that type, and its lanes or just one."""
    match op:
        case ScaleShift():
            scale, shift = operands
            return k.let("scaled", multiply_add(value, scale, shift))
        case Activate(activation):
            return activate(k, activation, value)
        case AddTensor():
            return k.let("added", value + operands[0])
    raise NotImplementedError(f"there is no IR for {op}")
