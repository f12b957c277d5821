"""What users stored with release 0.1.0 still opens, and gives the same results. That release made the files."""

import copy
import json
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import released_programs as programs
import torch
import trials
from released_programs import numbers, tensor

import depthwise as dw
import depthwise.torch as dwt
from depthwise import bench, runtimes
from depthwise.runtimes.cpu.runtime import CpuRuntime
from depthwise.selection import entries

FOLDER = Path(__file__).parent / "data" / "released"
TUNED_SCHEDULES = {
    name: dw.Schedule(each["name"], **each["options"])
    for name, each in json.loads((FOLDER / "tuned_schedules.json").read_text()).items()
}


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def known(name):
    with np.load(FOLDER / "known.npz") as arrays:
        return arrays[name]


@pytest.mark.parametrize("case", TUNED_SCHEDULES)
def test_a_call_runs_the_schedule_that_was_stored_for_it(case, own_cache, simulated, monkeypatch):
    """No stored schedule was that release's default."""
    kind, name = case.split("-", 1)
    monkeypatch.setitem(runtimes._by_name, "cpu", programs.baseline_cpu(CpuRuntime))
    assert dw.import_tuning(FOLDER / "tuning.json") == len(TUNED_SCHEDULES)
    with trials._launches() as launched:
        result = programs.TUNED_CALLS[kind][name](simulated if kind == "gpu" else "cpu")
    assert {recipe.schedule for recipe in launched} == {TUNED_SCHEDULES[case]}
    np.testing.assert_array_equal(result, known(case), strict=True)


def test_the_cpu_has_the_kind_of_name_that_tuning_results_hold():
    assert re.fullmatch(r"(x86_64|aarch64) [\w-]+, (128|256|512)-bit vectors", runtimes.get("cpu").device.description)


