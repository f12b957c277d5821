"""Defines the kernel builders of a layer, which declare its parameters and give schedules its sizes and accessors."""

from typing import Any

from depthwise import dtypes
from depthwise.ir import Bool, Builder, Const, Expr, Int, Pointer, Scalar, Type, all_of, cast
from depthwise.kernels.common.accessors import Input, Output
from depthwise.kernels.common.fused import fusion_of
from depthwise.kernels.recipe import GradientRecipe, TunableRecipe
from depthwise.target import CpuTarget


class LayerBuilder(Builder):
    """Builds a kernel with a parameter for each of the problem's operands, and whose integers begin with `Sizes`.

    Each size is an `int` where the problem fixes it, and an expression otherwise.
    """

    def __init__(self, recipe: TunableRecipe[Any], index: Scalar) -> None:
        problem = self.problem = recipe.problem
        name = f"depthwise_{'gradient_' * (problem.computes != 'output')}{recipe.name}"
        super().__init__(name, f"{problem}\n{recipe.schedule!r}", index)
        self.accumulator: Scalar = "float16" if problem.sums_halves else dtypes.accumulator(problem.dtype)
        self.kernel.fuses = isinstance(recipe.target, CpuTarget) or recipe.target.fuses
        self.on_cpu = isinstance(recipe.target, CpuTarget)
        # A GPU's own exponential is far more accurate than 16 bits need.
        self.is_rough = not self.on_cpu and problem.itemsize == 2
        given = {name: self.integer(f"arg_{name}") for name in recipe.argument_names}

        def size(name: str, known: int | None) -> Int:
            return self.let_index(name, given[name] if known is None else known)

        self.batch = size("batch", None)
        self.x_image, self.y_image = given["x_image"], given["y_image"]
        self.height, self.width = size("height", problem.rows.size), size("width", problem.cols.size)
        self.out_height = size("out_height", problem.rows.outputs)
        self.out_width = size("out_width", problem.cols.outputs)
        self.depth, self.out_depth = size("depth", problem.depth.size), size("out_depth", problem.depth.outputs)
        self.arrays: dict[str, Pointer] = {}
        for operand in problem.operands:
            dtype = recipe.weight_dtype if operand.extent == "weights" else operand.dtype
            self.arrays[operand.name] = self.pointer(operand.name, dtype, writable=operand.is_written)
        self.x = self.arrays["x"]
        # The engine runs any other operations in launches of their own, and drops their unused parameters.
        self.fusion = fusion_of(problem, recipe.target)
        self.input = Input(self, self.x, "input", self.fusion.prologue)

    def tap(self, kz: Int, ky: Int, kx: Int) -> Int:
        """Return a tap's place in the flattened filter."""
        return kz * self.problem.plane_taps + ky * self.problem.cols.taps + kx

    def weight_step(self, filters: Int, taps: Int) -> Int:
        """Return the elements from one weight to the weight that is so many filters and taps on."""
        problem = self.problem
        ahead = -taps if problem.is_flipped else taps
        return ahead * problem.filters + filters if problem.weight_order == "taps" else filters * problem.taps + ahead

    def weight_index(self, channel: Int, tap: Int) -> Int:
        return self.weight_step(channel, tap - (self.problem.taps - 1) * self.problem.is_flipped)

    def widen(self, name: str, stored: Expr) -> Expr:
        """Convert a stored value to the type of the sums."""
        if stored.type.scalar == self.accumulator:
            return stored
        return self.let(name, cast(stored, self.accumulator))


class ConvolutionBuilder(LayerBuilder):
    """Builds a kernel that computes y."""

    def __init__(self, recipe: TunableRecipe[Any], index: Scalar) -> None:
        super().__init__(recipe, index)
        self.w, self.y = self.arrays["w"], self.arrays["y"]
        self.output = Output(self, self.y, self.arrays.get("bias"))

    def rounded(self, weight: Expr) -> Expr:
        """Round a weight to the data's type."""
        return self.let("rounded", cast(weight, self.problem.dtype))


class GradientBuilder(LayerBuilder):
    """Builds a kernel that computes weight gradients. It also takes the array `partial` and the number of splits."""

    def __init__(self, recipe: TunableRecipe[Any], index: Scalar) -> None:
        super().__init__(recipe, index)
        self.partial = self.pointer("partial", self.accumulator, writable=True)
        self.grad = Input(self, self.arrays["grad_y"], "output", ())
        self.writes_gradients = isinstance(recipe, GradientRecipe) and recipe.writes_gradients
        self.splits = self.let_index("splits", self.integer("arg_splits"))

    def zero(self, lanes: int = 1) -> Expr:
        return Const(0.0, Type(self.accumulator, lanes))

    def put(self, row: Int, rows: Int, channel: Int, tap: Int | None, total: Expr, guard: Bool = True) -> None:
        """Store a tap's sum, or the bias's if `tap` is None.

        It goes to a row of partial sums, unless there is only one row.
        """
        problem = self.problem
        weights = problem.filters * problem.taps
        final, index = (
            (self.arrays["grad_bias"], channel)
            if tap is None
            else (self.arrays["grad_w"], self.weight_index(channel, tap))
        )
        length, index = weights + problem.filters * bool(problem.bias_dtype), self.let("sum_index", index)
        first = cast(row, "int64") * length if isinstance(row, Expr) else row * length
        is_partial, is_final = (rows > 1, rows <= 1) if self.writes_gradients else (True, False)
        self.store(self.partial, first + index + weights * (tap is None), total, all_of(guard, is_partial))
        self.store(final, index, cast(total, final.scalar), all_of(guard, is_final))
