"""Changing shapes: 200 image sizes through one layer, and size-generic kernels beside specialised ones.

python benchmarks/shapes.py cuda suite --dtype bfloat16 --batch 64
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from itertools import product
from unittest import mock

import numpy as np
from sweep_cases import NETWORKS, Case, folded

import depthwise as dw
from depthwise import dtypes, runtimes
from depthwise.engine import compile, specialize
from depthwise.engine.specialize import Request
from depthwise.tuning.harness import Harness


def many_sizes(device, dtype, layout, stride):
    """The calls' seconds include the convolutions themselves."""
    sizes, seconds = random.Random(0).sample(list(product(range(20, 64), repeat=2)), 200), []
    w = np.ones((3, 3, 36), dtypes.NUMPY[dtype])
    quant = dw.Quant((1, 0), (0.01, 0), (1, 0)) if dtype in dtypes.QUANTIZED else None
    options = {"stride": stride, "padding": "same", "layout": layout, "weight_layout": "HWC", "quant": quant}
    with mock.patch.object(compile, "write", wraps=compile.write) as write:
        for size in sizes:
            x = dw.to_device(np.ones((1, *size, 36) if layout == "NHWC" else (1, 36, *size), w.dtype), device)
            start = time.perf_counter()
            dw.conv2d(x, w, **options)
            seconds.append(time.perf_counter() - start)
    total, first = sum(seconds), statistics.median(seconds[:4])
    print(
        f"{layout} {dtype} stride {stride}: {write.call_count} kernels, {total:.2f} s, {total / first:.1f} first calls"
    )


def slowdown(runtime, case):
    problem, sizes = case.problem, case.sizes
    generic = specialize.generic(problem, runtime, sizes.out_height, sizes.out_width)
    kernels = [specialize.loaded_choice(each, runtime, None) for each in (problem, generic)]
    harness = Harness(Request(problem, runtime, sizes, None, folded(problem) if problem.scaling else None), kernels[0])
    assert harness.is_right(kernels[1]), case
    timers = [harness.timer(kernel) for kernel in kernels]
    own, shared = np.median([[timer() for timer in timers] for _ in range(7)], axis=0) * 1e6
    print(f"{case.layer:32}{case.layout} {case.dtype:9}{case.role:8}{own:9.1f} µs{shared:9.1f} µs{shared / own:6.2f}×")
    return shared / own


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("networks", nargs="*", default=["suite"])
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--layout", nargs="+", default=["NHWC", "NCHW"])
    parser.add_argument("--role", nargs="+", choices=["forward", "input", "weights"], default=["forward"])
    parser.add_argument("--batch", type=int, help="default: 64 on a GPU, else 1")
    options = parser.parse_args()
    runtime = runtimes.get(options.device)
    batch = options.batch or (64 if runtime.device.is_gpu else 1)
    names = [layer.name for network in options.networks for layer in NETWORKS[network] if not layer.is_1d]
    for dtype, layout in product(options.dtype, options.layout):
        for stride in (1, 2):
            many_sizes(options.device, dtype, layout, stride)
        order = "taps" if layout == "NHWC" else "channels"
        for role in options.role:
            ratios = [slowdown(runtime, Case(name, dtype, layout, order, batch, role)) for name in names]
            print(
                f"generic over specialised: mean {statistics.geometric_mean(ratios):.2f}×, worst {max(ratios):.2f}×\n"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DEPTHWISE_CACHE_DIR"] = cache
        main()
