"""The targets and the depthwise layers of the snapshot."""

import math
import zlib
from dataclasses import dataclass, replace

import numpy as np

from depthwise import families
from depthwise.kernels import Sizes
from depthwise.problem import arguments, folding, gradient_arguments
from depthwise.problem.arguments import Spec
from depthwise.problem.layer import Access
from depthwise.quant import Quant
from depthwise.target import CpuTarget, GpuTarget

_OPENCL = GpuTarget(24, 256, 49088, 196608, half_arithmetic=True, largest_image=(16384, 16384))
_NVIDIA = {"async_copy": True, "matrix_products": True, "dot_products": True, "half_arithmetic": True}
_GLES = {"arrays": 4, "narrow_stores": False, "nested_barriers": False, "half_arithmetic": True}
# Each has its printer's language.
TARGETS = {
    "avx2": (CpuTarget("x86_64", 32, 16, True, True, True), "llvm"),
    "vnni": (CpuTarget("x86_64", 64, 32, True, True, True, quad_input="uint8"), "llvm"),
    "neon": (CpuTarget("aarch64", 16, 32, False, False, True, quad_input="int8"), "llvm"),
    "h100": (GpuTarget(132, 1024, 232448, 233472, **_NVIDIA), "cuda"),
    "opencl": (families.adapted(_OPENCL, "Intel Iris"), "opencl"),
    "mali": (families.adapted(replace(_OPENCL, shared_bytes=32704), "Mali-G78"), "opencl"),
    "gles": (GpuTarget(16, 128, 16384, 196608, **_GLES), "glsl"),
}


@dataclass(frozen=True)
class Layer:
    """One call. `job` is "forward", "input_gradient", "transposed" or "weight_gradient"."""

    layout: str
    dtype: str
    size: tuple[int, ...]
    channels: int
    taps: int = 3
    stride: int = 1
    dilation: int = 1
    multiplier: int = 1
    weight_dtype: str | None = None
    has_bias: bool = False
    activation: str | None = None
    job: str = "forward"
    accumulate: str | None = None
    rounding: str = "tflite"
    ratio: float = 1 / 500
    is_generic: bool = False
    rounds_weights: bool = False
    swaps_weight_order: bool = False
    # "slice" has room between pixels, "unaligned" is aligned to one element, and "wide" needs 64-bit offsets.
    access: str | None = None


