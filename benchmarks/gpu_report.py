"""Runs `depthwise bench` for many settings, with the kernels compiled on all cores first.

python benchmarks/gpu_report.py cuda report.jsonl suite --dtype float32 bfloat16 float16 --batch 1 8 64
python benchmarks/summary.py report.jsonl

It also takes the CPU, and the random layers of `sweep_cases.py`.
With --backward, both do the same for the gradients, and also print each layer's microseconds.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import summary
from sweep_cases import NETWORKS

from depthwise import bench
from depthwise.bench.backward.step import Step
from depthwise.bench.workload import Workload


def compile_ahead(layer, settings):
    workload = Workload.of(layer, settings)
    if settings.backward:
        Step.of(workload).compile()
    else:
        workload.plan(workload.own_shape())


def report(network, settings, options, compiled, turn):
    """One setting, in a process of its own. All compile at once, and then take the device in turn."""
    layers = [layer for layer in NETWORKS[network] if re.search(options.layers, layer.name)]
    try:
        if settings.device.startswith("cuda"):
            import torch  # noqa: F401  (first, so that its NVRTC is the one in use)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda layer: compile_ahead(layer, settings), layers))
    finally:
        compiled.wait()
    with turn, open(options.output, "a") as output:
        records = [record.as_dict() for record in bench.run(layers, settings)]
        line = {"network": network, "settings": vars(settings), "layers": records}
        print(json.dumps(line), file=output, flush=True)
        if options.backward:
            summary.print_backward_layers(line)
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("output")
    parser.add_argument("networks", nargs="+")
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--layout", nargs="+", default=["NHWC", "NCHW"])
    parser.add_argument("--batch", nargs="+", type=int, default=[64])
    parser.add_argument("--layers", default="", help="a regular expression for the names to keep")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--unaligned", action="store_true")
    options = parser.parse_args()
    how = {"peers": not options.no_peers} | {name: vars(options)[name] for name in ("backward", "threads", "unaligned")}
    runs = [
        (network, bench.Settings(options.device, dtype, layout, batch, **how))
        for network, batch, dtype, layout in product(options.networks, options.batch, options.dtype, options.layout)
    ]
    context = multiprocessing.get_context("spawn")
    compiled, turn = context.Barrier(len(runs)), context.Lock()
    processes = [context.Process(target=report, args=(*run, options, compiled, turn)) for run in runs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
