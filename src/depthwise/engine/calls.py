"""One call on any arrays: checks `out`, copies only what a kernel cannot read where it lies, and launches."""

import math
from dataclasses import dataclass, replace
from typing import Any

from depthwise import arrays, runtimes
from depthwise.arrays import Tensor, device, overlap
from depthwise.arrays.tensor import dense_strides
from depthwise.dtypes import DType
from depthwise.engine import copies, programs, selection, shapes
from depthwise.engine.replay import Replay
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.kernels import Sizes, TunableRecipe
from depthwise.problem.arguments import Layer, Shape
from depthwise.problem.layer import FULL_ALIGNMENT, Access, Problem, WeightOrder
from depthwise.runtimes import Device, DeviceRuntime, Runtime
from depthwise.runtimes.base import Address, Launch

# The axes of a (KH, KW, C, M) view, outermost first, for each order in memory.
WEIGHT_AXES: dict[WeightOrder, tuple[int, ...]] = {"taps": (0, 1, 2, 3), "channels": (2, 3, 0, 1)}
# Leaves room for the tiles that overhang an image.
_NARROW_OFFSETS = 2**30


@dataclass(frozen=True)
class Weights:
    """Weights and bias that a kernel can read. The tensors keep the memory alive."""

    w: Tensor
    bias: Tensor | None
    order: WeightOrder

    @property
    def addresses(self) -> tuple[Address, Address]:
        return self.w.address, (self.bias or self.w).address

    def for_recipe(self, recipe: TunableRecipe[Any]) -> "Weights":
        """The weights as a schedule wants them arranged."""
        return self


def choose_runtime(x: Tensor, asked: str | Device | None) -> Runtime:
    """Host arrays can visit any device; a device's arrays are computed where they are."""
    if asked is None:
        return x.runtime
    wanted, home = runtimes.get(asked), x.runtime.device
    if x.host is not None:
        return wanted
    if str(asked) not in (home.backend, str(home)):
        raise ArgumentError(f"device is {str(asked)!r}, but x is on {home}; move x with dw.to_device, or omit device")
    return x.runtime


