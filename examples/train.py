"""Converts a small network, and trains it to tell which way noisy stripes run. It uses a GPU if there is one."""

import math

import torch
from torch import nn

import depthwise.torch as dwt

DIRECTIONS, SIZE = 4, 16


def stripes(count: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(DIRECTIONS, (count,))
    angles = (labels * math.pi / DIRECTIONS).view(-1, 1, 1, 1)
    places = torch.arange(SIZE)
    phases = places * angles.cos() + places[:, None] * angles.sin() + 2 * math.pi * torch.rand_like(angles)
    return (phases.sin() + 0.5 * torch.randn_like(phases)).to(device), labels.to(device)


def separable(channels: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, channels, 5, stride, padding=2, groups=channels),
        nn.Conv2d(channels, 2 * channels, 1),
        nn.BatchNorm2d(2 * channels),
        nn.ReLU(),
    )


def main() -> float:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(
        nn.Conv2d(1, 8, 1),
        separable(8, stride=1),
        separable(16, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, DIRECTIONS),
    ).to(device)

    model = dwt.convert(model)
    print(dwt.report(model))

    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(50):
        images, labels = stripes(32, device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = nn.functional.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    images, labels = stripes(256, device)
    with torch.inference_mode():
        accuracy = (model.eval()(images).argmax(1) == labels).float().mean().item()
    print(f"accuracy: {accuracy:.0%}")
    return accuracy


if __name__ == "__main__":
    main()
