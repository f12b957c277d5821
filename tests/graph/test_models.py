"""The public models, end to end and operator by operator, beside the runtimes that they were made for."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import public_data
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from model_checks import assert_agree, random_values
from PIL import Image

import depthwise as dw
from depthwise.graph import formats
from depthwise.graph.form import add_node, needed_nodes

pytestmark = public_data.needed
FOLDER = Path(public_data.FOLDER or ".")
MODELS = {row["file"]: row for row in public_data.rows("models").values()}
ANSWERS = json.loads((FOLDER / "samples.json").read_text())["known_answers"] if MODELS else []
# Compiling is slow on the other back ends' software devices, so by default they run a few of the models.
SAMPLES = {"opencl": ("micro_speech", "kws"), "gles": ("micro_speech", "person", "face", "RFB"), "simulated": ("kws",)}


def _on_devices(cases, devices=("cpu", "opencl", "gles", "cuda")):
    parameters = [
        pytest.param(
            device,
            case,
            id=f"{device}-{name}",
            marks=() if any(word in name for word in SAMPLES.get(device, [""])) else pytest.mark.full,
        )
        for device in devices
        for name, case in cases.items()
    ]
    return pytest.mark.parametrize(("device", "case"), parameters, indirect=["device"])


def _load(name, device, **options):
    return dw.load(FOLDER / "models" / name, device, **options)


def _picture(name, size):
    return np.asarray(Image.open(FOLDER / "samples" / name).convert("RGB").resize(size[::-1], Image.BILINEAR))


def _input(name, info):
    """A photograph where the model takes one, scaled as it expects."""
    shape = tuple(size or 1 for size in info.shape)
    if len(shape) < 4 or 3 not in shape[1::2]:
        return random_values(np.random.default_rng(0), shape, info.dtype)
    x = (
        _picture("cat.bmp", shape[1:3])[None]
        if shape[3] == 3
        else _picture("cat.bmp", shape[2:]).transpose(2, 0, 1)[None]
    )
    if info.dtype.kind != "f":
        return (x.astype(int) + np.iinfo(info.dtype).min).astype(info.dtype)
    return np.ascontiguousarray(x if "yunet" in name else x / 255 if "vww" in name else x / 127.5 - 1, np.float32)


def _litert(name, x):
    content = (FOLDER / "models" / name).read_bytes()
    interpreter = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter


def _expected(name, x):
    if name.endswith(".tflite"):
        interpreter = _litert(name, x)
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")
    # Its sigmoid is good to 1e-7 of 1, which is a hundredth of a map of scores that are all near 0. So NumPy's is used.
    model, logits = onnx.load(FOLDER / "models" / name), set()
    for node in model.graph.node:
        if node.op_type == "Sigmoid" and any(node.output[0] == each.name for each in model.graph.output):
            node.op_type = "Identity"
            logits.add(node.output[0])
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    results = zip(session.get_outputs(), session.run(None, {session.get_inputs()[0].name: x}), strict=True)
    return [np.float32(1 / (1 + np.exp(-np.float64(y)))) if each.name in logits else y for each, y in results]


@_on_devices({f"{each['model']}-{each['sample']}": each for each in ANSWERS})
def test_known_answer(device, case):
    model, path, how = _load(case["model"], device), FOLDER / "samples" / case["sample"], case["preprocess"]
    info, observed = model.inputs[0], case["observed"]
    if how == "none" or "reinterpreted" in how:
        x = np.load(path) if how == "none" else np.asarray(Image.open(path)).view(np.int8)
    else:
        x = _picture(path, info.shape[1:3])
        x = x / 255 if "/255" in how else x.astype(int) - 128 * ("-128" in how)
    [[y]] = model(x.astype(info.dtype).reshape(1, *info.shape[1:]))
    if isinstance(observed, dict):
        mask = np.asarray(Image.open(FOLDER / "samples" / case["truth"].split()[0]))
        assert (y == mask)[mask != 255].mean() == pytest.approx(observed["pixel_accuracy"], abs=5e-4)
    elif isinstance(observed[1], str):
        assert y.argmax() == observed[0] and abs(int(y.max()) - observed[2]) <= 1
    else:
        np.testing.assert_allclose(y, observed, rtol=0, atol=1e-4 if y.dtype.kind == "f" else 1)


_FLOAT = {name: name for name, row in MODELS.items() if "float" in row["kind"]}
# LiteRT refuses person_detect, whose known answers stand in.
_TFLITE_8_BIT = {name: name for name in MODELS if name not in _FLOAT and "tflite" in name and "person" not in name}


@_on_devices(_FLOAT)
def test_float_model(device, case):
    model = _load(case, device)
    x = _input(case, model.inputs[0])
    assert_agree(model(x), _expected(case, x))


@_on_devices({name: name for name in _FLOAT if "face" in name or "vww" in name})
def test_float_model_in_float16(device, case):
    model = _load(case, device, dtype="float16")
    x = _input(case, model.inputs[0])
    assert " float16" in model.summary()
    for result, expected in zip(model(x), _expected(case, x), strict=True):
        np.testing.assert_allclose(result, expected, rtol=0, atol=0.01 * np.abs(expected).max(), strict=True)


@_on_devices({name: name for name in MODELS if "qdq" in name})
def test_qdq_model(device, case):
    model = _load(case, device)
    x = _input(case, model.inputs[0])
    graph = formats.read(FOLDER / "models" / case)
    steps = {node.output: node["stored_as"].scale for node in graph.nodes if node.operator == "dequantize"}
    [compiled] = model._compiled.entries.values()
    assert {node.output.dtype for node in compiled.graph.nodes if node.operator in ("conv2d", "pair")} == {"int8"}
    for result, expected, value in zip(model(x), _expected(case, x), graph.outputs, strict=True):
        np.testing.assert_allclose(result, expected, rtol=0, atol=1.001 * steps[value], strict=True)


@_on_devices(_TFLITE_8_BIT, ("cpu", "opencl", "gles", "cuda", "simulated"))
def test_each_quantized_operator_given_the_references_inputs(device, case):
    source = formats.read(FOLDER / "models" / case)
    x = _input(case, dw.Model(source).inputs[0])
    interpreter, checked = _litert(case, x), 0
    indices = {each["name"]: each["index"] for each in interpreter.get_tensor_details()}
    # One of the file's operators may be several nodes, of which the last gives its tensor.
    known = {node.output.name: node.output for node in source.nodes if node.output.name in indices}
    for name, value in known.items():
        others = {*source.inputs, *known.values()} - {value}
        part, graph = dw.Graph(), dw.Graph()
        part.nodes, part.outputs = [node for node in source.nodes if node.output not in others], [value]
        nodes = needed_nodes(part)
        given = {v: interpreter.get_tensor(indices[v.name]) for node in nodes for v in node.operands if v in others}
        own = {v: graph.input(array.shape, array.dtype, quantization=v.quantization) for v, array in given.items()}
        for node in nodes:
            add_node(graph, replace(node, inputs=[own.get(each, each) for each in node.inputs]))
        graph.output(value)
        assert_agree(dw.Model(graph, device)(*given.values()), [interpreter.get_tensor(indices[name])])
        checked += 1
    assert checked == sum(MODELS[case]["ops"].values())


@pytest.mark.parametrize("name", MODELS)
def test_planned_memory(name):
    [compiled] = _load(name, "cpu")._compiled.entries.values()
    assert compiled.memory.nbytes <= 1.2 * compiled.memory.most_alive
