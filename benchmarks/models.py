"""Whole models beside LiteRT (with XNNPACK) or ONNX Runtime, in one run.

    python benchmarks/models.py FOLDER_OR_FILE... [--threads 1 2] [--rounds 7] [--device cuda] [--dtype float16]
    python benchmarks/models.py FOLDER_OR_FILE... --start-up

A call takes a NumPy array and gives NumPy arrays, for every contender. Contenders take turns in short bursts, with a
pause between in which idle threads stop spinning, and each one's best median counts. Peers run on the CPU only.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import depthwise as dw

BURST_SECONDS, PAUSE_SECONDS = 0.05, 0.03
LOADING = "import sys, time; t = time.perf_counter(); import depthwise; depthwise.load(*sys.argv[1:]); "
LOADING += "print(time.perf_counter() - t)"


def litert(path, threads):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    inputs = [each["index"] for each in interpreter.get_input_details()]
    outputs = [each["index"] for each in interpreter.get_output_details()]

    def call(*arrays):
        for index, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def onnx_runtime(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Its threads spin during a call, and would otherwise go on for long after it, into the others' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def best_seconds(calls, inputs, rounds):
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            time.sleep(PAUSE_SECONDS)
            times = []
            while len(times) < 4 or sum(times) < BURST_SECONDS:
                start = time.perf_counter()
                call(*inputs)
                times.append(time.perf_counter() - start)
            best[index] = min(best[index], statistics.median(times[1:]))
    return best


def listed_shapes(path):
    """The input shapes that a list beside the model's folder gives for it, as in the test data's more_models.json."""
    listing = path.parent.with_suffix(".json")
    rows = json.loads(listing.read_text()) if listing.is_file() else []
    return [each["shape"] for row in rows if row["file"] == path.name for each in row.get("inputs", ())]


def random_inputs(model, path):
    rng, listed, inputs = np.random.default_rng(0), listed_shapes(path), []
    for place, info in enumerate(model.inputs):
        shape = [
            size or (listed[place][axis] if listed else 224 if axis else 1) for axis, size in enumerate(info.shape)
        ]
        if info.dtype.kind == "f":
            inputs.append(rng.random(shape).astype(info.dtype))
        else:  # wider integers are a sample rate or an image's size
            values = rng.integers(0, 256, shape) if info.dtype.itemsize == 1 else np.full(shape, 16000)
            inputs.append(values.astype(info.dtype))
    return inputs


def compare(paths, threads, device, dtype, rounds):
    dw.set_num_threads(threads)
    print(f"\n{device}, {threads} threads\n{'model':48}{'ms':>9}{'peer':>9}{'speed-up':>10}")
    gains = {"float": [], "quantized": [], "float and quantized": [], "with parts handed over": [], "all": []}
    for path in paths:
        model = dw.load(path, device, dtype=dtype)
        calls, inputs = [model], random_inputs(model, path)
        try:
            calls += [(litert if path.suffix == ".tflite" else onnx_runtime)(path, threads)] if device == "cpu" else []
        except (ValueError, RuntimeError):
            print(f"(the peer refuses {path.name})")
        ours, *theirs = best_seconds(calls, inputs, rounds)
        beside = "".join(f"{each * 1e3:9.3f}{each / ours:9.2f}×" for each in theirs)
        parts = f"  parts handed over: {len(model.handed_over)}" * bool(model.handed_over)
        print(f"{path.name:48}{ours * 1e3:9.3f}{beside}{parts}", flush=True)
        own = ["quantized" if "int8" in model.summary() else "float", "float and quantized"]
        for kind in ["with parts handed over", "all"] if parts else [*own, "all"]:
            gains[kind] += [each / ours for each in theirs]
    for kind, found in gains.items():
        if found:
            mean = statistics.geometric_mean(found)
            print(f"{kind} ({len(found)}): {mean:.2f}× in the geometric mean, worst {min(found):.2f}×")


def start_up(path, device):
    """Seconds for the import and the load: with an empty cache, and the median of later processes."""
    with tempfile.TemporaryDirectory() as cache:
        command, environment = (
            [sys.executable, "-c", LOADING, path, device],
            os.environ | {"DEPTHWISE_CACHE_DIR": cache},
        )
        first, *later = (float(subprocess.check_output(command, env=environment)) for _ in range(6))
    print(f"{path.name}: {first:.2f} s in a first process, {statistics.median(later):.2f} s in a later one")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype")
    parser.add_argument("--start-up", action="store_true")
    given = parser.parse_args()
    found = [file for each in given.models for file in (sorted(each.iterdir()) if each.is_dir() else [each])]
    files = [file for file in found if file.suffix in (".tflite", ".onnx")]
    if given.start_up:
        for file in files:
            start_up(file, given.device)
    else:
        for count in given.threads if given.device == "cpu" else [1]:
            compare(files, count, given.device, given.dtype, given.rounds)
