"""The tuner's own buffers, on which a problem's kernels are checked and timed."""

import math
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import TypeAlias

import numpy as np

from depthwise import arrays, dtypes
from depthwise.arrays import Tensor, device
from depthwise.dtypes import DType, HostArray
from depthwise.engine import copies, prepared
from depthwise.engine.calls import WEIGHT_AXES, Weights
from depthwise.engine.programs import Convolution, WeightGradient
from depthwise.engine.selection import Request
from depthwise.errors import DeviceError
from depthwise.ir import ceil_div
from depthwise.kernels.portable.im2col import Im2col
from depthwise.runtimes import DeviceRuntime
from depthwise.tuning.race import Timer

Kernel: TypeAlias = Convolution | WeightGradient

# A larger batch is cut to about this many bytes, beyond which it ranks kernels no differently.
_MOST_GPU_BYTES, _MOST_CPU_BYTES = 512 << 20, 48 << 20
# A GPU's calls rotate over this much, to keep the data out of its L2 cache.
_ROTATED_BYTES, _MOST_ROTATED = 200 << 20, 24
_FEWEST_GPU_CALLS = 6
# Timed launches wait in the driver's queue, and more than it holds would wait for ever.
_MOST_LAUNCHES = 512
_CHECKED_IMAGES = 2
_CPU_SECONDS = 0.001
# A prime, so that the repeats of the random data line up with no axis.
_PERIOD = 65521


def _values(count: int, dtype: DType, seed: int) -> HostArray:
    """Floats are small multiples of a quarter, so that their sums are exact in any order."""
    low, high = (-3, 3) if dtype in dtypes.FLOATS else dtypes.limits(dtype)
    period = np.random.default_rng(seed).integers(low, high + 1, min(count, _PERIOD))
    typed = (period / 4 if dtype in dtypes.FLOATS else period).astype(dtypes.NUMPY[dtype])
    return np.tile(typed.view(np.uint8), ceil_div(count, len(typed))).view(typed.dtype)[:count]


def _agree(got: HostArray, expected: HostArray) -> bool:
    """Activations may differ in their last bits."""
    if np.array_equal(got.view(np.uint8), expected.view(np.uint8)):
        return True
    if got.dtype.kind in "iu":
        return False
    facts = dtypes.float_facts(dtypes.parse(got.dtype, "a result"))
    tolerance = float(facts.eps) * (1 if got.itemsize == 2 else 10)
    wide = np.float64 if got.itemsize == 8 else np.float32
    with np.errstate(invalid="ignore"):
        return np.allclose(got.astype(wide), expected.astype(wide), tolerance, float(facts.tiny), equal_nan=True)


