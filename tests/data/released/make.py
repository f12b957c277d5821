"""Made the files in this folder, which every later version must open. Add to them, but never make them again.

It runs on the code of release 0.1.0, commit 809ec80, and with the oldest PyTorch that the project supports:

    PYTHONPATH=RELEASE/src:RELEASE/tests python tests/data/released/make.py
"""

import json
import os
import pickle
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import depthwise as dw
import depthwise.torch as dwt
from depthwise import bench, runtimes
from depthwise.bench.records import Measurement, PeerTime
from depthwise.runtimes.cpu import CpuRuntime
from depthwise.tuner import rig, search
from depthwise.tuning import efforts

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "support"))

import onnx_models  # noqa: E402
import released_programs as programs  # noqa: E402
import tflite_models  # noqa: E402
from released_programs import numbers, tensor  # noqa: E402
from simulator import SimulatedRuntime  # noqa: E402

# The arrays that the stored things gave.
known = {}


def store(name, value):
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))


def tune():
    """Tune with a clock by which the default always loses, so that an entry's use can be seen."""
    timed, schedules, everything = [], {}, []

    def timer(self, kernel):
        timed.append(kernel.recipe.schedule)
        seconds = 1e-5 / len(timed)
        return lambda: seconds

    devices = {"cpu": programs.baseline_cpu(CpuRuntime), "cuda:999": SimulatedRuntime()}
    with (
        mock.patch.dict(runtimes._by_name, devices),
        mock.patch.dict(
            efforts.LEVELS, {name: level._replace(candidates=3, within=99) for name, level in efforts.LEVELS.items()}
        ),
        mock.patch.object(rig.Rig, "timer", timer),
        mock.patch.object(search, "monotonic", lambda: 0.0),
    ):
        for device, (kind, calls) in zip(devices, programs.TUNED_CALLS.items(), strict=True):
            for turn, (name, call) in enumerate(calls.items()):
                timed.clear()
                with dw.autotune(list(efforts.LEVELS)[turn % 3]) as found:
                    known[f"{kind}-{name}"] = call(device)
                (result,) = found
                assert result.schedule != timed[0] and not result.was_stored, name
                schedules[f"{kind}-{name}"] = {"name": result.schedule.name, "options": dict(result.schedule.options)}
                everything.append(result)
    assert dw.export_tuning(HERE / "tuning.json") == len(schedules)
    lines = (f"{json.dumps(name)}: {json.dumps(schedule)}" for name, schedule in schedules.items())
    (HERE / "tuned_schedules.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    store("autotune_results", everything)


def values():
    quants = [
        dw.Quant((0.5, 3), ([0.25, 0.5], 0), (2.0, -5), "onnx", bounds=(-100, 100), pre_activation=(0.125, 1)),
        dw.Quant((None, 3), (None, 0), (None, -5), multipliers=[2**30, 2**30 + 5], shifts=[3, 4]),
    ]
    store("schedule", dw.Schedule("channels", rows=2, columns=3))
    store("activation", dw.Activation("clamp", upper=6))
    store("quants", [programs.QUANT, *quants])
    store("quantizations", [dw.Quantization(0.5, 3), dw.Quantization([0.5, 0.25], 0, axis=3)])
    store("device", SimulatedRuntime().device)
    store("device_arrays", [dw.to_device(numbers(2, 3, dtype=each), "cpu") for each in ("float32", "bfloat16", "int8")])
    store("errors", [getattr(dw, name)("a message") for name in sorted(dw.__all__) if name.endswith("Error")])

    parameters = {"weights": numbers(3, 3, 8, dtype="int8"), "bias": numbers(8, dtype="int32")}
    layer = bench.Layer("first", (6, 7), 8, (3, 3), **parameters, quant=programs.QUANT, dtype="int8")
    settings = bench.Settings(dtype="int8", batch=2, threads=1, peers=False, rounds=1)
    (measured,) = bench.run([layer], settings)
    passes = {"forward": 1e-6, "input_gradient": 1e-6, "weight_gradient": 3e-6}
    peer = PeerTime(8e-6, 4e-6, "a note", {name: 2 * seconds for name, seconds in passes.items()})
    measurement = Measurement("rows", 0.25, 4e-6, {"pytorch": peer}, {"litert": "a reason"}, passes)
    training = bench.Record(bench.Layer("second", (6, 7), 8, (3, 3)), measurement, 1000, 2000, 1e-6, 2e-6, True)
    store("bench", (bench.Network((layer,), ("a reason",)), settings, [measured, training]))
    (HERE / "bench.json").write_text(json.dumps([each.as_dict() for each in (measured, training)], indent=1) + "\n")


def every_operator():
    """A graph's pickle holds each node's attributes, so it has every operator that has a kernel."""
    graph = dw.Graph("onnx")
    apply, x = graph.apply, graph.input((None, 6, 6, 4), name="image")
    x = apply("conv2d", x, numbers(3, 3, 1, 4) / 8, numbers(4), padding="same", activation="relu6")
    x = apply("batch_norm", apply("conv2d", x, numbers(1, 1, 4, 4) / 8), *[numbers(4) ** 2 / 8 + 1] * 4)
    for operator in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "prelu"):
        graph.output(apply(operator, x, numbers(4) + 0.5), operator)
    y = apply("exp", apply("erf", apply("clip", apply("activation", x, activation="silu"), upper=1.5)))
    y = apply("average_pool", apply("max_pool", y, window=2), window=3, padding=1, stride=2)
    y = apply("concatenate", apply("resize", y, size=(5, 5)), apply("pad", y, pads=(1, 1, 2, 0), axes=(1, 2)))
    y = apply("split", apply("slice", y, starts=(1,), stops=(4,), axes=(1,)), axis=3, part=1, parts=2)
    y = apply("gather", apply("tile", y, repeats=(1, 2, 1, 1)), np.array([4, 0]), axis=1)
    graph.output(apply("matmul", y, apply("transpose", y, axes=(0, 1, 3, 2))), "moves")
    for operator in ("mean", "sum", "max"):
        graph.output(apply(operator, x, axes=(1, 2)), operator)
    y = apply("squeeze", apply("unsqueeze", apply("flatten", apply("identity", x)), axes=(1,)), axes=(1,))
    y = apply("fully_connected", y, numbers(144, 6) / 64, numbers(6))
    graph.output(apply("softmax", y), "softmax")
    graph.output(apply("arg_max", y), "arg_max")
    y = apply("expand", apply("reshape", apply("cast", y, dtype="float16"), shape=(-1, 1, 6)), shape=(1, 2, 6))
    graph.output(y, "cast")
    y = apply("quantize", x, dtype="int8", quantization=dw.Quantization(0.37, 3))
    graph.output(apply("dequantize", y), "dequantize")
    return graph


