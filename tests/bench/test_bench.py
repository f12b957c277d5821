"""The benchmark as a library: layer tables, model readers, peers and records."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import depthwise as dw
from depthwise import bench, reference, runtimes
from depthwise.bench import Layer, Record, Settings, host_timing, on_device, peers
from depthwise.bench.backward import comparison
from depthwise.bench.backward import on_device as backward_on_device
from depthwise.bench.backward.step import Step
from depthwise.bench.layer import same_padding
from depthwise.bench.peers import tflite_writer
from depthwise.bench.records import Measurement, PeerTime
from depthwise.bench.workload import Workload
from depthwise.engine import compile, lower
from depthwise.executable import Buffer
from depthwise.kernels.common.probes import StreamProbe

CENTRED = ((1, 1), (1, 1))
SMALL = Layer("small", (9, 8), 6, (3, 3), padding=CENTRED)
# Between them these need every adaptation that a peer is given.
PEER_LAYERS = [
    Layer("strided", (8, 8), 5, (3, 3), (2, 2), padding=CENTRED, activation=dw.Activation("relu")),
    Layer("same", (8, 10), 3, (3, 3), (2, 2), padding=((0, 1), (0, 1)), multiplier=2, bias=np.arange(6.0)),
    Layer("dilated", (9, 7), 4, (3, 2), dilation=(2, 3), activation=dw.Activation("relu6")),
    Layer("causal", (1, 20), 8, (1, 4), padding=((0, 0), (3, 0))),
    Layer("longer", (1, 20), 8, (1, 4), padding=((0, 0), (2, 2))),
]


def test_suite_is_the_published_one(data):
    def published(row):
        top, left = (row["dilation"] * (row[taps] // 2) for taps in ("kh", "kw"))
        size, taps, pads = (row["h"], row["w"]), (row["kh"], row["kw"]), ((top, top), (left, left))
        stride, dilation = (row["stride"],) * 2, (row["dilation"],) * 2
        return Layer(row["name"], size, row["c"], taps, stride, dilation, pads, row["multiplier"])

    rows = json.loads((data / "suite.json").read_text())
    assert list(bench.NETWORKS["suite"]) == [published(row) for row in rows]


def test_others_lie_outside_the_suite():
    suite, others = ({replace(each, name="") for each in bench.NETWORKS[name]} for name in ("suite", "others"))
    assert not suite & others


@pytest.mark.parametrize("name", bench.NETWORKS)
def test_layers_of_a_network_are_distinct(name):
    layers = bench.load(name).layers
    assert len({layer.name for layer in layers}) == len(layers) > 0


def test_layers_are_picked_by_any_of_several_texts():
    picked = bench.load("suite", only=["k31", "mamba"]).layers
    assert [layer.name.split("_")[0] for layer in picked] == ["replknet", "conformer", "mamba"]


@pytest.mark.parametrize("layer", PEER_LAYERS, ids=lambda layer: layer.name)
def test_multiply_adds_count_only_taps_on_the_image(layer):
    x, w = np.ones((1, *layer.size, layer.channels)), np.ones((*layer.filter, layer.out_channels))
    counts = reference.conv2d(x, w, stride=layer.stride, padding=layer.padding, dilation=layer.dilation)
    assert (layer.output_size, layer.products_per_image) == (counts.shape[1:3], counts.sum())


def save_onnx(path, x_shape, w, **attributes):
    """A Relu and then a Conv, so that the Conv's input has a shape only by inference."""
    bias = np.arange(len(w), dtype=np.float32)
    nodes = [
        helper.make_node("Relu", ["x"], ["positive"]),
        helper.make_node("Constant", [], ["bias"], value=numpy_helper.from_array(bias)),
        helper.make_node("Conv", ["positive", "w", "bias"], ["y"], **attributes),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x_shape)
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "test", [x], [y], [numpy_helper.from_array(w.astype(np.float32), "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return path


@pytest.mark.parametrize(
    ("size", "taps", "attributes"),
    [
        ((9, 8), (3, 2), {"pads": [0, 1, 2, 3], "strides": [2, 1], "dilations": [1, 2]}),
        ((8, 9), (3, 4), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((8, 9), (3, 4), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        ((8, 9), (3, 3), {"auto_pad": "VALID"}),
        ((20,), (4,), {"pads": [3, 0], "strides": [2], "dilations": [2]}),
    ],
)
def test_onnx_layer_computes_what_onnx_runtime_does(tmp_path, size, taps, attributes):
    random = np.random.default_rng(0)
    path = save_onnx(tmp_path / "m.onnx", ("N", 3, *size), random.random((6, 1, *taps)), group=3, **attributes)
    x = random.random((1, 3, *size), np.float32)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": x})

    (layer,) = bench.load(path).layers
    geometry = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
    got = reference.conv2d(x.reshape(1, 3, *layer.size), layer.weights, layer.bias, layout="NCHW", **geometry)
    assert layer.is_1d == (len(size) == 1)
    np.testing.assert_allclose(got[:, :, 0] if layer.is_1d else got, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "group", "message"),
    [
        ((1, 4, 8, 8), (4, 2, 3, 3), 2, "has no depthwise layers"),
        ((1, 4, "H", "W"), (4, 1, 3, 3), 4, "1 with no fixed height and width"),
        ((1, 4, 5, 5, 5), (4, 1, 3, 3, 3), 4, "1 with more than two spatial axes"),
    ],
)
def test_onnx_model_with_nothing_to_run_is_refused(tmp_path, x_shape, w_shape, group, message):
    with pytest.raises(dw.Error, match=message):
        bench.load(save_onnx(tmp_path / "m.onnx", x_shape, np.ones(w_shape), group=group))


def test_tflite_layer_is_read_as_it_was_written(tmp_path):
    size, taps, stride, dilation = (10, 7), (3, 2), (2, 1), (1, 3)
    padding = same_padding(size, taps, stride, dilation)
    layer = Layer("", size, 3, taps, stride, dilation, padding, 2, dw.Activation("relu6"), bias=np.arange(6.0))
    workload = Workload.of(layer, Settings())
    (tmp_path / "m.tflite").write_bytes(tflite_writer.single_layer_model(workload))

    (read,) = bench.load(tmp_path / "m.tflite").layers
    assert read == replace(layer, name="dw00_10x7x3_k3x2s2x1d1x3m2")
    np.testing.assert_array_equal(read.weights, workload.weights)
    np.testing.assert_array_equal(read.bias, workload.bias)


def test_every_depthwise_layer_of_the_public_models_is_found(data):
    models = json.loads((data / "models.json").read_text())
    for model in models:
        path = data / "models" / model["file"]
        # A quantized copy of another model has no listing of its own.
        listed = model.get("depthwise") or next(each for each in models if each["file"] in model["note"])["depthwise"]
        network = bench.load(path)
        # The listing does not count ONNX convolutions of a single channel.
        grouped = [layer for layer in network.layers if layer.channels > 1 or path.suffix == ".tflite"]
        assert (len(grouped), network.left_out) == (sum(listed.values()), ())
        assert network.dtype == (None if model["kind"].startswith("float") else model["kind"].split()[0])


def test_missing_extra_is_named(tmp_path, monkeypatch):
    path = save_onnx(tmp_path / "m.onnx", (1, 2, 4, 4), np.ones((2, 1, 3, 3)), group=2)
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "depthwise.bench.models.onnx_file", raising=False)
    with pytest.raises(dw.Error, match="pip install onnx"):
        bench.load(path)


@pytest.mark.parametrize(("layout", "absent"), [("NHWC", set()), ("NCHW", {peers.XNNPACK})])
def test_every_peer_runs_every_kind_of_layer_quietly(layout, absent, capfd):
    for record in bench.run(PEER_LAYERS, Settings(layout=layout, batch=3, threads=1, rounds=1)):
        assert record.measurement.correct
        assert set(record.measurement.absent) == absent
        assert set(record.measurement.peers) == set(peers.NAMES) - absent
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("dtype", "layout"), [("int8", "NHWC"), ("uint8", "NHWC"), ("int8", "NCHW")])
def test_peers_run_every_kind_of_8_bit_layer_quietly(dtype, layout, capfd):
    present = {peers.ONNX_RUNTIME, peers.XNNPACK} if layout == "NHWC" else {peers.ONNX_RUNTIME}
    for record in bench.run(PEER_LAYERS, Settings(dtype=dtype, layout=layout, batch=3, threads=1, rounds=1)):
        assert (record.measurement.error_ratio, set(record.measurement.peers)) == (0, present), record.measurement
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_8_bit_layer_runs_on_each_device(device, dtype):
    layer = replace(SMALL, bias=np.arange(6.0))
    workload = Workload.of(layer, Settings(device, dtype, batch=3, peers=False, rounds=1))
    assert workload.plan(workload.own_shape()).dtype == dtype
    (record,) = bench.run([layer], workload.settings)
    assert record.measurement.error_ratio == 0 and record.measurement.seconds > 0
    assert record.bytes_moved == 2 * 3 * 9 * 8 * 6 + 9 * 6 + 4 * 6


def test_8_bit_result_one_step_away_is_wrong():
    workload = Workload.of(SMALL, Settings(dtype="uint8"))
    y = workload.plan(workload.probes)(workload.probes)
    assert workload.error_ratio(y) == 0
    y[0, 4, 4, 2] ^= 1
    assert workload.error_ratio(y) > 1


@pytest.mark.parametrize(("stored", "other"), [("int8", "uint8"), ("uint8", "int8")])
def test_quantized_tflite_layer_is_read_as_written_and_runs_in_any_type(tmp_path, stored, other):
    workload = Workload.of(PEER_LAYERS[1], Settings(dtype=stored))
    (tmp_path / "m.tflite").write_bytes(tflite_writer.single_layer_model(workload))
    (read,) = bench.load(tmp_path / "m.tflite").layers
    assert (read.dtype, read.quant.input, read.quant.weights[0]) == (
        stored,
        workload.quant.input,
        workload.quant.weights[0],
    )
    np.testing.assert_array_equal(read.weights, workload.weights, strict=True)
    np.testing.assert_array_equal(read.bias, workload.bias, strict=True)

    moved = Workload.of(read, Settings(dtype=other))
    x, flipped = workload.probes, (workload.probes.view(np.uint8) ^ 128).view(other)
    np.testing.assert_array_equal(moved.plan(flipped)(flipped).view(np.uint8) ^ 128, workload.plan(x)(x).view(np.uint8))
    real, original = (Workload.of(layer, Settings()) for layer in (read, PEER_LAYERS[1]))
    np.testing.assert_allclose(real.bias, original.bias, atol=1e-3)
    np.testing.assert_allclose(
        real.weights, (read.weights - np.float32(read.quant.weights[1])) * read.quant.weights[0], rtol=1e-6
    )


def test_allocation_is_counted_alike(monkeypatch):
    def one_second_with_out(contenders, rounds, threads):
        return [1.0 if "out" in getattr(each.call, "keywords", ()) else 2.0 for each in contenders]

    monkeypatch.setattr("depthwise.bench.on_cpu.interleaved", one_second_with_out)
    (record,) = bench.run([SMALL], Settings(threads=1))
    speedups = {name: peer.speedup for name, peer in record.measurement.peers.items()}
    assert speedups == {peers.XNNPACK: 2.0, peers.PYTORCH: 1.0, peers.ONNX_RUNTIME: 2.0, peers.OPENVINO: 2.0}


def test_peer_with_a_wrong_result_is_absent(monkeypatch):
    monkeypatch.setattr("torch.conv2d", lambda x, *arguments: x)
    (record,) = bench.run([SMALL], Settings(dtype="bfloat16", threads=1, rounds=1))
    assert record.measurement.peers == {}
    assert "differs from the reference" in record.measurement.absent[peers.PYTORCH]
    assert "bfloat16" in record.measurement.absent[peers.ONNX_RUNTIME]


def test_openvino_is_imported_without_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('the telemetry was imported')")
    script = "import sys, depthwise.bench.peers.open_vino; print('openvino' in sys.modules); import openvino_telemetry"
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == ("True\n", "the telemetry was imported\n")


@pytest.mark.parametrize(("reads", "writes", "prefetches"), [(5, 5, False), (8, 2, True), (3, 7, True), (9, 1, False)])
def test_the_floors_probe_reads_and_writes_every_byte(reads, writes, prefetches):
    runtime = runtimes.get("cpu")
    x, y = np.ones((6, reads * 16), np.int32), np.zeros((6, writes * 16), np.int32)
    buffers = [Buffer("source", "output", x.nbytes, 16), Buffer("destination", "output", y.nbytes, 16)]
    probe = StreamProbe(runtime.target, reads, writes, prefetches)
    runtime.prepare(lower.single(probe, 6, buffers, runtime), {}).run(None, x.ctypes.data, y.ctypes.data)
    assert y.min() >= 1 and y.sum() == max(x.size, y.size)


@pytest.mark.parametrize(("dtype", "unaligned"), [("float32", False), ("float32", True), ("int8", True)])
def test_inputs_start_on_a_cache_line_unless_asked_otherwise(dtype, unaligned):
    workload = Workload.of(SMALL, Settings(dtype=dtype, batch=3, unaligned=unaligned))
    images = workload.images("NHWC")
    assert images.ctypes.data % 64 == 16 * unaligned
    np.testing.assert_array_equal(images[[0, -1]], workload.probes)


def test_thread_count_is_restored():
    before = dw.get_num_threads()
    bench.run([], Settings(threads=1 if before > 1 else 2))
    assert dw.get_num_threads() == before


def test_contenders_take_turns():
    turns = []

    def contender(name):
        return host_timing.Timed(lambda: turns[-1:] == [name] or turns.append(name))

    host_timing.interleaved([contender("a"), contender("b")], rounds=3, threads=2)
    assert turns == ["a", "b"] * 3


@pytest.mark.parametrize(("batch", "buffers"), [(1, 64), (16, 9), (1024, 2)])
def test_rotation_exceeds_the_cache_within_limits(batch, buffers):
    workload = Workload.of(Layer("", (28, 28), 256, (3, 3), padding=CENTRED), Settings(batch=batch))
    assert on_device.rotation_length(workload) == buffers


def test_means_cover_the_layers_that_have_each_figure():
    def record(seconds, **speedups):
        times = {name: PeerTime(seconds * speedup, seconds, "") for name, speedup in speedups.items()}
        return Record(SMALL, Measurement("", 0.5, seconds, times), 4000, 1, 1e-6, 0.5e-6)

    wrong = replace(record(1.0), measurement=Measurement("", float("inf")))
    means = bench.geometric_means([record(1e-6, a=2, b=3), record(4e-6, a=8), wrong])
    assert means.pop("speedup") == pytest.approx({"a": 4, "b": 3})
    assert means == pytest.approx({"time_us": 2, "gb_per_s": 2, "floor_share": 0.5, "speedup_over_fastest": 4})


@pytest.mark.parametrize(("layout", "backward"), [("NHWC", False), ("NCHW", True)])
def test_a_3d_layer_runs_beside_the_peers_that_take_it(layout, backward):
    layer = Layer("", (6, 5, 7), 3, (3, 1, 2), (2, 1, 1), padding=((0, 1), (0, 0), (1, 1))).named_by_shape("video")
    assert (layer.name, layer.dilation, layer.output_size) == ("video_6x5x7x3_k3x1x2s2x1x1", (1, 1, 1), (3, 5, 8))
    assert layer.products_per_image == 3 * 8 * 5 * 14
    (record,) = bench.run([layer], Settings(layout=layout, batch=3, threads=1, rounds=1, backward=backward))
    assert record.measurement.correct
    assert list(record.as_dict()["peers"]) == [peers.PYTORCH, *[peers.OPENVINO] * (not backward)]


@pytest.mark.parametrize(("layout", "dtype", "batch"), [("NHWC", "float32", 3), ("NCHW", "bfloat16", 1)])
def test_backward_runs_every_kind_of_layer_beside_pytorch(layout, dtype, batch):
    settings = Settings(dtype=dtype, layout=layout, batch=batch, threads=1, rounds=1, backward=True)
    for record in bench.run(PEER_LAYERS[1:] if layout == "NHWC" else PEER_LAYERS[::3], settings):
        figures = record.as_dict()
        assert (figures["correct"], figures["absent"], list(figures["peers"])) == (True, {}, [peers.PYTORCH])
        assert min(figures[name] for name in ("time_us", "input_gradient_us", "weight_gradient_us")) > 0
        assert figures["forward_backward_us"] == pytest.approx(figures["time_us"] + figures["forward_us"])
        theirs = figures["peers"][peers.PYTORCH]["forward_backward_us"]
        assert figures["forward_backward_speedup"] == pytest.approx(theirs / figures["forward_backward_us"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("opencl", marks=pytest.mark.full), "cuda"], indirect=True)
def test_backward_counts_each_tensor_once(device):
    layer = replace(SMALL, bias=np.arange(6.0))
    (record,) = bench.run([layer], Settings(device, batch=3, peers=False, rounds=1, backward=True))
    assert record.measurement.correct and min(record.measurement.passes.values()) > 0
    assert record.bytes_moved == 4 * (3 * 3 * 9 * 8 * 6 + 2 * 9 * 6 + 6)
    assert record.multiply_adds == 2 * 3 * layer.products_per_image


def test_pytorch_gets_its_fastest_way_to_both_gradients():
    own = {"forward": 1, "input_gradient": 2, "weight_gradient": 3, comparison.BOTH: 4}
    ways = {
        "row": {"forward": 4, "input_gradient": 20, "weight_gradient": 20, comparison.BOTH: 30},
        "column": {"forward": 9, "input_gradient": 10, "weight_gradient": 15, comparison.BOTH: 28},
    }
    peer = comparison.compare(Measurement("", 0.5), own, ways, list).peers[peers.PYTORCH]
    assert (peer.note, peer.seconds, peer.speedup, peer.passes["forward"]) == ("column", 25, 6.25, 4)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_backward_names_the_kernels_that_it_runs(simulated, layout):
    step = Step.of(Workload.of(PEER_LAYERS[1], Settings(simulated, layout=layout, batch=2, backward=True)))
    step.compile()
    compiled = compile.program.cache_info().misses
    assert backward_on_device.error_ratio(step) <= 1
    assert compiled == compile.program.cache_info().misses


def test_reference_gives_the_same_on_several_threads(monkeypatch):
    monkeypatch.setattr("depthwise.bench.workload._PRODUCTS_PER_THREAD", 1)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    assert backward_on_device.error_ratio(Step.of(Workload.of(PEER_LAYERS[1], Settings(batch=3)))) <= 1
