"""Measures what a call costs the host, on a layer too small to matter, and how long a first call takes.

Usage: python benchmarks/overheads.py [the device of the PyTorch calls: cpu or cuda]
"""

import copy
import sys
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


def host_seconds(call):
    """The least processor time of a call, which other programs disturb little."""
    call(), call()
    return min(timeit.repeat(call, timer=time.thread_time, number=100, repeat=20)) / 100


def pytorch_calls(place):
    import torch

    import depthwise.torch as dwt

    x, w = torch.randn(1, 8, 2, 2, device=place), torch.randn(8, 1, 1, 1, device=place)
    arguments = (x, w, None, [1, 8, 2, 2], [1, 1], [0, 0, 0, 0], [1, 1], False, False)
    line, state, taps = (torch.randn(shape, device=place) for shape in ((1, 8, 1), (1, 8, 3), (8, 4)))
    theirs, leaf = torch.nn.Conv2d(8, 8, 1, groups=8, device=place), x.clone().requires_grad_()
    ours, operators = dwt.convert(copy.deepcopy(theirs)), torch.ops.depthwise
    calls = {
        "operator": lambda: operators.convolution.default(*arguments),
        "causal update operator": lambda: operators.causal_conv1d_update(line, state, taps, None, None, None, True),
        "dwt.conv2d": lambda: dwt.conv2d(x, w),
        "causal_conv1d_fn": lambda: dwt.causal_conv1d_fn(line, taps),
        "causal_conv1d_update": lambda: dwt.causal_conv1d_update(line, state, taps),
        "converted layer, recorded": lambda: ours(leaf),
        "PyTorch's layer, recorded": lambda: theirs(leaf),
        "converted layer, with backward": lambda: ours(leaf).backward(x),
        "PyTorch's layer, with backward": lambda: theirs(leaf).backward(x),
    }
    # The backward pass is then on the thread that is timed.
    with torch.autograd.set_multithreading_enabled(False):
        unit = host_seconds(lambda: torch.neg(x))
        print(f"torch.neg on {place}: {unit * 1e6:.2f} µs")
        for name, call in calls.items():
            seconds = host_seconds(call)
            print(f"{name}: {seconds * 1e6:.2f} µs, or {seconds / unit:.1f} calls of torch.neg")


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
    pytorch_calls(sys.argv[1] if sys.argv[1:] else "cpu")


if __name__ == "__main__":
    main()
