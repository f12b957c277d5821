"""What all of a layer's kernels share: their parameters, and how a sum begins and ends."""

from functools import cached_property
from typing import Any

from depthwise import dtypes
from depthwise.ir import Bool, Builder, Const, Expr, Int, Pointer, Scalar, Type, all_of, cast
from depthwise.kernels.common.accessors import Input, Output
from depthwise.kernels.recipe import GradientRecipe, Sizes, TunableRecipe
from depthwise.problem.fused import with_operands
from depthwise.target import CpuTarget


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

    def rounded(self, weight: Expr) -> Expr:
        """A weight in the data's type."""
        return self.let("rounded", cast(weight, self.problem.dtype))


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
        self.grad = Input(self, self.y, "output", ())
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
