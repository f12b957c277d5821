"""What all convolution kernels share: their parameters, and how a sum begins and ends."""

from typing import Any

from depthwise import dtypes
from depthwise.ir import Builder, Const, Expr, Int, Scalar, Type, cast
from depthwise.kernels.activations import activate
from depthwise.kernels.recipe import Recipe, Sizes


class Frame(Builder):
    """A kernel of (x, w, bias, y, *Sizes). Each size is an `int` where the problem fixes it."""

    def __init__(self, recipe: Recipe[Any], index: Scalar) -> None:
        problem = self.problem = recipe.problem
        super().__init__(f"depthwise_{recipe.name}", f"{problem}\n{recipe.schedule!r}", index)
        self.accumulator: Scalar = dtypes.accumulator(problem.dtype)
        self.x = self.pointer("x", problem.dtype)
        self.w = self.pointer("w", problem.weight_dtype)
        self.bias = self.pointer("bias", problem.bias_dtype or problem.dtype)
        self.y = self.pointer("y", problem.dtype, writable=True)
        given = {name: self.integer(f"arg_{name}") for name in Sizes._fields}

        def size(name: str, known: int | None) -> Int:
            return self.let_index(name, given[name] if known is None else known)

        self.batch = size("batch", None)
        self.x_image, self.y_image = given["x_image"], given["y_image"]
        self.height, self.width = size("height", problem.rows.size), size("width", problem.cols.size)
        self.out_height = size("out_height", problem.rows.outputs)
        self.out_width = size("out_width", problem.cols.outputs)

    def weight_index(self, channel: Int, tap: Int) -> Int:
        if self.problem.weight_order == "taps":
            return tap * self.problem.out_channels + channel
        return channel * self.problem.taps + tap

    def widen(self, name: str, stored: Expr) -> Expr:
        """A stored value in the accumulator's type."""
        if stored.type.scalar == self.accumulator:
            return stored
        return self.let(name, cast(stored, self.accumulator))

    def initial(self, channel: Int, lanes: int = 1) -> Expr:
        """What the sums of adjacent output channels start from."""
        if self.problem.bias_dtype is None:
            return Const(0.0, Type(self.accumulator, lanes))
        return self.widen("start", self.load("bias", self.bias, channel, lanes))

    def finish(self, total: Expr) -> Expr:
        """A complete sum, activated and rounded for storing."""
        return cast(activate(self, self.problem.activation, total), self.problem.dtype)
