"""Measures whether a depthwise layer and the pointwise one after it are faster as one kernel, and remembers."""

from itertools import accumulate

import numpy as np

from depthwise.arrays import device
from depthwise.engine.constants import Constants
from depthwise.graph import linking, timing
from depthwise.graph.form import Node
from depthwise.graph.lowering import dense
from depthwise.graph.lowering.depthwise import DepthwiseLayer
from depthwise.graph.lowering.tasks import Task
from depthwise.graph.passes.memory import reserved_bytes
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
    key = ("pair", str(FINGERPRINT), repr(pair.recipe), str(pair.sizes), str(threads.get_num_threads()))
    if (verdict := blobs.get(key)) is None:
        blobs.put(key, verdict := b"fused" if _wins(pair, layer, pointwise) else b"apart")
    return pair if verdict == b"fused" else None


def _wins(pair: Task, layer: DepthwiseLayer, pointwise: Node) -> bool:
    values = list(dict.fromkeys([layer.node.inputs[0], *pointwise.inputs[:1], *pointwise.inputs[3:], pointwise.output]))
    *starts, nbytes = accumulate(
        (reserved_bytes(each.size, np.dtype(each.dtype).itemsize) for each in values), initial=0
    )
    runtime, offsets = layer.runtime, dict(zip(values, starts, strict=True))
    ways = [[pair], [layer.task(), dense.task(pointwise, layer.context)]]
    executables = [linking.link({layer.node: tasks}, offsets, nbytes, runtime)[0] for tasks in ways]
    block = device.allocate_lasting(runtime, max(each.workspace_bytes for each in executables))
    runners = [Constants(runtime).load(each, block) for each in executables]
    fused, separate = timing.seconds(runners, runtime, _ROUNDS)
    return fused < _MARGIN * separate
