"""Times a device's other ways of running NHWC layers beside its default: images, Mali's tiles, half sums and im2col.

python benchmarks/variants.py opencl --dtype float32 --batch 64
"""

import argparse
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import depthwise as dw
from depthwise import bench, runtimes
from depthwise.bench.on_device import rotation_length
from depthwise.bench.workload import Workload

VARIANTS = {
    "default": {},
    "weight image": {"schedule": dw.Schedule("registers", weight_image=1, input_image=0)},
    "both images": {"schedule": dw.Schedule("registers", weight_image=1, input_image=1)},
    "as Mali-G78": {"plan_as": "Mali-G78"},
    "half sums": {"accumulate": "float16"},
    "im2col": {"schedule": "im2col"},
}


def plan(workload, options):
    """None if the device or the layer cannot do it."""
    weights, device = workload.weights[0] if workload.layer.is_1d else workload.weights, workload.settings.device
    try:
        return dw.plan(workload.own_shape(), weights, device=device, **workload.options, **options)
    except dw.ArgumentError:
        return None


def measure(workload, plans):
    device = workload.settings.device
    first = dw.to_device(workload.images("NHWC").reshape(workload.own_shape()), device)
    inputs = [first, *(dw.to_device(first, device) for _ in range(1, min(8, rotation_length(workload))))]
    outputs, time = [plans["default"](x) for x in inputs], runtimes.get(device).time
    for name, each in plans.items():
        if each:
            calls = [partial(each, x, out=y) for x, y in zip(inputs, outputs, strict=True)]
            yield (
                name,
                1e6 * (time(calls[:1]) if name == "im2col" else statistics.median(time(calls) for _ in range(3))),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--layers", default="_k[357](?!\\d)", help="a regular expression for the suite's names to keep")
    options = parser.parse_args()
    settings = bench.Settings(options.device, options.dtype, "NHWC", options.batch)
    layers = [layer for layer in bench.NETWORKS["suite"] if re.search(options.layers, layer.name)]
    workloads = [Workload.of(layer, settings) for layer in layers]
    with ThreadPoolExecutor() as pool:
        planned = [{name: pool.submit(plan, each, how) for name, how in VARIANTS.items()} for each in workloads]
    print(f"{'µs':28}", *(f"{name:>13}" for name in VARIANTS))
    rows = []
    for workload, plans in zip(workloads, planned, strict=True):
        rows.append(dict(measure(workload, {name: each.result() for name, each in plans.items()})))
        cells = (f"{rows[-1][name]:13.1f}" if name in rows[-1] else f"{'':13}" for name in VARIANTS)
        print(f"{workload.layer.name:28}", *cells, flush=True)
    ratios = ([row[name] / row["default"] for row in rows if name in row] for name in VARIANTS)
    print(
        f"{'time over the default':28}",
        *(f"{statistics.geometric_mean(each):12.2f}×" if each else f"{'':13}" for each in ratios),
    )


if __name__ == "__main__":
    main()
