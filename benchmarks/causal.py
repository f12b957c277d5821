"""Time the causal convolution, forward and backward, beside its plain PyTorch form.

    python benchmarks/causal.py cuda
    python benchmarks/causal.py cpu --shape 4 1536 1024 --width 4 31

CUDA times are those of replayed graphs, on buffers that rotate so that none stays in the cache. The floor is the
time to move x and y, or x, dy and dx, once at `--bandwidth`.
"""

import argparse
import itertools
import math
import statistics
import time

import torch

from depthwise.torch.causal import causal_conv1d_fn, causal_conv1d_update

F = torch.nn.functional
ROTATED_BYTES = 256 * 2**20
ROUNDS = 5


def ours(x, w, bias, activation):
    return causal_conv1d_fn(x, w, bias, activation=activation)


def pytorch(x, w, bias, activation):
    y = F.conv1d(x, w[:, None], bias, padding=w.shape[1] - 1, groups=len(w))[..., : x.shape[2]]
    return F.silu(y) if activation else y


def host_seconds(calls):
    times = []
    for _ in range(ROUNDS + 1):
        start = time.perf_counter()
        for call in calls:
            call()
        times.append((time.perf_counter() - start) / len(calls))
    return statistics.median(times[1:])


def device_seconds(calls):
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    # Were results dropped, all would be written to one block, which would stay in the cache.
    results = [call() for call in calls]
    graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) / 1e3 / len(results)


def measure(function, device, shape, width, dtype, is_channels_last, is_fused):
    """The seconds of a forward and of a backward pass."""
    order = (0, 2, 1) if is_channels_last else (0, 1, 2)
    copies = min(64 if device == "cuda" else 4, max(2, math.ceil(ROTATED_BYTES / (math.prod(shape) * dtype.itemsize))))
    xs, dys = (
        [torch.empty_permuted(shape, order, dtype=dtype, device=device).normal_() for _ in range(copies)]
        for _ in range(2)
    )
    w, bias = (torch.randn(size, dtype=dtype, device=device) for size in ((shape[1], width), shape[1]))
    parameters = [each.requires_grad_() for each in ((w, bias) if is_fused else (w,))]
    rest = (w, bias, "silu") if is_fused else (w, None, None)
    seconds = device_seconds if device == "cuda" else host_seconds
    with torch.no_grad():
        forward = seconds([lambda x=x: function(x, *rest) for x in xs])
    passes = [(function(x.requires_grad_(), *rest), [x, *parameters], dy) for x, dy in zip(xs, dys, strict=True)]
    return forward, seconds([lambda each=each: torch.autograd.grad(*each, retain_graph=True) for each in passes])


def report_update(device, batch, dim):
    shapes = ((batch, dim), (batch, dim, 4), (dim, 4), (dim,))
    x, state, w, bias = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes)

    def plain():
        state.copy_(torch.cat([state[..., 1:], x[..., None]], dim=2))
        return F.silu((state * w).sum(2) + bias)

    for name, call in (("ours", lambda: causal_conv1d_update(x, state, w, bias, "silu")), ("PyTorch", plain)):
        on_device = f", {device_seconds([call] * 50) * 1e6:.1f} µs in a graph" if device == "cuda" else ""
        print(f"update {batch}×{dim}, {name}: {host_seconds([call] * 100) * 1e6:.1f} µs on the host{on_device}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=("BATCH", "DIM", "LENGTH"))
    parser.add_argument("--width", type=int, nargs="+", default=[4])
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--bandwidth", type=float, default=3010, help="in GB/s; the default is an H100's")
    options = parser.parse_args()
    device, is_cuda = options.device, options.device == "cuda"
    shapes = options.shape or ([(64, 1536, 1024), (16, 2048, 2047), (2, 5120, 8192)] if is_cuda else [(4, 1536, 1024)])
    if is_cuda:
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    for shape, width, name, is_channels_last, is_fused in itertools.product(
        shapes, options.width, options.dtype, (False, True), (False, True)
    ):
        dtype = getattr(torch, name)
        own, peer = (measure(each, device, shape, width, dtype, is_channels_last, is_fused) for each in (ours, pytorch))
        line = f"{'×'.join(map(str, shape)):>14} w{width:<3} {name:8} {'NLC' if is_channels_last else 'NCL'}"
        line += f" {'bias+SiLU' if is_fused else 'plain':9}"
        for direction, tensors, seconds, other in zip(("forward", "backward"), (2, 3), own, peer, strict=True):
            floor = tensors * math.prod(shape) * dtype.itemsize / (options.bandwidth * 1e9)
            share = f" {floor / seconds:4.0%} of floor" if is_cuda else ""
            line += f" | {direction} {seconds * 1e6:6.0f} µs{share} {other / seconds:4.1f}× PyTorch"
        print(line, flush=True)
        torch.cuda.empty_cache()
    for batch in (1, 64):
        report_update(device, batch, shapes[0][1])


if __name__ == "__main__":
    main()
