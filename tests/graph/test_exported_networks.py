"""Small networks of the family, as PyTorch exports them and ONNX Runtime quantizes them."""

import warnings

import numpy as np
import onnx
import onnx_models
import torch
from model_checks import assert_agree
from onnxruntime import quantization
from sampling import on_devices
from torch import nn
from torch.nn import functional

import depthwise as dw


def layer(channels, filters, taps=1, stride=1, activation=nn.Identity, groups=1, dilation=1):
    convolution = nn.Conv2d(channels, filters, taps, stride, dilation * (taps // 2), dilation, groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters), activation())


class Excitation(nn.Module):
    def __init__(self, channels, gate):
        super().__init__()
        squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, 4, 1), nn.ReLU()
        self.gate = nn.Sequential(*squeeze, nn.Conv2d(4, channels, 1), gate())

    def forward(self, x):
        return x * self.gate(x)


class Bottleneck(nn.Module):
    def __init__(self, channels, taps, activation, gate=None, dilation=1):
        super().__init__()
        wide = 3 * channels
        widen = layer(channels, wide, 1, 1, activation), layer(wide, wide, taps, 1, activation, wide, dilation)
        self.body = nn.Sequential(*widen, Excitation(wide, gate) if gate else nn.Identity(), layer(wide, channels))

    def forward(self, x):
        return x + self.body(x)


def classifier(activation, gate):
    body = layer(3, 8, 3, 2, activation), Bottleneck(8, 5, activation, gate)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 5))


def keyword_spotter():
    first = nn.ZeroPad2d((1, 2, 4, 5)), nn.Conv2d(3, 8, (10, 4), 2), nn.ReLU()
    along_time = nn.Conv1d(8, 8, 5, padding=2, groups=8), nn.PReLU(8), nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(1)
    body = layer(8, 8, 3, 1, nn.ReLU, 8), layer(8, 8, 1, 1, nn.GELU), nn.Flatten(2)
    return nn.Sequential(*first, *body, *along_time, nn.Flatten(), nn.Linear(8, 4), nn.Softmax(1))


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = layer(3, 8, 3, 2, nn.ReLU6), nn.Conv2d(16, 3, 1)
        self.deep = nn.Sequential(nn.MaxPool2d(3, 2, ceil_mode=True), Bottleneck(8, 3, nn.LeakyReLU, dilation=2))

    def forward(self, x):
        near = self.stem(x)
        far = functional.interpolate(self.deep(near), near.shape[2:], mode="bilinear")
        return functional.interpolate(self.head(torch.cat([near, far], 1)), scale_factor=2)


class Detector(nn.Module):
    """With ShuffleNet's unit, and SSD's decoding of boxes."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = layer(3, 8, 3, 2, nn.ReLU), nn.Conv2d(8, 12, 1, groups=2)
        self.branch = layer(4, 4, 3, groups=4)

    def forward(self, x):
        kept, changed = self.stem(x).chunk(2, 1)
        x = torch.cat([kept, self.branch(changed)], 1)
        batch, channels, height, width = x.shape
        x = x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, -1, height, width)
        x = self.head(x).permute(0, 2, 3, 1).reshape(batch, -1, 6)
        return torch.cat([x[..., :2] * 0.1, torch.exp(x[..., 2:4] * 0.2)], 2), x[..., 4:].softmax(2)


NETWORKS = {
    "mobilenet_v3": lambda: classifier(nn.Hardswish, nn.Hardsigmoid),
    "efficientnet": lambda: classifier(nn.SiLU, nn.Sigmoid),
    "efficientnet_lite": lambda: classifier(nn.ReLU6, None),
    "ds_cnn": keyword_spotter,
    "segmenter": Segmenter,
    "detector": Detector,
}


def images(seed, shape=(1, 3, 20, 24)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def export(name, path, opset, is_dynamic, folds=True):
    torch.manual_seed(0)
    network = NETWORKS[name]()
    # Batch norm gets statistics that keep the signal alive through the layers.
    for seed in range(30):
        network(torch.from_numpy(images(seed, (2, 3, 20, 24))))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.eval(),
            (torch.from_numpy(images(0)),),
            path,
            input_names=["image"],
            opset_version=opset,
            do_constant_folding=folds,
            dynamic_axes={"image": {0: "batch", 2: "height", 3: "width"}} if is_dynamic else None,
            dynamo=False,
        )
    return path


_EXPORTS = {
    f"{name}-{opset}": (name, opset, is_dynamic, folds)
    for name in NETWORKS
    for opset, is_dynamic, folds in ((9, False, False), (11, True, True), (14, True, False), (20, True, True))
}


@on_devices("entry", _EXPORTS, cpu=4, opencl=0, gles=1, cuda=4)
def test_float_network(device, entry, tmp_path):
    name, opset, is_dynamic, folds = entry
    path = export(name, tmp_path / "net.onnx", opset, is_dynamic, folds)
    model = dw.load(path, device=device)
    for x in (images(1), images(2, (2, 3, 17, 14)))[: 1 + is_dynamic]:
        assert_agree(model(x), onnx_models.run(path.read_bytes(), [x]))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = ({"image": images(seed)} for seed in range(8))

    def get_next(self):
        return next(self.batches, None)


def with_rounded_resizing(path):
    """ONNX Runtime truncates what it interpolates between bytes, and later layers widen that step. Here it rounds."""
    model, node = onnx.load(path), onnx.helper.make_node
    floats = {each.output[0] for each in model.graph.node if each.op_type == "DequantizeLinear"}
    nodes = []
    for each in model.graph.node:
        if each.op_type != "Resize" or each.input[0] in floats:
            nodes.append(each)
            continue
        x, y = each.input[0], each.output[0]
        each.input[0], each.output[0] = f"{y} from", f"{y} exact"
        nodes += [node("Cast", [x], [f"{y} from"], to=onnx.TensorProto.FLOAT), each]
        nodes += [
            node("Round", [f"{y} exact"], [f"{y} whole"]),
            node("Cast", [f"{y} whole"], [y], to=onnx.TensorProto.UINT8),
        ]
    graph = onnx.helper.make_graph(nodes, "rounded", model.graph.input, model.graph.output, model.graph.initializer)
    model.graph.CopyFrom(graph)
    return model.SerializeToString()


_QUANTIZED = {
    f"{name}-{form}-{dtype}": (name, form, dtype)
    for name in NETWORKS
    for form, dtype in (("QDQ", "QInt8"), ("QDQ", "QUInt8"), ("QOperator", "QUInt8"))
}


@on_devices("entry", _QUANTIZED, cpu=3, opencl=0, gles=1, cuda=4)
def test_quantized_network(device, entry, tmp_path):
    name, form, dtype = entry
    quantization.quantize_static(
        export(name, tmp_path / "float.onnx", 14, is_dynamic=False),
        path := tmp_path / "net.onnx",
        Calibration(),
        quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType[dtype],
    )
    x, graph = images(1), onnx.load(path).graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    steps = {node.output[0]: constants[node.input[1]] for node in graph.node if node.op_type == "DequantizeLinear"}
    results, expected = dw.load(path, device=device)(x), onnx_models.run(with_rounded_resizing(path), [x])
    for output, result, wanted in zip(graph.output, results, expected, strict=True):
        assert result.shape == wanted.shape
        assert np.rint(np.abs(result - wanted) / steps[output.name]).max() <= 1
