"""Weights that are computed, sparse, packed or quantized in blocks."""

import numpy as np
import onnx
import onnx_cases
import onnx_models
import pytest
import tflite_cases
from ai_edge_litert import schema_py_generated as schema
from model_checks import assert_agree, check
from onnx import helper, numpy_helper
from sampling import on_devices

import depthwise as dw

_COMPUTED = {
    "depthwise": ((1, 8, 9, 9), (8, 1, 4, 4), {"group": 8, "pads": [1, 1, 1, 1]}),
    "multiplier": ((2, 3, 7, 6), (6, 1, 3, 2), {"group": 3, "strides": [2, 1]}),
    "as-large-as-the-image": ((1, 4, 1, 1), (4, 1, 1, 1), {"group": 4}),
    "one-channel": ((1, 1, 6, 6), (3, 1, 3, 3), {}),
    "1d": ((2, 4, 12), (4, 1, 3), {"group": 4}),
    "pointwise": ((1, 5, 4, 4), (3, 5, 1, 1), {}),
    "dense": ((2, 3, 7, 8), (4, 3, 2, 2), {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}),
    "grouped": ((1, 4, 5, 5), (6, 2, 1, 2), {"group": 2}),
}


@on_devices("name", {name: name for name in _COMPUTED}, cpu=8, opencl=1, gles=1, cuda=8)
@pytest.mark.parametrize("has_computed_bias", [False, pytest.param(True, marks=pytest.mark.full)])
def test_convolution_with_computed_weights(device, name, has_computed_bias, tmp_path):
    (x, w, attributes), c = _COMPUTED[name], onnx_cases.Case(13, "float32", 0)
    y = c.add("Conv", c.x(x), c.add("Neg", c.x(w)), c.x(w[:1]) if has_computed_bias else c.numbers(w[0]), **attributes)
    c.add("Relu", c.add("Mul", y, 2.0))
    check(c, c.values, tmp_path, device)


def test_computed_weights_in_float16(tmp_path):
    c = onnx_cases.Case(13, "float32", 0)
    c.add("Conv", c.x((1, 8, 6, 6)), c.x((8, 1, 3, 3)), c.x((8,)), group=8)
    [result], [expected] = dw.load(c.save(tmp_path), dtype="float16")(*c.values), c.reference(c.values)
    np.testing.assert_allclose(result, expected, atol=0.005 * abs(expected).max())


def test_tflite_layers_with_computed_weights(tmp_path):
    c = tflite_cases.Case("float32", 0, False)
    inputs = [c.x((1, 6, 6, 4)), c.x((1, 3, 3, 4)), c.numbers(4)]
    y = c.add("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2D", strideH=1, strideW=1, fusedActivationFunction=1)
    c.add("FULLY_CONNECTED", [y, c.x((5, 12)), c.x((5,))], "FullyConnected", fusedActivationFunction=3)
    check(c, c.values, tmp_path, "cpu")


def _csr(rows):
    """The metadata of a compressed axis, from which of its places each row holds."""
    segments = schema.Int32VectorT(values=[0, *np.cumsum(rows.sum(1)).tolist()])
    return schema.DimensionMetadataT(1, 0, 1, segments, 3, schema.Uint8VectorT(values=rows.nonzero()[1].tolist()))


