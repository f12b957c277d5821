"""The largest model that is taken. Each is far above any real one, and is checked before anything is allocated."""

import math
from collections.abc import Sequence

from depthwise.errors import ModelError

FILE_BYTES = 2**31
NODES = 20_000
RANK = 8
# Of one tensor, so that offsets fit in 32 bits.
ELEMENTS = 2**30
# The rows or columns of an image, with its padding.
PADDED_SIZE = 2**24
# Of all the constants that are computed at load, beyond a few copies of those that the model brought.
FOLDED_ELEMENTS = 2**26
# What a CPU thread stages for a few outputs of a dense convolution.
STAGED_BYTES = 2**28
# Of a convolution that is neither dense nor depthwise, and so runs group by group.
GROUPS = 256
# Of a dense convolution that gathers its input tap by tap: all of computed weights, or those along the depth.
GATHERED_TAPS = 256
# Of a split, each of whose parts lists the sizes of all.
PARTS = 1024


def check_shape(what: str, shape: Sequence[int | None]) -> None:
    if len(shape) > RANK:
        raise ModelError(f"{what} has {len(shape)} axes; a tensor may have {RANK}")
    if any(size is not None and size < 0 for size in shape):
        raise ModelError(f"{what} has shape {tuple(shape)}; sizes must not be negative")
    if math.prod(size or 1 for size in shape) > ELEMENTS:
        raise ModelError(f"{what} has shape {tuple(shape)}; a tensor may have {ELEMENTS} elements")
