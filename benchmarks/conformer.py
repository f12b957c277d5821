"""A Conformer's convolution block before and after `convert`: a forward pass and a training step.

    python benchmarks/conformer.py cuda    (or cpu)

The block's pointwise layers are either Conv1d, as in torchaudio, or Linear. With Linear the depthwise layer is given
a transposed sequence, which a converted layer must copy so that its result has PyTorch's strides.
"""

import argparse
import copy
import itertools
import statistics

import torch
from torch import nn
from training import seconds

import depthwise.torch as dwt


class Block(nn.Module):
    """It takes and returns (batch, time, channels)."""

    def __init__(self, channels, taps, is_linear):
        super().__init__()
        self.is_linear = is_linear
        self.layer_norm, self.batch_norm = nn.LayerNorm(channels), nn.BatchNorm1d(channels)
        self.expand, self.project = (
            nn.Linear(channels, width) if is_linear else nn.Conv1d(channels, width, 1)
            for width in (2 * channels, channels)
        )
        self.depthwise = nn.Conv1d(channels, channels, taps, padding=taps // 2, groups=channels)

    def forward(self, x):
        normal = self.layer_norm(x)
        if self.is_linear:
            gated = nn.functional.glu(self.expand(normal), 2).mT
        else:
            gated = nn.functional.glu(self.expand(normal.mT), 1)
        filtered = nn.functional.silu(self.batch_norm(self.depthwise(gated)))
        return x + (self.project(filtered.mT) if self.is_linear else self.project(filtered).mT)


def work_for(block, x, is_training, autocast):
    grad = torch.randn_like(x)

    def work():
        with torch.set_grad_enabled(is_training), torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            y = block(x)
        if is_training:
            torch.autograd.grad(y, (x, *block.parameters()), grad)

    return work


def compare(is_linear, is_training, autocast, options):
    """The median seconds before and after. The two take turns, so that both meet the same machine."""
    stock = Block(options.channels, options.taps, is_linear).to(options.device).train(is_training)
    x = torch.randn(options.batch, options.length, options.channels, device=options.device, requires_grad=True)
    works = [work_for(block, x, is_training, autocast) for block in (stock, dwt.convert(copy.deepcopy(stock)))]
    rounds = [[seconds(work, options.steps, options.device) for work in works] for _ in range(options.rounds + 1)]
    # The first round compiled kernels, and let cuDNN search.
    return [statistics.median(each) for each in zip(*rounds[1:], strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", type=torch.device)
    parser.add_argument("--batch", type=int, help="by default 32 on a GPU and 4 on the CPU")
    parser.add_argument("--length", type=int, default=500)
    parser.add_argument("--channels", type=int, default=512)
    parser.add_argument("--taps", type=int, default=31, help="an odd number")
    parser.add_argument("--steps", type=int, help="the calls in each turn; by default 20 on a GPU and 2 on the CPU")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    is_gpu = options.device.type == "cuda"
    options.batch, options.steps = options.batch or (32 if is_gpu else 4), options.steps or (20 if is_gpu else 2)
    torch.backends.cudnn.benchmark = True

    machine = torch.cuda.get_device_name(options.device) if is_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"{machine}, PyTorch {torch.__version__}")
    title = f"({options.batch}, {options.length}, {options.channels}), {options.taps} taps"
    print(f"\n{title:<44}{'ms before':>10}{'after':>8}{'speed-up':>10}")
    for is_linear, autocast, is_training in itertools.product(
        (False, True), (False, True)[: 1 + is_gpu], (False, True)
    ):
        before, after = compare(is_linear, is_training, autocast, options)
        label = ", ".join(
            [
                "Linear" if is_linear else "Conv1d",
                "bfloat16 autocast" if autocast else "float32",
                "training step" if is_training else "forward",
            ]
        )
        print(f"{label:<44}{before * 1e3:10.3f}{after * 1e3:8.3f}{before / after:10.2f}", flush=True)


if __name__ == "__main__":
    main()
