"""What all of a layer's kernels share: their parameters, and how a sum begins and ends."""

import math
from functools import cached_property
from typing import Any

from depthwise import dtypes
from depthwise.activation import IDENTITY
from depthwise.ir import Bool, Builder, Const, Expr, Int, Pointer, Scalar, Type, all_of, cast, select
from depthwise.kernels.common.accessors import Accessor, Input, Output
from depthwise.kernels.common.activations import activate
from depthwise.kernels.common.requantization import Ending, load_ending, requantize
from depthwise.kernels.recipe import GradientRecipe, Sizes, TunableRecipe
from depthwise.problem.fused import lone_activation, with_operands
from depthwise.target import CpuTarget

Image = Accessor


class LayerFrame(Builder):
    """A kernel whose integers begin with `Sizes`. Each size is an `int` where the problem fixes it."""

    x: Pointer
    y: Pointer

    def __init__(self, recipe: TunableRecipe[Any], index: Scalar) -> None:
        problem = self.problem = recipe.problem
        name = f"depthwise_{'gradient_' * (problem.computes == 'weight_gradient')}{recipe.name}"
        super().__init__(name, f"{problem}\n{recipe.schedule!r}", index)
        self.accumulator: Scalar = "float16" if problem.sums_halves else dtypes.accumulator(problem.dtype)
        self.kernel.fuses = isinstance(recipe.target, CpuTarget) or recipe.target.fuses
        self.on_cpu = isinstance(recipe.target, CpuTarget)
        given = {name: self.integer(f"arg_{name}") for name in Sizes._fields}

        def size(name: str, known: int | None) -> Int:
            return self.let_index(name, given[name] if known is None else known)

        self.batch = size("batch", None)
        self.x_image, self.y_image = given["x_image"], given["y_image"]
        self.height, self.width = size("height", problem.rows.size), size("width", problem.cols.size)
        self.out_height = size("out_height", problem.rows.outputs)
        self.out_width = size("out_width", problem.cols.outputs)

    def declare_fused_operands(self) -> None:
        """Add a parameter for each array that the fused operations read."""
        problem = self.problem
        steps = with_operands(problem.prologue, "input", problem.dtype)
        steps += with_operands(problem.epilogue, "output", problem.dtype)
        self.arrays = {each.name: self.pointer(each.name, each.dtype) for _, operands in steps for each in operands}

    @cached_property
    def input(self) -> Input:
        return Input(self, self.x, "input", self.problem.prologue)

    def element(self, tensor: Image, image: Int, channel: Int, row: Int, column: Int) -> Int:
        return tensor.element(image, channel, row, column)

    def weight_step(self, filters: Int, taps: Int) -> Int:
        """The elements from one weight to that which is so many filters and taps on."""
        problem = self.problem
        ahead = -taps if problem.is_flipped else taps
        return ahead * problem.filters + filters if problem.weight_order == "taps" else filters * problem.taps + ahead

    def weight_index(self, channel: Int, tap: Int) -> Int:
        return self.weight_step(channel, tap - (self.problem.taps - 1) * self.problem.is_flipped)

    def widen(self, name: str, stored: Expr) -> Expr:
        """A stored value in the accumulator's type."""
        if stored.type.scalar == self.accumulator:
            return stored
        return self.let(name, cast(stored, self.accumulator))

    def widen_input(self, name: str, stored: Expr, guard: Bool = True) -> Expr:
        """Values of x that were loaded under a guard, as terms of a sum: zero in the padding."""
        value, scaling = self.widen(name, stored), self.problem.scaling
        if not scaling or not scaling.input_zero:
            return value
        return self.let(name, select(guard, value - scaling.input_zero, 0))


class Frame(LayerFrame):
    """A convolution: a kernel of (x, w, bias, y, *Sizes)."""

    def __init__(self, recipe: TunableRecipe[Any], index: Scalar) -> None:
        super().__init__(recipe, index)
        problem = self.problem
        self.x = self.pointer("x", problem.dtype)
        self.w = self.pointer("w", recipe.weight_dtype)
        self.bias = self.pointer("bias", problem.bias_dtype or problem.dtype)
        self.y = self.pointer("y", problem.dtype, writable=True)
        self.declare_fused_operands()
        self.output = Output(self, self.y, self.bias if problem.bias_dtype else None)

    def initial(self, channel: Int, lanes: int = 1) -> Expr:
        """What the sums of adjacent output channels start from."""
        if self.problem.bias_dtype is None:
            return Const(0.0, Type(self.accumulator, lanes))
        return self.widen("start", self.load("bias", self.bias, channel, lanes))

    def rounded(self, weight: Expr) -> Expr:
        """A weight in the data's type."""
        return self.let("rounded", cast(weight, self.problem.dtype))

    def ending(self, channel: Int, lanes: int = 1) -> Ending:
        """What `finish` needs to know of adjacent output channels, which for floats is nothing."""
        return load_ending(self, self.problem, self.bias, channel, lanes, lanes if self.on_cpu else math.gcd(4, lanes))

    def finish(self, total: Expr, ending: Ending, is_shifted: bool = False) -> Expr:
        """A complete sum, activated and rounded for storing."""
        if self.problem.scaling:
            return requantize(self, self.problem, total, ending, self.bias, self.on_cpu, is_shifted)
        return cast(self.activated(total), self.problem.dtype)

    def activated(self, total: Expr) -> Expr:
        """Activations are computed in float32 at least."""
        if total.type.is_half and self.problem.epilogue:
            total = self.let("total", cast(total, "float32"))
        return activate(self, lone_activation(self.problem.epilogue) or IDENTITY, total)


class GradientFrame(LayerFrame):
    """A weight gradient: a kernel of (x, y's gradient, partial sums, w's, bias's, *Sizes, splits)."""

    def __init__(self, recipe: TunableRecipe[Any], index: Scalar) -> None:
        super().__init__(recipe, index)
        problem = self.problem
        self.x, self.y = self.pointer("x", problem.dtype), self.pointer("grad_y", problem.dtype)
        self.partial = self.pointer("partial", self.accumulator, writable=True)
        self.w = self.pointer("grad_w", problem.weight_dtype, writable=True)
        self.bias = self.pointer("grad_bias", problem.bias_dtype or problem.dtype, writable=True)
        self.declare_fused_operands()
        self.grad = self.output = Input(self, self.y, "output", ())
        self.writes_gradients = isinstance(recipe, GradientRecipe) and recipe.writes_gradients
        self.splits = self.let_index("splits", self.integer("arg_splits"))

    def zero(self, lanes: int = 1) -> Expr:
        return Const(0.0, Type(self.accumulator, lanes))

    def put(self, row: Int, rows: Int, channel: Int, tap: Int | None, total: Expr, guard: Bool = True) -> None:
        """Store a tap's sum, or for None the bias's: in one of several rows of partial sums, or else for good."""
        problem = self.problem
        weights = problem.filters * problem.taps
        final, index = (self.bias, channel) if tap is None else (self.w, self.weight_index(channel, tap))
        length, index = weights + problem.filters * bool(problem.bias_dtype), self.let("sum_index", index)
        first = cast(row, "int64") * length if isinstance(row, Expr) else row * length
        is_partial, is_final = (rows > 1, rows <= 1) if self.writes_gradients else (True, False)
        self.store(self.partial, first + index + weights * (tap is None), total, all_of(guard, is_partial))
        self.store(final, index, cast(total, final.scalar), all_of(guard, is_final))
