"""XNNPACK, through LiteRT's default delegate, on a model of one operator."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import ai_edge_litert
from ai_edge_litert.interpreter import Interpreter

from depthwise.bench.host_timing import Timed
from depthwise.bench.layer import same_padding
from depthwise.bench.peers import Contender, UnavailableError
from depthwise.bench.peers.common import require_match
from depthwise.bench.peers.tflite_writer import single_layer_model
from depthwise.bench.workload import Workload

_STDERR = 2


def prepare(workload: Workload, threads: int) -> Contender:
    layer, settings = workload.layer, workload.settings
    if settings.layout != "NHWC" or settings.dtype not in ("float32", "int8", "uint8"):
        raise UnavailableError("LiteRT runs layers only in NHWC, and in float32, int8 or uint8")
    workload = workload.with_padding_among(same_padding(layer.size, layer.filter, layer.stride, layer.dilation))
    with _native_logs_silenced():
        interpreter = Interpreter(model_content=single_layer_model(workload), num_threads=threads)
        interpreter.allocate_tensors()
    # Otherwise LiteRT's own, slower kernel would be timed under XNNPACK's name.
    if not any(operator["op_name"] == "DELEGATE" for operator in interpreter._get_ops_details()):
        raise UnavailableError("XNNPACK does not take this layer")

    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], workload.images("NHWC"))
    interpreter.invoke()
    y = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    require_match(workload, y[workload.probe_places], "NHWC")
    note = "; ".join((f"LiteRT {ai_edge_litert.__version__}", *workload.changes))
    return Contender(Timed(interpreter.invoke), allocates=False, note=note)


@contextmanager
def _native_logs_silenced() -> Iterator[None]:
    """LiteRT announces its delegate on the process's stderr, and has no setting against that."""
    sys.stderr.flush()
    saved = os.dup(_STDERR)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        yield
    finally:
        os.dup2(saved, _STDERR)
        os.close(saved)
