"""The tuner's own buffers, on which a problem's kernels are checked and timed."""

from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from depthwise import arrays, dtypes
from depthwise.arrays import Tensor, device
from depthwise.dtypes import DType, HostArray
from depthwise.engine import copies, lower, split
from depthwise.engine.constants import Constants, Weights
from depthwise.engine.specialize import Request
from depthwise.errors import DeviceError
from depthwise.executable import Executable, ProgramSpec
from depthwise.ir import ceil_div
from depthwise.kernels import TunableRecipe
from depthwise.problem.operands import Operand
from depthwise.runtimes import DeviceRuntime
from depthwise.tuning.race import Timer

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
    """Return random values. Floats are small multiples of a quarter, so that their sums are exact in any order."""
    low, high = (-3, 3) if dtype in dtypes.FLOATS else dtypes.limits(dtype)
    period = np.random.default_rng(seed).integers(low, high + 1, min(count, _PERIOD))
    typed = (period / 4 if dtype in dtypes.FLOATS else period).astype(dtypes.NUMPY[dtype])
    return np.tile(typed.view(np.uint8), ceil_div(count, len(typed))).view(typed.dtype)[:count]


def _agree(got: HostArray, expected: HostArray) -> bool:
    """Say whether two results are equal, apart from the last bits in which activations may differ."""
    if np.array_equal(got.view(np.uint8), expected.view(np.uint8)):
        return True
    if got.dtype.kind in "iu":
        return False
    facts = dtypes.float_facts(dtypes.parse(got.dtype, "a result"))
    tolerance = float(facts.eps) * (1 if got.itemsize == 2 else 10)
    wide = np.float64 if got.itemsize == 8 else np.float32
    with np.errstate(invalid="ignore"):
        return np.allclose(got.astype(wide), expected.astype(wide), tolerance, float(facts.tiny), equal_nan=True)


def _agree_roughly(got: HostArray, expected: HostArray, dtype: DType) -> bool:
    """Say whether two results differ by no more than fusing explains, since separate launches round between steps."""
    if np.array_equal(got.view(np.uint8), expected.view(np.uint8)):
        return True
    got, expected = (each.astype(np.float64 if each.itemsize == 8 else np.float32) for each in (got, expected))
    share = float(dtypes.float_facts(dtype).eps) * (4 if dtypes.ITEMSIZE[dtype] == 2 else 1000)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(got, expected, 0, share * scale, equal_nan=True)


