"""One use of each dependency, with neither PyTorch nor a GPU. `make test-lowest` runs this at their lower bounds."""

import ml_dtypes
import numpy as np
import onnx_models
import pytest
import tflite_models
from conftest import require

import depthwise as dw
from depthwise import reference
from depthwise.cli import main
from depthwise.storage import files

# Small whole numbers, so that every type and every order of summing gives the same result.
X = np.random.default_rng(0).integers(-3, 4, (1, 6, 7, 8)).astype(np.float32)
W = np.random.default_rng(1).integers(-3, 4, (3, 3, 8)).astype(np.float32)
EXPECTED = reference.conv2d(X, W)


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_layer(backend, dtype):
    y = dw.conv2d(X.astype(dtype), W.astype(dtype), device=require(backend))
    assert y.dtype == dtype
    np.testing.assert_array_equal(y.astype(np.float32), EXPECTED)


def onnx_model(folder):
    net = onnx_models.Net()
    planes = net.add("Transpose", net.input(X.shape), perm=[0, 3, 1, 2])
    net.add("Transpose", net.add("Conv", planes, W.transpose(2, 0, 1)[:, None], group=8), perm=[0, 2, 3, 1])
    return net.save(folder)


def tflite_model(folder):
    net = tflite_models.Net()
    inputs = [net.input(X.shape), net.constant(W[None]), net.constant(np.zeros(8, np.float32))]
    net.add("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2D", padding=1, strideH=1, strideW=1, depthMultiplier=1)
    return net.save(folder)


@pytest.mark.parametrize("write", [onnx_model, tflite_model])
def test_model(write, tmp_path):
    np.testing.assert_array_equal(dw.load(write(tmp_path))(X)[0], EXPECTED)


def test_cache_has_a_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv(files.FOLDER_VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "depthwise" in files.root().parts


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--help", "devices"),
        ("run --help", "labels"),
        ("devices", "cpu"),
        ("cache", "compiled kernels"),
        ("bench mobilenet_v2 --layer 7x960 --rounds 1 --no-peers --dtype int8", "mobilenet_v2_7x960_k3"),
    ],
)
def test_command(arguments, expected, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    assert stop.value.code == 0 and expected in capsys.readouterr().out