def test_a_tuning_file_is_exported_as_it_was_imported(own_cache, tmp_path):
    dw.import_tuning(FOLDER / "tuning.json")
    dw.export_tuning(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads((FOLDER / "tuning.json").read_text())


def test_the_results_of_autotune():
    results = load("autotune_results")
    assert [result.schedule for result in results] == list(TUNED_SCHEDULES.values())
    first, problem = results[0], results[0].problem
    assert (first.effort.name, first.effort.seconds, first.batch, first.was_stored) == ("rapid", 2.4, 2, False)
    assert first.default_us == 10 and first.gain == 10 / first.best_us > 1
    assert (problem.layout, problem.dtype, problem.channels) == ("NHWC", "float32", 8)
    assert (problem.rows.size, problem.cols.size, problem.taps, problem.access.alignment) == (6, 7, 9, 16)
    assert all("channels" in str(result.problem) and "schedule=" in repr(result) for result in results)
    stored = [entry["problem"] for entry in json.loads((FOLDER / "tuning.json").read_text())["entries"]]
    opened = [entries.key(result.problem, runtimes.get("cpu").device)["problem"] for result in results]
    assert all(each in stored for each in opened) and all(each in opened for each in stored)


def test_values_equal_those_made_today():
    fixed_point = {"multipliers": [2**30, 2**30 + 5], "shifts": [3, 4]}
    made = {
        "schedule": dw.Schedule("channels", rows=2, columns=3),
        "activation": dw.Activation("clamp", upper=6),
        "quants": [
            programs.QUANT,
            dw.Quant((0.5, 3), ([0.25, 0.5], 0), (2.0, -5), "onnx", bounds=(-100, 100), pre_activation=(0.125, 1)),
            dw.Quant((None, 3), (None, 0), (None, -5), **fixed_point),
        ],
        "quantizations": [dw.Quantization(0.5, 3), dw.Quantization([0.5, 0.25], 0, axis=3)],
    }
    for name, values in made.items():
        pairs = zip(load(name), values, strict=True) if isinstance(values, list) else [(load(name), values)]
        for stored, value in pairs:
            assert (stored, hash(stored), repr(stored)) == (value, hash(value), repr(value))


def test_values_serve_as_arguments():
    x, w = numbers(2, 6, 7, 8), numbers(3, 3, 8)
    plan = dw.plan(x, w, activation=load("activation"), schedule=load("schedule"))
    assert (plan.schedule.name, plan.schedule["rows"], plan.schedule["columns"]) == ("channels", 2, 3)
    np.testing.assert_array_equal(plan(x), known("cpu-half-open-clamp"))
    y = dw.conv2d(
        x.astype("int8"), w.astype("int8"), numbers(8, dtype="int32"), quant=load("quants")[0], activation="relu"
    )
    np.testing.assert_array_equal(y, known("cpu-int8"))


def test_a_device(simulated):
    device = load("device")
    assert (str(device), device.description, device.is_gpu) == (simulated, "a simulated GPU", True)
    assert device.dtypes and dw.to_device(numbers(2), device).device == runtimes.get(simulated).device


def test_device_arrays():
    for array, dtype in zip(load("device_arrays"), ("float32", "bfloat16", "int8"), strict=True):
        assert isinstance(array, dw.DeviceArray) and str(array.device) == "cpu"
        np.testing.assert_array_equal(array.numpy(), numbers(2, 3, dtype=dtype), strict=True)


def test_errors():
    kinds = [dw.ArgumentError, dw.ArgumentTypeError, dw.DeviceError, dw.Error, dw.ModelError, dw.OutOfMemoryError]
    assert [(type(error), str(error)) for error in load("errors")] == [(kind, "a message") for kind in kinds]


@pytest.mark.parametrize("name", ["graph", "graph_model"])
def test_a_graph_with_every_operator(name):
    model = dw.Model(load(name)) if name == "graph" else load(name)
    assert model.inputs == [dw.TensorInfo("image", (None, 6, 6, 4), np.dtype("float32"), None)]
    outputs = model(numbers(2, 6, 6, 4))
    assert len(outputs) == 15
    for index, y in enumerate(outputs):
        error = 1e-3 if y.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(y, known(f"graph-{index}"), error, error, err_msg=model.outputs[index].name)


def test_a_graph_can_be_added_to():
    graph = load("graph")
    graph.output(graph.apply("multiply", graph.inputs[0], np.float32(2)), "twice")
    x = numbers(2, 6, 6, 4)
    np.testing.assert_array_equal(dw.Model(graph)(x)[-1], 2 * x)


def test_a_model_from_a_tflite_file_gives_litert_s_result():
    model = load("tflite_model")
    np.testing.assert_array_equal(model(numbers(1, 6, 6, 4, dtype="int8"))[0], known("tflite"), strict=True)
    assert load("tensor_infos") == model.inputs + model.outputs
    assert load("tensor_infos")[0] == dw.TensorInfo("t0", (1, 6, 6, 4), np.dtype("int8"), dw.Quantization(0.5, 3))


def test_a_model_from_an_onnx_file_gives_onnx_runtime_s_result():
    np.testing.assert_allclose(load("onnx_model")(numbers(2, 4, 6, 6))[0], known("onnx"), rtol=1e-5)


def test_the_benchmark_s_records():
    network, settings, records = load("bench")
    assert settings == bench.Settings(dtype="int8", batch=2, threads=1, peers=False, rounds=1)
    parameters = {"weights": numbers(3, 3, 8, dtype="int8"), "quant": programs.QUANT, "dtype": "int8"}
    assert network == bench.Network((bench.Layer("first", (6, 7), 8, (3, 3), **parameters),), ("a reason",))
    np.testing.assert_array_equal(network.layers[0].weights, numbers(3, 3, 8))
    for record, figures in zip(records, json.loads((FOLDER / "bench.json").read_text()), strict=True):
        today = json.loads(json.dumps(record.as_dict()))
        assert {name: today[name] for name in figures} == figures
    assert bench.geometric_means(records)["speedup"] == {"pytorch": pytest.approx(2)}


def test_a_report():
    report = load("report")
    assert isinstance(report, dwt.Report) and report == dwt.report(dwt.convert(programs.layers()))
    assert report[1] == dwt.Entry("1", "Conv2d", "left", "not depthwise: groups is 1")


def test_a_converted_model_that_was_saved_whole(own_cache):
    model, plain = torch.load(FOLDER / "converted.pt", weights_only=False), programs.layers()
    assert dwt.report(model) == load("report") and isinstance(model[5], programs.CausalConv1d)

    def results(model):
        x = tensor(2, 4, 5, 6).requires_grad_()
        y = model(x)
        return y, torch.autograd.grad(y, [x, *model.parameters()], tensor(*y.shape))

    with trials._launches() as launched:
        torch.testing.assert_close(results(model), results(plain), rtol=1e-4, atol=1e-2)
    # Five layers have three passes each.
    assert len({recipe.problem for recipe in launched}) == 15
    assert list(map(type, dwt.revert(copy.deepcopy(model)))) == list(map(type, plain))


def test_a_saved_model_is_still_tuned_as_it_was_told(own_cache, monkeypatch):
    model, efforts = torch.load(FOLDER / "converted.pt", weights_only=False), []
    monkeypatch.setattr("depthwise.tuning.search.tune", lambda request, effort, *_, **__: efforts.append(effort))
    with torch.no_grad():
        model[:3](tensor(2, 4, 5, 6))
    assert efforts == [("rapid", 0.01)]


@pytest.mark.parametrize("batch", [2, 3])
def test_an_exported_program(batch):
    program = torch.export.load(FOLDER / "exported.pt2")
    operators = {str(node.target).split(".")[1] for node in program.graph.nodes if "depthwise." in str(node.target)}
    assert operators == {"convolution", "transposed_convolution", "causal_conv1d", "causal_conv1d_update"}
    x, state, plain = tensor(batch, 4, 6, 6), tensor(batch, 4, 3), programs.filled(programs.Exported())

    y = plain.up(plain.down(x))
    line = torch.nn.functional.silu(torch.conv1d(y.flatten(2), plain.weight[:, None], plain.bias, 1, 2, 1, 4)[..., :-2])
    window = torch.cat([state[..., 1:], line[..., -1:]], -1)
    expected = y, line, (window * plain.weight).sum(-1) + plain.bias
    torch.testing.assert_close(program.module()(x, state), expected)
    torch.testing.assert_close(state, window)


@pytest.mark.parametrize(
    "path", sorted(path for path in FOLDER.glob("*.*") if path.suffix != ".py"), ids=lambda path: path.name
)
def test_no_file_names_a_folder_of_the_machine_that_made_it(path):
    contents = [path.read_bytes()]
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            contents += map(archive.read, archive.namelist())
    assert not any(re.search(rb"/(tmp|home|root|work|usr)/|site-packages|\.py\b", each) for each in contents)
