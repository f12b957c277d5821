"""Graphs built in Python, and what a model promises of its calls."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import depthwise as dw
from depthwise import runtimes
from depthwise.graph import model as models

RNG = np.random.default_rng(0)
DEPTHWISE, POINTWISE = (RNG.standard_normal(shape).astype(np.float32) for shape in ((3, 3, 1, 8), (1, 1, 8, 5)))


def _graph(shape=(None, 12, 12, 8), name="image"):
    graph = dw.Graph()
    x = graph.input(shape, name=name)
    y = graph.apply("conv2d", x, DEPTHWISE, padding="same", activation="relu", name=name)
    y = graph.apply("mean", graph.apply("conv2d", y, POINTWISE, name=name), axes=(1, 2), name=name)
    graph.output(y, "scores")
    graph.output(graph.apply("arg_max", y), "class")
    return graph


def _image(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def _check(results, x):
    planes = torch.from_numpy(np.float64(x)).permute(0, 3, 1, 2)
    hidden = torch.conv2d(planes, torch.from_numpy(DEPTHWISE).double().permute(3, 2, 0, 1), padding=1, groups=8)
    expected = hidden.relu().mean((2, 3)).numpy() @ POINTWISE[0, 0]
    scores, classes = map(np.asarray, results)
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    np.testing.assert_array_equal(classes, expected.argmax(1), strict=True)


def test_results_are_the_kind_of_array_given(device):
    model, x = dw.Model(_graph(), device), _image(2, 12, 12, 8)
    for given in (x, x, torch.from_numpy(x), dw.to_device(x, device), np.asfortranarray(x), x.astype(">f4")):
        results = model(given)
        assert isinstance(results, list) and {type(each) for each in results} == {type(given)}
        _check(results, x)


def test_with_no_device_it_runs_where_its_input_is(opencl):
    x = _image(1, 12, 12, 8)
    results = dw.Model(_graph())(dw.to_device(x, opencl))
    assert results[0].device.backend == "opencl"
    _check(results, x)
    with pytest.raises(dw.ArgumentError, match="is on opencl"):
        dw.Model(_graph(), "cpu")(dw.to_device(x, opencl))


@pytest.mark.parametrize("stays", [False, True], ids=["host", "device"])
def test_later_calls_leave_earlier_results_alone(device, stays):
    model, images = dw.Model(_graph(), device), _image(3, 1, 12, 12, 8)
    kept = [model(dw.to_device(x, device) if stays else x) for x in images]
    for results, x in zip(kept, images, strict=True):
        _check(results, x)


@pytest.mark.parametrize("device", [*runtimes.BACKENDS[1:], "simulated"], indirect=True)
def test_only_the_first_run_allocates(device, monkeypatch):
    model, x = dw.Model(_graph(), device), _image(1, 12, 12, 8)
    given = [x, dw.to_device(x, device)]
    for each in given:
        _check(model(each), x)
    gc.collect()
    for name in ("allocate", "upload", "upload_shared"):
        monkeypatch.setattr(runtimes.get(device), name, lambda *_: pytest.fail("it allocated"))
    if device == "gles":
        monkeypatch.setattr("depthwise.runtimes.gles.runtime._Buffer.__init__", lambda *_: pytest.fail("it allocated"))
    for each in given * 3:
        _check(model(each), x)


def test_a_cuda_stream_is_not_used_after_the_call_that_was_on_it(simulated, monkeypatch):
    model, x, orders = dw.Model(_graph(), simulated), _image(1, 12, 12, 8), []
    monkeypatch.setattr(runtimes.get(simulated), "order", lambda *streams: orders.append(streams))
    _check(model(dw.DeviceArray(replace(dw.to_device(x, simulated)._tensor, stream=7))), x)
    default = runtimes.get(simulated).default_stream
    assert orders == [(default, 7), (7, default)]
    _check(model(x), x)
    assert len(orders) == 2


def test_memory_that_a_cuda_graph_holds_outlives_the_kept_shapes(simulated, monkeypatch):
    monkeypatch.setattr(models, "_KEPT_SHAPES", 1)
    model, images = dw.Model(_graph((None, 3, 3, 8)), simulated), [_image(batch, 3, 3, 8) for batch in (1, 2)]
    first, second = (dw.to_device(x, simulated) for x in images)
    with monkeypatch.context() as capturing:
        capturing.setattr(runtimes.get(simulated), "is_capturing", lambda stream: True)
        model(first)
    [held] = [weakref.ref(compiled.idle[0]) for compiled in model._compiled.entries.values()]
    _check(model(second), images[1])
    gc.collect()
    assert held() is not None


def test_open_sizes_may_change_and_the_kept_ones_are_bounded(monkeypatch):
    monkeypatch.setattr(models, "_KEPT_SHAPES", 3)
    model = dw.Model(_graph((None, "height", "width", 8)))
    assert [each.shape for each in model.inputs + model.outputs] == [(None, None, None, 8), (None, 5), (None,)]
    for shape in [(1, 5, 7), (3, 5, 7), (1, 1, 1), (2, 20, 3), (1, 9, 9), (1, 6, 11), (1, 13, 4), (1, 5, 7)]:
        _check(model(x := _image(*shape, 8)), x)
    assert len(model._compiled.entries) == 3


def test_threads_share_a_model(device):
    model, images = dw.Model(_graph(), device), _image(48, 1, 12, 12, 8)
    with ThreadPoolExecutor(16) as pool:
        for results, x in zip(pool.map(model, images), images, strict=True):
            _check(results, x)


def test_thread_count_may_change_between_calls():
    model, x = dw.Model(_graph((2, 96, 96, 8))), _image(2, 96, 96, 8)
    for count in (1, 2, 1):
        dw.set_num_threads(count)
        _check(model(x), x)


def test_model_can_be_pickled_and_outlives_changes_to_its_graph():
    graph, x = _graph(), _image(2, 12, 12, 8)
    model = dw.Model(graph)
    graph.output(graph.inputs[0])
    for each in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        _check(each(x), x)


def test_no_name_reaches_generated_code_or_steers_the_terminal(device):
    model = dw.Model(_graph((1, 3, 17, 8), "*/ évil\x1b[2J\n"), device)
    summary, [compiled] = model.summary(), model._compiled.entries.values()
    sources = [spec.source for spec in compiled.executable.programs]
    assert sources and not any("vil" in source for source in sources)
    assert "évil?[2J?" in summary


def test_summary_shows_fusion_memory_and_times(device):
    graph = dw.Graph()
    y = graph.apply("conv2d", graph.input((1, 4, 4, 8)), POINTWISE)
    y = graph.apply("exp", graph.apply("clip", y, lower=0, upper=6), name="last")
    graph.output(y)
    _, head, first, second, counts, memory, total = dw.Model(graph, device).summary(times=True).splitlines()
    assert head.split()[-1] == "µs" and total.startswith("time: ")
    assert first.split()[:-1] == ["pointwise", "clip1", "1×4×4×5", "float32", "clip"]
    assert second.split()[:-1] == ["exp", "last", "1×4×4×5", "float32", "yes"]
    assert counts.endswith("1 in place") and memory.startswith("peak memory: 0.9 KiB")


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((), dw.ArgumentTypeError, r"takes 1 inputs \('image'\), and was given 0"),
        ((np.zeros((1, 12, 12, 8)),), dw.ArgumentTypeError, "has type float64, and the model takes float32"),
        ((_image(1, 8, 12, 12),), dw.ArgumentError, r"has shape \(1, 8, 12, 12\), and the model takes"),
        ((_image(12, 12, 8),), dw.ArgumentError, "has shape"),
        ((_image(0, 12, 12, 8),), dw.ArgumentError, "must not be empty"),
        (("image.png",), dw.ArgumentTypeError, "give an array"),
    ],
)
def test_bad_inputs(inputs, error, message):
    with pytest.raises(error, match=message):
        dw.Model(_graph())(*inputs)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.apply("lstm", x), "operator is 'lstm'"),
        (lambda g, x: g.apply("add", x), "has 1 inputs; it takes 2"),
        (lambda g, x: g.apply("exp", x, axis=1), "no attribute 'axis'"),
        (lambda g, x: g.apply("max_pool", x), "needs the attribute window"),
        (lambda g, x: g.apply("add", x, dw.Graph().input((1,))), "no value of this graph"),
        (lambda g, x: g.apply("add", x, np.ones(5)), "do not broadcast"),
        (lambda g, x: g.apply("conv2d", x, np.ones((3, 3, 3, 4))), "its weights have shape"),
        (lambda g, x: g.apply("conv2d", x, np.ones((9, 9, 8, 4))), "its window spans 9"),
        (lambda g, x: g.apply("conv_transpose2d", x, x), "must be constants"),
        (lambda g, x: g.apply("reshape", x, shape=(7, -1)), "cannot take the shape"),
        (lambda g, x: g.apply("softmax", x, axis=4), "names axis 4"),
        (lambda g, x: g.apply("exp", g.apply("arg_max", x)), "it computes on int64"),
        (lambda g, x: g.apply("mod", g.apply("floor", x), 2), "cannot run: floor, mod"),
    ],
)
def test_bad_graphs(build, message):
    graph = dw.Graph()
    with pytest.raises(dw.ModelError, match=message):
        graph.output(build(graph, graph.input((1, 4, 4, 8))))
        dw.Model(graph)


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"tune": "fast"}, {"device": "tpu"}])
def test_bad_options(options):
    with pytest.raises(dw.ArgumentError, match=next(iter(options))):
        dw.Model(_graph(), **options)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integer_results_pass_through_dlpack(dtype):
    values = np.arange(5, dtype=dtype)
    np.testing.assert_array_equal(np.from_dlpack(dw.to_device(values, "cpu")), values, strict=True)