def describe(spec, target, batch=8):
    """Return the problem and the sizes of a call."""
    rank, filters = len(spec.size), spec.channels * spec.multiplier
    quant = None
    if "int" in spec.dtype:
        weights = (spec.ratio * np.linspace(1, 2, filters), 120 * (spec.weight_dtype == "uint8"))
        quant = Quant((1 / 16, 3), weights, (1 / 16, 5), spec.rounding)
    geometry = (spec.stride, spec.taps // 2 * spec.dilation, spec.dilation, False, spec.layout)
    settings = arguments.parse_settings(rank, *geometry, "HWC", spec.activation, quant, spec.accumulate)
    is_channels_last, weight_dtype = spec.layout.endswith("C"), spec.weight_dtype or spec.dtype
    x = Spec((batch, *spec.size, spec.channels) if is_channels_last else (batch, spec.channels, *spec.size), spec.dtype)
    w = Spec((*[spec.taps] * rank, filters), weight_dtype)
    bias = Spec((filters,), "int32" if quant else weight_dtype) if spec.has_bias else None

    layer = arguments.describe(settings, x, w, bias)
    grad = Spec(layer.out_shape, spec.dtype)
    if spec.job == "input_gradient":
        layer = gradient_arguments.input_gradient(settings, grad, w, x.shape)
    elif spec.job == "transposed":
        layer = gradient_arguments.transposed(settings, x, w, bias, (0, 0), None)
    elif spec.job == "weight_gradient":
        layer = gradient_arguments.weight_gradient(settings, x, grad, w, bias and weight_dtype)
    problem = layer.problem
    if quant:
        values = (np.arange(math.prod(w.shape)) * 37 % 251).reshape(-1, spec.taps, filters)
        stored = (values - 125 * (weight_dtype == "int8")).astype(weight_dtype)
        problem = folding.fold(problem, quant, stored, bias and np.arange(filters, dtype=np.int32)).problem

    problem = _placed(spec, problem, isinstance(target, GpuTarget))
    steps = problem.x_pitch * math.prod(layer.size), problem.y_pitch * math.prod(layer.out_size)
    if isinstance(target, GpuTarget):
        alignment = math.gcd(problem.access.alignment, *(step * problem.itemsize for step in steps))
        problem = replace(problem, access=replace(problem.access, alignment=alignment))
    return problem, Sizes(batch, *steps, *layer.size, *layer.out_size)


def _placed(spec, problem, on_gpu):
    """Add what the engine would learn from the arrays and from earlier calls."""
    access = Access()
    if spec.access == "slice":
        access = Access(problem.channels + 8, problem.out_channels + 16)
    elif spec.access == "unaligned" and on_gpu:
        access = Access(alignment=problem.itemsize, weight_alignment=problem.itemsize)
    elif spec.access == "wide" and on_gpu:
        access = Access(wide=True)
    if spec.is_generic:
        rows, cols = (replace(axis.with_runtime_size(), typical=41) for axis in (problem.rows, problem.cols))
        problem = replace(problem, rows=rows, cols=cols)
        if on_gpu and problem.layout == "NCHW":
            access = replace(access, alignment=problem.itemsize)
    if spec.swaps_weight_order:
        problem = replace(problem, weight_order="channels" if problem.weight_order == "taps" else "taps")
    return replace(problem, access=access, may_round_weights=spec.rounds_weights)


def seeded(*words):
    """Return a number that depends on the words alone, in every process."""
    return zlib.crc32(" ".join(words).encode())


def _in_both_layouts(layout):
    """Yield the name and the layer of each case that both layouts have."""
    line = {"NHWC": "NLC", "NCHW": "NCL"}[layout]
    f32, f16, bf16, f64, i8 = (
        Layer(layout, dtype, (14, 14), 32) for dtype in ("float32", "float16", "bfloat16", "float64", "int8")
    )
    yield "plain", f32
    yield "bias-relu6", replace(f32, has_bias=True, activation="relu6")
    yield "stride2-silu", replace(f32, size=(28, 28), stride=2, activation="silu")
    yield "odd-multiplier", replace(f32, size=(9, 11), channels=5, multiplier=3, has_bias=True, access="unaligned")
    yield "float64-dilated", replace(f64, dilation=2, has_bias=True, activation="elu", swaps_weight_order=True)
    yield "float16", replace(f16, size=(16, 16))
    yield "float16-7x7-gelu", replace(f16, taps=7, has_bias=True, activation="gelu")
    yield "bfloat16-stride2", replace(bf16, size=(20, 20), taps=5, stride=2, has_bias=True, access="wide")
    yield "rounded-weights", replace(bf16, size=(7, 7), weight_dtype="float32", rounds_weights=True, activation="relu")
    yield "half-sums", replace(f16, accumulate="float16", has_bias=True, activation="hard_swish")
    yield "generic", replace(f32, is_generic=True)
    yield "generic-bfloat16", replace(bf16, is_generic=True, taps=5, has_bias=True, activation="leaky_relu")
    yield "line", Layer(line, "float32", (512,), 16, taps=5)
    yield "line-float16-silu", Layer(line, "float16", (512,), 32, taps=4, has_bias=True, activation="silu")
    yield "int8", i8
    yield "int8-relu-stride2", replace(i8, stride=2, has_bias=True, activation="relu", ratio=0.6)
    yield "uint8-lookup", replace(i8, dtype="uint8", weight_dtype="uint8", has_bias=True, activation="sigmoid")
    yield "int8-onnx", replace(i8, taps=5, has_bias=True, rounding="onnx", is_generic=layout == "NHWC")
    yield "int8-wide-sums", replace(i8, size=(7, 9), channels=12, has_bias=True, ratio=3000.0)
    yield "dx", replace(f16, job="input_gradient", taps=5)
    yield "dx-stride2", replace(f32, job="input_gradient", stride=2)
    yield "dx-multiplier", replace(f32, job="input_gradient", channels=8, multiplier=2)
    yield "transposed", replace(f16, job="transposed", taps=4, stride=2, has_bias=True, activation="relu")
    gradient = {"job": "weight_gradient"}
    yield "dw", replace(f32, **gradient)
    yield "dw-bias-stride2", replace(f32, **gradient, size=(28, 28), stride=2, has_bias=True)
    yield "dw-float16-7x7", replace(f16, **gradient, size=(16, 16), taps=7)
    yield "dw-bfloat16-bias", replace(bf16, **gradient, weight_dtype="float32", has_bias=True, swaps_weight_order=True)
    yield "dw-multiplier", replace(f64, **gradient, size=(9, 11), channels=5, multiplier=2, access="unaligned")
    yield "dw-generic", replace(f32, **gradient, is_generic=True, has_bias=True)
    yield "dw-line", Layer(line, "float32", (512,), 16, taps=5, **gradient)
    yield "dw-line-bias", Layer(line, "float16", (512,), 32, taps=4, has_bias=True, **gradient)


LAYERS = {f"{layout.lower()}-{name}": layer for layout in ("NHWC", "NCHW") for name, layer in _in_both_layouts(layout)}
LAYERS["nhwc-slice"] = replace(LAYERS["nhwc-float16"], access="slice", has_bias=True)
LAYERS["nhwc-dw-slice"] = replace(LAYERS["nhwc-dw"], access="slice")
