"""Compares a loaded model with the runtime that its file was made for."""

import numpy as np

import depthwise as dw


def random_values(random, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return (2 * random.standard_normal(shape)).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def assert_agree(results, expected, steps=0):
    """Floats to 1e-4 of their scale, 8-bit values to `steps`, and indices exactly."""
    assert [(y.dtype, y.shape) for y in results] == [(y.dtype, y.shape) for y in expected]
    for result, wanted in zip(results, expected, strict=True):
        allowed = 1e-4 * np.abs(wanted).max() if wanted.dtype.kind == "f" else steps * (wanted.itemsize == 1)
        np.testing.assert_allclose(result.astype(np.float64), wanted, rtol=0, atol=allowed, equal_nan=False)


def check(net, inputs, folder, device, steps=0):
    assert_agree(dw.load(net.save(folder), device=device)(*inputs), net.reference(inputs), steps)
