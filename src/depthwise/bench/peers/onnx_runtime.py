"""ONNX Runtime, on a model of one convolution, with its input and output bound beforehand."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from depthwise.arrays.host import aligned_empty
from depthwise.bench.host_timing import Timed
from depthwise.bench.peers import Contender, UnavailableError
from depthwise.bench.peers.common import clamp_bounds, require_match
from depthwise.bench.workload import Workload

_FATAL_ONLY = 4
# Old enough for every release that people still use.
_OPSET, _IR_VERSION = 13, 8


def prepare(workload: Workload, threads: int) -> Contender:
    layer, settings = workload.layer, workload.settings
    if settings.dtype not in ("float32", "float16"):
        raise UnavailableError(f"it has no {settings.dtype} convolution on the CPU")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    model = single_layer_model(workload).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    x = workload.images("NCHW")
    y = aligned_empty((settings.batch, layer.out_channels, *layer.output_size), x.dtype)[0]
    y.fill(np.nan)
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
    require_match(workload, y[workload.probe_places], "NCHW")
    note = "; ".join((f"{onnxruntime.__version__}, on NCHW data, its own layout", *workload.changes))
    return Contender(Timed(call), allocates=False, note=note)


def single_layer_model(workload: Workload) -> onnx.ModelProto:
    layer, batch, dtype = workload.layer, workload.settings.batch, workload.probes.dtype
    (top, bottom), (left, right) = layer.padding
    bounds = clamp_bounds(layer.activation)
    constants = {"w": workload.channels_first_weights}
    if workload.bias is not None:
        constants["bias"] = workload.bias
    nodes = [
        helper.make_node(
            "Conv",
            ["x", *constants],
            ["sums" if bounds else "y"],
            group=layer.channels,
            kernel_shape=layer.filter,
            strides=layer.stride,
            dilations=layer.dilation,
            pads=(top, left, bottom, right),
        )
    ]
    if layer.activation.name == "relu":
        nodes.append(helper.make_node("Relu", ["sums"], ["y"]))
    elif bounds:
        constants |= {"lower": np.array(bounds[0], dtype), "upper": np.array(bounds[1], dtype)}
        nodes.append(helper.make_node("Clip", ["sums", "lower", "upper"], ["y"]))
    element = helper.np_dtype_to_tensor_dtype(dtype)
    graph = helper.make_graph(
        nodes,
        "layer",
        [helper.make_tensor_value_info("x", element, (batch, layer.channels, *layer.size))],
        [helper.make_tensor_value_info("y", element, (batch, layer.out_channels, *layer.output_size))],
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
