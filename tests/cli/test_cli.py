"""The `depthwise` command, as a user meets it."""

import json
import os
import subprocess
import sys

import pytest

import depthwise as dw
from depthwise import bench, reference, runtimes
from depthwise.cli import conformance, main

FLOAT_MODELS = [
    "vww_96_float.tflite",
    "face_detection_short_range.tflite",
    "yunet_n_320_320.onnx",
    "version-RFB-320.onnx",
]
ONE_LAYER = ("mobilenet_v2", "--layer", "7x960", "--rounds", "1")


@pytest.fixture
def command(capfd):
    """Run the command in this process, and give its exit status, stdout and stderr."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def wrong_reference(monkeypatch):
    right = reference.conv2d
    monkeypatch.setattr(reference, "conv2d", lambda *arguments, **options: right(*arguments, **options) + 0.5)


def assert_refused(outcome, message):
    status, out, err = outcome
    assert (status, out) == (2, "")
    assert err.startswith("error: ") and err.count("\n") == 1
    assert message in err


def test_devices_lists_each_device_and_each_missing_back_end(command):
    status, out, _ = command("devices")
    assert status == 0
    for device in dw.devices():
        assert any(line.startswith(f"{device} ") for line in out.splitlines())
    for backend, reason in runtimes.missing_backends().items():
        assert f"{backend} is missing: {reason}" in out


def test_check_passes(command, device, request, monkeypatch):
    if not request.config.getoption("--full"):
        whole = conformance.sample
        monkeypatch.setattr(conformance, "sample", lambda *arguments: whole(*arguments)[::-7])
    status, out, _ = command("check", "--device", device)
    assert status == 0, out
    assert "cases match the reference" in out


def test_check_covers_every_type_in_both_layouts():
    types = ("float16", "bfloat16", "float32", "float64", "int8", "uint8")
    covered = {(case.settings.dtype, case.settings.layout) for case in conformance.sample("cpu", types)}
    assert covered == {(dtype, layout) for dtype in types for layout in ("NHWC", "NCHW")}


def test_check_fails_on_a_mismatch(command, wrong_reference, monkeypatch):
    cases = conformance.sample("cpu", ["float32"])[:1]
    monkeypatch.setattr(conformance, "sample", lambda *arguments: cases)
    status, out, _ = command("check")
    assert status == 1
    assert f"FAILED {cases[0]}" in out and "0 of 1 cases" in out


def test_check_does_not_blame_the_device_for_a_bad_setting(command, monkeypatch):
    monkeypatch.setenv("DEPTHWISE_NUM_THREADS", "many")
    assert_refused(command("check"), "DEPTHWISE_NUM_THREADS is 'many'")


@pytest.mark.parametrize(
    ("arguments", "expected"), [(["--version"], dw.__version__), (["-h"], "devices"), (["bench", "-h"], "layout")]
)
def test_customary_options(command, arguments, expected):
    status, out, _ = command(*arguments)
    assert status == 0 and expected in out


@pytest.mark.parametrize("arguments", [["cache"], ["--help"]], ids=["print", "rich"])
def test_closed_pipe_ends_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "depthwise", *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_bench_prints_a_table(command):
    status, out, err = command("bench", *ONE_LAYER, "--threads", "1")
    assert (status, err) == (0, "")
    for heading in ("GB/s", "floor", "XNNPACK", "PyTorch", "OpenVINO", "fastest", "geometric mean", "1 thread"):
        assert heading in out
    (row,) = (line for line in out.splitlines() if line.startswith("mobilenet_v2_7x960_k3"))
    assert row.count("×") == 5


def test_explain_and_tune_take_3d_layers(command, own_cache):
    layer = ("uxnet", "--layer", "6x384", "--layout", "NCDHW")
    status, out, _ = command("explain", *layer)
    assert status == 0 and "NCDHW float32" in out and "depth: 6 -> 6, 7 taps" in out
    status, out, _ = command("tune", *layer, "--effort", "rapid", "--budget", "1", "--json")
    assert status == 0 and [row["name"] for row in json.loads(out)["layers"]] == ["uxnet_6x384_k7"]


def test_bench_names_the_layout_of_3d_layers(command):
    status, out, _ = command("bench", "x3d", "--layer", "7x7x432_k3", "--layout", "NCDHW", "--rounds", 1, "--no-peers")
    assert status == 0 and "float32, NCDHW, batch 1" in out


def test_a_1d_layout_may_be_given_by_its_own_name(command):
    status, out, _ = command("explain", "conformer", "--layout", "ncl")
    assert status == 0 and (status, out) == command("explain", "conformer", "--layout", "NCHW")[:2]


def test_bench_writes_nothing_but_json_to_stdout():
    options = ("--json", "--layout", "nchw", "--batch", "3", "--threads", "1", "--dtype", "float16")
    done = subprocess.run(
        [sys.executable, "-m", "depthwise", "bench", *ONE_LAYER, *options], capture_output=True, check=True
    )
    report = json.loads(done.stdout)
    assert report["settings"].items() >= {"layout": "NCHW", "batch": 3, "threads": 1, "dtype": "float16"}.items()
    (layer,) = report["layers"]
    assert layer["bytes"] == 2 * (2 * 3 * 7 * 7 * 960 + 9 * 960)
    assert layer["floor_share"] == pytest.approx(layer["floor_us"] / layer["time_us"])
    assert "PyTorch" in layer["peers"] and "NHWC" in layer["absent"]["XNNPACK"]


def test_bench_does_not_time_a_wrong_result(command, wrong_reference):
    status, out, _ = command("bench", *ONE_LAYER, "--json")
    (layer,) = json.loads(out)["layers"]
    assert (status, layer["correct"], layer["time_us"]) == (1, False, None)
    status, out, _ = command("bench", *ONE_LAYER)
    assert status == 1 and "WRONG" in out


def test_bench_backward_prints_a_table_or_json(command):
    status, out, err = command("bench", *ONE_LAYER, "--backward", "--threads", "1")
    assert (status, err) == (0, "")
    for words in ("input", "weight", "floor", "PyTorch", "geometric mean", "worst layer, with forward"):
        assert words in out
    report = json.loads(command("bench", *ONE_LAYER, "--backward", "--json")[1])
    assert report["settings"]["backward"] and report["worst_layer"] == "mobilenet_v2_7x960_k3"
    assert report["geometric_means"]["weight_gradient_us"] == pytest.approx(report["layers"][0]["weight_gradient_us"])


@pytest.mark.parametrize("oracle", ["input_gradient", "weight_gradient"])
def test_wrong_gradient_is_not_timed_and_fails_the_check(command, monkeypatch, oracle):
    right = getattr(reference, oracle)
    monkeypatch.setattr(reference, oracle, lambda first, *rest, **options: right(first * 1.01, *rest, **options))
    status, out, _ = command("bench", *ONE_LAYER, "--backward", "--json")
    (layer,) = json.loads(out)["layers"]
    assert (status, layer["correct"], layer["time_us"], layer["weight_gradient_us"]) == (1, False, None, None)
    status, out, _ = command("bench", *ONE_LAYER, "--backward")
    assert status == 1 and "WRONG" in out
    cases = [case for case in conformance.sample("cpu", ["float32"]) if case.settings.backward][:1]
    monkeypatch.setattr(conformance, "sample", lambda *arguments: cases)
    status, out, _ = command("check")
    assert status == 1 and "FAILED NHWC float32 gradients" in out


@pytest.mark.parametrize("model", FLOAT_MODELS)
def test_bench_runs_the_float_models(command, data, device, model, request):
    path = data / "models" / model
    names = [layer.name for layer in bench.load(path).layers]
    if not request.config.getoption("--full"):
        names = [names[0], names[-1]]
    picks = [f"--layer={name}" for name in names]
    status, out, _ = command("bench", path, "--device", device, "--json", "--no-peers", "--rounds", "1", *picks)
    layers = json.loads(out)["layers"]
    assert [(layer["name"], layer["correct"]) for layer in layers] == [(name, True) for name in names]
    assert status == 0 and all(layer["time_us"] > 0 for layer in layers)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "mobilenet"], "mobilenet_v2"),
        (["bench", "absent.onnx"], "cannot be read"),
        (["bench", "model.pt"], ".tflite or .onnx"),
        (["bench", "suite", "--dtype", "int4"], "dtype is 'int4'"),
        (["bench", "suite", "--dtype", "int8", "--backward"], "has no gradients"),
        (["bench", "suite", "--layout", "CHWN"], "layout is 'CHWN'"),
        (["bench", "suite", "--batch", "0"], "batch is 0"),
        (["bench", "suite", "--threads", "-1"], "threads is -1"),
        (["bench", "suite", "--layer", "resnet"], "no layer's name contains 'resnet'"),
        (["bench", "suite", "--device", "abacus"], "abacus"),
        (["check", "--device", "abacus"], "abacus"),
    ],
)
def test_bad_argument_gets_one_line(command, arguments, message):
    assert_refused(command(*arguments), message)


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found</html>", "not a"),
    ],
)
def test_file_that_is_no_model_gets_one_line(command, tmp_path, suffix, content, message):
    path = tmp_path / f"model{suffix}"
    path.write_bytes(content)
    assert_refused(command("bench", path), message)


@pytest.mark.parametrize("model", FLOAT_MODELS)
@pytest.mark.parametrize("kept", [0.001, 0.5, 0.99])
def test_truncated_model_gets_one_line(command, data, tmp_path, model, kept):
    content = (data / "models" / model).read_bytes()
    (tmp_path / model).write_bytes(content[: int(len(content) * kept)])
    assert_refused(command("bench", tmp_path / model), "truncated")


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        ("vww_96_int8.tflite", "int8"),
        ("mobilenet_v1_0.25_128_quant.tflite", "uint8"),
        ("yunet_n_320_qdq_int8.onnx", "int8"),
    ],
)
def test_quantized_model_runs_in_its_own_type(command, data, model, dtype):
    status, out, _ = command("bench", data / "models" / model, "--json", "--rounds", "1", "--layer", "dw09")
    report = json.loads(out)
    assert (status, report["settings"]["dtype"], report["layers"][0]["error_ratio"]) == (0, dtype, 0)
    assert set(report["layers"][0]["peers"]) == {"XNNPACK", "ONNX Runtime"}


def test_8_bit_means_are_given_apart_for_small_filters(command):
    arguments = ("bench", "suite", "--dtype=int8", "--layer=7x960", "--layer=7x768", "--rounds=1", "--no-peers")
    status, out, _ = command(*arguments)
    assert status == 0 and "up to 25 taps" in out and "the other layers" in out
    report = json.loads(command(*arguments, "--json")[1])
    means = [report["geometric_means_by_filter"][group]["time_us"] for group in ("small_filters", "other_layers")]
    assert means == pytest.approx([layer["time_us"] for layer in report["layers"]])


def test_check_fails_on_an_8_bit_mismatch(command, monkeypatch):
    cases, right = conformance.sample("cpu", ["int8"])[:1], reference.quantized_conv2d
    monkeypatch.setattr(conformance, "sample", lambda *arguments: cases)
    monkeypatch.setattr(reference, "quantized_conv2d", lambda *arguments, **options: right(*arguments, **options) | 1)
    status, out, _ = command("check")
    assert status == 1 and "some outputs differ" in out
