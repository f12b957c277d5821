"""Measures whether a depthwise layer and the pointwise one after it are faster as one kernel, and remembers."""

import numpy as np

from depthwise.arrays import Tensor
from depthwise.graph import linking, timing
from depthwise.graph.form import Node
from depthwise.graph.lowering import dense
from depthwise.graph.lowering.depthwise import DepthwiseLayer
from depthwise.graph.lowering.tasks import Task
from depthwise.graph.values import Value
from depthwise.runtimes.cpu import threads
from depthwise.storage import blobs
from depthwise.storage.fingerprint import FINGERPRINT

# A smaller tensor stays in the L2 cache by itself, and is not worth the compiling of both ways.
_SMALLEST_BETWEEN = 128 * 1024
_ROUNDS = 9
# Beyond this, timing would take long and tell nothing: the tensor between them leaves every cache.
_CERTAIN_BETWEEN = 32 << 20
_MARGIN = 0.99


def faster_pair(layer: DepthwiseLayer, pointwise: Node) -> Task | None:
    between = layer.node.output.nbytes
    pair = layer.paired(pointwise) if between >= _SMALLEST_BETWEEN else None
    if pair is None or between >= _CERTAIN_BETWEEN:
        return pair
    key = ("pair", str(FINGERPRINT), repr(pair.operation), str(pair.outermost), str(threads.get_num_threads()))
    if (verdict := blobs.get(key)) is None:
        blobs.put(key, verdict := b"fused" if _wins(pair, layer, pointwise) else b"apart")
    return pair if verdict == b"fused" else None


def _wins(pair: Task, layer: DepthwiseLayer, pointwise: Node) -> bool:
    runtime, memory = layer.context.runtime, dict[Value, Tensor]()

    def locate(value: Value) -> int:
        if value not in memory:
            memory[value] = linking.place_constant(np.zeros(value.nbytes, np.uint8), runtime)
        return int(memory[value].address)

    apart = [linking.link(task, runtime) for task in (layer.task(), dense.task(pointwise, layer.context))]
    ways = [[linking.link(pair, runtime)], apart]
    fused, separate = timing.seconds([linking.sequence(steps, runtime, locate) for steps in ways], runtime, _ROUNDS)
    return fused < _MARGIN * separate
