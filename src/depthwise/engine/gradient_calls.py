"""One weight gradient on any arrays: copies only what the kernels cannot walk where it lies, and launches."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from depthwise import dtypes
from depthwise.arrays import QuickKind, Tensor
from depthwise.engine import copies, programs, selection, shapes
from depthwise.engine.calls import WEIGHT_AXES, Placement, Weights, check_place, filter_view, specialise
from depthwise.engine.replay import quick_kind
from depthwise.problem.arguments import Shape
from depthwise.runtimes.base import Launch


class GradientLaunch(NamedTuple):
    """Repeats a call on arrays with the same shapes, strides, types and alignments."""

    launch: Launch  # of (stream, x, y's gradient, scratch, w's gradient, the bias's)
    scratch: int  # elements of the accumulator's type; with 0, the address is not used


@dataclass(frozen=True, slots=True)
class GradientReplay:
    """The short path: allocates the results and launches, for arrays that differ only in address."""

    launch: Launch
    kind: QuickKind
    weight_shape: Shape
    biases: int
    scratch: int
    # Empty arrays with the place and type of the results, and of the scratch.
    like_results: Any
    like_scratch: Any

    @staticmethod
    def of(done: GradientLaunch, x: Tensor, grad_y: Tensor, grad_w: Tensor, biases: int) -> "GradientReplay | None":
        kind = quick_kind(x, grad_y)
        if kind is None or not x.size:
            return None
        likes = (kind.empty(x, (0,), dtype).array for dtype in (grad_w.dtype, dtypes.accumulator(x.dtype)))
        return GradientReplay(done.launch, kind, grad_w.shape, biases, done.scratch, *likes)

    def run(self, x: Any, x_at: int, grad_at: int) -> Any:
        empty = self.kind.quick_empty
        grad_w, w_at = empty(self.like_results, self.weight_shape)
        grad_bias, bias_at = empty(self.like_results, (self.biases,)) if self.biases else (None, w_at)
        # The name keeps the scratch alive until the launch is in its stream.
        _scratch, scratch_at = empty(self.like_scratch, (self.scratch,)) if self.scratch else (None, w_at)
        self.launch(self.kind.current_stream(x), x_at, grad_at, scratch_at, w_at, bias_at)
        return (grad_w, grad_bias) if self.biases else grad_w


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
        settled = selection.settle(selection.Request(problem, runtime, sizes, self.stream))
        launch, count = programs.weight_gradient(settled, runtime, None).bind(sizes)
        if settled != problem:
            launch = shapes.watched(launch, problem, runtime)
        is_repeatable = not self.has_copied
        scratch = self.temporary((count,), dtypes.accumulator(problem.dtype)) if count else weights.w
        launch(self.stream, *((each or scratch).address for each in (x, y, scratch)), *weights.addresses)
        for source, destination in zip(written, wanted, strict=True):
            if source is not destination:
                copies.copy(source, destination, self.stream)

        for tensor in (*inputs, *results):
            tensor.kind.release(tensor, self.stream, was_written=False)
        return GradientLaunch(launch, count) if is_repeatable else None
