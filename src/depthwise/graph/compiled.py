"""A model made ready for one set of input shapes on one device."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from depthwise import dtypes
from depthwise.arrays import Tensor, device
from depthwise.arrays.tensor import dense_strides
from depthwise.engine.turns import Turns
from depthwise.errors import ArgumentError, ArgumentTypeError, ModelError
from depthwise.graph import linking, pairing
from depthwise.graph.form import Graph, Node
from depthwise.graph.linking import Step
from depthwise.graph.lowering import LOWERINGS
from depthwise.graph.lowering.depthwise import DepthwiseLayer
from depthwise.graph.lowering.tasks import Context, DepthwiseTask, Task
from depthwise.graph.passes import optimise
from depthwise.graph.passes.in_place import is_view, run_in_place
from depthwise.graph.passes.memory import plan_memory
from depthwise.graph.passes.pairs import fuse_pairs
from depthwise.graph.passes.rewriting import is_depthwise
from depthwise.graph.values import Value
from depthwise.problem.arguments import Shape
from depthwise.runtimes import Runtime
from depthwise.runtimes.base import Replayer
from depthwise.target import CpuTarget
from depthwise.tuning.efforts import Effort

# x, weights, bias, the skip connection and y.
_ARRAYS_WITH_RESIDUAL = 5
_MOST_SPARES = 4


class Options(NamedTuple):
    dtype: str | None = None
    effort: Effort | None = None
    # Whether depthwise layers keep kernels of their own, however many sizes they have met.
    is_fixed: bool = True


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise ModelError(f"{node}: {error}") from None


class Compiled:
    def __init__(self, source: Graph, shapes: Sequence[Shape], runtime: Runtime, options: Options) -> None:
        self.runtime, self._options, target = runtime, options, runtime.target
        on_cpu = isinstance(target, CpuTarget)
        has_arrays = isinstance(target, CpuTarget) or target.arrays >= _ARRAYS_WITH_RESIDUAL
        self.graph = graph = optimise(source, shapes, options.dtype, adds_residuals=has_arrays)
        self._context = Context(runtime, graph.rounding)
        self._layers: dict[Node, DepthwiseLayer] = {}
        self._pairs: dict[Node, Task] = {}
        if on_cpu:
            fuse_pairs(graph, self._is_faster)
        run_in_place(graph)
        self.memory = plan_memory(graph)
        self.steps: dict[Node, list[Step]] = {}
        for node in graph.nodes:
            with _blaming(node):
                self.steps[node] = [linking.link(task, runtime) for task in self._tasks(node)]
        self.constants = {
            each: linking.place_constant(each.array, runtime) for each in graph.outputs if each.is_constant
        }
        del self._layers, self._pairs
        # A call takes one, so that threads need not wait for each other.
        self.idle = [Workspace(self)]

    def _layer(self, node: Node) -> DepthwiseLayer:
        if node not in self._layers:
            self._layers[node] = DepthwiseLayer(node, self._context, self._options.effort, self._options.is_fixed)
        return self._layers[node]

    def _is_faster(self, depthwise: Node, pointwise: Node) -> bool:
        with _blaming(depthwise):
            if pair := pairing.faster_pair(self._layer(depthwise), pointwise):
                self._pairs[depthwise] = pair
        return pair is not None

    def _tasks(self, node: Node) -> Sequence[Task | DepthwiseTask]:
        if is_view(node):
            return []
        if node.operator == "pair":
            return [self._pairs[node["layers"][0]]]
        if is_depthwise(node):
            return [self._layer(node).task()]
        return list(LOWERINGS[node.operator](node, self._context))

    def take(self) -> "Workspace":
        """The caller gives it back to `idle`."""
        try:
            return self.idle.pop()
        except IndexError:
            return Workspace(self)


class Workspace:
    """The memory of one run, and the launches on it."""

    def __init__(self, compiled: Compiled) -> None:
        runtime = self.runtime = compiled.runtime
        self._offsets, self._constants = compiled.memory.offsets, compiled.constants
        self._block = device.allocate_lasting(runtime, compiled.memory.nbytes)
        self.turns = Turns(runtime)
        # Whether a CUDA graph holds its addresses, and so may use it at any later time.
        self.is_captured = False
        self.inputs, self.outputs = (
            list(map(self._tensor, each)) for each in (compiled.graph.inputs, compiled.graph.outputs)
        )
        self.input_views, self.output_views = (
            [tensor.host for tensor in each if tensor.host is not None] for each in (self.inputs, self.outputs)
        )
        # For each output, results on the device that the caller has let go of, and that can be used again.
        self.spares = [deque[Tensor](maxlen=_MOST_SPARES) for _ in self.outputs]
        self._steps = [step for steps in compiled.steps.values() for step in steps]
        self.run = self.sequence(self._steps)

    def sequence(self, steps: Sequence[Step]) -> Replayer:
        return linking.sequence(
            steps, self.runtime, lambda each: self.runtime.advance(self._block.address, self._offsets[each])
        )

    def _tensor(self, value: Value) -> Tensor:
        block, start = (self._constants[value], 0) if value.is_constant else (self._block, self._offsets[value])
        dtype = dtypes.parse(value.dtype, f"output {value.name!r}")
        host = (
            None
            if block.host is None
            else block.host[start : start + value.nbytes].view(value.dtype).reshape(value.shape)
        )
        address, strides = (
            self.runtime.advance(block.address, start),
            dense_strides(value.shape, np.dtype(value.dtype).itemsize),
        )
        return Tensor(device.DEVICE, None, self.runtime, address, value.shape, strides, dtype, host=host, owner=block)
