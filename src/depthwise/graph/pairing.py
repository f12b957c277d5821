"""Decides whether a depthwise layer and the pointwise one after it are faster as one kernel.

It goes by sizes alone. Timing would compile both ways, and could not be done for another machine.
"""

from depthwise.graph.form import Node
from depthwise.graph.lowering.depthwise import DepthwiseLayer
from depthwise.graph.lowering.tasks import Task
from depthwise.kernels.network.cpu_pair import CpuPair
from depthwise.runtimes.cpu.runtime import CpuRuntime

# A smaller tensor stays in the L2 cache by itself.
_SMALLEST_BETWEEN = 128 * 1024
# A tensor this large leaves every cache, which costs more than idle threads do.
_CERTAIN_BETWEEN = 32 << 20
# A pair's items of work are few and large. It gains a few percent, so no thread may get more than that over its share.
_MOST_IMBALANCE = 1.04


def faster_pair(layer: DepthwiseLayer, pointwise: Node) -> Task | None:
    between = layer.node.output.nbytes
    pair = layer.paired(pointwise) if between >= _SMALLEST_BETWEEN else None
    if pair is None or between >= _CERTAIN_BETWEEN:
        return pair
    assert isinstance(pair.recipe, CpuPair) and isinstance(layer.runtime, CpuRuntime)
    rows, threads = layer.sizes.batch * layer.sizes.out_height, layer.runtime.expected_threads
    return pair if _busiest(rows, pair.recipe.rows, threads) <= _MOST_IMBALANCE * rows / threads else None


def _busiest(rows: int, item_rows: int, threads: int) -> int:
    """Return the most rows that a thread computes, when they are handed out in items of so many."""
    rounds, left_over = divmod(rows, item_rows * threads)
    return rounds * item_rows + min(left_over, item_rows)
