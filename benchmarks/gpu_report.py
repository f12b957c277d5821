"""Runs `depthwise bench` for many settings in one process, with the kernels compiled on all cores first.

python benchmarks/gpu_report.py cuda report.jsonl suite --dtype float32 bfloat16 float16 --batch 1 8 64
python benchmarks/summary.py report.jsonl

With --backward, both do the same for the gradients, and also print each layer's microseconds.
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import summary

from depthwise import bench
from depthwise.bench.backward.step import Step
from depthwise.bench.workload import Workload


def compile_ahead(layer, settings):
    workload = Workload.of(layer, settings)
    if settings.backward:
        Step.of(workload).compile()
    else:
        workload.plan(workload.own_shape())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("output")
    parser.add_argument("networks", nargs="+")
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--layout", nargs="+", default=["NHWC", "NCHW"])
    parser.add_argument("--batch", nargs="+", type=int, default=[64])
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--backward", action="store_true")
    options = parser.parse_args()
    if options.device.startswith("cuda"):
        import torch  # noqa: F401  (first, so that its NVRTC is the one in use)

    how = {"peers": not options.no_peers, "backward": options.backward}
    runs = [
        (network, bench.Settings(options.device, dtype, layout, batch, **how))
        for network, batch, dtype, layout in product(options.networks, options.batch, options.dtype, options.layout)
    ]
    first_batch = [run for run in runs if run[1].batch == options.batch[0]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [(layer, settings) for network, settings in first_batch for layer in bench.NETWORKS[network]]
        list(pool.map(lambda job: compile_ahead(*job), jobs))
    with open(options.output, "a") as output:
        for network, settings in runs:
            layers = [record.as_dict() for record in bench.run(bench.NETWORKS[network], settings)]
            line = {"network": network, "settings": vars(settings), "layers": layers}
            print(json.dumps(line), file=output, flush=True)
            if options.backward:
                summary.print_backward_layers(line)


if __name__ == "__main__":
    main()
