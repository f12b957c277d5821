"""Lowers depthwise layers to the library's own schedules, alone or together with the pointwise layer after them."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from depthwise import arrays, dtypes, tuning
from depthwise.engine import building, calls, prepared, programs, selection
from depthwise.engine.calls import Weights
from depthwise.graph.form import Node
from depthwise.graph.lowering import dense
from depthwise.graph.lowering.parameters import parameters
from depthwise.graph.lowering.tasks import Context, DepthwiseTask, Operand, Task, readable
from depthwise.kernels import TunableRecipe
from depthwise.kernels.network.cpu_dense import CpuDense
from depthwise.kernels.network.cpu_pair import CpuPair, strips_of
from depthwise.problem import arguments
from depthwise.problem.arguments import Spec
from depthwise.problem.folding import fold
from depthwise.selection import results
from depthwise.tuning.efforts import Effort

# What lies between the two layers of a pair, at most: a share of the L2 cache.
_BETWEEN_BYTES = 48 * 1024


class DepthwiseLayer:
    """With its weights on the device. Unless it `is_fixed`, it may share a size-generic kernel with its like."""

    def __init__(self, node: Node, context: Context, effort: Effort | None, is_fixed: bool) -> None:
        self.node, self.context, runtime = node, context, context.runtime
        w, bias, quant = parameters(node, context.rounding)
        w = np.ascontiguousarray(w[:, :, 0])
        settings = arguments.parse_settings(
            2, node["stride"], node["padding"], node["dilation"], False, "NHWC", None, node["activation"], quant
        )
        # An 8-bit layer's bias may be any real number; its kernel reads an int32 table instead.
        weights, biases = (
            arrays.inspect(w, "w"),
            arrays.inspect(np.zeros_like(bias, np.int32) if quant else bias, "bias"),
        )
        data = Spec(node.inputs[0].shape, dtypes.parse(node.output.dtype, "x"))
        layer = arguments.describe(settings, data, weights.spec, biases.spec)
        folded = fold(layer.problem, quant, w, bias) if quant else None
        self.weights = prepared.place(folded or Weights(weights, biases, "taps"), runtime)
        layer = replace(layer, problem=folded.problem) if folded else layer
        problem, self.sizes = calls.specialise(layer, runtime, None, None, self.weights)
        request = selection.Request(problem, runtime, self.sizes, runtime.default_stream, folded)
        if effort:
            tuning.tune(request, effort, None)
        self.problem = selection.settle(request, is_fixed or effort is not None)

    def _operands(self, recipe: TunableRecipe[Any]) -> list[Operand]:
        arranged = self.weights.for_recipe(recipe)
        return [readable(self.node.inputs[0]), arranged.w, arranged.bias or arranged.w]

    def task(self) -> DepthwiseTask:
        kernel = programs.convolution(self.problem, self.context.runtime, None)
        return DepthwiseTask(kernel, self.sizes, [*self._operands(kernel.recipe), self.node.output])

    @cached_property
    def recipe(self) -> TunableRecipe[Any]:
        """That of `task`, found without compiling it."""
        if results.find(self.problem, self.context.runtime):
            return self.task().kernel.recipe
        return building.choose_and_write(self.problem, self.context.runtime, None)[0]

    def paired(self, pointwise: Node) -> Task | None:
        """None if the schedule does not work in strips of rows."""
        order, sizes = strips_of(self.recipe, self.sizes), self.sizes
        if order is None:
            return None
        strip_bytes = order.rows * self.node.output.nbytes // (sizes.batch * sizes.out_height)
        strips = max(1, min(_BETWEEN_BYTES // strip_bytes, sizes.out_height // (4 * order.rows)))
        rows = strips * order.rows
        operation, _, operands = dense.task(
            pointwise, self.context, (sizes.out_height % rows or rows) * sizes.out_width
        )
        assert isinstance(operation, CpuDense)
        pair = CpuPair(operation.target, self.recipe, sizes._replace(batch=1), operation, strips)
        x, *own = self._operands(self.recipe)
        skip = operands[3] if len(pointwise.inputs) > 3 else x
        return Task(pair, sizes.batch, [x, *own, *operands[1:3], skip, operands[4]])