class Rig:
    """A kernel is right if it gives the default's results."""

    def __init__(self, request: Request, default: Kernel) -> None:
        problem, runtime, sizes = request.problem, request.runtime, request.sizes
        self.problem, self.runtime = problem, runtime
        self.stream = runtime.default_stream if isinstance(runtime, DeviceRuntime) else request.stream
        depths = (
            (problem.x_pitch, problem.y_pitch) if problem.layout == "NHWC" else (problem.channels, problem.out_channels)
        )
        # Each image begins as well aligned as the problem promises.
        unit = max(1, problem.access.alignment // problem.itemsize)
        x_image = ceil_div(sizes.height * sizes.width * depths[0], unit) * unit
        y_image = ceil_div(sizes.out_height * sizes.out_width * depths[1], unit) * unit
        image_bytes, is_gpu = (x_image + y_image) * problem.itemsize, runtime.device.is_gpu
        self.batch = max(1, min(sizes.batch, (_MOST_GPU_BYTES if is_gpu else _MOST_CPU_BYTES) // image_bytes))
        self.sizes = sizes._replace(batch=self.batch, x_image=x_image, y_image=y_image)

        turns = min(_MOST_ROTATED, ceil_div(_ROTATED_BYTES, self.batch * image_bytes)) if is_gpu else 1
        x = _values(self.batch * x_image, problem.dtype, 0)
        self.inputs = [self._place(x) for _ in range(turns)]
        if problem.computes == "weight_gradient":
            y = _values(self.batch * y_image, problem.dtype, 1)
            self.outputs = [self._place(y) for _ in range(turns)]
        else:
            self.outputs = [self._empty(self.batch * y_image, problem.dtype) for _ in range(turns)]
        self.weights = prepared.place(request.folded or self._random_weights(), runtime)
        self.scratch = self._empty(1, dtypes.accumulator(problem.dtype))
        self.expected = self._results(default)

    def _random_weights(self) -> Weights:
        problem = self.problem
        shape = (problem.rows.taps, problem.cols.taps, problem.channels, problem.multiplier)
        w = _values(math.prod(shape), problem.weight_dtype, 2).reshape(
            [shape[i] for i in WEIGHT_AXES[problem.weight_order]]
        )
        bias = arrays.inspect(_values(problem.filters, problem.bias_dtype, 3), "bias") if problem.bias_dtype else None
        return Weights(arrays.inspect(w, "w"), bias, problem.weight_order)

    def _empty(self, count: int, dtype: DType) -> Tensor:
        return device.allocate(self.runtime, (count,), dtype, self.stream)

    def _place(self, values: HostArray) -> Tensor:
        source = arrays.inspect(values, "x")
        if isinstance(self.runtime, DeviceRuntime):
            return copies.upload(source, self.runtime, self.stream)
        return copies.to_host(source)

    def _blank(self, count: int, dtype: DType) -> Tensor:
        """All ones, which is a NaN in every float type."""
        return self._place(np.full(count * dtypes.ITEMSIZE[dtype], 0xFF, np.uint8).view(dtypes.NUMPY[dtype]))

    def _bind(self, kernel: Kernel, batch: int, weights: Weights) -> Callable[[Tensor, Tensor], object]:
        """A function of x and y. A weight gradient reads y, and writes the weights."""
        sizes, stream = self.sizes._replace(batch=batch), self.stream
        if isinstance(kernel, Convolution):
            launch, arranged = kernel.bind(sizes), weights.for_recipe(kernel.recipe)
            return lambda x, y: launch(stream, x.address, *arranged.addresses, y.address)
        launch, count = kernel.bind(sizes)
        if count > self.scratch.size:
            self.scratch = self._empty(count, self.scratch.dtype)
        return lambda x, y: launch(stream, x.address, y.address, self.scratch.address, *weights.addresses)

    def _results(self, kernel: Kernel) -> list[HostArray]:
        problem, batch = self.problem, min(self.batch, _CHECKED_IMAGES)
        if problem.computes == "weight_gradient":
            w = self._blank(problem.filters * problem.taps, problem.weight_dtype)
            bias = self._blank(problem.filters, problem.bias_dtype) if problem.bias_dtype else None
            written, weights, y = [w, bias] if bias else [w], Weights(w, bias, problem.weight_order), self.outputs[0]
        else:
            y = self._blank(batch * self.sizes.y_image, problem.dtype)
            written, weights = [y], self.weights
        self._bind(kernel, batch, weights)(self.inputs[0], y)
        return [copies.to_host(each).array for each in written]

    def is_right(self, kernel: Kernel) -> bool:
        return all(map(_agree, self._results(kernel), self.expected))

    def timer(self, kernel: Kernel) -> Timer:
        run, runtime = self._bind(kernel, self.batch, self.weights), self.runtime
        calls = [partial(run, x, y) for x, y in zip(self.inputs, self.outputs, strict=True)]
        if not isinstance(runtime, DeviceRuntime):
            return partial(_host_seconds, calls[0])
        repeats = ceil_div(_FEWEST_GPU_CALLS, len(calls)) if runtime.device.is_gpu else 1
        calls *= repeats
        if isinstance(kernel.recipe, Im2col) and runtime.device.is_gpu:
            calls = calls[: _MOST_LAUNCHES // sum(1 for _ in kernel.recipe.passes(self.sizes))]
            if not calls:
                raise DeviceError("im2col takes too many launches to be timed; tune it with a smaller batch")
        # A coarse clock may read no time at all.
        return lambda: max(runtime.time(calls), 1e-9)


def _host_seconds(call: Callable[[], object]) -> float:
    """The first call fills the caches and wakes the threads, and so is not counted."""
    call()
    marks = [perf_counter()]
    while marks[-1] - marks[0] < _CPU_SECONDS:
        call()
        marks.append(perf_counter())
    return max(float(np.median(np.diff(marks))), 1e-9)
