"""The arrays that plans and models own: weights in the layout that a kernel wants, and their copies on a device."""

from collections.abc import Mapping
from typing import Any

from depthwise import arrays, dtypes
from depthwise.arrays import Tensor, host
from depthwise.arrays.device import tensor_in
from depthwise.dtypes import HostArray
from depthwise.executable import Executable
from depthwise.kernels import TunableRecipe
from depthwise.problem.folding import Folded
from depthwise.runtimes import DeviceRuntime, Runtime
from depthwise.runtimes.base import Runner


def own_copy(values: HostArray) -> HostArray:
    """Return a dense copy that is aligned for any kernel."""
    copy = host.aligned_empty(values.shape, values.dtype.newbyteorder("="))[0]
    copy[...] = values
    return copy


class Weights:
    """A layer's own copy of its weights and bias, by the names of its operands."""

    def __init__(self, values: Mapping[str, HostArray], folded: Folded | None = None) -> None:
        self.folded, self._values = folded, {name: own_copy(each) for name, each in values.items()}
        self._arranged: dict[TunableRecipe[Any], dict[str, HostArray]] = {}

    @staticmethod
    def quantized(folded: Folded) -> "Weights":
        problem = folded.problem
        w = folded.weights if problem.weight_order == "taps" else folded.weights.transpose(2, 0, 1)
        return Weights({"w": w.astype(dtypes.NUMPY[problem.weight_dtype]), "bias": folded.table()}, folded)

    def arranged(self, recipe: TunableRecipe[Any]) -> Mapping[str, HostArray]:
        """Return the arrays as a recipe reads them. Each call with that recipe returns the same objects."""
        if self.folded and recipe not in self._arranged and (own := recipe.arrange(self.folded)):
            self._arranged.setdefault(recipe, {"w": own_copy(own[0]), "bias": own_copy(own[1])})
        return self._arranged.get(recipe, self._values)


class Constants:
    """Keeps one copy of each constant array on a device, for all the executables that use it."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self._placed = runtime, dict[int, tuple[HostArray, Tensor]]()

    def place(self, data: HostArray) -> Tensor:
        """Return an array as the device holds it. The CPU reads the array itself, which must be dense."""
        if id(data) not in self._placed:
            tensor = arrays.inspect(data, "a constant")
            if isinstance(self.runtime, DeviceRuntime):
                tensor = tensor_in(self.runtime.upload_shared(data), self.runtime, tensor.shape, tensor.dtype, None)
            self._placed.setdefault(id(data), (data, tensor))
        return self._placed[id(data)][1]

    def load(self, executable: Executable, workspace: Tensor | None = None) -> Runner:
        """Return a runner with the addresses of the constants fixed, and that of the workspace if it is given."""
        fixed = {
            index: self.place(buffer.data) if buffer.data is not None else workspace
            for index, buffer in enumerate(executable.buffers)
            if buffer.role in ("constant", "workspace")
        }
        return self.runtime.prepare(executable, {index: each.address for index, each in fixed.items() if each}, fixed)
