"""Parameters of which a seeded few run by default, and all with --full."""

import random

import pytest


def sampled(device, cases, count):
    """(device, case) parameters for a dictionary of named cases."""
    chosen = random.Random(device).sample(list(cases), min(count, len(cases)))
    return [
        pytest.param(device, case, id=f"{device}-{name}", marks=() if name in chosen else pytest.mark.full)
        for name, case in cases.items()
    ]


def on_devices(name, cases, **counts):
    """Parametrise a test over `device` and `name`, with a sample of each device's own size."""
    parameters = [each for device, count in counts.items() for each in sampled(device, cases, count)]
    return pytest.mark.parametrize(("device", name), parameters, indirect=["device"])