def tflite_net():
    net, walk = tflite_models.Net(), {"strideW": 1, "strideH": 1, "dilationWFactor": 1, "dilationHFactor": 1}
    x, scales = net.input((1, 6, 6, 4), "int8", (0.5, 3)), [0.25, 0.5, 0.125, 0.25]
    w = net.constant(numbers(1, 3, 3, 4, dtype="int8"), (scales, 0, 3))
    bias = net.constant(numbers(4, dtype="int32"), (np.multiply(scales, 0.5), 0))
    stored = {"dtype": "int8", "stored_as": (0.75, -5)}
    y = net.add("DEPTHWISE_CONV_2D", [x, w, bias], "DepthwiseConv2D", depthMultiplier=1, **walk, **stored)
    w = net.constant(numbers(4, 1, 1, 4, dtype="int8"), ([0.125] * 4, 0))
    bias = net.constant(numbers(4, dtype="int32"), ([0.125 * 0.75] * 4, 0))
    y = net.add("CONV_2D", [y, w, bias], "Conv2D", fusedActivationFunction=1, **walk, **stored)
    y = net.add("ADD", [x, y], "Add", **stored)
    y = net.add("AVERAGE_POOL_2D", [y], "Pool2D", strideW=2, strideH=2, filterWidth=2, filterHeight=2, **stored)
    net.add("RESHAPE", [y, net.constant([1, 36])], "Reshape", **stored)
    return net


def onnx_net():
    net = onnx_models.Net()
    x = net.input(["batch", 4, 6, 6])
    y = net.add("Clip", net.add("Conv", x, numbers(4, 1, 3, 3) / 4, numbers(4), group=4, pads=[1] * 4), 0.0, 6.0)
    y = net.add("GlobalAveragePool", net.add("Add", x, net.add("Conv", y, numbers(4, 4, 1, 1) / 4)))
    shape = net.add("Concat", net.add("Gather", net.add("Shape", y), [0]), [-1], axis=0)
    net.add("Softmax", net.add("Gemm", net.add("Reshape", y, shape), numbers(4, 3) / 16, numbers(3) / 4))
    return net


def models(folder):
    graph = every_operator()
    model = dw.Model(graph, "cpu", dtype="float32")
    store("graph", graph)
    store("graph_model", model)
    known.update({f"graph-{index}": y for index, y in enumerate(model(numbers(2, 6, 6, 4)))})
    for name, net, x in (
        ("tflite", tflite_net(), numbers(1, 6, 6, 4, dtype="int8")),
        ("onnx", onnx_net(), numbers(2, 4, 6, 6)),
    ):
        model, (known[name],) = dw.load(net.save(folder)), net.reference([x])
        np.testing.assert_allclose(model(x)[0], known[name], rtol=1e-5)
        store(f"{name}_model", model)
        if name == "tflite":
            store("tensor_infos", model.inputs + model.outputs)


def pytorch():
    model = dwt.convert(programs.layers())
    dwt.convert(model[0], tune="rapid", budget=0.01)
    store("report", dwt.report(model))
    torch.save(model, HERE / "converted.pt")

    module, inputs = dwt.convert(programs.filled(programs.Exported())), (tensor(2, 4, 6, 6), tensor(2, 4, 3))
    batch = torch.export.Dim("batch", max=64)
    exported = torch.export.export(module, inputs, dynamic_shapes=({0: batch}, {0: batch}))
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # which names this machine's folders
    torch.export.save(exported, HERE / "exported.pt2")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["DEPTHWISE_CACHE_DIR"] = temporary
        values()
        models(Path(temporary))
        pytorch()
        tune()
    np.savez_compressed(HERE / "known.npz", **known)
