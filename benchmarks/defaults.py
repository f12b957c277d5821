"""How far the default choice is from the best that exhaustive tuning finds.

    python benchmarks/defaults.py cuda --dtype float32 bfloat16 --budget 10

Fit no cost model to the `held_out` sets. The GPU's for NHWC has seen `held_out`, so judge that one on `held_out_2`.
"""

import argparse
import os
import statistics
import tempfile
from itertools import product

from sweep_cases import NETWORKS, Case, folded

import depthwise as dw
from depthwise import runtimes, tuning
from depthwise.engine.specialize import Request
from depthwise.tuning import efforts


def loss(runtime, case, budget):
    problem = case.problem
    request = Request(problem, runtime, case.sizes, None, folded(problem) if problem.scaling else None)
    result = tuning.tune(request, efforts.parse("exhaustive", budget), None)
    ratio = result.default_us / result.best_us
    name = f"{case.layer:36}{case.layout} {case.dtype:9}"
    print(f"{name}{result.default_us:9.1f} µs{ratio:6.2f}× of {result.candidates:3}  {result.schedule}", flush=True)
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("networks", nargs="*", default=["held_out"])
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--layout", nargs="+", default=["NHWC", "NCHW"])
    parser.add_argument("--batch", type=int, help="default: 64 on a GPU, else 1")
    parser.add_argument("--budget", type=float, help="seconds a layer")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    dw.set_num_threads(options.threads)
    runtime = runtimes.get(options.device)
    batch = options.batch or (64 if runtime.device.is_gpu else 1)
    names = [layer.name for network in options.networks for layer in NETWORKS[network]]
    for dtype, layout in product(options.dtype, options.layout):
        order = "taps" if layout == "NHWC" else "channels"
        ratios = [loss(runtime, Case(name, dtype, layout, order, batch), options.budget) for name in names]
        print(f"default over best: mean {statistics.geometric_mean(ratios):.2f}×, worst {max(ratios):.2f}×\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DEPTHWISE_CACHE_DIR"] = cache
        main()
