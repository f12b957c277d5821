"""What a node becomes: kernels, each with its arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from depthwise import dtypes, quant, reference
from depthwise.activation import IDENTITY
from depthwise.dtypes import HostArray
from depthwise.graph.form import Node
from depthwise.graph.values import Value
from depthwise.kernels.network.storage import Result, Stored
from depthwise.kernels.recipe import Recipe
from depthwise.problem.arguments import Shape
from depthwise.problem.lookups import CLAMPS
from depthwise.quant import Rounding
from depthwise.target import Target


class Inside(NamedTuple):
    """An address so many bytes into a tensor."""

    value: Value
    nbytes: int


# A tensor of the graph, or a constant.
Operand: TypeAlias = Value | Inside | HostArray


class Task(NamedTuple):
    """A recipe with the sizes and the arrays that its `lower` takes."""

    recipe: Recipe[Any]
    sizes: Any
    operands: Mapping[str, Operand]


class Context(NamedTuple):
    target: Target
    rounding: Rounding
    # For kernels that serve any image size: the shapes that a model's layers were chosen for. It is None otherwise.
    typical: dict[tuple[str, int], Shape] | None = None

    def typical_shape(self, output: Value) -> Shape:
        """Return a layer's output shape as it was at first. A later choice for another would compile again."""
        assert self.typical is not None
        return self.typical.setdefault((output.name, output.rank), output.shape)


def stored(value: Value) -> Stored:
    dtype, quantization = dtypes.parse(value.dtype, "a tensor"), value.quantization
    return Stored(dtype, quantization.scale, quantization.zero_point) if quantization else Stored(dtype)


def readable(value: Value) -> Value:
    """A constant in a form that kernels load: 8 bits with one scale, or else float32."""
    is_plain = value.dtype in dtypes.QUANTIZED and value.quantization and value.quantization.axis is None
    return Value.of(value.real()) if value.is_constant and not is_plain else value


def result(node: Node, rounding: Rounding) -> Result:
    y, activation = stored(node.output), node.attributes.get("activation", IDENTITY)
    if y.is_float or activation == IDENTITY or activation.name not in CLAMPS:
        return Result(y, activation)
    ends = reference.activate(np.array([-np.inf, np.inf]), activation)
    lower, upper = quant.quantized(ends, y.scale, y.zero, y.dtype, rounding).tolist()
    return Result(y, bounds=(lower, upper))
