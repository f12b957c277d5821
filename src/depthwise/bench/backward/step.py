"""A layer's part in a training step: its data, our calls, and the results that they must give."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

import depthwise as dw
from depthwise import arrays, reference, runtimes
from depthwise.activation import IDENTITY
from depthwise.bench.records import BOTH, FORWARD, INPUT_GRADIENT, PASSES, WEIGHT_GRADIENT
from depthwise.bench.workload import Workload, as_nhwc, by_channels, repeated
from depthwise.dtypes import HostArray
from depthwise.engine import calls, specialize
from depthwise.engine.dispatch import Dispatcher
from depthwise.engine.placement import Placement
from depthwise.problem import arguments, gradient_arguments
from depthwise.problem.arguments import Settings, Shape, Spec
from depthwise.problem.layer import Layout

# A function of x and the result's gradient, which returns its new arrays.
Pass: TypeAlias = Callable[[Any, Any], Sequence[Any]]
# On the host, in order: the probes' outputs; their input gradients, the weights' gradient and any bias's, from a call
# for each; and the same gradients from one call.
Results: TypeAlias = Sequence[HostArray]

_joint_calls = Dispatcher[calls.Entry]()


def _both_gradients(options: tuple[Any, ...], *given: Any) -> calls.Call:
    """Describe the call that `depthwise.torch` makes in a backward pass, for any library's arrays."""
    inputs = {name: arrays.inspect(each, name) for name, each in zip(("x", "grad_y", "w"), given, strict=True)}
    (x, grad, w), (*geometry, has_bias) = inputs.values(), options
    layer = gradient_arguments.weight_gradient(
        _parsed(*geometry), x.spec, grad.spec, w.spec, w.dtype if has_bias else None
    )
    results = {"grad_x": x.spec, "grad_w": w.spec, "grad_bias": Spec((layer.problem.filters,), w.dtype)}
    layer = replace(layer, problem=replace(layer.problem, computes="both_gradients"))
    return calls.Call(layer, x.runtime, inputs, dict(list(results.items())[: 2 + has_bias]))


def _parsed(rank: int, stride: Any, padding: Any, dilation: Any, layout: str) -> Settings:
    return arguments.parse_settings(rank, stride, padding, dilation, False, layout, "pytorch", None, None)


