"""After a model's first few image sizes, its kernels serve any size, and little is kept for past ones."""

import numpy as np
import onnx_cases
import pytest
import tflite_cases
from model_checks import assert_agree, check
from sampling import on_devices

import depthwise as dw
from depthwise.graph import model as models

_OPERATORS = {f"{each.__name__}-{name}": (each, name) for each in (onnx_cases, tflite_cases) for name in each.NAMES}


@on_devices("case", _OPERATORS, cpu=25, opencl=1, gles=5, simulated=3, cuda=60)
def test_operator_with_kernels_for_any_size(device, case, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_FIXED_SIZES", 0)
    cases, name = case
    check(built := cases.build(name), built.values, tmp_path, device, steps=cases is onnx_cases)


def _segmenter():
    c = onnx_cases.Case(13, "float32", 0)
    y = c.add("Conv", c.x((1, 3, "h", "w")), c.numbers(8, 3, 3, 3) / 8, strides=[2, 2], pads=[1] * 4)
    y = c.add("Conv", c.add("Conv", y, c.numbers(8, 1, 3, 3) / 8, group=8, pads=[1] * 4), c.numbers(8, 8, 1, 1))
    y = c.add("Mul", y, c.add("Sigmoid", c.add("GlobalAveragePool", y)))
    pooled = c.add("MaxPool", y, kernel_shape=[3, 3], pads=[1] * 4)
    y = c.add("ConvTranspose", c.add("Concat", y, pooled, axis=1), c.numbers(16, 3, 2, 2) / 8, strides=[2, 2])
    c.add("Softmax", c.add("Resize", y, None, [1.0, 1.0, 2.0, 2.0], mode="linear"), axis=1)
    return c


@on_devices("unused", {"": None}, cpu=1, opencl=0, gles=0, simulated=0, cuda=1)
def test_new_size_compiles_nothing(device, unused, monkeypatch):
    monkeypatch.setattr(models, "_FIXED_SIZES", 1)
    c, programs = _segmenter(), []
    model = dw.load(c.content(), device)
    for size in [(32, 32), (40, 56), (41, 57), (71, 37), (26, 90)]:
        x = c.numbers(1, 3, *size)
        assert_agree(model(x), c.reference([x]))
        programs.append({each.source for each in model._for(model._runtime, (x.shape,)).executable.programs})
    assert programs[3] | programs[4] <= programs[1] | programs[2] or device != "cpu"


def test_memory_for_past_sizes_is_bounded(monkeypatch):
    monkeypatch.setattr(models, "_KEPT_BYTES", 1 << 20)
    graph = dw.Graph()
    graph.output(graph.apply("activation", graph.input((1, None)), activation="relu"))
    model = dw.Model(graph)
    for length in [*range(50_000, 60_000, 1000), 50_000, 51_000]:
        assert model(np.ones((1, length), np.float32))[0].all()
        kept = [each.idle_bytes for each in model._compiled.entries.values()]
        assert sum(kept) <= (1 << 20) + max(kept)
    assert len(kept) == 10


def test_size_that_was_evicted_gives_the_same_bits_again(monkeypatch):
    monkeypatch.setattr(models, "_FIXED_SIZES", 1)
    monkeypatch.setattr(models, "_KEPT_BYTES", 0)
    c = _segmenter()
    model, inputs = dw.load(c.content()), [c.numbers(1, 3, *size) for size in [(32, 32), (40, 56), (41, 57), (71, 37)]]
    before = [model(x)[0].tobytes() for x in inputs]
    assert len(model._compiled.entries) == 2
    assert [model(x)[0].tobytes() for x in inputs[::-1]] == before[::-1]


def test_size_that_does_not_suit_the_strides_is_named():
    c = onnx_cases.Case(13, "float32", 0)
    x = c.x((1, 3, "h", "w"))
    halved = c.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    c.add("Add", x, c.add("Resize", halved, None, [1.0, 1.0, 2.0, 2.0]))
    with pytest.raises(dw.ModelError, match=r"inputs of shapes \(1, 3, 7, 8\).*strides divide"):
        dw.load(c.content())(c.numbers(1, 3, 7, 8))
