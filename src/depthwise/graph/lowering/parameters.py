"""A layer's weights, bias and scales, in the forms that its kernel's preparation takes."""

from typing import NamedTuple

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.graph.form import Node
from depthwise.graph.values import Value
from depthwise.quant import Quant, Rounding


class Parameters(NamedTuple):
    weights: HostArray  # (KH, KW, C / groups, filters)
    bias: HostArray  # in 8 bits, at the scale of the sums
    quant: Quant | None


def parameters(node: Node, rounding: Rounding) -> Parameters:
    x, w, y = node.inputs[0].quantization, node.inputs[1], node.output.quantization
    shape, filters = (1,) * (4 - w.rank) + w.shape, w.shape[-1]
    given = node.inputs[2] if len(node.inputs) > 2 else None
    if not (x and w.quantization and y):
        bias = given.real().ravel() if given else np.zeros(1, np.float32)
        return Parameters(w.real().reshape(shape), np.broadcast_to(bias, filters), None)
    scales = w.quantization.scales
    quant = Quant((x.scale, x.zero_point), (scales, w.quantization.zero_points), (y.scale, y.zero_point), rounding)
    bias = _in_steps(given, x.scale * np.array(scales)) if given else np.zeros(1)
    return Parameters(w.array.reshape(shape), np.broadcast_to(bias, filters), quant)


def _in_steps(bias: Value, steps: HostArray) -> HostArray:
    """A bias as a multiple of the sums' scale, which an int32 one has unless it says otherwise."""
    source = bias.stored or bias
    own = source.quantization
    if source.dtype == "int32" and (not own or np.allclose(own.scales, steps, 1e-5, 0)):
        return source.array.ravel() - np.array(own.zero_points if own else 0, np.int64)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.nan_to_num(bias.real().ravel() / steps))
