"""A layer's weights, bias and scales, in the forms that its kernel's preparation takes."""

from typing import NamedTuple

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.graph.form import Node
from depthwise.quant import Quant, Rounding


class Parameters(NamedTuple):
    weights: HostArray  # (KH, KW, C / groups, filters)
    bias: HostArray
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
    step, bias = x.scale * np.array(scales), np.zeros(1)
    if given:
        source = given.stored or given
        own = source.quantization
        # TFLite takes an int32 bias as it is, whatever its scale says.
        is_ready = source.dtype == "int32" and (
            rounding == "tflite" or not own or (np.allclose(own.scales, step, 1e-5, 0) and not any(own.zero_points))
        )
        with np.errstate(over="ignore", invalid="ignore"):
            bias = source.array.ravel() if is_ready else np.nan_to_num(np.rint(given.real().ravel() / step))
    return Parameters(
        w.array.reshape(shape), np.broadcast_to(bias.clip(-(2**31), 2**31 - 1), filters).astype(np.int32), quant
    )
