"""Measures what a CPU call costs in Python, on a layer too small to matter, and how long a first call takes."""

import time
import timeit

import numpy as np

import depthwise as dw


def first_call(layout):
    shape, filters = ((1, 56, 56, 144), (3, 3, 144)) if layout == "NHWC" else ((1, 144, 56, 56), (144, 3, 3))
    x, w = np.ones(shape, np.float32), np.ones(filters, np.float32)
    start = time.perf_counter()
    dw.conv2d(x, w, padding=1, layout=layout)
    return time.perf_counter() - start


def main():
    print(f"first call of the process, 3×3 NHWC: {first_call('NHWC'):.3f} s")
    print(f"first call of another layer, 3×3 NCHW: {first_call('NCHW'):.3f} s")
    x, w, bias = np.ones((1, 3, 3, 8), np.float32), np.ones((3, 3, 8), np.float32), np.ones(8, np.float32)
    plan = dw.plan(x, w, bias, padding=1)
    y = plan(x)
    calls = {
        "plan(x, out=y)": lambda: plan(x, out=y),
        "plan(x)": lambda: plan(x),
        "conv2d": lambda: dw.conv2d(x, w, bias, padding=1, activation="relu6"),
    }
    for name, call in calls.items():
        call()
        print(f"{name}: {np.median(timeit.repeat(call, number=2000, repeat=25)) / 2000 * 1e6:.2f} µs")


if __name__ == "__main__":
    main()
