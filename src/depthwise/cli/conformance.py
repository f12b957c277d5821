"""A small, seeded sample of layers that shows whether a device computes them correctly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

import depthwise as dw
from depthwise import dtypes
from depthwise.activation import Activation
from depthwise.bench import Layer, Settings, quantization
from depthwise.bench.backward import on_device
from depthwise.bench.backward.step import Step
from depthwise.bench.workload import Workload
from depthwise.dtypes import DType
from depthwise.problem.layer import Layout

_LAYOUTS: tuple[Layout, ...] = ("NHWC", "NCHW")
_IN_PLACE = Layer("1×1 in place, hard swish", (6, 11), 19, (1, 1), activation=Activation("hard_swish"))
# Sizes and channel counts are mostly odd, so that they end in partial tiles and vectors.
_EVERY_TYPE = (
    Layer("3×3, relu6", (13, 18), 37, (3, 3), padding=((1, 1), (1, 1)), activation=Activation("relu6")),
    Layer("7×7", (14, 14), 16, (7, 7), padding=((3, 3), (3, 3))),
)
_ONE_TYPE = (
    Layer("5×5, stride 2, uneven pads", (17, 20), 24, (5, 5), stride=(2, 2), padding=((1, 2), (0, 3))),
    Layer("3×2, dilation 2×3, gelu", (12, 15), 9, (3, 2), dilation=(2, 3), activation=Activation("gelu")),
    Layer("3×3, stride 2×1, dilation 2", (15, 11), 8, (3, 3), (2, 1), (2, 2), ((2, 2), (2, 2))),
    Layer("3×3, multiplier 3, tanh", (9, 10), 7, (3, 3), multiplier=3, activation=Activation("tanh")),
    Layer("1-D causal, silu", (1, 67), 21, (1, 4), padding=((0, 0), (3, 0)), activation=Activation("silu")),
    _IN_PLACE,
    Layer("3×2×3, stride 2×1×1, uneven pads", (7, 5, 9), 6, (3, 2, 3), (2, 1, 1), padding=((2, 1), (0, 1), (1, 1))),
)
_ONNX_ROUNDING = _ONE_TYPE[::2]
_GRADIENTS = (
    Layer("gradients of 7×7", (14, 14), 16, (7, 7), padding=((3, 3), (3, 3))),
    Layer(
        "gradients of 3×3, stride 2, multiplier 2", (13, 18), 19, (3, 3), (2, 2), padding=((1, 1), (0, 1)), multiplier=2
    ),
    Layer("gradients of 1-D causal, dilation 2", (1, 67), 21, (1, 4), dilation=(1, 2), padding=((0, 0), (6, 0))),
    Layer("gradients of 3×1×2, stride 2×1×1", (7, 3, 5), 6, (3, 1, 2), (2, 1, 1), padding=((1, 0), (0, 0), (0, 1))),
)


@dataclass(frozen=True)
class Case:
    layer: Layer
    settings: Settings

    def __str__(self) -> str:
        return f"{self.settings.layout} {self.settings.dtype} {self.layer.name}"


def sample(device: str, types: Sequence[DType]) -> list[Case]:
    """Every layer in both layouts. Most take the types in turn, since each case compiles a kernel."""
    pairs = [(layer, dtype, layout) for layer in _EVERY_TYPE for dtype in types for layout in _LAYOUTS]
    for family, layers in ((dtypes.FLOATS, (*_ONE_TYPE, *_GRADIENTS)), (dtypes.QUANTIZED, _ONE_TYPE)):
        own = [dtype for dtype in types if dtype in family]
        for side, layout in enumerate(_LAYOUTS if own else ()):
            pairs += [(layer, own[(place + side) % len(own)], layout) for place, layer in enumerate(layers)]
    return [
        Case(layer, Settings(device, dtype, layout, batch=2, backward=layer in _GRADIENTS))
        for layer, dtype, layout in pairs
    ]


def error_ratio(case: Case) -> float:
    """Run a case into an output in which unwritten values show. A right result scores at most 1."""
    settings = case.settings
    bias = np.random.default_rng(1).standard_normal(case.layer.out_channels)
    workload = Workload.of(replace(case.layer, bias=bias), settings)
    if workload.quant and case.layer in _ONNX_ROUNDING:
        workload = replace(workload, quant=quantization.for_channels(workload.quant, slice(None), "onnx"))
    if settings.backward:
        return on_device.error_ratio(Step.of(workload))
    images = workload.images(settings.layout).reshape(workload.own_shape())
    on_host = settings.device == "cpu"
    x = images if on_host else dw.to_device(images, settings.device)
    plan = workload.plan(x)
    y = x
    if case.layer is not _IN_PLACE:
        blank = np.full(plan.output_shape, workload.blank, dtypes.NUMPY[settings.dtype])
        y = blank if on_host else dw.to_device(blank, settings.device)
    plan(x, out=y)
    return workload.error_ratio(y if isinstance(y, np.ndarray) else y.numpy())
