"""Public models with transposed layers, state, or operators to hand over, beside their own runtimes."""

from pathlib import Path

import numpy as np
import onnxruntime
import public_data
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from model_checks import assert_agree, random_values
from PIL import Image, ImageDraw

import depthwise as dw

pytestmark = public_data.needed
FOLDER = Path(public_data.FOLDER or ".")
MODELS = {row["file"]: row for row in public_data.rows("more_models").values()}
# How many parts of a model are handed over, by the start of its name.
_PARTS = {"ssd": 1, "gtcrn": 6, "silero": 1, "yamnet": 1, "minifas": 1, "deimv2": 1, "movenet": 1}
_SMALL = ("microwakeword", "silero")


def _peer(name):
    path = str(FOLDER / "more_models" / name)
    if name.endswith(".onnx"):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(path, options)
        return lambda *arrays: session.run(None, {p.name: x for p, x in zip(session.get_inputs(), arrays, strict=True)})
    # The reference kernels lack MediaPipe's operator.
    kernels = OpResolverType.AUTO if "selfie" in name else OpResolverType.BUILTIN_REF
    interpreter = Interpreter(path, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()

    def call(*arrays):
        for port, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]

    return call


def _input(random, info, shape):
    """A photograph where the model takes one."""
    if info.dtype == np.int64:
        return np.full(shape, 16000 if info.name == "sr" else 1)
    if len(shape) != 4 or 3 not in shape[1::2]:
        values = random_values(random, shape, info.dtype)
        return values / 8 if info.dtype.kind == "f" else values
    size = shape[1:3] if shape[3] == 3 else shape[2:]
    picture = Image.open(FOLDER / "samples" / "cat.bmp").convert("RGB").resize(size[::-1])
    if info.name == "x":  # the detector of text
        ImageDraw.Draw(picture).text((20, 20), "A cat on a mat", "white", font_size=32)
    x = np.asarray(picture)[None]
    x = x if shape[3] == 3 else x.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(x / 255 if info.dtype.kind == "f" else x, info.dtype)


def _cases():
    for device in ("cpu", "opencl", "gles", "cuda"):
        for name in MODELS:
            is_default = device == "cuda" or (name.startswith(_SMALL) and device != "opencl")
            yield pytest.param(device, name, id=f"{device}-{name}", marks=() if is_default else pytest.mark.full)


@pytest.mark.parametrize(("device", "name"), list(_cases()), indirect=["device"])
def test_model(device, name):
    model, peer, row = dw.load(FOLDER / "more_models" / name, device), _peer(name), MODELS[name]
    assert len(model.handed_over) == _PARTS.get(name.split("_")[0], 0)
    random, inputs = np.random.default_rng(0), []
    for _ in range(12 if "streaming" in row["kind"] else 1):
        # State that is passed in and out follows the first input, and the first output.
        fresh = [_input(random, info, each["shape"]) for info, each in zip(model.inputs, row["inputs"], strict=True)]
        inputs = fresh[: len(fresh) - len(inputs)] + inputs
        expected = peer(*inputs)
        results = model(*inputs)
        if "deimv2" in name:  # far down its ranking, scores that differ in their last bits change places
            results, expected = ([y[:, :30] for y in each] for each in (results, expected))
        assert_agree(results, expected)
        inputs = results[1:]