def filter_view(layer: Layer, w: Tensor) -> Tensor:
    """The weights as (KH, KW, C, M)."""
    reading = layer.reading
    shape = (reading.height, reading.width, layer.problem.filters // reading.multiplier, reading.multiplier)
    return w.viewed(shape, reading.strides(w.strides))


def _pitch(image: Tensor, problem: Problem) -> int | None:
    """The elements from one pixel to the next (NCHW: 1) of a four-axis view, if kernels can walk it."""
    shape, size = image.shape, image.itemsize
    if not image.is_plain:
        return None
    if problem.layout == "NCHW":
        return 1 if image.has_strides((image.strides[0], *dense_strides(shape[1:], size))) else None
    pitch = image.strides[2] if shape[2] > 1 else image.strides[1] if shape[1] > 1 else shape[3] * size
    is_regular = pitch >= shape[3] * size and image.has_strides((image.strides[0], shape[2] * pitch, pitch, size))
    return pitch // size if is_regular else None


def _image_step(image: Tensor) -> int:
    return image.strides[0] // image.itemsize if image.shape[0] > 1 else math.prod(image.shape[1:])


def check_place(name: str, tensor: Tensor, runtime: Runtime) -> None:
    if tensor.host is None and tensor.runtime is not runtime:
        place = "another context of that device" if tensor.runtime.device == runtime.device else tensor.runtime.device
        raise ArgumentError(
            f"the call runs on {runtime.device}, but {name} is on {place}; move it there or to the host"
        )


def _check_out(layer: Layer, x: Tensor, y: Tensor, others: dict[str, Tensor]) -> None:
    if y.shape != layer.out_shape:
        raise ArgumentError(f"out has shape {y.shape}; the result's is {layer.out_shape}")
    if y.dtype != x.dtype:
        raise ArgumentTypeError(f"out has type {y.dtype}; it must have x's, {x.dtype}")
    if not y.writable:
        raise ArgumentError("out is read-only, immutable or requires a gradient; give a writable array, or omit out")
    if overlap.may_overlap_itself(y):
        raise ArgumentError(f"out has strides {y.strides}, so its elements overlap; give each its own memory")
    if overlap.overlaps(x, y) and not (layer.problem.is_elementwise and overlap.is_same_view(x, y)):
        raise ArgumentError(
            "out overlaps x; that works only as out=x with a 1×1 filter, multiplier 1, stride 1 and no padding. "
            "Give a separate array, or omit out"
        )
    for name, tensor in others.items():
        if overlap.overlaps(tensor, y):
            raise ArgumentError(f"out overlaps {name}; give a separate array, or omit out")


def _alignment(runtime: Runtime, tensors: list[Tensor], *steps: int) -> int:
    return math.gcd(FULL_ALIGNMENT, *(runtime.position(tensor.address)[1] for tensor in tensors), *steps)


def specialise(
    layer: Layer, runtime: Runtime, x: Tensor | None, y: Tensor | None, weights: Weights
) -> tuple[Problem, Sizes]:
    """The kernel's problem and arguments, for four-axis views; None stands for a new dense array."""
    problem = layer.problem
    pitches, steps = [], []
    for image, channels, size in ((x, problem.channels, layer.size), (y, problem.out_channels, layer.out_size)):
        pitch = _pitch(image, problem) if image and problem.layout == "NHWC" else None
        pitches.append(None if pitch == channels else pitch)
        steps.append(_image_step(image) if image else channels * math.prod(size))
    access = Access(pitches[0], pitches[1])
    if isinstance(runtime, DeviceRuntime):
        images = [image for image in (x, y) if image]
        rows, cols = (
            max(size, outputs, axis.reach(outputs)) + abs(axis.pad) + axis.span
            for axis, size, outputs in zip((problem.rows, problem.cols), layer.size, layer.out_size, strict=True)
        )
        depth = max(problem.filters, *(pitch or 0 for pitch in pitches))
        access = replace(
            access,
            alignment=_alignment(runtime, images, *(step * problem.itemsize for step in steps)),
            weight_alignment=_alignment(runtime, [weights.w, weights.bias or weights.w]),
            wide=rows * cols * depth >= _NARROW_OFFSETS,
        )
    sizes = Sizes(layer.batch, steps[0], steps[1], *layer.size, *layer.out_size)
    return replace(problem, weight_order=weights.order, access=access), sizes


def _with_weights(launch: Launch, w: Address, bias: Address) -> Launch:
    return lambda stream, x, _w, _bias, y: launch(stream, x, w, bias, y)


class Placement:
    """Where a call runs, and how arrays that its kernels cannot walk are brought there."""

    def __init__(self, layer: Layer, runtime: Runtime, x: Tensor) -> None:
        self.layer, self.runtime, self.x = layer, runtime, x
        self.stream = x.stream if x.runtime is runtime else runtime.default_stream
        self.has_copied = False

    def is_usable(self, image: Tensor) -> bool:
        return image.runtime is self.runtime and _pitch(image, self.layer.problem) is not None

    def temporary(self, shape: Shape, dtype: DType) -> Tensor:
        self.has_copied = True
        if self.x.host is None:  # from the caller's allocator, which may hold most of the device's memory
            return self.x.kind.empty(self.x, shape, dtype)
        return device.allocate(self.runtime, shape, dtype, self.stream)

    def dense_copy(self, tensor: Tensor) -> Tensor:
        if tensor.host is not None and isinstance(self.runtime, DeviceRuntime):
            self.has_copied = True
            return copies.upload(tensor, self.runtime, self.stream)
        dense = self.temporary(tensor.shape, tensor.dtype)
        copies.copy(tensor, dense, self.stream)
        return dense

    def readable(self, image: Tensor) -> Tensor:
        """A four-axis view that kernels can walk."""
        view = image.with_axes(self.layer.axes)
        return view if self.is_usable(view) else self.dense_copy(view)


class Call(Placement):
    def kernel(self, problem: Problem, sizes: Sizes) -> programs.Convolution:
        settled = selection.settle(selection.Request(problem, self.runtime, sizes, self.stream))
        return programs.convolution(settled, self.runtime, None)

    def run(self, out: Any, weights: Weights | tuple[Tensor, Tensor | None]) -> tuple[Any, Replay | None]:
        """The result, and how to repeat the call if it was one launch on the arrays as they lay."""
        layer, x = self.layer, self.x
        programs.check_type(layer.problem, self.runtime)
        raw = {} if isinstance(weights, Weights) else {"w": weights[0], "bias": weights[1]}
        others = {name: tensor for name, tensor in raw.items() if tensor}
        for name, tensor in others.items():
            check_place(name, tensor, self.runtime)
        if out is None:
            y = x.kind.empty(x, layer.out_shape, x.dtype)
        else:
            y = arrays.inspect(out, "out")
            check_place("out", y, self.runtime)
            _check_out(layer, x, y, others)

        replay = None
        if layer.batch:
            used = (x, *others.values(), y)
            for tensor in used:
                tensor.kind.acquire(tensor, self.stream)
            ready = weights if isinstance(weights, Weights) else self.readable_weights(*weights)
            replay = self.launch(y, ready, list(others.values()))
            for tensor in used:
                tensor.kind.release(tensor, self.stream, tensor is y)
        return (x.kind.deliver(y, x) if out is None else out), replay

    def launch(self, y: Tensor, weights: Weights, others: list[Tensor]) -> Replay | None:
        layer, runtime = self.layer, self.runtime
        readable, destination = self.readable(self.x), y.with_axes(layer.axes)
        writable = destination if self.is_usable(destination) else self.temporary(destination.shape, y.dtype)
        problem, sizes = specialise(layer, runtime, readable, writable, weights)
        kernel = self.kernel(problem, sizes)
        launch, arranged = kernel.bind(sizes), weights.for_recipe(kernel.recipe)
        if arranged is not weights:
            launch = _with_weights(launch, *arranged.addresses)
        job = None
        if kernel.recipe.problem.cols.size != problem.cols.size:
            launch = shapes.watched(launch, problem, runtime)
        elif not isinstance(runtime, DeviceRuntime) and (whole := kernel.job(sizes)):
            job = whole._replace(addresses=(0, *arranged.addresses, 0))
        launch(self.stream, readable.address, *weights.addresses, writable.address)
        if writable is not destination:
            copies.copy(writable, destination, self.stream)
        return None if self.has_copied else Replay.of(launch, job, layer, self.x, y, others)

    def readable_weights(self, w: Tensor, bias: Tensor | None) -> Weights:
        def is_readable(tensor: Tensor) -> bool:
            return tensor.runtime is self.runtime and tensor.is_plain and tensor.is_dense

        if bias and not is_readable(bias):
            bias = self.dense_copy(bias)
        view, preferred = filter_view(self.layer, w), self.layer.problem.weight_order
        for order in (preferred, *WEIGHT_AXES):
            if is_readable(ordered := view.with_axes(WEIGHT_AXES[order])):
                return Weights(ordered, bias, order)
        return Weights(self.dense_copy(view.with_axes(WEIGHT_AXES[preferred])), bias, preferred)
