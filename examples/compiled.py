"""Trains a small MobileNet with the compiler back end, and shows what was fused. It uses a GPU if there is one."""

import runpy
from pathlib import Path

import torch
from torch import nn

import depthwise.torch as dwt  # only for the report

# The same task as in the other example: which way do noisy stripes run?
stripes = runpy.run_path(str(Path(__file__).with_name("train.py")))["stripes"]


def inverted_bottleneck(inputs: int, wide: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, wide, 1, bias=False),
        nn.BatchNorm2d(wide),
        nn.ReLU6(inplace=True),
        nn.Conv2d(wide, wide, 3, stride=2, padding=1, groups=wide, bias=False),
        nn.BatchNorm2d(wide),
        nn.ReLU6(inplace=True),
        nn.Conv2d(wide, outputs, 1),
    )


def main() -> float:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(inverted_bottleneck(1, 32, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = torch.compile(model.to(device, memory_format=torch.channels_last), backend="depthwise")

    optimiser = torch.optim.AdamW(model.parameters(), lr=0.02)
    for step in range(100):
        images, labels = stripes(32, device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(images)
            loss = nn.functional.cross_entropy(logits, labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    print(dwt.compile_report())
    accuracy = (logits.argmax(1) == labels).float().mean().item()
    print(f"accuracy on the last batch: {accuracy:.0%}")
    return accuracy


if __name__ == "__main__":
    main()
