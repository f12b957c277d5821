"""Works out how a call's arrays lie in memory, copies only those that kernels cannot read, and launches."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from depthwise import arrays, dtypes, runtimes
from depthwise.arrays import Tensor, device
from depthwise.arrays.tensor import dense_strides
from depthwise.dtypes import DType
from depthwise.engine import copies
from depthwise.engine.runners import Runners
from depthwise.engine.specialize import Request
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.kernels import Sizes
from depthwise.problem.arguments import Layer, Shape
from depthwise.problem.layer import FULL_ALIGNMENT, Access, WeightOrder
from depthwise.problem.operands import Extent
from depthwise.runtimes import Device, DeviceRuntime, Runtime
from depthwise.runtimes.base import Runner, Stream
from depthwise.target import GpuTarget

_WEIGHT_ORDERS: tuple[WeightOrder, ...] = ("taps", "channels")
# This leaves room for the tiles that overhang an image.
_NARROW_OFFSETS = 2**30
_LONE_IMAGES, _LONE_OUTPUTS_PER_UNIT = 3, 32768


def choose_runtime(x: Tensor, asked: str | Device | None, name: str = "x") -> Runtime:
    """Return where a call runs. Host arrays can visit any device, and a device's arrays are computed where they are."""
    if asked is None:
        return x.runtime
    wanted, home = runtimes.get(asked), x.runtime.device
    if x.host is not None:
        return wanted
    if str(asked) not in (home.backend, str(home)):
        raise ArgumentError(
            f"device is {str(asked)!r}, but {name} is on {home}; move {name} with dw.to_device, or omit device"
        )
    return x.runtime


def check_place(name: str, tensor: Tensor, runtime: Runtime) -> None:
    if tensor.host is None and tensor.runtime is not runtime:
        place = "another context of that device" if tensor.runtime.device == runtime.device else tensor.runtime.device
        raise ArgumentError(
            f"the call runs on {runtime.device}, but {name} is on {place}; move it there or to the host"
        )