class Harness:
    """Runs a problem's candidates. A candidate is right if it gives the default's results."""

    def __init__(self, request: Request, default: TunableRecipe[Any], compiled: Mapping[Any, ProgramSpec] = {}) -> None:
        problem, runtime, sizes = request.problem, request.runtime, request.sizes
        self.problem, self.runtime, self.constants = problem, runtime, Constants(runtime)
        self.stream = runtime.default_stream if isinstance(runtime, DeviceRuntime) else request.stream
        # The programs of the candidates, which stay out of the engine's cache.
        self.compiled = dict(compiled)
        pitches = (
            (problem.x_pitch, problem.y_pitch) if problem.layout == "NHWC" else (problem.channels, problem.out_channels)
        )
        # Each image begins as well aligned as the problem promises.
        unit = max(1, problem.access.alignment // problem.itemsize)
        x_image = ceil_div(sizes.pixels * pitches[0], unit) * unit
        y_image = ceil_div(sizes.out_pixels * pitches[1], unit) * unit
        image_bytes, is_gpu = (x_image + y_image) * problem.itemsize, runtime.device.is_gpu
        self.batch = max(1, min(sizes.batch, (_MOST_GPU_BYTES if is_gpu else _MOST_CPU_BYTES) // image_bytes))
        self.sizes = sizes._replace(batch=self.batch, x_image=x_image, y_image=y_image)

        self.weights = Weights.quantized(request.folded) if request.folded else None
        self.operands = [each for each in problem.operands if not (self.weights and each.name in ("w", "bias"))]
        turns = min(_MOST_ROTATED, ceil_div(_ROTATED_BYTES, self.batch * image_bytes)) if is_gpu else 1
        filled = [self._filled(each, seed, turns if each.is_image else 1) for seed, each in enumerate(self.operands)]
        # For each turn of the rotation, a tensor for each operand.
        self.tensors = [[each[turn % len(each)] for each in filled] for turn in range(turns)]
        self.workspace = self._empty(1, "uint8")
        self.expected = self._results(default)

    def _count(self, operand: Operand, batch: int) -> int:
        return (
            split.span_bytes(operand, self.problem, self.sizes._replace(batch=batch)) // dtypes.ITEMSIZE[operand.dtype]
        )

    def _filled(self, operand: Operand, seed: int, turns: int) -> list[Tensor]:
        count = self._count(operand, self.batch)
        values = None if operand.is_written else _values(count, operand.dtype, seed)
        return [self._empty(count, operand.dtype) if values is None else self._place(values) for _ in range(turns)]

    def _empty(self, count: int, dtype: DType) -> Tensor:
        return device.allocate(self.runtime, (count,), dtype, self.stream)

    def _place(self, values: HostArray) -> Tensor:
        source = arrays.inspect(values, "x")
        if isinstance(self.runtime, DeviceRuntime):
            return copies.upload(source, self.runtime, self.stream)
        return copies.to_host(source)

    def _blank(self, count: int, dtype: DType) -> Tensor:
        """Return a tensor of all ones, which is a NaN in every float type."""
        return self._place(np.full(count * dtypes.ITEMSIZE[dtype], 0xFF, np.uint8).view(dtypes.NUMPY[dtype]))

    def _lower(self, recipe: TunableRecipe[Any], batch: int) -> Executable:
        stages, names = [lower.Stage(recipe, self.sizes._replace(batch=batch))], [each.name for each in self.operands]
        return lower.build(partial(lower.layers, stages, names, self.weights), self.runtime, self.compiled)

    def _load(self, executable: Executable) -> Callable[[list[Tensor]], object]:
        run, nbytes = self.constants.load(executable).run, executable.workspace_bytes
        if nbytes > self.workspace.size:
            self.workspace = self._empty(nbytes, "uint8")
        return lambda tensors: run(self.stream, *[each.address for each in tensors + [self.workspace] * (nbytes > 0)])

    def _results(self, recipe: TunableRecipe[Any]) -> list[HostArray]:
        batch = min(self.batch, _CHECKED_IMAGES)
        written = {each: self._blank(self._count(each, batch), each.dtype) for each in self.operands if each.is_written}
        tensors = [written.get(each, tensor) for each, tensor in zip(self.operands, self.tensors[0], strict=True)]
        self._load(self._lower(recipe, batch))(tensors)
        return [copies.to_host(each).array for each in written.values()]

    def is_right(self, recipe: TunableRecipe[Any]) -> bool:
        agree = partial(_agree_roughly, dtype=self.problem.dtype) if self.problem.is_compound else _agree
        return all(map(agree, self._results(recipe), self.expected))

    def timer(self, recipe: TunableRecipe[Any]) -> Timer:
        executable, runtime = self._lower(recipe, self.batch), self.runtime
        run = self._load(executable)
        calls = [partial(run, tensors) for tensors in self.tensors]
        if not isinstance(runtime, DeviceRuntime):
            return partial(_host_seconds, calls[0])
        if runtime.device.is_gpu:
            calls = (calls * ceil_div(_FEWEST_GPU_CALLS, len(calls)))[: _MOST_LAUNCHES // len(executable.launches)]
            if not calls:
                raise DeviceError(f"{recipe.name} takes too many launches to be timed; tune it with a smaller batch")
        # A coarse clock may read no time at all.
        return lambda: max(runtime.time(calls), 1e-9)


def _host_seconds(call: Callable[[], object]) -> float:
    """Time calls by the host's clock. The first fills the caches and wakes the threads, and so is not counted."""
    call()
    marks = [perf_counter()]
    while marks[-1] - marks[0] < _CPU_SECONDS:
        call()
        marks.append(perf_counter())
    return max(float(np.median(np.diff(marks))), 1e-9)
