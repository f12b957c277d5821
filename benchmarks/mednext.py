"""Times a training step of MONAI's MedNeXt-S by the clock, before and after `convert`. It needs MONAI and a GPU.

python benchmarks/mednext.py --taps 3 5
"""

import argparse
import statistics
import time

import torch
from monai.networks.nets.mednext import create_mednext

import depthwise.torch as dwt


def measure(taps, is_converted, options):
    """Return the first step's seconds, a later step's, the last loss, and the most memory in use."""
    torch.manual_seed(0)
    place = options.device
    model = create_mednext("S", spatial_dims=3, in_channels=1, out_channels=2, kernel_size=taps).to(place)
    model = dwt.convert(model) if is_converted else model
    x = torch.randn(options.batch, 1, *[options.size] * 3, device=place)
    labels, optimizer = (x[:, 0] > 0).long(), torch.optim.AdamW(model.parameters(), fused=True)
    if place == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds, losses = [], []
    for _ in range(2 + options.steps):
        start = time.perf_counter()
        with torch.autocast(place, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # which waits for the device
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if place == "cuda" else 0
    return seconds[0], statistics.median(seconds[2:]), losses[-1], peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--taps", type=int, nargs="+", default=[3, 5])
    parser.add_argument("--device", default="cuda")
    for name, default in {"batch": 2, "size": 128, "steps": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    for taps in options.taps:
        steps = []
        for name in ("PyTorch", "converted"):
            first, step, loss, peak = measure(taps, name == "converted", options)
            print(f"{taps}³ {name}: {step * 1e3:.1f} ms, {peak / 2**20:.0f} MiB")
            print(f"    the first step took {first:.1f} s, and the last loss is {loss:.4f}")
            steps.append(step)
        print(f"{taps}³: {steps[0] / steps[1]:.2f}×", flush=True)


if __name__ == "__main__":
    main()
