"""Turns an 8-bit layer's activation into bounds on its scaled sums and, unless it is a clamp, a table of results."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from depthwise import dtypes, reference
from depthwise.activation import Activation
from depthwise.dtypes import DType, HostArray
from depthwise.errors import ArgumentError
from depthwise.problem.fused import lone_activation
from depthwise.problem.layer import Problem
from depthwise.quant import Quant, quantized

CLAMPS = ("identity", "relu", "relu6", "bounded_relu", "clamp")
# A table has entries for at most this many steps either side of the zero point.
REACH = 2**14


class Lookup(NamedTuple):
    # Scaled sums are clamped to these bounds, which include the zero point.
    lower: int
    upper: int
    results: HostArray  # one for each value within the bounds, or none for a clamp
    # Whether results go on changing beyond `REACH`.
    is_cut: bool = False


def of(problem: Problem, quant: Quant) -> Lookup:
    activation = lone_activation(problem.epilogue)
    assert activation and not problem.prologue
    if quant.output[0] is None and (activation.name not in ("identity", "relu") or quant.pre_activation):
        raise ArgumentError(f"activation is {activation!r}, which needs quant's output scale; give it, or bounds")
    return _lookup(activation, problem.dtype, quant.pre_activation, quant.output, quant.bounds)


@lru_cache(maxsize=64)
def _lookup(
    activation: Activation,
    dtype: DType,
    pre_activation: tuple[float | None, int] | None,
    output: tuple[float | None, int],
    bounds: tuple[int, int] | None,
) -> Lookup:
    (least, greatest), (scale, zero) = dtypes.limits(dtype), pre_activation or output

    def results(steps: HostArray) -> HostArray:
        activated = reference.activate(steps * (scale or 1), activation)
        return (
            quantized(activated, output[0] or 1, output[1], dtype).astype(np.int64).clip(*bounds or (least, greatest))
        )

    if pre_activation:
        return Lookup(least, greatest, results(np.arange(least, greatest + 1) - zero))
    if activation.name in CLAMPS:
        ends = results(np.array([-np.inf, np.inf]))
        return Lookup(int(ends[0]), int(ends[1]), ends[:0])
    # The sums have the output's scale, but a sigmoid's inputs, for one, range far beyond its results.
    values = np.arange(-REACH, REACH + 1) + zero
    table, beyond = results(values - zero), REACH * 2.0 ** np.arange(0, 64, 0.25)
    changes = values[1:][table[1:] != table[:-1]]
    lower, upper = int(changes.min(initial=least + 1)) - 1, int(changes.max(initial=greatest))
    is_cut = bool((results(-beyond) != table[0]).any() or (results(beyond) != table[-1]).any())
    return Lookup(lower, upper, table[(lower <= values) & (values <= upper)], is_cut)
