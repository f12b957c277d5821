"""Lowers depthwise layers to the library's own schedules, alone or together with the pointwise layer after them."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from depthwise import arrays, dtypes, tuning
from depthwise.engine import specialize
from depthwise.engine.constants import Weights
from depthwise.engine.placement import Placement
from depthwise.graph.form import Node
from depthwise.graph.lowering import dense
from depthwise.graph.lowering.parameters import parameters
from depthwise.graph.lowering.tasks import Context, Operand, Task, readable
from depthwise.graph.values import Value
from depthwise.kernels import TunableRecipe
from depthwise.kernels.network.cpu_dense import CpuDense
from depthwise.kernels.network.cpu_pair import CpuPair, strips_of
from depthwise.problem import arguments
from depthwise.problem.arguments import Spec
from depthwise.problem.folding import fold
from depthwise.runtimes import Runtime
from depthwise.selection import results
from depthwise.target import CpuTarget
from depthwise.tuning.efforts import Effort

# What lies between the two layers of a pair, at most: a share of the L2 cache.
_BETWEEN_BYTES = 48 * 1024


class DepthwiseLayer:
    """One node's problem and weights."""

    def __init__(self, node: Node, context: Context, runtime: Runtime, effort: Effort | None) -> None:
        self.node, self.context, self.runtime = node, context, runtime
        given = node.inputs[1]
        # Computed weights are read where they lie, and zeros of their shape and type describe them.
        stand_in = given if given.is_constant else Value.of(np.zeros(given.shape, given.dtype))
        w, bias, quant = parameters(
            replace(node, inputs=[node.inputs[0], stand_in, *node.inputs[2:]]), context.rounding
        )
        w = w if given.is_constant else stand_in.array
        w = np.ascontiguousarray(w[..., 0, :])
        shape, walk = node.inputs[0].shape, [node[each] for each in ("stride", "padding", "dilation")]
        # A single column lies in memory as a single row does, and kernels are tiled along rows.
        rank = len(shape) - 2
        is_turned = rank == 2 and shape[2] == node.output.shape[2] == w.shape[1] == 1 and not any(walk[1][1])
        if is_turned:
            shape, walk, w = (shape[0], 1, shape[1], shape[3]), [each[::-1] for each in walk], w.reshape(1, len(w), -1)
        settings = arguments.parse_settings(
            rank, walk[0], walk[1], walk[2], False, "NDHWC" if rank == 3 else "NHWC", None, node["activation"], quant
        )
        # An 8-bit layer's bias may be any real number; its kernel reads an int32 table instead.
        weights, biases = (
            arrays.inspect(w, "w"),
            arrays.inspect(np.zeros_like(bias, np.int32) if quant else bias, "bias"),
        )
        data = Spec(shape, dtypes.parse(node.output.dtype, "x"))
        layer = arguments.describe(settings, data, weights.spec, biases.spec)
        folded = fold(layer.problem, quant, w, bias) if quant else None
        self.weights = Weights.quantized(folded) if folded else Weights({"w": w, "bias": bias})
        layer = replace(layer, problem=folded.problem) if folded else layer
        request = Placement(layer, runtime, {}).request(runtime.default_stream, True)
        request = request._replace(folded=folded)
        if context.typical is not None and not (effort or results.find(request.problem, runtime)):
            *depth, height, width = context.typical_shape(node.output)[1:-1][:: -1 if is_turned else 1]
            request = request._replace(problem=specialize.generic(request.problem, runtime, height, width, *depth))
        if effort:
            tuning.tune(request, effort, None)
        self.problem, self.sizes = specialize.settle(request), request.sizes

    def _inputs(self, recipe: TunableRecipe[Any]) -> dict[str, Operand]:
        x, w = self.node.inputs[:2]
        return {"x": readable(x), **self.weights.arranged(recipe), **({} if w.is_constant else {"w": w})}

    def task(self) -> Task:
        # Only a GPU's driver may refuse a kernel. A CPU's is left to be compiled with the rest of the network.
        is_on_cpu = isinstance(self.runtime.target, CpuTarget)
        recipe = self.recipe if is_on_cpu else specialize.loaded_choice(self.problem, self.runtime, None)
        return Task(recipe, self.sizes, self._inputs(recipe) | {"y": self.node.output})

    @cached_property
    def recipe(self) -> TunableRecipe[Any]:
        """Return the recipe of `task`, if possible without compiling it."""
        if results.find(self.problem, self.runtime):
            return specialize.loaded_choice(self.problem, self.runtime, None)
        return specialize.cheapest(self.problem, self.runtime.target)

    def paired(self, pointwise: Node) -> Task | None:
        """Return both layers as one task, or None if the schedule does not work in strips of rows."""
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
        theirs = {f"pointwise_{name}": operand for name, operand in operands.items() if name != "x"}
        return Task(pair, sizes.batch, self._inputs(self.recipe) | theirs)
