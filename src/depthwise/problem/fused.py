"""The elementwise operations that a kernel can apply to its input as it reads it, or to its sums before it stores them.

Each operation is a frozen record with its operands, its cost and its definition in NumPy. Its IR is in
`kernels/common/fused.py`. A layer's prologue and its epilogue are each a chain of these records.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from depthwise import dtypes, reference
from depthwise.activation import IDENTITY, Activation
from depthwise.dtypes import DType, HostArray
from depthwise.problem.derivatives import times_derivative
from depthwise.problem.operands import Extent, Operand

# A prologue works on the input side of the convolution, and an epilogue on the output side.
Side: TypeAlias = Literal["input", "output"]


class FusedOp(ABC):
    """An elementwise function of a value and of the operation's own operands.

    Its `str` is stored in the keys of tuning results, so that text must not change.
    """

    # The operands with one value for each channel. They have the type of the sums.
    channel_operands: ClassVar[tuple[str, ...]] = ()
    # The operands with one value for each element. They have the data's type, shape and strides.
    image_operands: ClassVar[tuple[str, ...]] = ()
    # The results that it writes, with one value for each channel. They have the type of the sums.
    channel_results: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def cost(self) -> int:
        """Estimate the instructions that the operation takes for each value."""

    @abstractmethod
    def evaluate(self, value: HostArray, *operands: HostArray) -> HostArray:
        """Compute the operation in NumPy, given its channel operands and then its image operands."""


Chain: TypeAlias = tuple[FusedOp, ...]
# These are some of a chain's operations, each with its operands.
Steps: TypeAlias = tuple[tuple[FusedOp, tuple[Operand, ...]], ...]


@dataclass(frozen=True)
class ScaleShift(FusedOp):
    """Multiplies each channel by its scale and adds its shift, as a batch norm does."""

    channel_operands = ("scale", "shift")

    @property
    def cost(self) -> int:
        return 1

    def evaluate(self, value: HostArray, *operands: HostArray) -> HostArray:
        scale, shift = operands
        return np.asarray(value * scale + shift)


@dataclass(frozen=True)
class Activate(FusedOp):
    """Applies an activation function."""

    activation: Activation

    @property
    def cost(self) -> int:
        if self.activation.name in ("softplus", "elu", "sigmoid", "tanh", "silu"):
            return 28
        return {"identity": 0, "gelu": 56, "gelu_tanh": 44}.get(self.activation.name, 3)

    def evaluate(self, value: HostArray, *operands: HostArray) -> HostArray:
        return reference.activate(value, self.activation)

    def __str__(self) -> str:
        return repr(self.activation)


@dataclass(frozen=True)
class AddTensor(FusedOp):
    """Adds a tensor of the same shape, as a residual connection does."""

    image_operands = ("residual",)

    @property
    def cost(self) -> int:
        return 4

    def evaluate(self, value: HostArray, *operands: HostArray) -> HostArray:
        return np.asarray(value + operands[0])


@dataclass(frozen=True)
class ChannelStatistics(FusedOp):
    """Leaves y as it is, and writes each channel's mean and biased variance, of the values as they are stored."""

    channel_results = ("mean", "variance")

    @property
    def cost(self) -> int:
        return 4

    def evaluate(self, value: HostArray, *operands: HostArray) -> HostArray:
        return value


@dataclass(frozen=True)
class NormGradient(FusedOp):
    """Takes a gradient back through `activation(y·scale + shift)`, where that is a batch norm of the saved y.

    What reaches y through the norm's mean and variance is `y·slope + offset`. Nothing is divided, so a scale may be 0.
    """

    activation: Activation = IDENTITY

    channel_operands = ("scale", "shift", "slope", "offset")
    image_operands = ("saved",)

    @property
    def cost(self) -> int:
        return 3 + (self.activation != IDENTITY) + Activate(self.activation).cost

    def evaluate(self, value: HostArray, *operands: HostArray) -> HostArray:
        scale, shift, slope, offset, y = operands
        return np.asarray(times_derivative(value, self.activation, y * scale + shift) * scale + (y * slope + offset))


def chain_of(activation: Activation) -> Chain:
    """Return the chain that applies just this activation. The identity gives an empty chain."""
    return () if activation == IDENTITY else (Activate(activation),)


def lone_activation(chain: Chain) -> Activation | None:
    """Return the activation that a chain amounts to, or None if the chain does anything else."""
    match chain:
        case ():
            return IDENTITY
        case (Activate(activation),):
            return activation
    return None


def chain_cost(chain: Chain) -> int:
    """Estimate the instructions that a chain takes for each value."""
    return sum(op.cost for op in chain)


def with_operands(chain: Chain, side: Side, dtype: DType) -> Steps:
    """Pair each operation of a chain with its operands, for data of the given type.

    An operand's name begins with its side, as in `input_scale`. A second one of that name is `input_scale2`.
    """
    uses: Counter[str] = Counter()

    def named(role: str) -> str:
        uses[role] += 1
        return f"{side}_{role}{uses[role] if uses[role] > 1 else ''}"

    def operands(op: FusedOp) -> list[Operand]:
        summed = dtypes.accumulator(dtype)
        channels: Extent = "input_channels" if side == "input" else "output_channels"
        return [
            *(Operand(named(role), summed, channels) for role in op.channel_operands),
            *(Operand(named(role), dtype, side) for role in op.image_operands),
            *(Operand(named(role), summed, channels, is_written=True) for role in op.channel_results),
        ]

    return tuple((op, tuple(operands(op))) for op in chain)


def evaluate(chain: Chain, side: Side, value: HostArray, arrays: Mapping[str, HostArray]) -> HostArray:
    """Compute a chain in float64. `arrays` has the operands by name, in shapes that broadcast against `value`."""
    result = np.asarray(value, np.float64)
    with np.errstate(all="ignore"):
        for op, operands in with_operands(chain, side, "float64"):
            result = op.evaluate(
                result, *(np.asarray(arrays[each.name], np.float64) for each in operands if not each.is_written)
            )
    return result
