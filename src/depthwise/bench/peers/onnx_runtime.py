"""ONNX Runtime, on a model of one convolution, with its input and output bound beforehand."""

from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from depthwise import dtypes
from depthwise.arrays.host import aligned_empty
from depthwise.bench.host_timing import Timed
from depthwise.bench.peers import Contender, UnavailableError
from depthwise.bench.peers.common import clamp_bounds, require_match
from depthwise.bench.workload import Workload
from depthwise.dtypes import HostArray
from depthwise.problem.layer import Layout
from depthwise.quant import quantized

_FATAL_ONLY = 4
# Old enough for every release that people still use.
_OPSET, _IR_VERSION = 13, 8


def prepare(workload: Workload, threads: int) -> Contender:
    settings, layout = workload.settings, _layout(workload)
    if settings.dtype not in ("float32", "float16", "int8", "uint8"):
        raise UnavailableError(f"it has no {settings.dtype} convolution on the CPU")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    model = single_layer_model(workload).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    x = workload.images(layout)
    y = aligned_empty(_shapes(workload)[1], x.dtype)[0]
    y.fill(workload.blank)
    # These share the arrays' memory, and keep it alive.
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in (x, y)]
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", values[0])
    binding.bind_ortvalue_output("y", values[1])
    run = partial(session.run_with_iobinding, binding)

    def call() -> object:
        run()
        return values

    call()
    require_match(workload, y[workload.probe_places], layout)
    how = "QLinearConv" if workload.quant else "on NCHW data, its own layout"
    note = "; ".join((f"{onnxruntime.__version__}, {how}", *workload.changes))
    return Contender(Timed(call), allocates=False, note=note)


def _layout(workload: Workload) -> Layout:
    """Its 8-bit kernels are for NHWC, and transposes around the operator cancel those that it would add."""
    return workload.settings.layout if workload.quant else "NCHW"


def _shapes(workload: Workload) -> list[tuple[int, ...]]:
    """Of the input and the output."""
    layer, batch = workload.layer, workload.settings.batch
    ends = ((layer.size, layer.channels), (layer.output_size, layer.out_channels))
    return [(batch, *size, c) if _layout(workload) == "NHWC" else (batch, c, *size) for size, c in ends]


def _operands(workload: Workload) -> dict[str, HostArray]:
    """The convolution's constant inputs, in its order."""
    quant, w, dtype = workload.quant, workload.channels_first_weights, workload.probes.dtype

    def described(name: str, pair: tuple[Any, Any], stored: Any) -> dict[str, HostArray]:
        scale, zero = np.array(pair[0], np.float32).squeeze(), np.array(pair[1], stored).squeeze()
        return {f"{name}_scale": scale, f"{name}_zero": zero}

    operands = {"w": w}
    if quant:
        operands = described("x", quant.input, dtype) | operands | described("w", quant.weights, w.dtype)
        operands |= described("y", quant.output, dtype)
    return operands if workload.bias is None else operands | {"bias": workload.bias}


def _clip_bounds(workload: Workload) -> HostArray | None:
    """None where no Clip is needed, as when an 8-bit output saturates at the activation's bounds."""
    bounds, dtype = clamp_bounds(workload.layer.activation), workload.settings.dtype
    if bounds is None:
        return None
    if workload.quant is None:
        return np.array(bounds, workload.probes.dtype)
    stored = quantized(np.array(bounds), *workload.quant.output, dtype)
    return None if tuple(stored) == dtypes.limits(dtype) else stored


def single_layer_model(workload: Workload) -> onnx.ModelProto:
    layer, constants = workload.layer, _operands(workload)
    (top, bottom), (left, right) = layer.padding
    geometry = {"kernel_shape": layer.filter, "strides": layer.stride, "dilations": layer.dilation}
    attributes = {**geometry, "group": layer.channels, "pads": (top, left, bottom, right)}
    # Each operator reads the one before, and then these constants.
    steps: list[tuple[str, list[str], dict[str, Any]]]
    steps = [("QLinearConv" if workload.quant else "Conv", list(constants), attributes)]
    if _layout(workload) == "NHWC":
        steps = [("Transpose", [], {"perm": (0, 3, 1, 2)}), *steps, ("Transpose", [], {"perm": (0, 2, 3, 1)})]
    if layer.activation.name == "relu" and not workload.quant:
        steps.append(("Relu", [], {}))
    elif (bounds := _clip_bounds(workload)) is not None:
        constants |= {"lower": np.array(bounds[0]), "upper": np.array(bounds[1])}
        steps.append(("Clip", ["lower", "upper"], {}))
    names = ["x", *(f"after_{place}" for place in range(len(steps) - 1)), "y"]
    nodes = [
        helper.make_node(operator, [names[place], *inputs], [names[place + 1]], **options)
        for place, (operator, inputs, options) in enumerate(steps)
    ]
    element = helper.np_dtype_to_tensor_dtype(workload.probes.dtype)
    x, y = (
        helper.make_tensor_value_info(name, element, shape) for name, shape in zip("xy", _shapes(workload), strict=True)
    )
    initializers = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "layer", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
