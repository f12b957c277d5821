"""One weight gradient on any arrays: copies only what the kernels cannot walk where it lies, and launches."""

from typing import NamedTuple

from depthwise import dtypes
from depthwise.arrays import Tensor
from depthwise.execution import copies, programs
from depthwise.execution.calls import WEIGHT_AXES, Placement, Weights, check_place, filter_view, specialise
from depthwise.runtimes.base import Launch


class GradientLaunch(NamedTuple):
    """Repeats a call on arrays with the same shapes, strides, types and alignments."""

    launch: Launch  # of (stream, x, y's gradient, scratch, w's gradient, the bias's)
    scratch: int  # elements of the accumulator's type; with 0, the address is not used


class GradientCall(Placement):
    def run(self, grad_y: Tensor, grad_w: Tensor, grad_bias: Tensor | None) -> GradientLaunch | None:
        """Fill two new arrays that live where x does. The launch is returned if nothing had to be copied."""
        layer, runtime = self.layer, self.runtime
        programs.check_type(layer.problem, runtime)
        check_place("grad", grad_y, runtime)
        inputs, results = (self.x, grad_y), [grad_w, grad_bias] if grad_bias else [grad_w]
        for tensor in (*inputs, *results):
            tensor.kind.acquire(tensor, self.stream)

        view = filter_view(layer, grad_w)
        views = {order: view.with_axes(axes) for order, axes in WEIGHT_AXES.items()}
        preferred = layer.problem.weight_order
        order = next((order for order in (preferred, *views) if views[order].is_dense), preferred)
        wanted = [views[order], *results[1:]]
        written = [
            each if each.runtime is runtime and each.is_dense else self.temporary(each.shape, each.dtype)
            for each in wanted
        ]
        weights = Weights(written[0], written[1] if grad_bias else None, order)
        # An empty batch is never read, and its address may be null.
        x, y = (self.readable(each) if layer.batch else None for each in inputs)
        problem, sizes = specialise(layer, runtime, x, y, weights)
        launch, count = programs.weight_gradient(problem, runtime, self.schedule).bind(sizes)
        is_repeatable = not self.has_copied
        scratch = self.temporary((count,), dtypes.accumulator(problem.dtype)) if count else weights.w
        launch(self.stream, *((each or scratch).address for each in (x, y, scratch)), *weights.addresses)
        for source, destination in zip(written, wanted, strict=True):
            if source is not destination:
                copies.copy(source, destination, self.stream)

        for tensor in (*inputs, *results):
            tensor.kind.release(tensor, self.stream, was_written=False)
        return GradientLaunch(launch, count) if is_repeatable else None
