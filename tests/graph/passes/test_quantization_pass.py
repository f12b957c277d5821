import numpy as np
from pass_tools import SHAPE, after, begin, finish, normal, operators, run

import depthwise as dw
from depthwise.graph.passes.quantization import fuse_quantizers

SCALES = dw.Quantization(0.05, 3)
WEIGHTS = np.int8(40 * normal(1, 1, 4, 6))


def _through(graph, x, dtype="int8"):
    return graph.apply("dequantize", graph.apply("quantize", x, dtype=dtype, quantization=SCALES))


def _layer(rounding="onnx", weights=None, dtype="int8"):
    graph, x = begin(rounding=rounding)
    stored = graph.apply("dequantize", WEIGHTS, stored_as=dw.Quantization(0.01))
    y = graph.apply("conv2d", _through(graph, x), stored if weights is None else weights, normal(6))
    return finish(graph, _through(graph, y, dtype))


def _layers_type(graph):
    return next(node.output.dtype for node in after(graph, fuse_quantizers).nodes if node.operator == "conv2d")


def test_layer_between_quantizers_runs_in_8_bits():
    assert operators(after(_layer(), fuse_quantizers)) == ["quantize", "conv2d", "dequantize"]
    np.testing.assert_allclose(*run(_layer()), *run(_layer("tflite")), atol=0.0501)


def test_layer_stays_in_floats_where_no_8_bit_kernel_fits_or_the_file_says_so():
    graphs = _layer(), _layer(weights=WEIGHTS * 0.01), _layer(dtype="uint8"), _layer("tflite")
    assert list(map(_layers_type, graphs)) == ["int8", "float32", "float32", "float32"]


def test_float_result_that_another_node_reads_is_kept():
    graph, x = begin(rounding="onnx")
    y = graph.apply("exp", _through(graph, x))
    finish(graph, _through(graph, y), y)
    assert [node.output.dtype for node in after(graph, fuse_quantizers).nodes] == ["int8", "float32", "int8", "float32"]


def test_transposition_is_made_on_the_bytes_and_equal_quantizers_cancel():
    graph, x = begin(rounding="onnx")
    y = _through(graph, graph.apply("transpose", _through(graph, x), axes=(0, 2, 1, 3)))
    found = [(node.operator, node.output.dtype) for node in after(finish(graph, y), fuse_quantizers).nodes]
    assert found == [("quantize", "int8"), ("transpose", "int8"), ("reshape", "int8"), ("dequantize", "float32")]


def test_dequantize_reads_with_its_own_scale():
    graph, x = begin(rounding="onnx", dtype="int8", quantization=SCALES)
    finish(graph, graph.apply("dequantize", x, stored_as=dw.Quantization(2.0, 1)))
    assert set(run(graph, np.full(SHAPE, 4, np.int8))[0].flat) == {6}