@pytest.mark.parametrize("block", [1, 4])
@pytest.mark.parametrize("densifies", [False, True])
def test_sparse_tflite_weights(tmp_path, block, densifies):
    c = tflite_cases.Case("float32", 0, False)
    x, kept = c.x((3, 16)), c.random.random((6, 16 // block)) < 0.4
    blocks = c.random.standard_normal((*kept.shape, block), np.float32) * kept[..., None]
    w, levels = c.constant(blocks[kept]), [schema.DimensionMetadataT(denseSize=6), _csr(kept)]
    levels += [schema.DimensionMetadataT(denseSize=block)] * (block > 1)
    c.graph.tensors[w].shape = [6, 16]
    c.graph.tensors[w].sparsity = schema.SparsityParametersT(list(range(len(levels))), [1] * (block > 1), levels)
    c.add("FULLY_CONNECTED", [x, c.add("DENSIFY", [w], shape=(6, 16)) if densifies else w, -1], "FullyConnected")
    assert_agree(dw.load(c.save(tmp_path))(*c.values), [c.values[0] @ blocks.reshape(6, 16).T])
    levels[1].arrayIndices.values[0] = 99
    with pytest.raises(dw.ModelError, match="damaged"):
        dw.load(c.save(tmp_path))


def _nibbles(values):
    flat = values.ravel().astype(np.uint8) & 15
    return flat[::2] | flat[1::2] << 4


@pytest.mark.parametrize("is_in_blocks", [False, True])
def test_4_bit_tflite_weights(tmp_path, is_in_blocks):
    c = tflite_cases.Case("float32", 0, False)
    x, stored = c.x((2, 64)), c.random.integers(-8, 8, (4, 64))
    scales = c.random.uniform(0.1, 1, (4, 1 + is_in_blocks)).astype(np.float16)
    w = c.constant(_nibbles(stored), None if is_in_blocks else (scales, 0))
    vars(c.graph.tensors[w]).update(shape=[4, 64], type=schema.TensorType.INT4)
    if is_in_blocks:
        details = schema.BlockwiseQuantizationT(c.constant(scales), -1, 32)
        c.graph.tensors[w].quantization = schema.QuantizationParametersT(detailsType=2, details=details)
    c.add("FULLY_CONNECTED", [x, w, -1], "FullyConnected")
    real = np.float32(stored) * scales.repeat(64 // scales.shape[1], 1)
    assert_agree(dw.load(c.save(tmp_path))(*c.values), [c.values[0] @ real.T])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
def test_sparse_onnx_initializer(tmp_path, indices):
    net = onnx_models.Net()
    net.add("Add", net.input((2, 3)), "w")
    model, values = net.model(), numpy_helper.from_array(np.float32([7, 9]), "w")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    )
    onnx.save(model, tmp_path / "m.onnx")
    assert dw.load(tmp_path / "m.onnx")(np.ones((2, 3), np.float32))[0].tolist() == [[1, 8, 1], [1, 1, 10]]


@pytest.mark.parametrize("dtype", ["INT8", "INT4", "UINT4", "INT16"])
@pytest.mark.parametrize(("shape", "block"), [((3, 5), 4), ((11,), 0), ((), 0)], ids=["blocks", "rows", "whole"])
def test_onnx_weights_of_any_width(tmp_path, dtype, shape, block):
    c = onnx_cases.Case(21, "float32", 0)
    for name, sizes in (("w", (11, 5)), ("zeros", shape)):
        values = c.random.integers(0, 8, sizes) - 4 * dtype.startswith("INT")
        c.initializers.append(helper.make_tensor(name, getattr(onnx.TensorProto, dtype), sizes, np.ravel(values)))
    w = c.add("DequantizeLinear", "w", abs(c.numbers(*shape)), "zeros", axis=0, block_size=block)
    c.add("MatMul", c.x((2, 11)), w)
    check(c, c.values, tmp_path, "cpu")


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (4, True), (8, True)])
def test_product_with_weights_in_blocks(tmp_path, bits, has_zeros):
    c = onnx_cases.Case(21, "float32", 0)
    zeros = c.numbers(5, -(-3 * bits // 8), dtype="uint8") if has_zeros else None
    inputs = c.x((2, 3, 40)), c.numbers(5, 3, 2 * bits, dtype="uint8"), c.numbers(5, 3), zeros, None, c.numbers(5)
    c.add("com.microsoft.MatMulNBits", *inputs, K=40, N=5, bits=bits, block_size=16)
    check(c, c.values, tmp_path, "cpu")


def test_sparse_8_bit_weights_with_a_scale_for_each_filter():
    sparse, dense = (tflite_cases.build("conv:int8") for _ in range(2))
    tensor = sparse.graph.tensors[1]
    data, expanded = sparse.model.buffers[tensor.buffer], sparse.tensor(tensor.shape, "int8")
    sparse.graph.tensors[expanded].quantization = tensor.quantization
    kept = data.data.reshape(-1, tensor.shape[3]) > 100
    dense.model.buffers[tensor.buffer].data, data.data = data.data * kept.ravel(), data.data[kept.ravel()]
    levels = [*(schema.DimensionMetadataT(denseSize=size) for size in tensor.shape[:3]), _csr(kept)]
    tensor.sparsity = schema.SparsityParametersT([0, 1, 2, 3], [], levels)
    sparse.operator("DENSIFY", [1], [expanded])
    sparse.graph.operators.reverse()
    sparse.graph.operators[1].inputs[1], sparse.graph.outputs = expanded, dense.graph.outputs
    assert_agree(dw.load(sparse.content(), hand_over=False)(*dense.values), dense.reference(dense.values))
