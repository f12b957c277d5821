"""A plan's own copy of its weights, in the memory of one device."""

from dataclasses import dataclass, field
from typing import Any

from depthwise import arrays, dtypes
from depthwise.arrays import Tensor
from depthwise.arrays.device import tensor_in
from depthwise.dtypes import HostArray
from depthwise.engine import copies
from depthwise.engine.calls import Weights
from depthwise.kernels import TunableRecipe
from depthwise.problem.folding import Folded
from depthwise.runtimes import DeviceRuntime, Runtime


def placed(values: HostArray | None, runtime: Runtime) -> Tensor:
    dense = copies.to_host(arrays.inspect(values, "w"))
    if isinstance(runtime, DeviceRuntime):
        return tensor_in(runtime.upload_shared(dense.array), runtime, dense.shape, dense.dtype, None)
    return dense


@dataclass(frozen=True)
class _Quantized(Weights):
    folded: Folded
    arranged: dict[TunableRecipe[Any], Weights] = field(default_factory=dict)

    def for_recipe(self, recipe: TunableRecipe[Any]) -> Weights:
        if recipe not in self.arranged:
            own = recipe.arrange(self.folded)
            if own is None:
                return self
            w, table = (placed(values, self.w.runtime) for values in own)
            self.arranged.setdefault(recipe, Weights(w, table, self.order))
        return self.arranged[recipe]


def place(host: Weights | Folded, runtime: Runtime) -> Weights:
    if isinstance(host, Weights):
        return Weights(placed(host.w.host, runtime), placed(host.bias.host, runtime) if host.bias else None, host.order)
    problem = host.problem
    weights = host.weights if problem.weight_order == "taps" else host.weights.transpose(2, 0, 1)
    w = placed(weights.astype(dtypes.NUMPY[problem.weight_dtype]), runtime)
    return _Quantized(w, placed(host.table(), runtime), problem.weight_order, host)