def filter_view(layer: Layer, w: Tensor, order: WeightOrder) -> Tensor:
    """Return the weights with axes for the taps, the channels and the multiplier, in the given order in memory."""
    reading = layer.reading
    shape = (*reading.taps, layer.problem.filters // reading.multiplier, reading.multiplier)
    view = w.viewed(shape, reading.strides(w.strides))
    return view if order == "taps" else view.with_axes(range(-2, len(reading.taps)))


class Placement:
    """A layer on a device, with some of its operands. Any that is not given stands for a new dense array."""

    def __init__(self, layer: Layer, runtime: Runtime, tensors: Mapping[str, Tensor]) -> None:
        problem, x = layer.problem, layer.names.x
        if problem.dtype not in runtime.device.dtypes:
            has = ", ".join(runtime.device.dtypes)
            raise ArgumentTypeError(f"{x} has type {problem.dtype}, which {runtime.device} lacks; it has {has}")
        if problem.sums_halves and (fault := runtime.half_arithmetic_fault()):
            raise ArgumentError(f"accumulate is float16, which {runtime.device} cannot do: {fault}; omit it")
        self.layer, self.runtime, self.tensors = layer, runtime, tensors
        self.operands = {operand.name: operand for operand in problem.operands}
        self.order = problem.weight_order
        self._orders: tuple[WeightOrder, ...] = (self.order, *_WEIGHT_ORDERS)
        # The weights and their gradient lie in one order. The gradient decides it, as only inputs are cheap to copy.
        views = {name: self._view(name, tensors[name]) for name in sorted(tensors, key=lambda name: name != "grad_w")}
        self.views = {name: views[name] for name in tensors}
        # The operands that need a dense copy on the device.
        self.copied = {name for name in tensors if not self._is_readable(name, self.views[name])}
        for extent in ("input", "output"):  # the images of one extent share their strides
            if len({self._steps(name) for name, each in self.operands.items() if each.extent == extent}) > 1:
                self.copied |= {name for name in self._names(extent) if not self.views[name].is_dense}

    def _names(self, extent: Extent) -> list[str]:
        return [name for name in self.tensors if self.operands[name].extent == extent]

    def _view(self, name: str, tensor: Tensor) -> Tensor:
        operand = self.operands[name]
        if operand.extent != "weights":
            return tensor.with_axes(self.layer.axes) if operand.is_image else tensor
        for order in self._orders:
            view = filter_view(self.layer, tensor, order)
            if view.is_dense if operand.is_written else self._is_readable(name, view):
                self.order = order
                break
        self._orders = (self.order,)
        return filter_view(self.layer, tensor, self.order)

    def _is_readable(self, name: str, view: Tensor) -> bool:
        if view.runtime is not self.runtime or not view.is_plain:
            return False
        return self._pitch(view) is not None if self.operands[name].is_image else view.is_dense

    def _pitch(self, image: Tensor) -> int | None:
        """Return the elements from one pixel to the next, or None if kernels cannot read the images."""
        shape, strides, size = image.shape, image.strides, image.itemsize
        if self.layer.problem.layout == "NCHW":
            return 1 if image.has_strides((strides[0], *dense_strides(shape[1:], size))) else None
        pitch = next((strides[axis] for axis in range(len(shape) - 2, 0, -1) if shape[axis] > 1), shape[-1] * size)
        regular = (strides[0], *dense_strides(shape[1:-1], pitch), size)
        is_regular = pitch >= shape[-1] * size and image.has_strides(regular)
        return pitch // size if is_regular else None

    def _steps(self, name: str) -> tuple[int | None, int]:
        """Return an image operand's pitch, if it is a slice of NHWC channels, and the elements between its images."""
        layer, problem = self.layer, self.layer.problem
        is_input = self.operands[name].extent == "input"
        channels, size = (problem.channels, layer.size) if is_input else (problem.out_channels, layer.out_size)
        step, view = channels * math.prod(size), self.views.get(name)
        if view is None or name in self.copied:
            return None, step
        pitch = self._pitch(view) if problem.layout == "NHWC" else None
        return None if pitch == channels else pitch, view.strides[0] // view.itemsize if layer.batch > 1 else step

    def _alignment(self, of_images: bool, *steps: int) -> int:
        names = (name for name in self.views.keys() - self.copied if self.operands[name].is_image == of_images)
        return math.gcd(FULL_ALIGNMENT, *(self.runtime.position(self.views[name].address)[1] for name in names), *steps)

    def request(self, stream: Stream, is_fixed: bool = False) -> Request:
        """Return the problem with the arrays' strides and alignments, and the sizes that its kernels take."""
        layer, problem = self.layer, self.layer.problem
        y = next(name for name, operand in self.operands.items() if operand.extent == "output")
        (x_pitch, x_image), (y_pitch, y_image) = self._steps("x"), self._steps(y)
        access = Access(x_pitch, y_pitch)
        if isinstance(self.runtime, DeviceRuntime):
            pixels = math.prod(
                max(size, outputs, axis.reach(outputs)) + abs(axis.pad) + axis.span
                for axis, size, outputs in zip(layer.walks, layer.size, layer.out_size, strict=True)
            )
            access = replace(
                access,
                alignment=self._alignment(True, x_image * problem.itemsize, y_image * problem.itemsize),
                weight_alignment=self._alignment(False),
                wide=pixels * max(problem.filters, x_pitch or 0, y_pitch or 0) >= _NARROW_OFFSETS,
            )
        sizes = Sizes.of(layer, x_image, y_image)
        placed = replace(problem, weight_order=self.order, access=access, is_lone=self._is_lone(sizes))
        return Request(placed, self.runtime, sizes, stream, is_fixed=is_fixed)

    def _is_lone(self, sizes: Sizes) -> bool:
        """Say whether a call has so little work that a GPU needs smaller tiles to keep busy."""
        problem, target = self.layer.problem, self.runtime.target
        if not (isinstance(target, GpuTarget) and self.runtime.device.is_gpu):
            return False
        outputs = sizes.batch * sizes.out_pixels * problem.out_channels
        most = min(_LONE_IMAGES * problem.outputs_per_image, _LONE_OUTPUTS_PER_UNIT * target.units)
        is_forward = problem.task == "output" and not problem.is_flipped
        return is_forward and not problem.is_volume and sizes.batch <= _LONE_IMAGES and outputs <= most

    def run(self, runners: Runners) -> Runner | None:
        """Compute the operands that are written. Return the runner if it took every array as it was."""
        x, runtime = self.tensors["x"], self.runtime
        if not self.layer.batch and self.layer.problem.task == "output":
            return None
        if (count := self._images_per_upload()) < self.layer.batch:
            self._run_in_batches(count, runners)
            return None
        stream = x.stream if x.runtime is runtime else runtime.default_stream

        def temporary(shape: Shape, dtype: DType) -> Tensor:
            # The caller's allocator may hold most of the device's memory.
            return (
                x.kind.temporary(x, shape, dtype) if x.host is None else device.allocate(runtime, shape, dtype, stream)
            )

        for tensor in self.tensors.values():
            tensor.kind.acquire(tensor, stream)
        runner, given = runners.find(self.request(stream), tuple(self.views)), dict(self.views)
        for name in self.copied:
            view, is_read = self.views[name], not self.operands[name].is_written
            if is_read and view.host is not None and isinstance(runtime, DeviceRuntime):
                given[name] = copies.upload(view, runtime, stream)
                continue
            given[name] = temporary(view.shape, view.dtype)
            if is_read:
                copies.copy(view, given[name], stream)
        workspace = [temporary((runner.workspace_bytes,), "uint8")] if runner.workspace_bytes else []
        runner.run(stream, *(tensor.address for tensor in (*given.values(), *workspace)))
        for name in self.copied:
            if self.operands[name].is_written:
                copies.copy(given[name], self.views[name], stream)
        for name, tensor in self.tensors.items():
            tensor.kind.release(tensor, stream, self.operands[name].is_written)
        return None if self.copied else runner

    def _images_per_upload(self) -> float:
        """Return how many images fit in the device's largest allocation, where the batch comes from the host."""
        runtime, images = self.runtime, [self.views[name] for name in self.copied if self.operands[name].is_image]
        if not (images and isinstance(runtime, DeviceRuntime)) or runtime.largest_allocation == math.inf:
            return math.inf
        if self.layer.problem.is_compound:  # its sums are not all additive
            return math.inf
        if any(tensor.host is None for name, tensor in self.tensors.items() if self.operands[name].is_written):
            return math.inf
        return max(1, runtime.largest_allocation // max(math.prod(each.shape[1:]) * each.itemsize for each in images))

    def _run_in_batches(self, count: float, runners: Runners) -> None:
        """Run a few images at a time. Their weight gradients are added up before they are rounded."""
        layer, problem, summed = self.layer, self.layer.problem, dtypes.accumulator(self.layer.problem.dtype)
        totals = {
            name: np.zeros(tensor.shape, summed)
            for name, tensor in self.tensors.items()
            if self.operands[name].is_written and not self.operands[name].is_image
        }
        if totals:
            problem = replace(problem, weight_dtype=summed, bias_dtype=summed if problem.bias_dtype else None)
        for first in range(0, layer.batch, int(count)):
            batch, part = min(int(count), layer.batch - first), dict(self.tensors)
            for name, tensor in self.tensors.items():
                if name in totals:
                    part[name] = arrays.inspect(np.empty_like(totals[name]), name)
                elif self.operands[name].is_image:
                    moved = replace(tensor, address=tensor.runtime.advance(tensor.address, first * tensor.strides[0]))
                    part[name] = moved.viewed((batch, *tensor.shape[1:]), tensor.strides)
            Placement(replace(layer, problem=problem, batch=batch), self.runtime, part).run(runners)
            for name, total in totals.items():
                total += part[name].array
        for name, total in totals.items():
            copies.copy(arrays.inspect(total, name), self.tensors[name], None)
