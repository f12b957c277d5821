"""Describes one call of the engine's kernels from a JAX program."""

from dataclasses import replace
from typing import Literal, NamedTuple

from depthwise.dtypes import DType
from depthwise.engine.placement import Placement
from depthwise.engine.specialize import Request
from depthwise.problem import arguments, gradient_arguments
from depthwise.problem.arguments import Shape, Spec
from depthwise.problem.layer import WeightOrder
from depthwise.runtimes import Runtime

# The most spatial axes that the engine takes. A convolution with more is left to XLA.
LARGEST_RANK = 3
_SPATIAL_NAMES = {1: "L", 2: "HW", 3: "DHW"}

Computes = Literal["output", "input_gradient", "weight_gradient"]
# A layer has three arrays, and a call computes one of them, or its gradient, from the other two.
Role = Literal["x", "w", "y"]
_ROLES: dict[Computes, tuple[Role, Role, Role]] = {
    "output": ("x", "w", "y"),
    "input_gradient": ("y", "w", "x"),
    "weight_gradient": ("x", "y", "w"),
}


class Call(NamedTuple):
    """A layer's output or one of its gradients. The sizes and the geometry are always those of the forward layer."""

    computes: Computes
    dtype: DType
    result_dtype: DType
    # These two say how the arrays lie in memory.
    channels_last: bool
    weight_order: WeightOrder
    batch: int
    channels: int
    multiplier: int
    size: Shape
    out_size: Shape
    taps: Shape
    stride: Shape
    dilation: Shape
    padding: tuple[tuple[int, int], ...]

    @property
    def roles(self) -> tuple[Role, Role, Role]:
        """List the two operands, and then the result."""
        return _ROLES[self.computes]

    def shape(self, role: Role) -> Shape:
        """Return an array's shape with its spatial axes last, whatever its order in memory."""
        filters = self.channels * self.multiplier
        if role == "w":
            return (filters, 1, *self.taps)
        return (self.batch, self.channels, *self.size) if role == "x" else (self.batch, filters, *self.out_size)

    def memory_axes(self, role: Role) -> Shape:
        """Return the axes of `shape` in their order in memory, outermost first."""
        spatial = range(2, 2 + len(self.taps))
        if role == "w":
            return (*spatial, 1, 0) if self.weight_order == "taps" else (0, 1, *spatial)
        return (0, *spatial, 1) if self.channels_last else (0, 1, *spatial)

    def spec(self, role: Role) -> Spec:
        """Describe the dense array that the kernels see."""
        shape = tuple(self.shape(role)[axis] for axis in self.memory_axes(role))
        return Spec(shape, self.result_dtype if role == self.roles[-1] else self.dtype)

    def request(self, runtime: Runtime) -> Request:
        """Return the engine's request. Its problem's operands are in the order of `roles`."""
        rank = len(self.taps)
        layout = f"N{_SPATIAL_NAMES[rank]}C" if self.channels_last else f"NC{_SPATIAL_NAMES[rank]}"
        form = "HW1C" if self.weight_order == "taps" else "C1HW"
        settings = arguments.parse_settings(
            rank, self.stride, self.padding, self.dilation, False, layout, form, None, None
        )
        x, w, y = self.spec("x"), self.spec("w"), self.spec("y")
        if self.computes == "output":
            layer = arguments.describe(settings, x, w, None)
        elif self.computes == "input_gradient":
            layer = gradient_arguments.input_gradient(settings, y, w, x.shape)
        else:
            layer = gradient_arguments.weight_gradient(settings, x, y, w, None)
        layer = replace(layer, problem=replace(layer.problem, weight_order=self.weight_order))
        # XLA's buffers are aligned for any kernel, and it compiles for each shape, so each gets its own kernel.
        return Placement(layer, runtime, {}).request(runtime.default_stream, is_fixed=True)
