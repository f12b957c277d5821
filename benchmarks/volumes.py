"""Times 3-D layers beside PyTorch's, forward and backward, and sets each beside its floor.

    python benchmarks/volumes.py cuda mednext mednext_k5 uxnet --dtype bfloat16 float32
    python benchmarks/volumes.py cpu x3d --clips 2

On CUDA the times are those of the kernels, on more data than the L2 cache holds. Each result is checked against
PyTorch's, which is far quicker than the reference that `depthwise bench` uses.
"""

import argparse
import math
import multiprocessing
import re
import statistics
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise, product

from sweep_cases import NETWORKS, Case

import depthwise as dw
from depthwise import runtimes
from depthwise.bench import ceilings
from depthwise.engine import specialize

ROTATED_BYTES, MOST_ROTATED = 200 << 20, 12
# A call that takes this many seconds is timed only once.
SLOW = 0.002
# A host's speed drifts, so there the contenders take turns.
ROUNDS = {"cpu": 3, "cuda": 1}


def compile_case(device, case):
    """Put a kernel in the cache on disk."""
    specialize.loaded_choice(case.problem, runtimes.get(device), None)


def seconds(device, calls):
    if device == "cuda":
        timer = runtimes.get(device).time
        return first if (first := timer(calls[:1])) > SLOW else timer(calls)
    marks = [time.perf_counter()]
    while len(marks) < 3 or marks[-1] - marks[0] < 0.05:
        calls[0]()
        marks.append(time.perf_counter())
    return min(later - earlier for earlier, later in pairwise(marks))


def measure(layer, batch, dtype, layout, options):
    """Return our seconds and PyTorch's for each pass, and the largest relative difference between the results."""
    import torch

    is_last, kind = layout == "NHWC", {"dtype": getattr(torch, dtype), "device": options.device}
    nbytes = batch * layer.elements_per_image * kind["dtype"].itemsize
    turns = min(MOST_ROTATED, -(-ROTATED_BYTES // nbytes)) if options.device == "cuda" else 1

    def images(size, channels):
        shape = (*size, channels) if is_last else (channels, *size)
        return torch.randn(batch, *shape, **kind)

    def logical(each):
        return each.movedim(-1, 1) if is_last and each.shape != w.shape else each

    rotation = [(images(layer.size, layer.channels), images(layer.output_size, layer.channels)) for _ in range(turns)]
    w = torch.randn(layer.channels, 1, *layer.filter, **kind) / layer.taps**0.5
    own = {**layer.geometry, "layout": layout.replace("H", "DH"), "weight_layout": "pytorch"}
    theirs = (layer.stride, [pads[0] for pads in layer.padding], layer.dilation, False, [0] * 3, layer.channels)
    passes = {
        "forward": (
            lambda x, grad: [dw.conv3d(x, w, **own)],
            lambda x, grad: [torch.convolution(logical(x), w, None, *theirs)],
        ),
        "backward": (
            lambda x, grad: [
                dw.conv3d_input_gradient(grad, w, x.shape, **own),
                dw.conv3d_weight_gradient(x, grad, w.shape, **own),
            ],
            lambda x, grad: torch.ops.aten.convolution_backward(
                logical(grad), logical(x), w, None, *theirs, (True, True, False)
            )[:2],
        ),
    }
    times, difference = {}, 0
    for name in options.passes:
        for got, wanted in zip(*(call(*rotation[0]) for call in passes[name]), strict=True):
            difference = max(difference, float((logical(got).float() - wanted).norm() / wanted.float().norm()))
        # Were the results dropped, they would all be written to one block, which stays in the cache.
        kept = {}

        def keep(call, turn, kept=kept):
            kept.pop(turn, None)
            kept[turn] = call(*rotation[turn])

        contenders = [[partial(keep, call, turn) for turn in range(turns)] for call in passes[name]]
        rounds = [[seconds(options.device, each) for each in contenders] for _ in range(ROUNDS[options.device])]
        times[name] = [statistics.median(each) for each in zip(*rounds, strict=True)]
    return times, difference, nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("networks", nargs="+")
    parser.add_argument("--layers", default="", help="a pattern that the names must contain")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--layout", nargs="+", default=["NCHW", "NHWC"])
    parser.add_argument("--passes", nargs="+", choices=["forward", "backward"], default=["forward", "backward"])
    parser.add_argument("--batch", type=int, default=2, help="of medical volumes")
    parser.add_argument("--clips", type=int, default=16, help="the batch of the video networks")
    options = parser.parse_args()
    layers = [each for name in options.networks for each in NETWORKS[name] if re.search(options.layers, each.name)]
    runs = list(product(options.dtype, options.layout, layers))
    roles = ["forward", *["input", "weights"] * ("backward" in options.passes)]
    cases = [Case(layer.name, dtype, layout, "channels", 1, role) for dtype, layout, layer in runs for role in roles]
    with multiprocessing.get_context("spawn").Pool() as pool:
        compiling = pool.map_async(partial(compile_case, options.device), cases, 1)
        import torch

        compiling.get()
    rate = ceilings.multiply_add_rate(options.device, "float32")
    print(f"PyTorch {torch.__version__}; {rate / 1e9:.0f} G float32 multiply-adds a second")
    print("for each pass: our µs, PyTorch's µs, the speed-up, and the share of the floor")
    speedups = defaultdict(list)
    for dtype, layout, layer in runs:
        batch = options.clips if layer.name.startswith(("x3d", "movinet")) else options.batch
        times, difference, nbytes = measure(layer, batch, dtype, layout, options)
        read = nbytes * layer.channels * math.prod(layer.size) // layer.elements_per_image
        memory = ceilings.memory_seconds(options.device, read, nbytes - read)
        floor, cells = max(memory, batch * layer.products_per_image / rate), []
        for name, (own, peer) in times.items():
            speedups[dtype, layout, name].append(peer / own)
            share = floor * (1 + (name == "backward")) / own
            cells.append(f"{own * 1e6:8.1f} {peer * 1e6:9.1f} {peer / own:6.1f}× {share:4.0%}")
        print(f"{dtype:8} {layout} {layer.name:34}", *cells, f"differs by {difference:.0e}", sep=" | ", flush=True)
    for key, ratios in speedups.items():
        print(*key, f"{statistics.geometric_mean(ratios):.1f}× in the geometric mean, and at least {min(ratios):.1f}×")


if __name__ == "__main__":
    main()
