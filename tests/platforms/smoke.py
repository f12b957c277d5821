"""Runs the installed package on one platform. `run.py` prepares the folder that it is given, and starts it."""

import argparse
import importlib
import os
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np

import depthwise as dw
from depthwise import reference

RANDOM = np.random.default_rng(0)
MODELS = ("float.onnx", "quantized.tflite")


def whole_numbers(shape, dtype=np.float32):
    """They are small, so that every type and every order of summing gives the same result."""
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def check_origin(given):
    assert Path(dw.__file__).is_relative_to(given.site), f"{dw.__file__} is not the installed package"
    description = dw.plan(whole_numbers((1, 3, 3, 4)), whole_numbers((3, 3, 4))).device.description
    assert given.processor in description, description


def check_layers(given):
    for dtype, layout in ((np.float16, "NHWC"), (ml_dtypes.bfloat16, "NCHW"), (np.float64, "NHWC")):
        x, w = whole_numbers((1, 6, 7, 5)), whole_numbers((3, 3, 5))
        expected = reference.conv2d(x, w)
        if layout == "NCHW":
            x, w, expected = x.transpose(0, 3, 1, 2), w.transpose(2, 0, 1)[:, None], expected.transpose(0, 3, 1, 2)
        y = dw.conv2d(x.astype(dtype, order="C"), w.astype(dtype, order="C"), layout=layout)
        np.testing.assert_array_equal(y.astype(np.float32), expected)


def check_large_filters(given):
    """Their scratch memory spans several pages of the stack, which Windows probes, or else comes from the heap."""
    for size, taps in ((12, 9), (40, 15)):
        x, w = whole_numbers((1, size, size, 8)), whole_numbers((taps, taps, 8))
        plan = dw.plan(x, w, schedule=dw.Schedule("channels", lanes=8, block=1, stage_weights=1, strip=size))
        np.testing.assert_array_equal(plan(x), reference.conv2d(x, w))
        assert ("malloc" in plan.explain(assembly=True)) == (size == 40)


def check_dot_products(given):
    x, w = whole_numbers((1, 12, 12, 32), np.int8), whole_numbers((3, 3, 32), np.int8)
    plan = dw.plan(x, w, quant=dw.Quant(input=(1.0, 0), weights=(1.0, 0), output=(1.0, 0)))
    np.testing.assert_array_equal(plan(x), reference.conv2d(x.astype(np.float32), w.astype(np.float32)))
    assert ("\tsdot\t" in plan.explain(assembly=True)) == given.sdot


def check_threads(given):
    """The workers share a call, are woken from sleep, serve several callers, and start again in a forked child."""
    x, w = whole_numbers((4, 40, 40, 32)), whole_numbers((3, 3, 32))
    plan, expected = dw.plan(x, w), reference.conv2d(x, w)

    def is_right(_=None):
        return np.array_equal(plan(x), expected)

    dw.set_num_threads(1)
    assert is_right()
    dw.set_num_threads(4)
    assert is_right()
    time.sleep(0.2)
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(is_right, range(12)))
    if given.forks:
        if (child := os.fork()) == 0:
            os._exit(not is_right())
        assert os.waitpid(child, 0)[1] == 0


def compare(model, name, folder):
    with np.load(folder / f"{name}.inputs.npz") as inputs, np.load(folder / f"{name}.outputs.npz") as outputs:
        for result, expected in zip(model(*inputs.values()), outputs.values(), strict=True):
            assert result.dtype == expected.dtype
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
            else:
                np.testing.assert_array_equal(result, expected)


def check_models(given):
    for name in MODELS:
        compare(dw.load(given.models / name), name, given.models)


def check_bundles(given):
    """The float model is large enough to wake a bundle's own workers, the second time from their sleep."""
    sys.path.insert(0, str(given.bundles))
    for name in MODELS:
        for threads in (1, None, None):
            compare(importlib.import_module(Path(name).stem).load(threads), name, given.models)
            time.sleep(0.05)


def check_gil(given):
    assert not sysconfig.get_config_var("Py_GIL_DISABLED") or not sys._is_gil_enabled()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--site", "--models", "--bundles"):
        parser.add_argument(option, type=Path, required=True)
    parser.add_argument("--processor", default="", help="what the CPU's description must hold")
    parser.add_argument("--sdot", action="store_true", help="8-bit kernels must use Arm's dot products")
    parser.add_argument("--forks", action="store_true")
    arguments = parser.parse_args()
    layers = (check_layers, check_large_filters, check_dot_products, check_threads)
    for check in (check_origin, *layers, check_models, check_bundles, check_gil):
        check(arguments)
        print(f"  {check.__name__.removeprefix('check_').replace('_', ' ')}: right", flush=True)
