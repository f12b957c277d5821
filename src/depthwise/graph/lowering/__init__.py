"""Turns each node into kernels and their arrays. Depthwise layers have a class of their own, in `depthwise`."""

from collections.abc import Callable, Iterator

from depthwise.graph.form import Node
from depthwise.graph.lowering import dense, elementwise, moves, reductions, resizing
from depthwise.graph.lowering.tasks import Context, Task
from depthwise.graph.operators import ARITHMETIC, FUNCTIONS, MOVES, REDUCTIONS

LOWERINGS: dict[str, Callable[[Node, Context], Iterator[Task]]] = {
    **dict.fromkeys(("conv2d", "fully_connected"), dense.lower),
    **dict.fromkeys((*ARITHMETIC, "activation", *FUNCTIONS, "quantize", "dequantize", "cast"), elementwise.lower),
    **dict.fromkeys(MOVES, moves.lower),
    **dict.fromkeys((*REDUCTIONS, "arg_max", "softmax"), reductions.lower_lines),
    **dict.fromkeys(("max_pool", "average_pool"), reductions.lower_pool),
    "gather": moves.lower_gather,
    "matmul": elementwise.lower_matmul,
    "resize": resizing.lower,
}
