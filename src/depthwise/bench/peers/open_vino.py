"""OpenVINO's CPU plug-in, on a model of one convolution, with its input and output bound beforehand."""

import importlib
import sys
from functools import cache, partial
from types import ModuleType
from typing import Any

from depthwise.arrays.host import aligned_empty
from depthwise.bench.host_timing import Timed
from depthwise.bench.peers import Contender, UnavailableError
from depthwise.bench.peers.common import clamp_bounds, require_match
from depthwise.bench.workload import Workload

_TELEMETRY = "openvino_telemetry"


def _imported_without_telemetry() -> ModuleType:
    """Importing OpenVINO reports to its makers, unless the package that sends the report seems to be missing."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    earlier = sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_TELEMETRY]
        if earlier:
            sys.modules[_TELEMETRY] = earlier


openvino = _imported_without_telemetry()
ops = openvino.opset13
_core = cache(openvino.Core)


def prepare(workload: Workload, threads: int) -> Contender:
    settings = workload.settings
    if settings.dtype != "float32":
        raise UnavailableError("it is compared only in float32")
    x = workload.images(settings.layout)
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        # It would compute in bfloat16 where the processor can.
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        # No other contender is pinned, and they share the calling thread.
        "ENABLE_CPU_PINNING": False,
    }
    model = _core().compile_model(_single_layer_model(workload, x.shape), "CPU", options)
    y = aligned_empty(tuple(model.output().shape), x.dtype)[0]
    y.fill(workload.blank)
    request = model.create_infer_request()
    tensors = [openvino.Tensor(array, shared_memory=True) for array in (x, y)]
    request.set_input_tensor(tensors[0])
    request.set_output_tensor(tensors[1])
    run = partial(request.infer, share_outputs=True)

    def call() -> object:
        run()
        return x, y, tensors

    call()
    require_match(workload, y[workload.probe_places], settings.layout)
    note = "; ".join((openvino.get_version().partition("-")[0], *workload.changes))
    return Contender(Timed(call), allocates=False, note=note)


def _single_layer_model(workload: Workload, shape: tuple[int, ...]) -> Any:
    """Its operators take channels first. Transposes around them tell it that the data lie channels last."""
    layer, axes = workload.layer, range(1, len(shape) - 1)
    is_channels_last = workload.settings.layout == "NHWC"
    x = ops.parameter(shape, workload.probes.dtype)
    y = ops.transpose(x, [0, len(shape) - 1, *axes]) if is_channels_last else x
    w = workload.channels_first_weights.reshape(layer.channels, layer.multiplier, 1, *layer.filter)
    before, after = zip(*layer.padding, strict=True)
    y = ops.group_convolution(y, ops.constant(w), layer.stride, before, after, layer.dilation)
    if workload.bias is not None:
        y = ops.add(y, ops.constant(workload.bias.reshape(1, -1, *(1 for _ in axes))))
    if bounds := clamp_bounds(layer.activation):
        y = ops.relu(y) if layer.activation.name == "relu" else ops.clamp(y, *bounds)
    if is_channels_last:
        y = ops.transpose(y, [0, *(axis + 1 for axis in axes), 1])
    return openvino.Model([y], [x])