@dataclass(frozen=True, eq=False)
class Step:
    """A batch repeats its first probe, so the reference gets the whole batch's weight gradient from two images."""

    workload: Workload
    grads: HostArray  # of the probes' outputs: (1 or 2, OH, OW, C·M)

    @classmethod
    def of(cls, workload: Workload) -> "Step":
        """An activation's gradient is no part of the convolution's, so the layer loses it."""
        layer = replace(workload.layer, activation=IDENTITY)
        shape = (len(workload.probes), *layer.output_size, layer.out_channels)
        # The scale keeps the batch's sums within float16.
        grads = np.random.default_rng(1).standard_normal(shape, np.float32) / math.sqrt(math.prod(layer.output_size))
        return cls(replace(workload, layer=layer), grads.astype(workload.probes.dtype))

    def as_column(self) -> "Step":
        return Step(self.workload.as_column(), self.grads.swapaxes(1, 2).copy())

    def probes(self) -> list[HostArray]:
        """The probes and their gradients, in the layout and with at least four axes."""
        channels = -1 if self.workload.settings.layout == "NHWC" else 1
        return [np.moveaxis(each, -1, channels).copy() for each in (self.workload.probes, self.grads)]

    def batches(self) -> list[HostArray]:
        """A new x and gradient, with at least four axes."""
        return [repeated(each, self.workload.settings) for each in self.probes()]

    def own_view(self, images: Any) -> Any:
        """Our functions take a 1-D layer without the row axis."""
        row_axis = 1 if self.workload.settings.layout == "NHWC" else 2
        return images.squeeze(row_axis) if self.workload.layer.is_1d else images

    def own_passes(self, place: Callable[[HostArray], Any]) -> dict[str, Pass]:
        """Weights change at every step, so there is no plan: the functions read them in PyTorch's form."""
        workload = self.workload
        options, x_shape, w_shape = workload.options, workload.own_shape(), self._weight_shape
        options["weight_layout"] = "pytorch"
        w = place(workload.channels_first_weights.reshape(w_shape))
        bias = None if workload.bias is None else place(workload.bias)
        convolve, to_input, to_weights = (
            (dw.conv1d, dw.conv1d_input_gradient, dw.conv1d_weight_gradient),
            (dw.conv2d, dw.conv2d_input_gradient, dw.conv2d_weight_gradient),
            (dw.conv3d, dw.conv3d_input_gradient, dw.conv3d_weight_gradient),
        )[workload.layer.rank - 1]
        joint = (*self._geometry, bias is not None)
        return {
            FORWARD: lambda x, grad: (convolve(x, w, bias, **options),),
            INPUT_GRADIENT: lambda x, grad: (to_input(grad, w, x_shape, **options),),
            WEIGHT_GRADIENT: (lambda x, grad: (to_weights(x, grad, w_shape, **options),))
            if bias is None
            else lambda x, grad: to_weights(x, grad, w_shape, bias=True, **options),
            BOTH: lambda x, grad: calls.run(_joint_calls, _both_gradients, joint, x, grad, w, None),
        }

    def compile(self) -> str:
        """Compile the kernels that our passes use on dense arrays, and name their schedules."""
        workload, device = self.workload, self.workload.settings.device
        settings, dtype, runtime = _parsed(*self._geometry), workload.settings.dtype, runtimes.get(device)
        w = arrays.inspect(dw.to_device(workload.channels_first_weights.reshape(self._weight_shape), device), "w")
        x = Spec(workload.own_shape(), dtype)
        bias = None if workload.bias is None else Spec(workload.bias.shape, dtype)
        forward = arguments.describe(settings, x, w.spec, bias)
        grad = Spec(forward.out_shape, dtype)
        to_weights = gradient_arguments.weight_gradient(settings, x, grad, w.spec, dtype if bias else None)
        both = replace(to_weights, problem=replace(to_weights.problem, computes="both_gradients"))
        layers = (forward, gradient_arguments.input_gradient(settings, grad, w.spec, x.shape), to_weights, both)
        names = []
        for name, layer in zip((*PASSES, BOTH), layers, strict=True):
            problem = Placement(layer, runtime, {"grad_w" if name == WEIGHT_GRADIENT else "w": w}).request(None).problem
            names.append(f"{name}: {specialize.loaded_choice(problem, runtime, None).schedule}")
        return "; ".join(names)

    def results(self, outputs: Mapping[str, Sequence[Any]], fetch: Callable[[Any], HostArray]) -> Results:
        """The parts of the passes' outputs that are checked."""
        places = self.workload.probe_places
        y, apart, together = (
            np.stack([fetch(outputs[name][0][place]) for place in places]) for name in (FORWARD, INPUT_GRADIENT, BOTH)
        )
        return [y, apart, *map(fetch, outputs[WEIGHT_GRADIENT]), together, *map(fetch, outputs[BOTH][1:])]

    def error_ratio(self, results: Results) -> float:
        """Score our results: right ones score at most 1."""
        layer, settings = self.workload.layer, self.workload.settings
        products = settings.batch * math.prod(layer.output_size)
        terms = (layer.taps * layer.multiplier, products, products)
        ratios = (
            reference.error_ratio(got, self._expected[which], settings.dtype, terms[which])
            for which, got in self._arranged(results, settings.layout)
        )
        return max(self.workload.error_ratio(results[0]), *ratios)

    def roughly_matches(self, results: Results, layout: Layout) -> bool:
        """Whether a peer computed this step. Peers may sum in 16 bits or TF32, or round twice."""
        share = 0.05 if self.grads.itemsize == 2 else 0.002
        return self.workload.roughly_matches(results[0], layout) and all(
            got.shape == expected.shape and np.allclose(got, expected, rtol=0, atol=share * np.abs(expected).max())
            for got, expected in ((got, self._expected[which]) for which, got in self._arranged(results, layout))
        )

    @property
    def _geometry(self) -> tuple[Any, ...]:
        options = self.workload.options
        return self.workload.layer.rank, *(options[name] for name in ("stride", "padding", "dilation", "layout"))

    @property
    def _weight_shape(self) -> Shape:
        layer = self.workload.layer
        return (layer.out_channels, 1, *layer.filter[layer.is_1d :])

    def _arranged(self, results: Results, layout: Layout) -> Iterator[tuple[int, HostArray]]:
        """Yield each gradient with its place among the expected ones, and with the reference's axes."""
        middle = len(results) // 2 + 1
        for grad_x, grad_w, *grad_bias in (results[1:middle], results[middle:]):
            by_taps = np.moveaxis(grad_w.reshape(-1, *self.workload.layer.filter), 0, -1)
            yield from enumerate([as_nhwc(grad_x, layout), by_taps, *grad_bias])

    @cached_property
    def _expected(self) -> list[HostArray]:
        workload, layer = self.workload, self.workload.layer
        counted = self.grads.astype(np.float64)
        counted[0] *= max(1, workload.settings.batch - 1)

        def to_input(inputs: slice, outputs: slice) -> HostArray:
            grads, w = self.grads[..., outputs], workload.weights[..., outputs]
            return reference.input_gradient(grads, w, layer.size, layer.multiplier, **layer.geometry)

        def to_weights(inputs: slice, outputs: slice) -> HostArray:
            x = workload.probes[..., inputs]
            return reference.weight_gradient(x, counted[..., outputs], layer.filter, **layer.geometry)[0]

        return [
            by_channels(layer, to_input),
            by_channels(layer, to_weights),
            counted.reshape(-1, layer.out_channels).sum(0),
        ]
