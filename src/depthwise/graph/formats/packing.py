"""Weights that both formats store in fewer bits than a byte, or with a scale for each block."""

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.errors import ModelError


def unpack(packed: HostArray, bits: int, is_signed: bool) -> HostArray:
    """Return the integers in each byte along the last axis, those in the low bits first."""
    raised = packed.view(np.uint8)[..., np.newaxis] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return np.asarray((raised.view(np.int8) if is_signed else raised) >> 8 - bits).reshape(
        *packed.shape[:-1], packed.shape[-1] * 8 // bits
    )


def dequantize_blocks(stored: HostArray, scales: HostArray, zeros: HostArray | None, axis: int, size: int) -> HostArray:
    """Return float32 values. There is a scale, and perhaps a zero point, for each block of this size along the axis."""
    if size < 1 or not -stored.ndim <= axis < stored.ndim:
        raise ModelError(f"weights of shape {stored.shape} cannot have blocks of {size} along axis {axis}")
    shape = list(stored.shape)
    shape[axis] = -(-shape[axis] // size)
    if any(each is not None and each.size != np.prod(shape) for each in (scales, zeros)):
        raise ModelError(f"weights of shape {stored.shape} in blocks of {size} need scales of shape {tuple(shape)}")

    def spread(values: HostArray) -> HostArray:
        return np.take(values.reshape(shape), np.arange(stored.shape[axis]) // size, axis)

    centred = stored if zeros is None else stored.astype(np.float64) - spread(zeros)
    with np.errstate(all="ignore"):
        return np.asarray(centred.astype(np.float32) * spread(scales).astype(np.float32))
