"""A model made ready for one set of input shapes on one device."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from depthwise import dtypes
from depthwise.arrays import Tensor, device
from depthwise.arrays.tensor import dense_strides
from depthwise.engine import compile
from depthwise.engine.constants import Constants
from depthwise.executable import Executable
from depthwise.graph import linking, pairing
from depthwise.graph.form import Graph, Node
from depthwise.graph.lowering import LOWERINGS
from depthwise.graph.lowering.depthwise import DepthwiseLayer
from depthwise.graph.lowering.tasks import Context, Task
from depthwise.graph.passes import optimise
from depthwise.graph.passes.in_place import is_view, run_in_place
from depthwise.graph.passes.memory import plan_memory
from depthwise.graph.passes.pairs import fuse_pairs
from depthwise.graph.passes.rewriting import is_depthwise
from depthwise.graph.passes.state import keep_states
from depthwise.graph.stream_order import StreamOrder
from depthwise.graph.values import Value
from depthwise.problem.arguments import Shape
from depthwise.runtimes import Runtime
from depthwise.target import CpuTarget, Target
from depthwise.tuning.efforts import Effort

# x, weights, bias, the skip connection and y.
_ARRAYS_WITH_RESIDUAL = 5
_MOST_SPARES = 4


class Options(NamedTuple):
    dtype: str | None = None
    effort: Effort | None = None
    # With this, kernels serve any image size. See `Context`.
    typical: dict[tuple[str, int], Shape] | None = None


class Compiled:
    def __init__(self, source: Graph, shapes: Sequence[Shape], runtime: Runtime, options: Options) -> None:
        self.runtime, target = runtime, runtime.target
        has_arrays = isinstance(target, CpuTarget) or target.arrays >= _ARRAYS_WITH_RESIDUAL
        self.graph = graph = optimise(source, shapes, options.dtype, adds_residuals=has_arrays)
        is_fixed = options.typical is None
        if not options.typical:  # or else nearly all of its kernels are at hand
            compile.expect(
                [f"{node.operator} {node.output.dtype} {node.output.shape}" for node in graph.nodes], runtime
            )
        layers: dict[Node, DepthwiseLayer] = {}
        pairs: dict[Node, Task] = {}

        def layer(node: Node) -> DepthwiseLayer:
            if node not in layers:
                context = Context(target, graph.rounding, options.typical)
                layers[node] = DepthwiseLayer(node, context, runtime, options.effort)
            return layers[node]

        def is_faster(depthwise: Node, pointwise: Node) -> bool:
            with linking.blaming(depthwise):
                if pair := pairing.faster_pair(layer(depthwise), pointwise):
                    pairs[depthwise] = pair
            return pair is not None

        def tasks(node: Node, context: Context) -> list[Task]:
            if is_view(node):
                return []
            if node.operator == "pair":
                return [pairs[node["layers"][0]]]
            with linking.blaming(node):
                return [layer(node).task()] if is_depthwise(node) else list(LOWERINGS[node.operator](node, context))

        def link(limited: Target) -> tuple[Executable, dict[Node, slice]]:
            each = {node: tasks(node, Context(limited, graph.rounding, options.typical)) for node in graph.nodes}
            return linking.link(each, self.memory.offsets, self.memory.nbytes, runtime, for_any_size=not is_fixed)

        if isinstance(target, CpuTarget) and is_fixed:
            fuse_pairs(graph, is_faster)
        run_in_place(graph)
        keep_states(graph, len(source.states))
        self.memory, self.constants = plan_memory(graph), Constants(runtime)
        # Where each state lies in the workspace, and what it holds before the first call.
        kept = zip(graph.inputs[len(source.inputs) :], source.states, strict=True)
        self.states = [(self.memory.offsets[value], state.initial) for value, state in kept]
        del graph.inputs[len(source.inputs) :], graph.outputs[len(source.outputs) :]
        self.executable, self.launches = compile.within_group_limit(link, target)
        self.constant_outputs = {
            each: self.constants.place(linking.padded(each.array)) for each in graph.outputs if each.is_constant
        }
        # A call takes one, so that threads need not wait for each other.
        self.idle = [Workspace(self)]
        self.constant_bytes = sum(each.nbytes for each in self.executable.buffers if each.role == "constant")

    @property
    def idle_bytes(self) -> int:
        return len(self.idle) * self.executable.workspace_bytes

    def take(self) -> "Workspace":
        """Return a workspace that no other call is using. The caller gives it back to `idle`."""
        try:
            return self.idle.pop()
        except IndexError:
            return Workspace(self)


class Workspace:
    """The memory of one run, and the launches on it."""

    def __init__(self, compiled: Compiled) -> None:
        runtime = self.runtime = compiled.runtime
        self._offsets, self._constants = compiled.memory.offsets, compiled.constant_outputs
        self.block = device.allocate_lasting(runtime, compiled.executable.workspace_bytes)
        self.order = StreamOrder(runtime)
        # Whether a CUDA graph holds its addresses, and so may use it at any later time.
        self.is_captured = False
        self.inputs, self.outputs = (
            list(map(self._tensor, each)) for each in (compiled.graph.inputs, compiled.graph.outputs)
        )
        self.input_views, self.output_views = (
            [tensor.host for tensor in each if tensor.host is not None] for each in (self.inputs, self.outputs)
        )
        self.states = [self._view(self.block, start, Value.of(initial)) for start, initial in compiled.states]
        # For each output, results on the device that the caller has let go of, and that can be used again.
        self.spares = [deque[Tensor](maxlen=_MOST_SPARES) for _ in self.outputs]
        self.run = compiled.constants.load(compiled.executable, self.block).run

    def _tensor(self, value: Value) -> Tensor:
        block, start = (self._constants[value], 0) if value.is_constant else (self.block, self._offsets[value])
        return self._view(block, start, value)

    def _view(self, block: Tensor, start: int, value: Value) -> Tensor:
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
