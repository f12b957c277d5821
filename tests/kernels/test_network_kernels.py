"""The kernels of a network's operators, on random shapes: right, and inside their arrays, on every kind of device."""

import math
from dataclasses import replace

import numpy as np
import pytest
from graph_cases import GraphCase, named
from guarded import ENDS, IS_AVAILABLE
from isolated_runs import run_isolated
from sampling import on_devices
from simulator import SimulatedRuntime

import depthwise as dw
from depthwise import runtimes
from depthwise.graph import pairing
from depthwise.runtimes.cpu.runtime import CpuRuntime

needs_guards = pytest.mark.skipif(not IS_AVAILABLE, reason="guard pages need mprotect")
_LAYERS = ("pointwise", "dense", "planar", "fully_connected", "residual")


@on_devices("entry", named(3), opencl=10, gles=30, cuda=100)
def test_operator(device, entry):
    case = GraphCase(*entry)
    case.check(*dw.Model(case.graph, device)(*case.inputs))


@needs_guards
@on_devices("entry", named(12), cpu=100)
def test_operator_stays_inside_its_arrays(device, entry):
    case = GraphCase(*entry)
    for end in ENDS:
        case.check(*run_isolated(case.graph, case.inputs, device, end))


@needs_guards
@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 16), (64, 32)])
@on_devices("entry", named(2), cpu=12)
def test_operator_with_other_vectors(device, entry, vector_bytes, registers, monkeypatch):
    host = runtimes.get("cpu").target
    integers = min(vector_bytes, host.integer_bytes)
    target = replace(host, vector_bytes=vector_bytes, registers=registers, narrower_integers=integers)
    monkeypatch.setitem(runtimes._by_name, "cpu", CpuRuntime(target))
    case = GraphCase(*entry)
    case.check(*run_isolated(case.graph, case.inputs, device))


@on_devices("entry", named(6), simulated=100)
def test_operator_on_a_large_gpu(device, entry):
    """Its threads share sums, and use dot products. The simulator checks bounds, alignment and races."""
    case = GraphCase(*entry)
    [result] = run_isolated(case.graph, case.inputs, device)
    case.check(result)
    if case.is_quantized and entry[0] in _LAYERS:
        np.testing.assert_array_equal(result, *dw.Model(case.graph)(*case.inputs))


@on_devices("entry", named(4, _LAYERS), simulated=20)
def test_layer_with_several_pixels_for_a_thread(device, entry, monkeypatch):
    monkeypatch.setattr("depthwise.kernels.network.split_reduction._THREADS_PER_UNIT", 4)
    small = SimulatedRuntime(replace(runtimes.get(device).target, units=1))
    monkeypatch.setitem(runtimes._by_name, device, small)
    case = GraphCase(*entry)
    case.check(*run_isolated(case.graph, case.inputs, device))


def _separable(dtype, seed, dilation=1):
    rng, graph = np.random.default_rng(seed), dw.Graph()
    channels, filters, taps, stride = (int(rng.choice(each)) for each in ((8, 20, 48), (5, 16, 24), (3, 5), (1, 2)))
    shape = (int(rng.integers(1, 3)), int(rng.integers(9, 70)), int(rng.integers(5, 40)), channels)
    scales = dw.Quantization(0.05, 3) if dtype == "int8" else None

    def weights(*shape):
        values = rng.integers(-127, 128, shape)
        return graph.constant(np.int8(values), quantization=dw.Quantization(0.002)) if scales else values / 500

    x = graph.input(shape, dtype, quantization=scales)
    geometry = {"stride": stride, "dilation": dilation, "padding": "same"}
    y = graph.apply("conv2d", x, weights(taps, taps, 1, channels), **geometry, activation="relu")
    y = graph.apply("conv2d", y, weights(1, 1, channels, channels if stride == 1 else filters))
    graph.output(graph.apply("add", y, x) if stride == 1 else y)
    return graph, rng.integers(-128, 128, shape).astype(dtype)


@needs_guards
@on_devices("entry", {f"{t}-{s}": (t, s) for t in ("float32", "float16", "int8") for s in range(10)}, cpu=6)
def test_pair_gives_the_bits_of_its_two_layers(device, entry, monkeypatch):
    graph, x = _separable(*entry)
    monkeypatch.setattr(pairing, "faster_pair", lambda layer, pointwise: None)
    [apart] = dw.Model(graph)(x)
    monkeypatch.setattr(pairing, "faster_pair", lambda layer, pointwise: layer.paired(pointwise))
    assert "1 depthwise + pointwise" in dw.Model(graph).summary()
    for end in ENDS:
        np.testing.assert_array_equal(*run_isolated(graph, [x], device, end), apart)


@pytest.mark.parametrize(("dtype", "seed"), [("float32", 1), ("int8", 1), ("int8", 2), ("int8", 3)])
def test_a_dilated_layer_is_paired_only_if_its_strips_are_adjacent_rows(dtype, seed, monkeypatch):
    graph, x = _separable(dtype, seed, dilation=3)
    monkeypatch.setattr(pairing, "faster_pair", lambda layer, pointwise: None)
    [apart] = dw.Model(graph)(x)
    monkeypatch.setattr(pairing, "faster_pair", lambda layer, pointwise: layer.paired(pointwise))
    np.testing.assert_array_equal(*dw.Model(graph)(x), apart)


@pytest.mark.parametrize("device", [*runtimes.BACKENDS, "simulated"], indirect=True)
@pytest.mark.parametrize("rounding", ["tflite", "onnx"])
def test_quantize_rounds_as_the_host_does_beside_every_tie(device, rounding):
    scale, graph = np.float32(0.0173), dw.Graph(rounding)
    ties = (np.arange(-140, 140, dtype=np.float32) + np.float32(0.5)) * scale
    x = np.concatenate([ties, np.nextafter(ties, 9), np.nextafter(ties, -9), np.float32([np.inf, -1e30, np.nan, 0])])
    graph.output(graph.apply("quantize", graph.input(x.shape), dtype="int8", quantization=dw.Quantization(scale, -3)))
    np.testing.assert_array_equal(*dw.Model(graph, device)(x), dw.quantize(x, scale, -3, "int8", rounding=rounding))


def test_exp_is_accurate_over_its_whole_range(device):
    graph, x = dw.Graph(), np.linspace(-87, 88.7, 4001, dtype=np.float32)
    graph.output(graph.apply("exp", graph.input((None,))))
    model = dw.Model(graph, device)
    np.testing.assert_allclose(*model(x), np.exp(np.float64(x)), rtol=1e-6)
    assert model(np.float32([-np.inf, -200, 89, np.inf]))[0].tolist() == [0, 0, np.inf, np.inf]


def test_erf_is_accurate_over_its_whole_range(device):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 999), np.linspace(0, 5, 2001), [np.inf]], dtype=np.float32)
    graph, x = dw.Graph(), np.concatenate([sizes, -sizes])
    graph.output(graph.apply("erf", graph.input((None,))))
    np.testing.assert_allclose(*dw.Model(graph, device)(x), [math.erf(each) for each in x], rtol=1e-6)
