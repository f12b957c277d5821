"""Fast depthwise convolution, with a kernel generated for each shape. Importing it opens no device."""

import importlib as _importlib
import typing as _typing

from depthwise.activation import Activation
from depthwise.api.functional import conv1d, conv2d, conv3d, to_device
from depthwise.api.gradients import (
    conv1d_input_gradient,
    conv1d_weight_gradient,
    conv2d_input_gradient,
    conv2d_weight_gradient,
    conv3d_input_gradient,
    conv3d_weight_gradient,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from depthwise.api.plan import Plan, plan
from depthwise.api.quantizing import dequantize, quantize
from depthwise.api.reshaping import reshape_weights
from depthwise.arrays import DeviceArray
from depthwise.errors import ArgumentError, ArgumentTypeError, DeviceError, Error, ModelError, OutOfMemoryError
from depthwise.kernels import Schedule
from depthwise.quant import Quant
from depthwise.runtimes import Device, devices
from depthwise.runtimes.cpu.threads import get_num_threads, set_num_threads
from depthwise.selection.results import export_tuning, import_tuning
from depthwise.tuning import autotune

if _typing.TYPE_CHECKING:
    from depthwise.graph.form import Graph
    from depthwise.graph.loading import load
    from depthwise.graph.model import Model, TensorInfo
    from depthwise.graph.values import Quantization
else:
    # A program that runs single layers should not wait for these.
    _FOR_MODELS = {"Graph": "form", "Model": "model", "load": "loading"}
    _FOR_MODELS |= {"Quantization": "values", "TensorInfo": "values"}

    def __getattr__(name: str) -> object:
        if name not in _FOR_MODELS:
            raise AttributeError(f"module 'depthwise' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"depthwise.graph.{_FOR_MODELS[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_FOR_MODELS]


__version__ = "0.1.0"

__all__ = [
    "Activation",
    "ArgumentError",
    "ArgumentTypeError",
    "Device",
    "DeviceArray",
    "DeviceError",
    "Error",
    "Graph",
    "Model",
    "ModelError",
    "OutOfMemoryError",
    "Plan",
    "Quant",
    "Quantization",
    "Schedule",
    "TensorInfo",
    "autotune",
    "conv1d",
    "conv1d_input_gradient",
    "conv1d_weight_gradient",
    "conv2d",
    "conv2d_input_gradient",
    "conv2d_weight_gradient",
    "conv3d",
    "conv3d_input_gradient",
    "conv3d_weight_gradient",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "dequantize",
    "devices",
    "export_tuning",
    "get_num_threads",
    "import_tuning",
    "load",
    "plan",
    "quantize",
    "reshape_weights",
    "set_num_threads",
    "to_device",
]
